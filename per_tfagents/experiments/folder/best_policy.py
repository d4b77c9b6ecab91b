"""Keeps the greedy policy with the best evaluation, as a SavedModel."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import sys
import threading
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from absl import logging
from tf_agents.agents import TFAgent
from tf_agents.policies import PolicySaver, policy_saver
from tf_agents.policies.tf_policy import TFPolicy
from tf_agents.specs import tensor_spec
from tf_agents.trajectories import PolicyStep, TimeStep, Trajectory
from tf_agents.typing import types

from per_tfagents._util import archive, formats, paths, quiet
from per_tfagents.agents import registry
from per_tfagents.environments.interface import Interface
from per_tfagents.experiments import masks
from per_tfagents.experiments.folder import RunFolder, checkpoints
from per_tfagents.experiments.folder.checkpoints import Best
from per_tfagents.experiments.folder.serving import Serving, has_plain_keys

SavedPolicy = Any  # What `tf.saved_model.load` returns has no class of its own.

_LINK = "policy"
_NOTHING = (-np.inf, sys.maxsize)  # The return and the step that any policy beats.
# TensorFlow says these of the names that `PolicySaver` chooses, and nobody can act on them.
_EXPORT_NOTICES = ("tf.function parameter name", "unsupported characters", "untraced functions")
# An export turns absl's log off and on again. Two at once could leave it off for good.
_one_export = threading.Lock()


def _archive(root: Path) -> archive.Archive:
    return archive.Archive(root / "policies", formats.POLICY)


def exists(root: Path) -> bool:
    """Returns whether the run in `root` has exported a policy."""
    return not _archive(root).is_empty() or (root / _LINK).exists()


class Export(NamedTuple):
    """A loaded policy.

    Attributes:
        policy: The SavedModel.
        path: Its folder.
        meta: The `eval_return` and the `env_steps` that it had, and its environment's `interface`.
        data_spec: The spec of its steps.
        state_spec: The spec of its state.
    """

    policy: SavedPolicy
    path: Path
    meta: dict[str, Any]
    data_spec: Trajectory
    state_spec: types.NestedSpec


def load(root: Path) -> Export:
    """Returns a run's best greedy policy.

    Raises:
        ValueError: If there is none, or none intact.
    """
    if _archive(root).is_empty():
        raise ValueError(f"{root} has no policy yet: one is saved with each checkpoint.")
    with _archive(root).reading() as save, paths.plain_alias(save.path) as alias:
        policy = tf.saved_model.load(str(alias))
        specs = tensor_spec.from_pbtxt_file(str(alias / policy_saver.POLICY_SPECS_PBTXT))
    if not save.meta.get("greedy"):
        _make_greedy(policy)
    data_spec = Trajectory(*specs["collect_data_spec"])
    return Export(policy, save.path, save.meta, data_spec, specs["policy_state_spec"])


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

    An export takes seconds, so it follows each checkpoint, which holds the best weights too.

    Args:
        run_folder: The run's folder, whose best policy so far is the one to beat.
        agent: The agent in training.
        policy: Its greedy policy.
        interface: The environment's own values, which the export takes and gives.
        saved: The best weights of the checkpoint that the run resumes from.

    Attributes:
        best: The best weights, unless only an export has them.
    """

    def __init__(
        self,
        run_folder: RunFolder,
        agent: TFAgent,
        policy: TFPolicy,
        interface: Interface,
        saved: Best | None,
    ) -> None:
        self._interface = interface
        self._folder = run_folder
        self._archive = _archive(run_folder.root)
        self._agent = agent
        self._policy = policy
        self._variables = [*policy.variables(), agent.train_step_counter]
        self._saver: PolicySaver | None = None
        self.best, self._exported = saved, _NOTHING
        with contextlib.suppress(FileNotFoundError, ValueError):  # None, or none intact.
            self._resume(self._archive.newest())

    def _resume(self, save: formats.Save) -> None:
        self._exported = save.meta["eval_return"], save.meta["env_steps"]
        self._link(save.path.name)
        if save.version == 1 and not self.best:  # It needs TF-Agents to load, so it is made again.
            old = load(self._folder.root).policy
            weights = [v.numpy() for v in (*old.model_variables, old.train_step)]
            if [w.shape for w in weights] == [tuple(v.shape) for v in self._variables]:
                self.best = Best(*self._exported, weights)
                self._exported = _NOTHING

    def offer(self, eval_return: float, env_steps: int) -> None:
        """Keeps the policy's present weights, if they are finite and have the best return yet.

        Of equal returns the later wins, since its values have had longer to settle.
        """
        if (eval_return, env_steps) > max(self._exported, self.best[:2] if self.best else _NOTHING):
            weights = [variable.numpy() for variable in self._variables]
            if all(np.isfinite(each).all() for each in weights):
                self.best = Best(eval_return, env_steps, weights)

    def export(self) -> None:
        """Writes the best weights, if they are new. After an `OSError` they still are."""
        if not (best := self.best) or best[:2] <= self._exported:
            return
        current = [variable.numpy() for variable in self._variables]
        meta = {"eval_return": best.eval_return, "env_steps": best.env_steps, "greedy": True}
        try:
            self._assign(best.weights)
            with (
                _one_export,
                self._archive.write(meta | {"interface": self._interface.to_json()}) as partial,
                checkpoints.tensorflow_writing(partial) as alias,
                quiet.without_log_lines(*_EXPORT_NOTICES),
            ):
                self._policy_saver().save(str(alias))
        finally:
            self._assign(current)
        self._exported = best[:2]
        self._link(partial.stem)

    def _assign(self, values: list[np.ndarray]) -> None:
        for variable, value in zip(self._variables, values, strict=True):
            variable.assign(value)

    def _policy_saver(self) -> PolicySaver:
        if self._saver is None:
            agent, policy = self._agent, self._policy
            saver = PolicySaver(policy, train_step=agent.train_step_counter)
            del saver.policy.distribution  # Its result's type is TensorFlow Probability's.
            functions = dict(registry.adapter_for(agent).exported_functions(agent))
            if (legality := masks.legality(policy)) is not None:
                functions[masks.EXPORTED_NAME] = legality
                if "q_values" in functions:
                    functions["q_values"] = masks.of_legal_actions(policy, functions["q_values"])
            for name, function in functions.items():
                saver.register_function(name, function, agent.time_step_spec.observation)
            if not has_plain_keys((policy.time_step_spec, policy.policy_step_spec)):
                del saver.signatures["action"]
            specs = policy.collect_data_spec, policy.policy_state_spec
            serving = Serving(saver.policy, *specs, self._interface)
            saver.signatures[tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY] = serving.signature()
            self._saver = saver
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
