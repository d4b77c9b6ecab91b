"""The ways in which an item's steps sit in a Reverb table."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tf_agents.trajectories import Trajectory
from tf_agents.typing import types

from per_tfagents._util import archive, formats
from per_tfagents.replay.items import packing
from per_tfagents.replay.items.item_format import LAST, ItemFormat
from per_tfagents.replay.items.windows import Window
from per_tfagents.replay.reverb import stock

_PACKED_PREFIX = "per_tfagents:"
_VERSION_KEY = "layout version"
_INDEX_BYTES = 8
_INDEX_BITS = 40
_REAL = bytes(1 + _INDEX_BYTES)  # The trailers of a packed row, before the insert index is set.
_PADDING = b"\x01" + bytes(_INDEX_BYTES)
# Reverb spends several hundred bytes on each chunk, so a small item is cheapest as one chunk.
_MAX_INLINE_BYTES = 1024


def label_of(window: Window, insert_index: int) -> int:
    """Returns the number that ends an item in the packed layout."""
    place = window.start + 1
    return (place if place >> 63 - _INDEX_BITS == 0 else 0) << _INDEX_BITS | insert_index


class PackedLayout:
    """Stores an item in one uint8 column, `[rows, width + 9]`.

    After its fields, a row has a byte that is 1 on padding, and an int64. In an item's last row,
    its low 40 bits are the item's insert index: the number of items inserted before it. The
    others are 1 more than the item's place in its episode, or 0 if that is unknown. An item's
    state, if it has one, is in a second column.

    Attributes:
        specs: The spec of each column, for one item.
        inline: Whether an item is sent as one cell, rather than as a cell for each row.
    """

    def __init__(self, item_format: ItemFormat) -> None:
        self._format = item_format
        self._width = item_format.step_bytes
        shapes = [[item_format.rows, self._width + len(_REAL)], [item_format.state_bytes]]
        self.specs = tuple(tf.TensorSpec(shape, tf.uint8) for shape in shapes if all(shape))
        self.inline = item_format.rows * self._width <= _MAX_INLINE_BYTES or item_format.rows == 1

    def signature(self) -> types.NestedTensorSpec:
        """Returns the table's signature. The column's name describes the bytes, for `check`."""
        description = {_VERSION_KEY: formats.PACKED_TABLE.version, **self._format.describe()}
        return dict(
            zip([_PACKED_PREFIX + json.dumps(description), "state"], self.specs, strict=False)
        )

    def check(self, signature: types.NestedTensorSpec, where: str) -> None:
        """Raises `ValueError` if the table with this signature holds other items than ours."""
        description = json.loads(min(signature).removeprefix(_PACKED_PREFIX))
        version = description.pop(_VERSION_KEY)
        description = formats.PACKED_TABLE.migrate_settings(description, version, where)
        archive.require_same(description, self._format.describe(), where)

    def whole(self, window: Window, label: int) -> list[np.ndarray]:
        """Returns an item as one cell."""
        parts: list[Any] = []
        for position, row in enumerate(self._format.padded(window.rows)):
            parts += (
                self._format.without_state(row.data),
                (_REAL, _PADDING)[position >= len(window.rows)],
            )
        parts[-1] = parts[-1][:1] + label.to_bytes(_INDEX_BYTES, "little")
        return [np.frombuffer(b"".join(parts), np.uint8).reshape(self._format.rows, -1)]

    def state(self, window: Window) -> np.ndarray:
        """Returns the cell of an item's state."""
        return window.rows[self._format.history].data[self._format.state]

    def shared_rows(self, window: Window) -> int:
        """Returns how many leading rows are the same in every item that has them."""
        return len(window.rows)

    def cell(self, row: np.ndarray, is_padding: bool, label: int) -> list[np.ndarray]:
        """Returns one row as a cell."""
        trailer = bytes([is_padding]) + label.to_bytes(_INDEX_BYTES, "little")
        return [np.frombuffer(self._format.without_state(row).tobytes() + trailer, np.uint8)]

    def decode(self, data: tuple[tf.Tensor, ...]) -> tuple[types.NestedTensor, tf.Tensor]:
        """Returns the experience and the mask of a batch's columns."""
        stored = tf.equal(data[0][:, self._format.history :, self._width], 0)
        return self._format.unpack(self._format.with_state(*data) if data[1:] else data[0], stored)

    def insert_indices(self, data: tuple[tf.Tensor, ...]) -> tf.Tensor:
        """Returns each item's insert index, as float64."""
        return tf.cast(self._labels(data) % 2**_INDEX_BITS, tf.float64)

    def episode_steps(self, data: tuple[tf.Tensor, ...]) -> tf.Tensor:
        """Returns each item's place in its episode, as float64, or NaN if it was not stored."""
        places = tf.cast(self._labels(data) // 2**_INDEX_BITS, tf.float64)
        return tf.where(places > 0, places - 1, tf.constant(np.nan, tf.float64))

    def _labels(self, data: tuple[tf.Tensor, ...]) -> tf.Tensor:
        return packing.from_bytes(data[0][:, -1, -_INDEX_BYTES:], tf.int64)[:, 0]

    def insert_indices_of_arrays(self, data: Sequence[np.ndarray]) -> np.ndarray:
        """Does what `insert_indices` does, with no graph."""
        indices = np.asarray(data[0])[:, -1, -_INDEX_BYTES:].copy().view("<i8")
        return (indices[:, 0] % 2**_INDEX_BITS).astype(np.float64)


class ColumnLayout:
    """Stores an item as TF-Agents does, with a column for each field.

    Stock code reads it too, so padding is stored as the agent must see it. The members are those of
    `PackedLayout`.
    """

    inline = False

    def __init__(self, item_format: ItemFormat) -> None:
        if item_format.history or item_format.burn_in:
            raise ValueError("frame_stack and burn_in need the packed layout, in a table of ours.")
        if item_format.fields.has_strings:
            raise ValueError("String fields need the packed layout, in a table that we create.")
        self._format = item_format
        self.specs = tuple(
            tf.TensorSpec([item_format.length, *field.shape], field.dtype)
            for field in item_format.fields.all
        )

    def signature(self) -> types.NestedTensorSpec:
        """Returns the table's signature."""
        return tf.nest.pack_sequence_as(self._format.fields.spec, self.specs)

    def check(self, signature: types.NestedTensorSpec, where: str) -> None:
        """Raises `ValueError` if the table has a signature, and that does not fit our spec."""
        found = [] if signature is None else tf.nest.flatten(signature)
        if found and len(found) != (count := len(self._format.fields.all)):
            raise ValueError(f"{where} has {len(found)} fields, but the spec has {count}.")
        for field, ours, theirs in zip(self._format.fields.all, self.specs, found, strict=False):
            # Stock scripts often declare the signature of a single step.
            shapes_fit = any(map(theirs.shape.is_compatible_with, (ours.shape, field.shape)))
            if ours.dtype != theirs.dtype or not shapes_fit:
                raise ValueError(
                    f"{where} stores field '{field.name}' as {theirs.dtype.name}{theirs.shape}, "
                    f"but the spec and sequence_length need {ours.dtype.name}{ours.shape}."
                )

    def shared_rows(self, window: Window) -> int:
        """Returns how many rows are stored as they are. A short window's last may be padding."""
        count = len(window.rows)
        if count == self._format.length:
            return count
        last = self._format.packer.views(window.rows[-1].data)
        terminal = last[self._format.step_type] != LAST and not last[self._format.discount].any()
        return count if terminal else count - 1

    def cell(self, row: np.ndarray, is_padding: bool, label: int) -> list[np.ndarray]:
        """Returns one row as a cell for each field."""
        values = [view.copy() for view in self._format.packer.views(row)]
        if is_padding:
            for index, value in self._format.padding_values().items():
                values[index][...] = value
        return values

    def decode(self, data: tuple[tf.Tensor, ...]) -> tuple[types.NestedTensor, tf.Tensor]:
        """Returns the experience and the mask of a batch's columns."""
        item_format = self._format
        experience = tf.nest.pack_sequence_as(item_format.fields.spec, data)
        mask = stock.real_steps(experience, tf.shape(data[0])[:2])
        if item_format.episodic and item_format.length > 2 and item_format.gamma is not None:
            steps = item_format.fill_padding(data, ~self._our_padding(experience, mask))
            experience = tf.nest.pack_sequence_as(item_format.fields.spec, steps)
        return experience, mask

    @staticmethod
    def _our_padding(experience: Trajectory, mask: tf.Tensor) -> tf.Tensor:
        """Finds the padding that we stored, which may have been for another gamma.

        A stock observer's padding has discount 0, and is left as it is.
        """
        boundary = tf.equal(experience.step_type, LAST)
        inner_axes = list(range(2, experience.discount.shape.rank))
        below_one = tf.reduce_any(experience.discount < 1, inner_axes)
        ours = ~tf.reduce_all(mask, 1) & ~tf.reduce_any(boundary & below_one, 1)
        return boundary & ours[:, None]

    def insert_indices(self, data: tuple[tf.Tensor, ...]) -> tf.Tensor:
        """Returns NaN for each item, since this layout has no place for an insert index."""
        return tf.fill(tf.shape(data[0])[:1], tf.constant(np.nan, tf.float64))

    episode_steps = insert_indices

    def insert_indices_of_arrays(self, data: Sequence[np.ndarray]) -> np.ndarray:
        """Does what `insert_indices` does, with no graph."""
        return np.full(len(data[0]), np.nan)


class EpisodeLayout(ColumnLayout):
    """Reads stock items of any length. A batch is padded with zeros, and ends with the lengths."""

    def __init__(self, item_format: ItemFormat) -> None:
        super().__init__(item_format)
        fields = (tf.TensorSpec([None, *spec.shape[1:]], spec.dtype) for spec in self.specs)
        self.specs = (*fields, tf.TensorSpec([], tf.int32))

    def decode(self, data: tuple[tf.Tensor, ...]) -> tuple[types.NestedTensor, tf.Tensor]:
        """Returns the experience and the mask of a batch's columns."""
        steps, lengths, longest = list(data[:-1]), data[-1], tf.shape(data[0])[1]
        if self._format.episodic:  # A short item's padding starts with its last observation.
            kept = lengths - tf.cast(lengths < longest, tf.int32)
            steps = self._format.fill_padding(steps, tf.sequence_mask(kept, longest))
        mask = tf.sequence_mask(lengths, longest)
        return tf.nest.pack_sequence_as(self._format.fields.spec, steps), mask


Layout = PackedLayout | ColumnLayout


def is_packed(signature: types.NestedTensorSpec) -> bool:
    """Returns whether a table with this signature has the packed layout."""
    names = signature if isinstance(signature, dict) else ()
    return any(str(name).startswith(_PACKED_PREFIX) for name in names)


def of_table(
    item_format: ItemFormat, signature: types.NestedTensorSpec, where: str, episodes: bool
) -> Layout:
    """Returns the layout of an existing table, checked against `item_format`."""
    stock_layout = EpisodeLayout if episodes else ColumnLayout
    layout: Layout = (
        PackedLayout(item_format) if is_packed(signature) else stock_layout(item_format)
    )
    layout.check(signature, where)
    return layout
