"""The two ways in which an item's steps sit in a Reverb table."""

from __future__ import annotations

import json
from typing import Any

import numpy as np
import tensorflow as tf

from per_tfagents._util import archive
from per_tfagents.replay.items import packing
from per_tfagents.replay.items.item_format import FIRST, LAST, ItemFormat
from per_tfagents.replay.items.windows import Window
from per_tfagents.replay.reverb_backend import stock

_PACKED_PREFIX = "per_tfagents:"
_PACKED_VERSION = 1
_TRAILER = 9
# Reverb spends several hundred bytes on each chunk, so a small item is cheapest as one chunk.
_MAX_INLINE_BYTES = 1024


class PackedLayout:
    """One uint8 column, `[rows, width + 9]`.

    After its fields, a row has a byte that is 1 on padding, and an int64 that in an item's last
    row is the number of items inserted before it.
    """

    def __init__(self, item_format: ItemFormat) -> None:
        self._format = item_format
        self._width = item_format.packer.width
        self.specs = (tf.TensorSpec([item_format.rows, self._width + _TRAILER], tf.uint8),)
        self.inline = item_format.rows * self._width <= _MAX_INLINE_BYTES or item_format.rows == 1
        self._description = {"layout version": _PACKED_VERSION, **item_format.describe()}

    def signature(self) -> Any:
        """The column's name describes the bytes, so a client can check that it reads them right."""
        return {_PACKED_PREFIX + json.dumps(self._description): self.specs[0]}

    def check(self, signature: Any, where: str) -> None:
        (name,) = signature
        archive.require_same(
            json.loads(name.removeprefix(_PACKED_PREFIX)), self._description, where
        )

    def whole(self, window: Window, birth: int) -> list[np.ndarray]:
        """An item as one cell."""
        parts: list[Any] = [part for row in window.rows for part in (row.data, _REAL)]
        parts += [parts[-2], _PADDING] * (self._format.rows - len(window.rows))
        parts[-1] = parts[-1][:1] + birth.to_bytes(8, "little")
        return [np.frombuffer(b"".join(parts), np.uint8).reshape(self._format.rows, -1)]

    def shared_rows(self, window: Window) -> int:
        """How many leading rows are the same in every item that has them."""
        return len(window.rows)

    def cell(self, row: np.ndarray, shared: bool, birth: int) -> list[np.ndarray]:
        trailer = bytes([not shared]) + birth.to_bytes(8, "little")
        return [np.frombuffer(row.tobytes() + trailer, np.uint8)]

    def decode(self, data: tuple[tf.Tensor, ...]) -> tuple[Any, tf.Tensor]:
        stored = tf.equal(data[0][:, self._format.history :, self._width], 0)
        return self._format.assemble(self._format.packer.unpack_tensors(data[0]), stored)

    def births(self, data: tuple[tf.Tensor, ...]) -> tf.Tensor:
        return tf.cast(packing.from_bytes(data[0][:, -1, -8:], tf.int64)[:, 0], tf.float64)


_REAL = bytes(_TRAILER)
_PADDING = b"\x01" + bytes(_TRAILER - 1)


class ColumnLayout:
    """TF-Agents' own layout, a column for each field.

    Stock code reads it too, so padding is stored as the agent must see it.
    """

    inline = False

    def __init__(self, item_format: ItemFormat) -> None:
        if item_format.history:
            raise ValueError("frame_stack needs the packed layout, in a table that we create.")
        self._format = item_format
        self.specs = tuple(
            tf.TensorSpec([item_format.length, *field.shape], field.dtype)
            for field in item_format.fields.all
        )

    def signature(self) -> Any:
        return tf.nest.pack_sequence_as(self._format.fields.spec, self.specs)

    def check(self, signature: Any, where: str) -> None:
        found = [] if signature is None else tf.nest.flatten(signature)
        if found and len(found) != len(self.specs):
            raise ValueError(
                f"{where} has {len(found)} fields, but the spec has {len(self.specs)}."
            )
        for field, ours, theirs in zip(self._format.fields.all, self.specs, found, strict=False):
            # Stock scripts often declare the signature of a single step.
            shapes_fit = any(map(theirs.shape.is_compatible_with, (ours.shape, field.shape)))
            if ours.dtype != theirs.dtype or not shapes_fit:
                raise ValueError(
                    f"{where} stores field '{field.name}' as {theirs.dtype.name}{theirs.shape}, "
                    f"but the spec and sequence_length need {ours.dtype.name}{ours.shape}."
                )

    def shared_rows(self, window: Window) -> int:
        count = len(window.rows)
        if count == self._format.length:
            return count
        last = self._format.packer.views(window.rows[-1].data)
        terminal = last[self._format.step_type] != LAST and not last[self._format.discount].any()
        return count if terminal else count - 1

    def cell(self, row: np.ndarray, shared: bool, birth: int) -> list[np.ndarray]:
        item_format = self._format
        values = [view.copy() for view in item_format.packer.views(row)]
        if not shared:
            values[item_format.step_type][...] = LAST
            values[item_format.next_step_type][...] = FIRST
            values[item_format.discount][...] = 1 / (item_format.gamma or 1.0)
            for field, value in zip(item_format.fields.all, values, strict=True):
                if field.name.partition(".")[0] == "reward":
                    value[...] = 0
        return values

    def decode(self, data: tuple[tf.Tensor, ...]) -> tuple[Any, tf.Tensor]:
        experience = tf.nest.pack_sequence_as(self._format.fields.spec, data)
        return experience, stock.real_steps(experience, tf.shape(data[0])[:2])

    def births(self, data: tuple[tf.Tensor, ...]) -> tf.Tensor:
        return tf.fill(tf.shape(data[0])[:1], tf.constant(np.nan, tf.float64))


Layout = PackedLayout | ColumnLayout


def is_packed(signature: Any) -> bool:
    names = signature if isinstance(signature, dict) else ()
    return any(str(name).startswith(_PACKED_PREFIX) for name in names)


def of_table(item_format: ItemFormat, signature: Any, where: str) -> Layout:
    """The layout of an existing table, checked against `item_format`."""
    layout: Layout = (
        PackedLayout(item_format) if is_packed(signature) else ColumnLayout(item_format)
    )
    layout.check(signature, where)
    return layout
