"""A run as its user sees it, and the callbacks that see it after each evaluation."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from tf_agents.agents import TFAgent

from per_tfagents._compat import gin_state, graphs
from per_tfagents._util import checks
from per_tfagents.agents import registry
from per_tfagents.environments.suite_gymnasium import EnvironmentSource
from per_tfagents.experiments import building
from per_tfagents.experiments.config.experiment import eval_seed
from per_tfagents.experiments.config.resolving import Resolved
from per_tfagents.experiments.evaluation import Evaluator
from per_tfagents.experiments.folder.metrics_file import Record
from per_tfagents.replay.buffer import PrioritizedReplayBuffer


class Run(contextlib.AbstractContextManager["Run"]):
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

    def evaluate(
        self,
        env: EnvironmentSource | None = None,
        episodes: int | None = None,
        seed: int | None = None,
    ) -> float:
        """Plays greedy episodes with the agent as it is now. Nothing is recorded.

        Without arguments these are the episodes of the run's own evaluations.

        Args:
            env: Another environment with the same spaces, as `Experiment.env` takes it.
            episodes: Replaces `Experiment.eval_episodes`.
            seed: Replaces the seed of the episodes.

        Returns:
            The mean return.

        Raises:
            ValueError: If the environment has other spaces.
        """
        with self._resolved.active():
            if env is None and episodes is None and seed is None:
                return float(self._evaluator.returns_for_a_user().mean())
            run = self.experiment
            count = checks.integer("episodes", run.eval_episodes if episodes is None else episodes)
            seed = eval_seed(run) if seed is None else checks.integer("seed", seed, 0)
            with building.make_eval_env(run, count, source=env) as batch:
                building.require_same_spaces(self.agent, batch)
                policy = registry.adapter_for(self.agent).greedy_policy(self.agent)
                evaluator = Evaluator(batch, policy, seed, run.eval_max_steps, count)
                return float(evaluator.returns_for_a_user().mean())

    def close(self) -> None:
        """Closes the environments and the buffer. The agent and the metrics stay usable."""
        self._resources.close()

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Run {self.root_dir}: {len(self.metrics)} evaluations, {self.train_steps} updates>"


Callback = Callable[[Run, Record], object]

# Resuming, the best policy and reports rely on these.
_FIXED = ("env_steps", "train_steps", "seconds", "eval_return", "replay")


def checked_callbacks(callbacks: Callback | Iterable[Callback]) -> list[Callback]:
    """Returns the callbacks as a list, or raises `TypeError`."""
    listed = [callbacks] if callable(callbacks) else list(callbacks)
    if not all(map(callable, listed)):
        raise TypeError(f"callbacks must be functions of (run, record), got {callbacks!r}.")
    return listed


def call_back(callbacks: list[Callback], run: Run, record: Record) -> bool:
    """Calls each in turn, under the program's own gin config. Returns whether any returned True.

    What a callback adds or changes reaches `record` only if the callback succeeds.

    Raises:
        ValueError: If a callback adds a value that JSON cannot hold, or spoils a fixed one.
    """
    should_end = False
    for callback in callbacks:
        edited = json.loads(json.dumps(record))
        with gin_state.using(None):
            result = callback(run, edited)
        edited = {str(key): _as_json(key, value) for key, value in edited.items()}
        spoiled = [k for k in _FIXED if json.dumps(edited.get(k)) != json.dumps(record[k])]
        if spoiled:
            raise ValueError(f"A callback must leave record[{spoiled[0]!r}] as it is.")
        record.clear()
        record.update(edited)
        # Only a truth value counts, since a lambda may return anything by accident.
        should_end |= (np.asarray(result).tolist() if hasattr(result, "dtype") else result) is True
    return should_end


def _as_json(key: str, value: Any) -> Any:
    def convert(part: Any) -> Any:
        if not hasattr(part, "dtype"):
            raise ValueError(f"record[{key!r}] holds {part!r}, which metrics.jsonl cannot store.")
        return np.asarray(part).tolist()

    return json.loads(json.dumps(value, default=convert))
