"""Keeps the greedy policy with the best evaluation, as a SavedModel."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from absl import logging
from tf_agents.agents import TFAgent
from tf_agents.policies import PolicySaver
from tf_agents.policies.tf_policy import TFPolicy
from tf_agents.trajectories import PolicyStep, TimeStep
from tf_agents.typing import types

from per_tfagents._util import archive, formats, paths
from per_tfagents.agents import registry
from per_tfagents.experiments import checkpoints
from per_tfagents.experiments.folder import RunFolder

SavedPolicy = Any  # What `tf.saved_model.load` returns has no class of its own.

_LINK = "policy"


def _archive(root: Path) -> archive.Archive:
    return archive.Archive(root / "policies", formats.POLICY)


def exists(root: Path) -> bool:
    """Returns whether the run in `root` has exported a policy."""
    return not _archive(root).is_empty() or (root / _LINK).exists()


def load(root: Path) -> tuple[SavedPolicy, dict[str, Any]]:
    """Returns a run's best greedy policy, and the `eval_return` and `env_steps` that it had.

    Raises:
        ValueError: If there is none, or none intact.
    """
    if _archive(root).is_empty():
        raise ValueError(f"{root} has no policy yet: one is saved with each checkpoint.")
    save = _archive(root).newest()
    with paths.plain_alias(save.path) as alias:
        policy = tf.saved_model.load(str(alias))
    if not save.meta.get("greedy"):
        _make_greedy(policy)
    return policy, save.meta


def _make_greedy(policy: SavedPolicy) -> None:
    """Has a policy from the first release, which exported SAC's sampling one, take the mode."""
    signature = policy.signatures["action"]
    if not any(x.dtype.is_floating for x in tf.nest.flatten(signature.structured_outputs)):
        return

    def action(time_step: TimeStep, state: types.NestedTensor = ()) -> PolicyStep:
        step = policy.distribution(time_step, state)
        return step._replace(action=tf.nest.map_structure(lambda d: d.mode(), step.action))

    # A distribution that could not be saved was replaced by an assertion, with no output.
    if all(f.outputs for f in policy.distribution.concrete_functions):
        policy.action = action


class BestPolicy:
    """The best policy of a run in progress.

    An export takes seconds, so the best weights wait in memory for the next checkpoint.

    Args:
        run_folder: The run's folder, whose best policy so far is the one to beat.
        agent: The agent in training.
        policy: Its greedy policy.
    """

    def __init__(self, run_folder: RunFolder, agent: TFAgent, policy: TFPolicy) -> None:
        self._folder = run_folder
        self._archive = _archive(run_folder.root)
        self._agent = agent
        self._policy = policy
        self._variables = [*policy.variables(), agent.train_step_counter]
        self._saver: PolicySaver | None = None
        self._waiting: list[np.ndarray] | None = None
        self._best = {"eval_return": -np.inf}
        with contextlib.suppress(FileNotFoundError, ValueError):  # None, or none intact.
            self._resume(self._archive.newest())

    def _resume(self, save: formats.Save) -> None:
        self._best = save.meta
        self._link(save.path.name)
        if not save.meta.get("greedy") and self._policy is not self._agent.policy:
            # That export samples, so its weights are exported again.
            saved = load(self._folder.root)[0]
            self._waiting = [v.numpy() for v in (*saved.model_variables, saved.train_step)]

    def offer(self, eval_return: float, env_steps: int) -> None:
        """Keeps the policy's present weights, if `eval_return` is the best so far."""
        if eval_return > self._best["eval_return"]:
            self._best = {"eval_return": eval_return, "env_steps": env_steps}
            self._waiting = [variable.numpy() for variable in self._variables]

    def export(self) -> None:
        """Writes the best weights, if they are new. After an `OSError` they go on waiting."""
        if self._waiting is None:
            return
        current = [variable.numpy() for variable in self._variables]
        try:
            self._assign(self._waiting)
            with (
                self._archive.write({**self._best, "greedy": True}) as partial,
                checkpoints.tensorflow_writing(partial) as alias,
            ):
                self._policy_saver().save(str(alias))
        finally:
            self._assign(current)
        self._waiting = None
        self._link(partial.stem)

    def _assign(self, values: list[np.ndarray]) -> None:
        for variable, value in zip(self._variables, values, strict=True):
            variable.assign(value)

    def _policy_saver(self) -> PolicySaver:
        if self._saver is None:
            agent = self._agent
            self._saver = PolicySaver(self._policy, train_step=agent.train_step_counter)
            for name, function in registry.adapter_for(agent).exported_functions(agent).items():
                self._saver.register_function(name, function, agent.time_step_spec.observation)
        return self._saver

    def _link(self, name: str) -> None:
        """Points `policy` at the export `name`. Where there are no links, it becomes a copy."""
        root, target = self._folder.root, Path("policies") / name
        partial = root / f"{_LINK}.partial"
        try:
            if partial.is_dir() and not partial.is_symlink():
                shutil.rmtree(partial)
            partial.unlink(missing_ok=True)
            try:
                partial.symlink_to(target, target_is_directory=True)
            except OSError:
                shutil.copytree(root / target, partial)
            self._make_way()
            partial.replace(root / _LINK)
        except OSError as error:
            logging.warning(
                "The best policy is in %s; `policy` is not linked to it: %s", target, error
            )

    def _make_way(self) -> None:
        """Removes the folder or file that zip or a copy has made of the link."""
        path = self._folder.root / _LINK
        if path.is_symlink() and os.name != "posix":  # Only there can a rename replace a link.
            path.unlink()
        if path.is_symlink() or not path.exists():
            return
        if path.is_dir() and _holds_only_an_export(path):
            shutil.rmtree(path)
        else:
            self._folder.set_aside(_LINK)


def _holds_only_an_export(path: Path) -> bool:
    files = {file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file()}
    try:
        return files <= {
            "manifest.json",
            *json.loads((path / "manifest.json").read_bytes())["files"],
        }
    except (OSError, ValueError, KeyError, TypeError):
        return not files
