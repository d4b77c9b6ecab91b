"""Refits a BDQN's posterior on its schedule."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from tf_agents.agents import TFAgent

from per_tfagents._compat import graphs
from per_tfagents.agents.bdqn.agent import BdqnAgent
from per_tfagents.replay.buffer import PrioritizedReplayBuffer

_CHUNK_ITEMS = 1024
_CHUNK_BYTES = 1 << 23
_COVERAGE = 0.8  # On Reverb, the last fifth of a table takes most of the draws.


def refit_if_due(
    agent: TFAgent,
    replay: PrioritizedReplayBuffer,
    steps_taken: int,
    around: Callable[[], Any] = contextlib.nullcontext,
) -> None:
    """Refits if the last `steps_taken` train steps crossed a multiple of the period."""
    if isinstance(agent, BdqnAgent):
        step = int(graphs.read(agent.train_step_counter))
        if step // agent.refit_period > (step - steps_taken) // agent.refit_period:
            item_bytes = replay._format.rows * replay._format.packer.width
            chunk = min(max(_CHUNK_BYTES // item_bytes, 32), _CHUNK_ITEMS)
            with around():
                agent.fit_posterior(
                    replay.snapshot(agent.refit_items, chunk, min_coverage=_COVERAGE)
                )
