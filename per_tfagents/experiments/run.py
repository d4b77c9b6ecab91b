"""A run as its user sees it: during callbacks, after training, or loaded from its folder."""

from __future__ import annotations

import contextlib
from pathlib import Path

from tf_agents.agents import TFAgent
from typing_extensions import Self

from per_tfagents._compat import graphs
from per_tfagents.experiments.acting import Evaluator
from per_tfagents.experiments.config.resolving import Resolved
from per_tfagents.experiments.metrics_file import Record
from per_tfagents.replay.buffer import PrioritizedReplayBuffer


class Run:
    """A run's agent, buffer and metrics. Get one from `train` or `load_run`.

    Close it, or use it in a `with` block, to end its environments and any Reverb server.

    Attributes:
        experiment: Its settings, with the buffer that it got.
        root_dir: Its folder.
        agent: The agent, as of the last step or checkpoint.
        metrics: The record of each evaluation so far, as in `metrics.jsonl`.
    """

    def __init__(
        self,
        resolved: Resolved,
        root_dir: Path,
        agent: TFAgent,
        replay: PrioritizedReplayBuffer | str,
        metrics: list[Record],
        evaluator: Evaluator,
        resources: contextlib.ExitStack,
    ) -> None:
        self.experiment = resolved.experiment
        self._resolved = resolved
        self.root_dir = root_dir
        self.agent = agent
        self.metrics = metrics
        self._replay = replay  # Or the reason why there is none.
        self._evaluator = evaluator
        self._resources = resources

    @property
    def replay(self) -> PrioritizedReplayBuffer:
        """The buffer. It raises `RuntimeError` for a loaded run whose items cannot be had here."""
        if isinstance(self._replay, str):
            raise RuntimeError(f"The buffer of {self.root_dir} is not loaded: {self._replay}")
        return self._replay

    @property
    def train_steps(self) -> int:
        """The gradient steps taken so far."""
        return int(graphs.read(self.agent.train_step_counter))

    def evaluate(self) -> float:
        """Plays the evaluation's episodes with the agent as it is now. Nothing is recorded.

        Returns:
            The greedy policy's mean return.
        """
        with self._resolved.active():
            return float(self._evaluator.returns().mean())

    def close(self) -> None:
        """Closes the environments and the buffer. The agent and the metrics stay usable."""
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Run {self.root_dir}: {len(self.metrics)} evaluations, {self.train_steps} updates>"
