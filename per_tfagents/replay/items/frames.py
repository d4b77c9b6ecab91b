"""Stacked observations, split into frames for storage and put together again."""

from __future__ import annotations

import dataclasses
from typing import Any

import tensorflow as tf

from per_tfagents.replay.items.fields import Field, Fields


@dataclasses.dataclass(frozen=True)
class Stack:
    """A field that holds `count` frames side by side along `axis`, the oldest first."""

    field: Field
    count: int
    axis: int

    @property
    def frame_shape(self) -> tuple[int, ...]:
        shape = list(self.field.shape)
        shape[self.axis] //= self.count
        return tuple(shape)

    def frames(self, stacks: Any, start: int, stop: int) -> Any:
        """Frames `start` to `stop` of an array or tensor with any leading axes."""
        width = self.frame_shape[self.axis]
        after = (slice(None),) * (len(self.field.shape) - self.axis - 1)
        return stacks[(..., slice(start * width, stop * width), *after)]

    def rebuild(self, frames: tf.Tensor, last: tf.Tensor) -> tf.Tensor:
        """Stacks `[B, T + count - 1, ...]` frames; steps after `last` `[B]` repeat its stack."""
        steps = frames.shape[1] - self.count + 1
        at = tf.minimum(tf.range(steps)[None], last[:, None])
        parts = [tf.gather(frames, at + offset, batch_dims=1) for offset in range(self.count)]
        return tf.concat(parts, self.axis + 2)


def _axis(shape: tuple[int, ...], count: int) -> int | None:
    """TF-Agents stacks on the last axis and Gymnasium on a new first one."""
    if shape and shape[-1] != count and shape[0] == count:
        return 0
    return len(shape) - 1 if shape and shape[-1] % count == 0 else None


def find_stacks(fields: Fields, count: int) -> dict[int, Stack]:
    """By field index: the observation, or in a nested one each leaf of rank 3 or more."""
    stacks = {}
    for index, field in enumerate(fields.all):
        image = field.name.startswith("observation.") and len(field.shape) >= 3
        axis = _axis(field.shape, count)
        if (field.name == "observation" or image) and axis is not None:
            stacks[index] = Stack(field, count, axis)
    if not stacks:
        shapes = {f.name: f.shape for f in fields.all if f.name.startswith("observation")}
        raise ValueError(
            f"frame_stack={count} needs an observation that is already stacked, with a first axis "
            f"of {count} or a last axis that {count} divides, but the spec has {shapes}."
        )
    return stacks
