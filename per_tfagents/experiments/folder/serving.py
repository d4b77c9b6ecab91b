"""A policy as a function from an environment's own observations to its own actions."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from tf_agents.trajectories import StepType, TimeStep, Trajectory
from tf_agents.typing import types
from tf_agents.utils import nest_utils

from per_tfagents.environments.interface import Interface, Leaf


def leaf_names(spec: types.NestedSpec, whole: str) -> list[str]:
    """Names each leaf by its keys. A lone leaf is `whole`, and a tuple's start with it."""
    names: list[str] = []
    for path, _ in nest_utils.flatten_with_joined_paths(spec):
        name = re.sub(r"\W", "_", path, flags=re.ASCII)
        name = name if name[:1].isalpha() else f"{whole}_{name}".rstrip("_")
        names.append(f"{name}_{len(names)}" if name in names else name)
    return names


def has_plain_keys(spec: types.NestedSpec) -> bool:
    """Returns whether TensorFlow can name each leaf by its keys, as `PolicySaver` has it do."""
    names = [re.sub(r"[./>-]", "_", path) for path, _ in nest_utils.flatten_with_joined_paths(spec)]
    return len(set(names)) == len(names) and bool(re.fullmatch(r"\w*", "".join(names), re.ASCII))


class Serving:
    """Wraps a policy's `action` in the conversions that a run's environment wrapper made.

    Args:
        policy: A `TFPolicy`, or an exported one.
        data_spec: The policy's `collect_data_spec`.
        state_spec: Its `policy_state_spec`.
        interface: The environment's own values.

    Attributes:
        inputs: The spec of each argument of a call: the observation's leaves, then the state's.
    """

    def __init__(
        self, policy: Any, data_spec: Trajectory, state_spec: types.NestedSpec, interface: Interface
    ) -> None:
        self._policy = policy
        self._data_spec = data_spec
        self._state_spec = state_spec
        self._interface = interface
        self._specs = tf.nest.flatten(data_spec.observation)
        names = leaf_names(data_spec.observation, "observation")
        self.inputs = [
            tf.TensorSpec([None, *spec.shape], leaf.dtype, name)
            for spec, leaf, name in zip(self._specs, interface.observation, names, strict=True)
        ] + [
            tf.TensorSpec([None, *spec.shape], spec.dtype, f"policy_state_{index}")
            for index, spec in enumerate(tf.nest.flatten(state_spec))
        ]

    def observation(self, tensors: tuple[tf.Tensor, ...]) -> types.NestedTensor:
        """Returns the observation as the agent knows it, from the arguments of a call."""
        leaves = zip(tensors, self._specs, self._interface.observation, strict=False)
        return tf.nest.pack_sequence_as(
            self._data_spec.observation,
            [tf.cast(_shifted(x, leaf, tf.subtract), spec.dtype) for x, spec, leaf in leaves],
        )

    def __call__(self, *tensors: tf.Tensor) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        """Returns the leaves of a batch's actions, and those of the policy's next state."""
        batch = tf.shape(tensors[0])[:1]
        step_type = tf.fill(batch, int(StepType.MID))  # A first step would reset the state.
        time_step = TimeStep(step_type, tf.zeros(batch), tf.ones(batch), self.observation(tensors))
        state = tf.nest.pack_sequence_as(self._state_spec, list(tensors[len(self._specs) :]))
        step = self._policy.action(time_step, state)
        actions = []
        for action, leaf in zip(tf.nest.flatten(step.action), self._interface.action, strict=True):
            action = _shifted(tf.cast(action, leaf.dtype), leaf, tf.add)
            if leaf.bounds is not None:
                action = tf.clip_by_value(action, *np.array(leaf.bounds))
            actions.append(action)
        return actions, tf.nest.flatten(step.state)

    def signature(self) -> Callable[..., dict[str, tf.Tensor]]:
        """Returns the function for a SavedModel's `serving_default`, whose tensors have names."""
        names = leaf_names(self._data_spec.action, "action")
        names += [spec.name for spec in self.inputs[len(self._specs) :]]

        @tf.function(input_signature=self.inputs, autograph=False)
        def serve(*tensors: tf.Tensor) -> dict[str, tf.Tensor]:
            return dict(zip(names, tf.nest.flatten(self(*tensors)), strict=True))

        return serve


def _shifted(values: tf.Tensor, leaf: Leaf, operation: Callable[..., tf.Tensor]) -> tf.Tensor:
    return operation(values, tf.constant(leaf.start, values.dtype)) if leaf.start else values
