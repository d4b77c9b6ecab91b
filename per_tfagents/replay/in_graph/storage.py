"""Items and steps in two rings of variables. All graph methods compile under XLA.

Steps are rows of bytes, each stored once, and an item lists the rows of its window. Rows and items
are numbered from 0 in the order written, and these serials are never reused. An item's key is its
serial, generation * capacity + slot, so a late update cannot match the slot's next item.

Each variable has one spare entry at its end, where masked-out writes go.
"""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf
from tf_agents.typing import types

from per_tfagents._compat import graphs
from per_tfagents.replay.in_graph.sum_tree import MinTree, SumTree, scatter
from per_tfagents.replay.items.item_format import ItemFormat

_NONE = -1


def _empty(shape: Sequence[int], dtype: tf.DType) -> tf.Tensor:
    """Returns an array with nothing in it. The int64 arrays hold keys, where 0 is a real one."""
    return tf.fill(shape, tf.constant(_NONE if dtype == tf.int64 else 0, dtype))


def _array(shape: list[int], dtype: tf.DType, name: str) -> tf.Variable:
    return graphs.variable(_empty(shape, dtype), dtype, name)


def _count(flags: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.cast(flags, tf.int64))


def serials(head: tf.Tensor, write_mask: tf.Tensor) -> tf.Tensor:
    """Numbers the entries under `write_mask` from `head` on."""
    return head + tf.cumsum(tf.cast(write_mask, tf.int64), exclusive=True)


class Storage(tf.Module):
    """Holds `capacity` items and `ring` rows. The attributes with variables are checkpoint keys.

    Attributes:
        row_head: The serial of the next row.
        item_head: The key of the next item.
        cleared_at: What `item_head` was at the last `clear`.
    """

    def __init__(
        self, item_format: ItemFormat, capacity: int, ring: int, alpha: float, track_min: bool
    ) -> None:
        super().__init__(name="storage")
        self.capacity = capacity
        self.ring = ring
        self._format = item_format
        self._alpha = float(alpha)
        self._rows = _array([ring + 1, item_format.packer.width], tf.uint8, "rows")
        # The item whose oldest row this is. If still held, it goes when the row is overwritten.
        self._row_owners = _array([ring + 1], tf.int64, "row_owners")
        self._item_rows = _array([capacity + 1, item_format.rows], tf.int32, "item_rows")
        self.keys = _array([capacity + 1], tf.int64, "keys")
        self.priorities = _array([capacity + 1], tf.float64, "priorities")
        self.times_sampled = _array([capacity + 1], tf.int32, "times_sampled")
        self.row_head = graphs.variable(0, tf.int64, "row_head")
        self.item_head = graphs.variable(0, tf.int64, "item_head")
        self.cleared_at = graphs.variable(0, tf.int64, "cleared_at")
        self.size = graphs.variable(0, tf.int64, "size")
        self.tree = SumTree(capacity)
        self.min_tree = MinTree(capacity) if track_min else None

    def slots(self, keys: tf.Tensor, mask: tf.Tensor | bool = True) -> tf.Tensor:
        """Returns the slots of int64 keys, or the spare one if an item is gone or masked out."""
        slots = tf.cast(keys % self.capacity, tf.int32)
        held = tf.equal(tf.gather(self.keys, slots), keys) & (keys >= 0) & mask
        return tf.where(held, slots, self.capacity)

    def oldest_key(self) -> tf.Tensor:
        """Returns a key below which no item is held."""
        return tf.maximum(self.item_head - self.capacity, self.cleared_at)

    def keys_by_age(self) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns `[capacity]` consecutive keys, oldest first, and their slots."""
        keys = self.oldest_key() + tf.range(self.capacity, dtype=tf.int64)
        return keys, self.slots(keys)

    def write_rows(
        self, rows: tf.Tensor, row_serials: tf.Tensor, write_mask: tf.Tensor
    ) -> tf.Tensor:
        """Appends the rows under `write_mask`. Returns the slots evicted, for `write_items`."""
        head = self.row_head + _count(write_mask)
        write_mask &= row_serials >= head - self.ring
        places = tf.where(write_mask, tf.cast(row_serials % self.ring, tf.int32), self.ring)
        evicted = self.slots(tf.gather(self._row_owners, places), write_mask)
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
        write_mask: tf.Tensor,
        evicted: tf.Tensor,
    ) -> tf.Tensor:
        """Appends the items under `write_mask`, given `[N, R]` row serials. Returns the slots."""
        head = self.item_head + _count(write_mask)
        write_mask &= keys >= head - self.capacity
        slots = tf.where(write_mask, tf.cast(keys % self.capacity, tf.int32), self.capacity)
        held = write_mask & (rows[:, 0] >= self.row_head - self.ring)
        replaced = write_mask & (tf.gather(self.keys, slots) >= 0)
        # This is 0. It makes the writes depend on the reads before them, without which XLA would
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
        """Sets the priorities of some slots."""
        scatter(self.priorities, slots, priorities)
        self._refresh(slots)

    def set_all_priorities(self, priorities: tf.Tensor) -> None:
        """Sets the priorities of all slots, the spare one included."""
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
        """Returns p^alpha. Stored priorities have a floor, so 0 means an empty slot."""
        return tf.where(priorities > 0, priorities**self._alpha, tf.zeros_like(priorities))

    @staticmethod
    def _or_infinity(masses: tf.Tensor) -> tf.Tensor:
        return tf.where(masses > 0, masses, tf.constant(float("inf"), tf.float64))

    def read(self, slots: tf.Tensor) -> tuple[types.NestedTensor, tf.Tensor]:
        """Returns the experience and the mask of the items in `slots`."""
        places = tf.gather(self._item_rows, slots)
        steps = places[:, self._format.history :]
        moved = tf.not_equal(steps[:, 1:], steps[:, :-1])  # Padding repeats the last row.
        stored = tf.pad(moved, [[0, 0], [1, 0]], constant_values=True)
        return self._format.unpack(tf.gather(self._rows, places), stored)

    def read_rows(self, row_serials: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns rows by serial, and whether each has not been overwritten yet."""
        rows = tf.gather(self._rows, row_serials % self.ring)
        return rows, row_serials >= self.row_head - self.ring

    def _arrays(self) -> list[tf.Variable]:
        return [variable for variable in self.variables if variable.shape.rank]

    def free(self) -> None:
        """Gives up the arrays' memory. Nothing works until they are restored or allocated."""
        for array in self._arrays():
            tf.raw_ops.AssignVariableOp(resource=array.handle, value=tf.zeros([0], array.dtype))

    def allocate(self) -> None:
        """Gives the arrays their shapes again after `free`. `clear` must follow."""
        for array in self._arrays():
            tf.raw_ops.AssignVariableOp(
                resource=array.handle, value=_empty(array.shape, array.dtype)
            )

    def clear(self) -> None:
        """Removes all items."""
        self.keys.assign(_empty(self.keys.shape, tf.int64))
        self.set_all_priorities(tf.zeros_like(self.priorities))
        self.cleared_at.assign(self.item_head)
        self.size.assign(0)
