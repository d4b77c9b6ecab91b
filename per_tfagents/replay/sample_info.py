"""What comes with each drawn item."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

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


PLACE = ("age", "episode_step")


class PlacedInfo(collections.namedtuple("PlacedInfo", (*SampleInfo._fields, *PLACE))):  # type: ignore[misc]
    """A `SampleInfo` for a scheme that needs either of two more fields, float64 or else NaN.

    Attributes:
        age: The number of items inserted since this one.
        episode_step: The index in its episode of the item's first action.
    """

    __slots__ = ()
    ids, probabilities = vars(SampleInfo)["ids"], vars(SampleInfo)["probabilities"]


def placed(info: SampleInfo, needs: Collection[str], **known: tf.Tensor) -> Any:
    """Returns `info`, as a `PlacedInfo` if `needs` asks for one."""
    if isinstance(info, PlacedInfo) or not {*PLACE} & {*needs}:
        return info
    unknown = info.probability * math.nan
    return PlacedInfo._make([*info, *(tf.cast(known.get(x, unknown), tf.float64) for x in PLACE)])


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
    episode_step: Callable[[], tf.Tensor],
    state: PriorityState,
    least_probability: tf.Tensor | None = None,
) -> SampleInfo:
    """Returns the info of a prioritized batch, and has `state` count the batch.

    Args:
        draw: What the sampler reported.
        mask: `[B, T]`, false on padding.
        age: `[B]`, the number of items inserted after each one, or NaN if that is unknown.
        episode_step: Gives `[B]` places in the episodes. It is called only if they are needed.
        state: Gives the weights, and keeps the diagnostics.
        least_probability: The smallest chance in the buffer, if weights are normalized by that.
    """
    weight = state.importance_weights(draw.probability, draw.table_size, least_probability)
    relative_chance = draw.probability * tf.cast(draw.table_size, tf.float64)
    state.diagnostics.record(draw.priority, relative_chance, weight, age, draw.times_sampled)
    steps = {"episode_step": episode_step()} if "episode_step" in state.needs else {}
    info: SampleInfo = placed(SampleInfo(*draw, weight, mask), state.needs, age=age, **steps)
    return info
