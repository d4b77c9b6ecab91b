"""Gathers the windows that come from Python, so that one call can write them all."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from per_tfagents._compat import graphs
from per_tfagents.replay.items.item_format import ItemFormat
from per_tfagents.replay.items.windows import Row, Window

SMALLEST_CALL = 8
_MOST_ROWS = 512
_MAX_CALL_BYTES = 1 << 22


def call_size(count: int) -> int:
    """Rounds up to one of a few sizes, since XLA compiles once for each."""
    size = SMALLEST_CALL
    while size < count:
        size *= 8
    return size


def largest_call(entry_bytes: int) -> int:
    """Returns the most rows or items, of that size each, that one call should carry."""
    return call_size(min(_MAX_CALL_BYTES // max(entry_bytes, 1), 4096) // 8 + 1)


class Chunk:
    """Items, and those of their rows that the ring does not hold yet.

    A row learns its serial only once its chunk has been written. So if a chunk is lost to an error,
    later items that need its rows bring them again.

    Args:
        item_format: The shape of the items.
        ring: The number of rows that the buffer holds.
        head: The serial that the buffer would give to its next row.
    """

    def __init__(self, item_format: ItemFormat, ring: int, head: int) -> None:
        self._format = item_format
        self._head = head
        # A stream that has paused for longer stores its rows again, before they are overwritten.
        self._oldest_reused = min(ring // 2, ring - item_format.rows)
        most = min(largest_call(item_format.packer.width), _MOST_ROWS)
        self._limit = max(most, call_size(item_format.rows)) - item_format.rows
        self._data: list[np.ndarray] = []
        self._serials: dict[Row, int] = {}
        self._items: list[tuple[list[int], float]] = []

    def __len__(self) -> int:
        """Returns the number of items."""
        return len(self._items)

    def add(self, window: Window, priority: float) -> bool:
        """Adds an item, and returns whether there is room for another.

        The serials of an item's rows rise, since the item goes when its first row is overwritten.
        """
        data, serials = self._data, []
        least = max(self._head + len(data) - self._oldest_reused, 0)
        for row in window.rows:
            serial = self._serials.get(row, row.serial)
            if serial < least:
                data.append(row.data)
                serial = self._serials[row] = self._head + len(data) - 1
            serials.append(least := serial)
        self._items.append((self._format.padded(serials), priority))
        return max(len(data), len(self._items)) <= self._limit

    def tensors(self) -> list[tf.Tensor]:
        """Returns the arguments of `Programs.add_chunk`."""
        size = call_size(max(len(self._data), len(self)))
        rows = np.zeros((size, self._format.packer.width), np.uint8)
        if self._data:
            rows[: len(self._data)] = self._data
        numbers = [self._head, len(self._data)]
        for serials, _ in self._items:
            numbers += serials
        numbers += [-1] * (size - len(self)) * self._format.rows
        priorities = [priority for _, priority in self._items] + [0.0] * (size - len(self))
        return [*map(graphs.tensor, (rows, np.array(numbers, np.int64), np.array(priorities)))]

    def written_at(self, head: int) -> int:
        """Gives the rows their serials, and returns the next. A graph may have moved the head."""
        for row, serial in self._serials.items():
            row.serial = serial - self._head + head
        return head + len(self._data)
