"""Loads a run's best policy, to act on an environment's own values."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import tensorflow as tf
from absl import logging
from tf_agents.trajectories import Trajectory
from tf_agents.typing import types
from tf_agents.utils import nest_utils

from per_tfagents._compat import graphs
from per_tfagents.agents.bdqn.exploration import ActionStatistics
from per_tfagents.environments import interface, spaces
from per_tfagents.environments.interface import Interface
from per_tfagents.experiments import building, folder, masks
from per_tfagents.experiments.config import experiment as settings
from per_tfagents.experiments.config import resolving
from per_tfagents.experiments.folder import best_policy
from per_tfagents.experiments.folder.serving import Serving
from per_tfagents.experiments.run import Run


class Policy:
    """A greedy policy, for an environment's own values. Get one from `load_policy`.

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

        self._serving = serving
        self._call = graphs.direct(act, *serving.inputs)
        self.reset()

    def reset(self, rows: npt.ArrayLike | None = None) -> None:
        """Starts an episode, which matters to a policy that has a memory.

        Args:
            rows: For `act_batch`, whether each row starts one. By default all do.
        """
        if rows is None:
            self._states: dict[int, list[tf.Tensor]] = {}  # By the size of the batch.
            self._steps = 0
        elif (size := len(starts := np.asarray(rows, bool))) in self._states:
            pairs = zip(self._first_state(size), self._states[size], strict=True)
            self._states[size] = [tf.compat.v1.where(starts, *pair) for pair in pairs]

    def _first_state(self, size: int) -> list[tf.Tensor]:
        return list(tf.nest.flatten(self._export.policy.get_initial_state(tf.constant(size))))

    def act(self, observation: Any) -> Any:
        """Returns the greedy action for one observation.

        Args:
            observation: What the environment's `reset` or `step` returned, with any action mask.

        Returns:
            What its `step` takes: an int for a `Discrete` space, and otherwise arrays.

        Raises:
            ValueError: If the observation does not fit its space, or its mask allows no action.
        """
        pairs = zip(self._act(self._tensors(observation, ())), self._interface.action, strict=True)
        values = [int(action[0]) if leaf.is_int else action[0, ...] for action, leaf in pairs]
        return tf.nest.pack_sequence_as(self._spec.action, values)

    def act_batch(self, observations: Any) -> Any:
        """Returns the greedy actions for a batch. With a memory, each row keeps its own.

        Args:
            observations: A list of observations, or one whose arrays have a further first axis, as
                a vector environment gives them.

        Returns:
            An action whose arrays have that axis too.

        Raises:
            ValueError: As for `act`.
        """
        if isinstance(observations, list) and tf.nest.is_nested(self._spec.observation):
            parts = zip(*(self._tensors(each, ()) for each in observations), strict=True)
            tensors = [tf.concat(part, 0) for part in parts]
        else:
            tensors = self._tensors(observations, (-1,))
        return tf.nest.pack_sequence_as(self._spec.action, self._act(tensors))

    def q_values(self, observation: Any) -> np.ndarray:
        """Returns each action's value in one observation, in the rewards' units.

        An action that the mask forbids has -inf. The default agent's targets leave the values of
        all but the best action too low, by design.

        Args:
            observation: As for `act`.

        Raises:
            ValueError: If the observation does not fit, or the policy has no such values.
        """
        who = "A policy of discrete actions has them, unless it is recurrent or from before 0.3."
        return np.asarray(self._exported("q_values", who, observation))

    def action_statistics(self, observation: Any) -> ActionStatistics:
        """Returns a BDQN's `mean`, `std` and other statistics of each action, as arrays.

        Args:
            observation: As for `act`.

        Raises:
            ValueError: If the observation does not fit, or the policy is not a BDQN's.
        """
        found = self._exported("action_statistics", "Only a BDQN has them.", observation)
        return ActionStatistics(**found)

    def _exported(self, name: str, who: str, observation: Any) -> Any:
        if not hasattr(self._export.policy, name):
            raise ValueError(f"The policy in {self.path} has no {name}. {who}")
        seen = self._serving.observation(tuple(self._tensors(observation, ())))
        return tf.nest.map_structure(
            lambda x: x.numpy()[0], getattr(self._export.policy, name)(seen)
        )

    def _act(self, tensors: list[tf.Tensor]) -> list[np.ndarray]:
        if (size := len(tensors[0])) not in self._states:
            self._states[size] = self._first_state(size)
        (actions, state), is_legal = self._call(*tensors, *self._states[size])
        if not is_legal.numpy().all():
            raise masks.no_legal_action(f"at step {self._steps:,} since reset()")
        self._states[size], self._steps = state, self._steps + 1
        return [action.numpy() for action in actions]

    def _tensors(self, observation: Any, outer: tuple[int, ...]) -> list[tf.Tensor]:
        """Returns the leaves with a batch axis, which they come with if `outer` is (-1,)."""
        spec = self._spec.observation
        try:
            values = nest_utils.flatten_up_to(spec, _without_text(observation), check_types=False)
        except (TypeError, ValueError) as error:
            shapes = tf.nest.map_structure(lambda leaf: tuple(leaf.shape), spec)
            raise ValueError(f"The observation must be laid out as {shapes}: {error}") from None
        leaves = values, tf.nest.flatten(spec), self._interface.observation, self._serving.inputs
        outer = outer and (np.shape(values[0])[:1] or outer)
        tensors = []
        for value, leaf_spec, leaf, named in zip(*leaves, strict=False):
            array = np.asarray(value, leaf.dtype)
            if array.shape != (*outer, *leaf_spec.shape):
                takes = "a batch" if outer else "one observation, where act_batch takes many"
                raise ValueError(
                    f"This takes {takes}. Its {named.name} must have the shape "
                    f"{(*outer, *leaf_spec.shape)}, but has {array.shape}."
                )
            if spaces.is_categorical(leaf_spec):
                shifted = array - np.asarray(leaf.start)
                if np.any(shifted < leaf_spec.minimum) or np.any(shifted > leaf_spec.maximum):
                    raise ValueError(f"The {named.name} {value!r} is outside its space.")
            tensors.append(graphs.tensor(array if outer else array[None]))
        return tensors


def _without_text(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    texts = {
        k for k, part in value.items() if all(isinstance(x, str) for x in tf.nest.flatten(part))
    }
    return {key: _without_text(part) for key, part in value.items() if key not in texts}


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
