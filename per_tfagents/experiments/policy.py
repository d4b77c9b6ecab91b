"""Loads a run's best policy, to act on an environment's own values."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from absl import logging
from tf_agents.trajectories import Trajectory
from tf_agents.typing import types
from tf_agents.utils import nest_utils

from per_tfagents._compat import graphs
from per_tfagents.environments import interface, spaces
from per_tfagents.environments.interface import Interface
from per_tfagents.experiments import building, folder, masks
from per_tfagents.experiments.config import experiment as settings
from per_tfagents.experiments.config import resolving
from per_tfagents.experiments.folder import best_policy
from per_tfagents.experiments.folder.serving import Serving
from per_tfagents.experiments.run import Run


class Policy:
    """A greedy policy for one environment at a time. Get one from `load_policy`.

    Attributes:
        path: The folder of its SavedModel.
        eval_return: The mean return for which it was kept.
        env_steps: The step of the run at which it had that.
    """

    def __init__(self, export: best_policy.Export, own_values: Interface) -> None:
        self.path = export.path
        self.eval_return: float = export.meta["eval_return"]
        self.env_steps: int = export.meta["env_steps"]
        self._export = export
        self._interface = own_values
        self._spec: Trajectory = export.data_spec
        serving = Serving(export.policy, export.data_spec, export.state_spec, own_values)
        legality = masks.legality(export.policy)

        def act(*tensors: tf.Tensor) -> Any:
            is_legal = legality(serving.observation(tensors)) if legality else tf.constant([True])
            return serving(*tensors), is_legal

        self._inputs = serving.inputs
        self._call = graphs.direct(act, *serving.inputs)
        self.reset()

    def reset(self) -> None:
        """Starts an episode, which matters to a policy that has a memory."""
        self._state = tf.nest.flatten(self._export.policy.get_initial_state(tf.constant(1)))
        self._steps = 0

    def act(self, observation: Any) -> Any:
        """Returns the greedy action for one observation.

        Args:
            observation: What the environment's `reset` or `step` returned, with any action mask.

        Returns:
            What its `step` takes: an int for a `Discrete` space, and otherwise arrays.

        Raises:
            ValueError: If the observation does not fit its space, or its mask allows no action.
        """
        tensors = [graphs.tensor(array[None]) for array in self._arrays(observation)]
        (actions, state), is_legal = self._call(*tensors, *self._state)
        if not is_legal.numpy().all():
            raise masks.no_legal_action(f"at step {self._steps:,} since reset()")
        self._state, self._steps = state, self._steps + 1
        values = [
            int(action.numpy()[0]) if leaf.is_int else action.numpy()[0, ...]
            for action, leaf in zip(actions, self._interface.action, strict=True)
        ]
        return tf.nest.pack_sequence_as(self._spec.action, values)

    def _arrays(self, observation: Any) -> list[np.ndarray]:
        spec = self._spec.observation
        try:
            values = nest_utils.flatten_up_to(spec, _without_text(observation), check_types=False)
        except (TypeError, ValueError) as error:
            shapes = tf.nest.map_structure(lambda leaf: tuple(leaf.shape), spec)
            raise ValueError(f"The observation must be laid out as {shapes}: {error}") from None
        leaves = values, tf.nest.flatten(spec), self._interface.observation, self._inputs
        arrays = []
        for value, leaf_spec, leaf, named in zip(*leaves, strict=False):
            array = np.asarray(value, leaf.dtype)
            if array.shape != tuple(leaf_spec.shape):
                raise ValueError(
                    f"act takes one observation, whose {named.name} has shape "
                    f"{tuple(leaf_spec.shape)}, but got shape {array.shape}."
                )
            if spaces.is_categorical(leaf_spec):
                shifted = array - np.asarray(leaf.start)
                if np.any(shifted < leaf_spec.minimum) or np.any(shifted > leaf_spec.maximum):
                    raise ValueError(f"The {named.name} {value!r} is outside its space.")
            arrays.append(array)
        return arrays


def _without_text(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    return {key: _without_text(part) for key, part in value.items() if not isinstance(part, str)}


def load_policy(root_dir: str | os.PathLike[str] | Run) -> Policy:
    """Loads the greedy policy that had a run's best evaluation. It needs no environment.

    Args:
        root_dir: The run's folder, or the `Run`.

    Returns:
        The policy.

    Raises:
        ValueError: If the folder is no run, or has no intact policy.
    """
    root = folder.path_of(root_dir.root_dir if isinstance(root_dir, Run) else root_dir)
    folder.read_stamp(root)
    export = best_policy.load(root)
    if "interface" in export.meta:
        return Policy(export, interface.from_json(export.meta["interface"]))
    return Policy(export, _interface_of_version_1(root, export.data_spec))


def _interface_of_version_1(root: Path, data_spec: types.NestedSpec) -> Interface:
    """Makes the run's environment, since the export does not describe its spaces."""
    try:
        resolved = resolving.resolve(settings.load_config(root / folder.CONFIG), root)
        with resolved.active(), building.make_eval_env(resolved.experiment, 1) as env:
            return interface.of_env(env.prototype)
    except (ValueError, ImportError) as error:
        logging.warning("Discrete values will count from 0, as the spaces are unknown: %s", error)
        return interface.of_specs(data_spec.observation, data_spec.action)
