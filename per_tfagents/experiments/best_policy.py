"""Keeps the policy with the best evaluation, as a SavedModel."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from absl import logging
from tf_agents.agents import TFAgent
from tf_agents.policies import PolicySaver

from per_tfagents._util import archive, formats
from per_tfagents.agents.bdqn.agent import BdqnAgent


def _archive(root: Path) -> archive.Archive:
    return archive.Archive(root / "policies", formats.POLICY)


def load(root: Path) -> tuple[Any, dict[str, Any]]:
    """The saved policy, and the `eval_return` and `env_steps` that it was saved at."""
    if _archive(root).is_empty():
        raise ValueError(f"{root} has no policy yet: one is saved with each checkpoint.")
    save = _archive(root).newest()
    return tf.saved_model.load(str(save.path)), save.meta


class BestPolicy:
    """An export takes seconds, so the best weights wait in memory for the next checkpoint."""

    def __init__(self, root: Path, agent: TFAgent) -> None:
        self._root = root
        self._archive = _archive(root)
        self._agent = agent
        self._variables = [*agent.policy.variables(), agent.train_step_counter]
        self._saver: PolicySaver | None = None
        self._waiting: list[np.ndarray] | None = None
        self._best = {"eval_return": -np.inf}
        with contextlib.suppress(FileNotFoundError, ValueError):  # None, or none intact.
            self._best = self._archive.newest().meta

    def offer(self, eval_return: float, env_steps: int) -> None:
        if eval_return > self._best["eval_return"]:
            self._best = {"eval_return": eval_return, "env_steps": env_steps}
            self._waiting = [variable.numpy() for variable in self._variables]

    def export(self) -> None:
        if self._waiting is None:
            return
        current = [variable.numpy() for variable in self._variables]
        try:
            self._assign(self._waiting)
            with self._archive.write(self._best) as path:
                self._policy_saver().save(str(path))
        finally:
            self._assign(current)
        self._waiting = None
        self._link(Path("policies") / path.stem)

    def _assign(self, values: list[np.ndarray]) -> None:
        for variable, value in zip(self._variables, values, strict=True):
            variable.assign(value)

    def _policy_saver(self) -> PolicySaver:
        if self._saver is None:
            agent = self._agent
            self._saver = PolicySaver(agent.policy, train_step=agent.train_step_counter)
            if isinstance(agent, BdqnAgent):
                self._saver.register_function(
                    "action_statistics",
                    lambda observation: agent.action_statistics(observation)._asdict(),
                    agent.time_step_spec.observation,
                )
        return self._saver

    def _link(self, target: Path) -> None:
        """Points `policy` at the newest export, in one atomic step."""
        partial = self._root / "policy.partial"
        try:
            partial.unlink(missing_ok=True)
            partial.symlink_to(target, target_is_directory=True)
            partial.replace(self._root / "policy")
        except OSError as error:
            logging.warning(
                "The best policy is in %s; `policy` is not linked to it: %s", target, error
            )
