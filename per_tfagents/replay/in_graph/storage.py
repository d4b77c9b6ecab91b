"""Items and steps in two rings of variables. All graph methods compile under XLA.

Steps are rows of bytes, each stored once, and an item lists the rows of its window. Rows and items
are numbered from 0 in the order written, and these serials are never reused. An item's key is its
serial, generation * capacity + slot, so a late update cannot match the slot's next item.

Each variable has one spare entry at its end, where masked-out writes go.
"""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from per_tfagents._compat import graphs
from per_tfagents.replay.in_graph.sum_tree import MinTree, SumTree, scatter
from per_tfagents.replay.items.item_format import ItemFormat

_NONE = -1


def _filled(shape: list[int], value: float, dtype: tf.DType, name: str) -> tf.Variable:
    return graphs.variable(tf.fill(shape, tf.constant(value, dtype)), dtype, name)


def _count(flags: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.cast(flags, tf.int64))


def serials(head: tf.Tensor, wanted: tf.Tensor) -> tf.Tensor:
    """Numbers the wanted entries from `head` on."""
    return head + tf.cumsum(tf.cast(wanted, tf.int64), exclusive=True)


class Storage(tf.Module):
    def __init__(
        self, item_format: ItemFormat, capacity: int, ring: int, alpha: float, track_min: bool
    ) -> None:
        super().__init__(name="storage")
        self.capacity = capacity
        self.ring = ring
        self._format = item_format
        self._alpha = float(alpha)
        self._rows = _filled([ring + 1, item_format.packer.width], 0, tf.uint8, "rows")
        # The item whose oldest row this is. If still held, it goes when the row is overwritten.
        self._row_owners = _filled([ring + 1], _NONE, tf.int64, "row_owners")
        self._item_rows = _filled([capacity + 1, item_format.rows], 0, tf.int32, "item_rows")
        self.keys = _filled([capacity + 1], _NONE, tf.int64, "keys")
        self.priorities = _filled([capacity + 1], 0, tf.float64, "priorities")
        self.times_sampled = _filled([capacity + 1], 0, tf.int32, "times_sampled")
        self.row_head = graphs.variable(0, tf.int64, "row_head")
        self.item_head = graphs.variable(0, tf.int64, "item_head")
        self.cleared_at = graphs.variable(0, tf.int64, "cleared_at")
        self.size = graphs.variable(0, tf.int64, "size")
        self.tree = SumTree(capacity)
        self.min_tree = MinTree(capacity) if track_min else None

    def slots(self, keys: tf.Tensor, wanted: tf.Tensor | bool = True) -> tf.Tensor:
        """The slots of int64 keys: the spare one if the item is gone or not wanted."""
        slots = tf.cast(keys % self.capacity, tf.int32)
        held = tf.equal(tf.gather(self.keys, slots), keys) & (keys >= 0) & wanted
        return tf.where(held, slots, self.capacity)

    def oldest_key(self) -> tf.Tensor:
        """No item with an earlier key is held."""
        return tf.maximum(self.item_head - self.capacity, self.cleared_at)

    def keys_by_age(self) -> tuple[tf.Tensor, tf.Tensor]:
        """`[capacity]` consecutive keys, oldest first, and their slots."""
        keys = self.oldest_key() + tf.range(self.capacity, dtype=tf.int64)
        return keys, self.slots(keys)

    def write_rows(self, rows: tf.Tensor, numbers: tf.Tensor, wanted: tf.Tensor) -> tf.Tensor:
        """Appends the wanted rows. Returns the slots evicted, for `write_items`."""
        head = self.row_head + _count(wanted)
        wanted &= numbers >= head - self.ring
        places = tf.where(wanted, tf.cast(numbers % self.ring, tf.int32), self.ring)
        evicted = self.slots(tf.gather(self._row_owners, places), wanted)
        nobody = tf.fill(tf.shape(places), tf.constant(_NONE, tf.int64))
        scatter(self.keys, evicted, nobody)
        scatter(self.priorities, evicted, tf.zeros_like(evicted, tf.float64))
        scatter(self._rows, places, rows)
        self.size.assign_sub(_count(evicted < self.capacity))
        self.row_head.assign(head)
        return evicted

    def write_items(
        self,
        rows: tf.Tensor,
        keys: tf.Tensor,
        priorities: tf.Tensor,
        wanted: tf.Tensor,
        evicted: tf.Tensor,
    ) -> tf.Tensor:
        """Appends the wanted items, whose `rows` are `[N, R]` serials. Returns their slots."""
        head = self.item_head + _count(wanted)
        wanted &= keys >= head - self.capacity
        slots = tf.where(wanted, tf.cast(keys % self.capacity, tf.int32), self.capacity)
        held = wanted & (rows[:, 0] >= self.row_head - self.ring)
        replaced = wanted & (tf.gather(self.keys, slots) >= 0)
        # Always 0. It makes the writes depend on the reads before them, without which XLA would
        # copy whole arrays to keep them readable.
        zero = tf.minimum(_count(replaced) + _count(evicted < self.capacity), 0)
        slots += tf.cast(zero, tf.int32)
        places = tf.cast((rows + zero) % self.ring, tf.int32)
        scatter(self.keys, slots, tf.where(held, keys, tf.constant(_NONE, tf.int64)))
        scatter(self.priorities, slots, tf.where(held, priorities, tf.zeros_like(priorities)))
        scatter(self.times_sampled, slots, tf.zeros_like(slots))
        scatter(self._item_rows, slots, places)
        scatter(self._row_owners, tf.where(held, places[:, 0], self.ring), keys)
        self.size.assign_add(_count(held) - _count(replaced))
        self.item_head.assign(head)
        self._refresh(tf.concat([evicted, slots], 0))
        return slots

    def set_priorities(self, slots: tf.Tensor, priorities: tf.Tensor) -> None:
        scatter(self.priorities, slots, priorities)
        self._refresh(slots)

    def set_all_priorities(self, priorities: tf.Tensor) -> None:
        self.priorities.assign(priorities)
        masses = self._masses(priorities[:-1])
        self.tree.rebuild(masses)
        if self.min_tree is not None:
            self.min_tree.rebuild(self._or_infinity(masses))

    def _refresh(self, slots: tf.Tensor) -> None:
        slots = tf.minimum(slots, self.capacity - 1)  # Refreshing any real slot is harmless.
        masses = self._masses(tf.gather(self.priorities, slots))
        self.tree.update(slots, masses)
        if self.min_tree is not None:
            self.min_tree.update(slots, self._or_infinity(masses))

    def _masses(self, priorities: tf.Tensor) -> tf.Tensor:
        """Stored priorities have a floor, so 0 means that the slot is empty."""
        return tf.where(priorities > 0, priorities**self._alpha, tf.zeros_like(priorities))

    @staticmethod
    def _or_infinity(masses: tf.Tensor) -> tf.Tensor:
        return tf.where(masses > 0, masses, tf.constant(float("inf"), tf.float64))

    def read(self, slots: tf.Tensor) -> tuple[Any, tf.Tensor]:
        """The experience and the mask of the items in `slots`."""
        places = tf.gather(self._item_rows, slots)
        steps = places[:, self._format.history :]
        moved = tf.not_equal(steps[:, 1:], steps[:, :-1])  # Padding repeats the last row.
        stored = tf.pad(moved, [[0, 0], [1, 0]], constant_values=True)
        leaves = self._format.packer.unpack_tensors(tf.gather(self._rows, places))
        return self._format.assemble(leaves, stored)

    def clear(self) -> None:
        self.keys.assign(tf.fill(self.keys.shape, tf.constant(_NONE, tf.int64)))
        self.set_all_priorities(tf.zeros_like(self.priorities))
        self.cleared_at.assign(self.item_head)
        self.size.assign(0)
