"""What comes with each drawn item."""

from __future__ import annotations

from typing import NamedTuple

import tensorflow as tf
from tf_agents.typing import types

from per_tfagents.prioritization.state import PriorityState


class SampleInfo(NamedTuple):
    """Describes a drawn batch. Each field is `[B]`, except `mask`.

    Attributes:
        key: uint64. Hand it back with the errors.
        probability: float64. The chance of this draw, with alpha applied.
        table_size: int64. The number of items in the buffer at the draw.
        priority: float64. The raw priority, without alpha applied.
        times_sampled: int32. How often the item has been drawn, counting this draw.
        weight: float32. The importance weight.
        mask: bool `[B, T]`. It is false on padding.
    """

    key: tf.Tensor
    probability: tf.Tensor
    table_size: tf.Tensor
    priority: tf.Tensor
    times_sampled: tf.Tensor
    weight: tf.Tensor
    mask: tf.Tensor

    @property
    def ids(self) -> tf.Tensor:
        """The same as `key`, under `TFUniformReplayBuffer`'s name for it."""
        return self.key

    @property
    def probabilities(self) -> tf.Tensor:
        """The same as `probability`, under `TFUniformReplayBuffer`'s name and as float32."""
        return tf.cast(self.probability, tf.float32)


Sample = tuple[types.NestedTensor, SampleInfo]  # The experience and its info.


class Draw(NamedTuple):
    """The fields that a sampler itself reports, in Reverb's order."""

    key: tf.Tensor
    probability: tf.Tensor
    table_size: tf.Tensor
    priority: tf.Tensor
    times_sampled: tf.Tensor


def unweighted(draw: Draw, mask: tf.Tensor) -> SampleInfo:
    """Returns the info of a batch that was not drawn by priority."""
    return SampleInfo(*draw, weight=tf.ones_like(draw.probability, tf.float32), mask=mask)


def weighted(
    draw: Draw,
    mask: tf.Tensor,
    age: tf.Tensor,
    state: PriorityState,
    least_probability: tf.Tensor | None = None,
) -> SampleInfo:
    """Returns the info of a prioritized batch, and has `state` count the batch.

    Args:
        draw: What the sampler reported.
        mask: `[B, T]`, false on padding.
        age: `[B]`, the number of items inserted after each one, or NaN if that is unknown.
        state: Gives the weights, and keeps the diagnostics.
        least_probability: The smallest chance in the buffer, if weights are normalized by that.
    """
    weight = state.importance_weights(draw.probability, draw.table_size, least_probability)
    relative_chance = draw.probability * tf.cast(draw.table_size, tf.float64)
    state.diagnostics.record(draw.priority, relative_chance, weight, age, draw.times_sampled)
    return SampleInfo(*draw, weight, mask)
