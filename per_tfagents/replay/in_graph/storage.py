"""Items and steps in two rings of variables. All graph methods compile under XLA.

Steps are rows of bytes, each stored once, and an item lists the rows of its window. Rows and items
are numbered from 0 in the order written, and these serials are never reused. An item's key is its
serial, generation * capacity + slot, so a late update cannot match the slot's next item.

Each variable has one spare entry at its end, where masked-out writes go.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import tensorflow as tf
from tf_agents.typing import types

from per_tfagents._compat import graphs
from per_tfagents._util import memory
from per_tfagents.prioritization.schedules import LinearSchedule, Scheduled
from per_tfagents.replay.in_graph.sum_tree import MinTree, SumTree, scatter
from per_tfagents.replay.items.item_format import ItemFormat

_NONE = -1
# A new alpha changes every mass in the tree, so a schedule is followed in steps of this size.
_ALPHA_STEP = 1e-3
_SPARE_BYTES_PER_STEP = 280
_LEAST_SPARE_SHARE = 0.04
_BYTES_PER_ITEM = 29  # Its key, priority, draw count and share of the tree.
_BYTES_PER_ROW = 8  # The key of the item that goes when the row is overwritten.


def _empty(shape: Sequence[int], dtype: tf.DType) -> tf.Tensor:
    """Returns an array with nothing in it. The int64 arrays hold keys, where 0 is a real one."""
    return tf.fill(shape, tf.constant(_NONE if dtype == tf.int64 else 0, dtype))


def _array(shape: list[int], dtype: tf.DType, name: str) -> tf.Variable:
    return graphs.variable(_empty(shape, dtype), dtype, name)


def _replace(array: tf.Variable, value: tf.Tensor) -> None:
    """Assigns a value of any shape."""
    tf.raw_ops.AssignVariableOp(resource=array.handle, value=value)


def _newest(head: tf.Variable, places: tf.Tensor, ring: int) -> tf.Tensor:
    """Returns the last serials below `head` that were written to these places of a ring."""
    return head - 1 - (head - 1 - places) % ring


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
        self, item_format: ItemFormat, capacity: int, ring: int, alpha: Scheduled, track_min: bool
    ) -> None:
        super().__init__(name="storage")
        self.capacity = capacity
        self.ring = ring
        self._format = item_format
        self._schedule = alpha if isinstance(alpha, LinearSchedule) else None
        if isinstance(alpha, LinearSchedule):
            self._alpha = graphs.variable(alpha.start, tf.float64, "alpha")
        else:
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
        self._rebuild()

    def follow_alpha(self, batches: tf.Variable) -> None:
        """Brings a scheduled alpha to within 0.001 of its value, and in the end exactly to it."""
        if self._schedule is None:
            return
        wanted = self._schedule(batches)
        step = _ALPHA_STEP * tf.cast(tf.not_equal(wanted, self._schedule.end), tf.float64)

        def change(_: tf.Tensor) -> tuple[bool]:
            self._alpha.assign(wanted)
            self._rebuild()
            return (False,)

        # XLA would copy the tree at every call if this were a branch.
        tf.while_loop(lambda is_due: is_due, change, (tf.abs(wanted - self._alpha) > step,))

    def _rebuild(self) -> None:
        masses = self._masses(self.priorities[:-1])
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

    def rows_of(self, slots: tf.Tensor) -> tf.Tensor:
        """Returns the places in the ring of these items' rows."""
        return tf.gather(self._item_rows, slots)

    def read(self, slots: tf.Tensor) -> tuple[types.NestedTensor, tf.Tensor]:
        """Returns the experience and the mask of the items in `slots`."""
        places = self.rows_of(slots)
        steps = places[:, self._format.history :]
        moved = tf.not_equal(steps[:, 1:], steps[:, :-1])  # Padding repeats the last row.
        stored = tf.pad(moved, [[0, 0], [1, 0]], constant_values=True)
        return self._format.unpack(tf.gather(self._rows, places), stored)

    def read_rows(self, row_serials: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns rows by serial, and whether each has not been overwritten yet."""
        rows = tf.gather(self._rows, row_serials % self.ring)
        return rows, row_serials >= self.row_head - self.ring

    def take_from(self, old: Storage) -> tf.Tensor:
        """Eagerly takes the newest items that fit, keys and all. Returns each slot's old slot."""
        for name in ("row_head", "item_head", "_alpha"):
            if isinstance(variable := getattr(self, name), tf.Variable):
                variable.assign(getattr(old, name))
        keys = _newest(self.item_head, tf.range(self.capacity, dtype=tf.int64), self.capacity)
        slots = old.slots(keys)
        item_rows = _newest(self.row_head, tf.cast(old.rows_of(slots), tf.int64), old.ring)
        held = (slots < old.capacity) & (item_rows[:, 0] >= self.row_head - self.ring)
        slots = tf.concat([tf.where(held, slots, old.capacity), [old.capacity]], 0)

        row_serials = _newest(self.row_head, tf.range(self.ring + 1, dtype=tf.int64), self.ring)
        _replace(self._rows, tf.zeros([0], tf.uint8))  # This frees its memory first.
        _replace(self._rows, old.read_rows(row_serials)[0])
        places = tf.cast(item_rows % self.ring, tf.int32)
        self._item_rows.assign(tf.pad(places, [[0, 1], [0, 0]]))
        self._row_owners.assign(_empty(self._row_owners.shape, tf.int64))
        scatter(self._row_owners, tf.where(held, places[:, 0], self.ring), keys)
        is_item = slots < old.capacity
        self.keys.assign(tf.where(is_item, tf.gather(old.keys, slots), _NONE))
        self.times_sampled.assign(tf.gather(old.times_sampled, slots))
        self.set_all_priorities(tf.where(is_item, tf.gather(old.priorities, slots), 0))
        self.size.assign(_count(held))
        # A uniform draw tries all keys from here on, so the evicted ones have to be left out.
        self.cleared_at.assign(tf.reduce_min(tf.where(held, keys, self.item_head)))
        return slots

    def _arrays(self) -> list[tf.Variable]:
        return [variable for variable in self.variables if variable.shape.rank]

    def free(self) -> None:
        """Gives up the arrays' memory. Nothing works until they are restored or allocated."""
        for array in self._arrays():
            _replace(array, tf.zeros([0], array.dtype))

    def allocate(self) -> None:
        """Gives the arrays their shapes again after `free`. `clear` must follow."""
        for array in self._arrays():
            _replace(array, _empty(array.shape, array.dtype))

    def clear(self) -> None:
        """Removes all items."""
        self.keys.assign(_empty(self.keys.shape, tf.int64))
        self.set_all_priorities(tf.zeros_like(self.priorities))
        self.cleared_at.assign(self.item_head)
        self.size.assign(0)


def default_ring(item_format: ItemFormat, capacity: int, num_envs: int) -> int:
    """Returns the default length of the ring of steps.

    Beyond its actions, an episode takes a row for its boundary step and one for each earlier
    frame of its first stack. Small steps get room for the worst case, one-action episodes.
    Large ones get 4%, which is enough if episodes have 25 actions for each frame of the stack.
    """
    if not item_format.episodic:
        return capacity * item_format.length
    actions = capacity * item_format.stride
    worst = capacity * (item_format.history + 1)
    share = max(_LEAST_SPARE_SHARE, _SPARE_BYTES_PER_STEP / item_format.packer.width)
    spare = min(worst, max(math.ceil(share * actions), 32))
    small = item_format.packer.width <= _SPARE_BYTES_PER_STEP
    return actions + (worst if small else spare) + (num_envs + 64 * small) * item_format.rows


def require_fit(item_format: ItemFormat, capacity: int, rows: int) -> None:
    """Raises `ValueError` if the buffer needs more memory than is available."""
    needed = capacity * (_BYTES_PER_ITEM + 4 * item_format.rows)
    needed += rows * (item_format.packer.width + _BYTES_PER_ROW)
    available = memory.available_bytes()
    if needed > available:
        raise ValueError(
            f"capacity={capacity:,} needs {needed / 1e9:,.1f} GB of memory, and "
            f"{available / 1e9:,.1f} GB is available. Lower the capacity, store images as uint8, "
            "or set frame_stack if observations are stacked frames."
        )
    if rows >= 2**31:
        raise ValueError(f"capacity={capacity:,} needs {rows:,} steps; the limit is 2^31 - 1.")
