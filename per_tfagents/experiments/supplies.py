"""Where a run's experience comes from: its own environments, or remote actors."""

from __future__ import annotations

import abc
import contextlib
import functools
import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from tf_agents.agents import TFAgent

from per_tfagents.agents import registry
from per_tfagents.experiments import acting, broadcast
from per_tfagents.experiments.experiment import Experiment
from per_tfagents.replay.buffer import PrioritizedReplayBuffer
from per_tfagents.replay.reverb_backend.buffer import PrioritizedReverbReplayBuffer
from per_tfagents.replay.reverb_backend.connection import Connection

_IDLE_SECONDS = 0.02


def make_collector(
    experiment: Experiment,
    agent: TFAgent,
    replay: PrioritizedReplayBuffer,
    stack: contextlib.ExitStack,
) -> acting.Collector:
    errors = (
        functools.partial(registry.adapter_for(agent).td_errors, agent)
        if experiment.actor_priorities
        else None
    )
    observer = replay.observer(experiment.num_envs, td_error_fn=errors)
    return acting.Collector(
        stack.enter_context(experiment.make_env()), agent.collect_policy, observer
    )


class Supply(abc.ABC):
    replay: PrioritizedReplayBuffer
    connections: list[Connection]
    env_steps: int

    @abc.abstractmethod
    def advance(self, at_most: int, updates_owed: float) -> None:
        """Brings in a round of steps."""

    @abc.abstractmethod
    def calls_to_make(self, updates_owed: float) -> int:
        """How many calls of the train step follow this round."""

    @abc.abstractmethod
    def counters(self) -> dict[str, Any]:
        """What a checkpoint must hold for `resume`."""

    @abc.abstractmethod
    def resume(self, counters: dict[str, Any]) -> None: ...

    def report(self) -> dict[str, Any]:
        """Metrics since the last report."""
        return {}

    def finish(self) -> None:  # noqa: B027
        """Called when the run is complete."""


class LocalSupply(Supply):
    def __init__(self, experiment: Experiment, agent: TFAgent, stack: contextlib.ExitStack) -> None:
        self._experiment = experiment
        self.replay = replay = stack.enter_context(experiment.make_replay(agent))
        self.connections = []
        if isinstance(replay, PrioritizedReverbReplayBuffer):
            self.connections.append(replay._connection)
        self.collector = make_collector(experiment, agent, replay, stack)
        self._returns: list[float] = []
        self.collector.on_episode.append(self._returns.append)
        self.env_steps = 0

    def advance(self, at_most: int, updates_owed: float) -> None:
        self.collector.collect(min(self._experiment.steps_per_round, at_most))
        self.env_steps = self.collector.env_steps

    def calls_to_make(self, updates_owed: float) -> int:
        return int(updates_owed // self._experiment.steps_per_call)

    def counters(self) -> dict[str, Any]:
        return {"env_steps": self.env_steps, "episodes": self.collector.episodes}

    def resume(self, counters: dict[str, Any]) -> None:
        self.env_steps = self.collector.env_steps = counters.get("env_steps", 0)
        self.collector.episodes = counters.get("episodes", 0)
        if self.env_steps:  # New episodes, rather than those that the run began with.
            self.collector.env.seed(self._experiment.seed * 2**32 + self.env_steps)

    def report(self) -> dict[str, Any]:
        mean = float(np.mean(self._returns)) if self._returns else None
        self._returns.clear()
        return {"episodes": self.collector.episodes, "train_return": mean}


class RemoteSupply(Supply):
    """Counts the actors' steps by the table's inserts, and sends them weights."""

    def __init__(
        self,
        experiment: Experiment,
        agent: TFAgent,
        servers: Sequence[str],
        stack: contextlib.ExitStack,
    ) -> None:
        self._experiment = experiment
        self._link = broadcast.Link(experiment, agent, servers, stack)
        self.replay = self._link.replay
        self.connections = self._link.connections
        self.env_steps = 0
        self._inserts = 0
        self._sent_at = 0.0
        self._waited = 0.0

    def advance(self, at_most: int, updates_owed: float) -> None:
        experiment, connection = self._experiment, self._link.replay._connection
        before, idle = self.env_steps, not self.calls_to_make(updates_owed)
        # Also while idle, since a restarted server has lost the last allowance.
        if time.monotonic() - self._sent_at > broadcast.PUSH_SECONDS or (idle and not self._waited):
            to_warm_up = max(experiment.initial_steps - self.env_steps, 0)
            self._link.push(self._inserts, updates_owed / experiment.updates_per_step - to_warm_up)
            self._sent_at = time.monotonic()
        size = self._count()
        if not idle or self.env_steps > before:
            self._waited = 0.0
        elif self._waited > (connection.timeout or math.inf):
            cause = f"the table holds {size:,} items, and no actor is adding any"
            raise connection.give_up("waiting for actors on", (0, cause))
        else:
            time.sleep(_IDLE_SECONDS)
            self._waited += _IDLE_SECONDS

    def _count(self) -> int:
        """Returns the size. A restarted server counts from its last save, so only rises add."""
        size, inserts = self._link.replay._connection.counts()
        self.env_steps += max(inserts - self._inserts, 0)
        self._inserts = inserts
        return size

    def calls_to_make(self, updates_owed: float) -> int:
        experiment = self._experiment
        if experiment.actor_lead is None:
            return int(self.env_steps >= experiment.initial_steps)
        return min(int(updates_owed // experiment.steps_per_call), 4)

    def counters(self) -> dict[str, Any]:
        return {"env_steps": self.env_steps, "inserts": self._inserts}

    def resume(self, counters: dict[str, Any]) -> None:
        self.env_steps, self._inserts = counters.get("env_steps", 0), counters.get("inserts", 0)

    def finish(self) -> None:
        self._link.push_end()
