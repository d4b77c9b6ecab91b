"""A step as one row of bytes. Reverb and XLA both charge by the column, so we keep one."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from per_tfagents.replay.items.fields import Fields
from per_tfagents.replay.items.frames import Stack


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
    """`[N, ...]` as `[N, bytes]`."""
    width = math.prod(values.shape[1:]) * values.dtype.size
    if values.dtype == tf.bool:
        values = tf.cast(values, tf.uint8)
    elif values.dtype.is_complex:
        values = tf.stack([tf.math.real(values), tf.math.imag(values)], -1)
    return tf.reshape(tf.bitcast(values, tf.uint8), [tf.shape(values)[0], width])


class Packer:
    """Lays the fields end to end, in order and little-endian. Of a stack it keeps one frame."""

    def __init__(self, fields: Fields, stacks: dict[int, Stack]) -> None:
        self._stacks = stacks
        self._shapes = [
            stacks[index].frame_shape if index in stacks else field.shape
            for index, field in enumerate(fields.all)
        ]
        self._dtypes = [field.dtype for field in fields.all]
        self._names = [f"f{index}" for index in range(len(fields.all))]
        self._record = np.dtype(list(zip(self._names, self._dtypes, self._shapes, strict=True)))
        self.width: int = self._record.itemsize
        sizes = [self._record[name].itemsize for name in self._names]
        self._offsets = [0, *np.cumsum(sizes).tolist()]

    def _with_frame(self, leaves: Sequence[np.ndarray], age: int) -> Sequence[np.ndarray]:
        if not self._stacks:
            return leaves
        leaves = list(leaves)
        for index, stack in self._stacks.items():
            leaves[index] = stack.frames(leaves[index], stack.count - age - 1, stack.count - age)
        return leaves

    def pack(self, leaves: Sequence[np.ndarray], count: int, age: int = 0) -> np.ndarray:
        """`count` steps as `[count, width]`, with the frame `age` steps before the newest."""
        leaves = self._with_frame(leaves, age)
        if count == 1 and not self._stacks:
            return np.frombuffer(b"".join([leaf.tobytes() for leaf in leaves]), np.uint8)[None]
        records = np.empty(count, self._record)
        for name, leaf in zip(self._names, leaves, strict=True):
            records[name] = leaf
        return records.view(np.uint8).reshape(count, self.width)

    def views(self, row: np.ndarray) -> list[np.ndarray]:
        """Views of the fields of one row."""
        record = row[: self.width].view(self._record)
        return [record[name][0, ...] for name in self._names]

    def pack_tensors(self, leaves: Sequence[tf.Tensor], age: int = 0) -> tf.Tensor:
        return tf.concat([_to_bytes(leaf) for leaf in self._with_frame(leaves, age)], 1)

    def unpack_tensors(self, rows: tf.Tensor) -> list[tf.Tensor]:
        """`[B, R, width or more]` as a `[B, R, ...]` tensor for each field."""
        leaves = []
        for index, (dtype, shape) in enumerate(zip(self._dtypes, self._shapes, strict=True)):
            data = rows[:, :, self._offsets[index] : self._offsets[index + 1]]
            values = from_bytes(data, tf.as_dtype(dtype))
            leaves.append(tf.reshape(values, [tf.shape(rows)[0], rows.shape[1], *shape]))
        return leaves
