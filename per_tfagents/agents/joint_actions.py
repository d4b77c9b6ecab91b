"""Numbers the combinations of discrete actions, so that an agent can choose one number."""

from __future__ import annotations

import math

import numpy as np
import tensorflow as tf
from tf_agents.typing import types

from per_tfagents._util import checks, limits


def are_discrete(spec: types.NestedSpec) -> bool:
    """Returns whether each entry of an action is a whole number between bounds."""
    leaves = tf.nest.flatten(spec)
    return all(tf.as_dtype(x.dtype).is_integer and hasattr(x, "maximum") for x in leaves)


class JointActions:
    """Maps actions to indices and back. The last entry varies fastest, as in `np.unravel_index`.

    Args:
        spec: That of a Discrete, MultiDiscrete or MultiBinary space, or of a nest of them.

    Attributes:
        count: The number of combinations.

    Raises:
        ValueError: If the actions are not discrete, or have too many combinations.
    """

    def __init__(self, spec: types.NestedTensorSpec) -> None:
        if not are_discrete(spec):
            raise ValueError(
                f"A value agent needs discrete actions, but got {spec}. For one continuous Box, "
                "name no agent, or sac_agent."
            )
        self._spec = spec
        self._low, high = (
            np.concatenate(
                [np.broadcast_to(getattr(x, end), x.shape).ravel() for x in tf.nest.flatten(spec)]
            ).astype(np.int64)
            for end in ("minimum", "maximum")
        )
        sizes = [int(last) - int(first) + 1 for first, last in zip(self._low, high, strict=True)]
        self.count = math.prod(sizes)
        if len(sizes) > 1 and self.count > limits.JOINT_ACTIONS:
            raise ValueError(
                f"The action's {len(sizes)} entries have more than {limits.JOINT_ACTIONS:,} "
                "combinations, and a value agent has an output for each. Wrap the environment to "
                "offer fewer, or to take a continuous Box."
            )
        checks.integer("The number of actions", self.count, 1, limits.LAYER_UNITS)
        self._sizes = np.array(sizes, np.int64)
        self._strides = self.count // np.cumprod(self._sizes)

    def index(self, actions: types.NestedTensor) -> tf.Tensor:
        """Returns the int64 `[B]` indices of a batch of actions."""
        leaves = zip(tf.nest.flatten(actions), tf.nest.flatten(self._spec), strict=True)
        rows = [tf.reshape(tf.cast(x, tf.int64), [-1, s.shape.num_elements()]) for x, s in leaves]
        return tf.reduce_sum((tf.concat(rows, 1) - self._low) * self._strides, 1)

    def actions(self, indices: tf.Tensor) -> types.NestedTensor:
        """Returns the actions of int64 indices, which may have any outer axes."""
        specs = tf.nest.flatten(self._spec)
        if len(self._sizes) == 1 and not specs[0].shape.rank:  # This saves ops at each step.
            leaves = [tf.cast(indices + self._low[0], specs[0].dtype)]
        else:
            entries = indices[..., None] // self._strides % self._sizes + self._low
            places = np.split(
                np.arange(len(self._sizes)), np.cumsum([x.shape.num_elements() for x in specs])
            )
            leaves = [
                tf.cast(tf.gather(entries, own.reshape(spec.shape), axis=-1), spec.dtype)
                for own, spec in zip(places, specs, strict=False)
            ]
        return tf.nest.pack_sequence_as(self._spec, leaves)
