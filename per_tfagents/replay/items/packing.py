"""Packs a step into one row of bytes, since Reverb and XLA both take time for each column."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from per_tfagents.replay.items.fields import Fields
from per_tfagents.replay.items.frames import USUAL_AXES, FrameStacks

# A step type is below this. A stored one also has the choice of frame axes, times this, added.
_STEP_TYPES = 4


def from_bytes(data: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Reads the last axis of a uint8 tensor as values of `dtype`."""
    if dtype == tf.bool:
        return tf.not_equal(data, 0)
    if dtype.is_complex:
        parts = from_bytes(data, dtype.real_dtype)
        return tf.complex(parts[..., 0::2], parts[..., 1::2])
    if dtype.size > 1:
        data = tf.reshape(data, [-1, *data.shape[1:-1], data.shape[-1] // dtype.size, dtype.size])
    return tf.bitcast(data, dtype)


def _to_bytes(values: tf.Tensor) -> tf.Tensor:
    """Turns `[N, ...]` values into `[N, bytes]`."""
    width = math.prod(values.shape[1:]) * values.dtype.size
    if values.dtype == tf.bool:
        values = tf.cast(values, tf.uint8)
    elif values.dtype.is_complex:
        values = tf.stack([tf.math.real(values), tf.math.imag(values)], -1)
    return tf.reshape(tf.bitcast(values, tf.uint8), [tf.shape(values)[0], width])


class Packer:
    """Lays the fields end to end, in order and little-endian. Of a stack it keeps one frame.

    Attributes:
        width: The number of bytes in a row.
    """

    def __init__(self, fields: Fields, stacks: FrameStacks) -> None:
        self._fields = fields
        self._stacks = stacks
        self._shapes = [
            stacks.usual[index].frame_shape if index in stacks.usual else field.shape
            for index, field in enumerate(fields.all)
        ]
        self._dtypes = [field.dtype for field in fields.all]
        self._names = [f"f{index}" for index in range(len(fields.all))]
        self._record = np.dtype(list(zip(self._names, self._dtypes, self._shapes, strict=True)))
        self.width: int = self._record.itemsize
        sizes = [self._record[name].itemsize for name in self._names]
        self._offsets = [0, *np.cumsum(sizes).tolist()]

    def columns(self, index: int) -> slice:
        """Returns the bytes of a row that hold field `index`."""
        return slice(self._offsets[index], self._offsets[index + 1])

    def _with_frames(
        self, leaves: Sequence[np.ndarray | tf.Tensor], age: int, axes: int
    ) -> list[np.ndarray | tf.Tensor]:
        parts = list(leaves)
        for index, stack in self._stacks.by_choice[axes].items():
            parts[index] = stack.frame(parts[index], age)
        if axes != USUAL_AXES:
            step_type = self._fields.index("step_type")
            parts[step_type] = parts[step_type] + axes * _STEP_TYPES
        return parts

    def pack(
        self, leaves: Sequence[np.ndarray], count: int, age: int = 0, axes: int = USUAL_AXES
    ) -> np.ndarray:
        """Packs `count` steps as `[count, width]`.

        Args:
            leaves: For each field, `[count, ...]`. One step may also come without that axis.
            count: The number of steps.
            age: Of each stack, the frame this many steps older than the newest is kept.
            axes: The choice of axes along which frames are stacked.
        """
        if count == 1 and not self._stacks.usual:
            return np.frombuffer(b"".join([leaf.tobytes() for leaf in leaves]), np.uint8)[None]
        records = np.empty(count, self._record)
        parts = self._with_frames(leaves, age, axes)
        for name, shape, part in zip(self._names, self._shapes, parts, strict=True):
            records[name] = part if axes == USUAL_AXES else part.reshape(count, *shape)
        return records.view(np.uint8).reshape(count, self.width)

    def views(self, row: np.ndarray) -> list[np.ndarray]:
        """Returns views of the fields of one row."""
        record = row[: self.width].view(self._record)
        return [record[name][0, ...] for name in self._names]

    def pack_tensors(
        self, leaves: Sequence[tf.Tensor], age: int = 0, axes: int = USUAL_AXES
    ) -> tf.Tensor:
        """Does what `pack` does, in a graph."""
        return tf.concat([_to_bytes(part) for part in self._with_frames(leaves, age, axes)], 1)

    def unpack_tensors(self, rows: tf.Tensor) -> tuple[list[tf.Tensor], tf.Tensor]:
        """Unpacks `[B, R, width or more]` rows.

        Returns:
            A `[B, R, ...]` tensor for each field, and each item's choice of frame axes.
        """
        leaves = []
        for index, (dtype, shape) in enumerate(zip(self._dtypes, self._shapes, strict=True)):
            values = from_bytes(rows[:, :, self.columns(index)], tf.as_dtype(dtype))
            leaves.append(tf.reshape(values, [tf.shape(rows)[0], rows.shape[1], *shape]))
        if len(self._stacks.by_choice) == 1:
            return leaves, tf.constant(USUAL_AXES)
        step_type = self._fields.index("step_type")
        axes = leaves[step_type][:, -1] // _STEP_TYPES
        leaves[step_type] %= _STEP_TYPES
        return leaves, axes
