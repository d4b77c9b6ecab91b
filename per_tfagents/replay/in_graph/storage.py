"""Items and steps in two rings of variables. All graph methods compile under XLA.

Steps are rows of bytes, each stored once, and an item lists the rows of its window. Rows and items
are numbered from 0 in the order written, and only a restore makes these serials start again from
an earlier one. An item's key is its serial under a tag that changes at each restore, so a late
update can never match another item.

Each variable has one spare entry at its end, where masked-out writes go.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import tensorflow as tf
from tf_agents.typing import types

from per_tfagents._compat import graphs, trackables
from per_tfagents._util import memory
from per_tfagents.prioritization.schedules import LinearSchedule, Scheduled
from per_tfagents.replay.in_graph.sum_tree import MinTree, SumTree, scatter
from per_tfagents.replay.items.item_format import ItemFormat

_NONE = -1
SERIAL_BITS = 40  # A key's tag has the next 16. Its top byte is left for a mixture.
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


def _ring_array(shape: list[int], dtype: tf.DType, name: str) -> tf.Variable:
    return trackables.Resizable(_empty(shape, dtype), name)


def _replace(array: tf.Variable, value: tf.Tensor) -> None:
    """Assigns a value of any shape."""
    tf.raw_ops.AssignVariableOp(resource=array.handle, value=value)


def _newest(head: tf.Variable, places: tf.Tensor, ring: int) -> tf.Tensor:
    """Returns the last serials below `head` that were written to these places of a ring."""
    return head - 1 - (head - 1 - places) % ring


def _count(flags: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.cast(flags, tf.int64))


def serial_of(keys: tf.Tensor) -> tf.Tensor:
    """Returns int64 keys without their tags."""
    return tf.bitwise.bitwise_and(keys, 2**SERIAL_BITS - 1)


def serials(head: tf.Tensor, write_mask: tf.Tensor) -> tf.Tensor:
    """Numbers the entries under `write_mask` from `head` on."""
    return head + tf.cumsum(tf.cast(write_mask, tf.int64), exclusive=True)


class Storage(tf.Module):
    """Holds `capacity` items and `ring` rows. The attributes with variables are checkpoint keys.

    Attributes:
        row_head: The serial of the next row.
        item_head: The serial of the next item.
        cleared_at: What `item_head` was at the last `clear`.
        episode_steps: Each item's place in its episode, or None without `track_steps`.
    """

    def __init__(
        self,
        item_format: ItemFormat,
        capacity: int,
        ring: int,
        alpha: Scheduled,
        track_min: bool,
        track_steps: bool,
    ) -> None:
        super().__init__(name="storage")
        self.capacity = capacity
        self.first_ring = ring
        self._format = item_format
        self._schedule = alpha if isinstance(alpha, LinearSchedule) else None
        if isinstance(alpha, LinearSchedule):
            self._alpha = graphs.variable(alpha.start, tf.float64, "alpha")
        else:
            self._alpha = float(alpha)
        self._rows = _ring_array([ring + 1, item_format.step_bytes], tf.uint8, "rows")
        # The serial of the item whose oldest row this is, which goes when that is overwritten.
        self._row_owners = _ring_array([ring + 1], tf.int64, "row_owners")
        self._item_rows = _array([capacity + 1, item_format.rows], tf.int32, "item_rows")
        self.keys = _array([capacity + 1], tf.int64, "keys")
        self.priorities = _array([capacity + 1], tf.float64, "priorities")
        self.times_sampled = _array([capacity + 1], tf.int32, "times_sampled")
        self.episode_steps = _array([capacity + 1], tf.int32, "steps") if track_steps else None
        size = item_format.state_bytes
        self._states = _array([capacity + 1, size], tf.uint8, "states") if size else None
        self.row_head = graphs.variable(0, tf.int64, "row_head")
        self.item_head = graphs.variable(0, tf.int64, "item_head")
        self.cleared_at = graphs.variable(0, tf.int64, "cleared_at")
        self.size = graphs.variable(0, tf.int64, "size")
        self.tree = SumTree(capacity)
        self.min_tree = MinTree(capacity) if track_min else None

    @property
    def ring(self) -> tf.Tensor:
        """The number of rows held, as int64. XLA compiles anew for each, and so sees a constant."""
        return tf.raw_ops.VariableShape(input=self._row_owners.handle, out_type=tf.int64)[0] - 1

    def _places(self, row_serials: tf.Tensor, mask: tf.Tensor | bool = True) -> tf.Tensor:
        """Returns the rows' places in the ring, and the spare one where `mask` is false."""
        ring = self.ring
        return tf.cast(tf.where(mask, row_serials % ring, ring), tf.int32)

    def slots(self, serials: tf.Tensor, mask: tf.Tensor | bool = True) -> tf.Tensor:
        """Returns the slots of items, or the spare one if an item is gone or masked out."""
        slots = tf.cast(serials % self.capacity, tf.int32)
        keys = tf.gather(self.keys, slots)
        held = tf.equal(serial_of(keys), serials) & (keys >= 0) & mask
        return tf.where(held, slots, self.capacity)

    def slots_of_keys(self, keys: tf.Tensor, mask: tf.Tensor | bool = True) -> tf.Tensor:
        """Does the same for int64 keys, whose tags must match too."""
        slots = tf.cast(serial_of(keys) % self.capacity, tf.int32)
        held = tf.equal(tf.gather(self.keys, slots), keys) & (keys >= 0) & mask
        return tf.where(held, slots, self.capacity)

    def oldest_serial(self) -> tf.Tensor:
        """Returns a serial below which no item is held."""
        return tf.maximum(self.item_head - self.capacity, self.cleared_at)

    def slots_by_age(self) -> tf.Tensor:
        """Returns the slots of `[capacity]` consecutive serials, oldest first."""
        return self.slots(self.oldest_serial() + tf.range(self.capacity, dtype=tf.int64))

    def oldest_row(self, newest: tf.Tensor | int) -> tf.Tensor:
        """Returns the serial of the oldest row that the `newest` items need, or else the head."""
        needed = (self.keys >= 0) & (serial_of(self.keys.read_value()) >= self.item_head - newest)
        rows = _newest(self.row_head, tf.cast(self._item_rows[:, 0], tf.int64), self.ring)
        return tf.reduce_min(tf.where(needed[:-1], rows[:-1], self.row_head))

    def write_rows(
        self, rows: tf.Tensor, row_serials: tf.Tensor, write_mask: tf.Tensor
    ) -> tf.Tensor:
        """Appends the rows under `write_mask`. Returns the slots evicted, for `write_items`."""
        head = self.row_head + _count(write_mask)
        write_mask &= row_serials >= head - self.ring
        places = self._places(row_serials, write_mask)
        evicted = self.slots(tf.gather(self._row_owners, places), write_mask)
        nobody = tf.fill(tf.shape(places), tf.constant(_NONE, tf.int64))
        scatter(self.keys, evicted, nobody)
        scatter(self.priorities, evicted, tf.zeros_like(evicted, tf.float64))
        scatter(self._rows, places, self._format.without_state(rows))
        self.size.assign_sub(_count(evicted < self.capacity))
        self.row_head.assign(head)
        return evicted

    def write_items(
        self,
        rows: tf.Tensor,
        starts: tf.Tensor,
        serials: tf.Tensor,
        tag: tf.Tensor,
        priorities: tf.Tensor,
        write_mask: tf.Tensor,
        evicted: tf.Tensor,
    ) -> tf.Tensor:
        """Appends the items under `write_mask`, given `[N, R]` row serials. Returns the slots."""
        head = self.item_head + _count(write_mask)
        write_mask &= serials >= head - self.capacity
        slots = tf.where(write_mask, tf.cast(serials % self.capacity, tf.int32), self.capacity)
        held = write_mask & (rows[:, 0] >= self.row_head - self.ring)
        replaced = write_mask & (tf.gather(self.keys, slots) >= 0)
        # This is 0. It makes the writes depend on the reads before them, without which XLA would
        # copy whole arrays to keep them readable.
        zero = tf.minimum(_count(replaced) + _count(evicted < self.capacity), 0)
        slots += tf.cast(zero, tf.int32)
        places = self._places(rows + zero)
        scatter(self.keys, slots, tf.where(held, serials + tag, tf.constant(_NONE, tf.int64)))
        scatter(self.priorities, slots, tf.where(held, priorities, tf.zeros_like(priorities)))
        scatter(self.times_sampled, slots, tf.zeros_like(slots))
        scatter(self._item_rows, slots, places)
        if self.episode_steps is not None:
            scatter(self.episode_steps, slots, tf.cast(starts, tf.int32))
        scatter(self._row_owners, self._places(rows[:, 0] + zero, held), serials)
        self.size.assign_add(_count(held) - _count(replaced))
        self.item_head.assign(head)
        self._refresh(tf.concat([evicted, slots], 0))
        return slots

    def write_states(self, slots: tf.Tensor, rows: tf.Tensor) -> None:
        """Gives items the states in these packed rows, if they have any."""
        if self._states is not None:
            scatter(self._states, slots, rows[:, self._format.state])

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
        rows = tf.gather(self._rows, places)
        if self._states is not None:
            rows = self._format.with_state(rows, tf.gather(self._states, slots))
        return self._format.unpack(rows, stored)

    def read_rows(self, row_serials: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns rows by serial, and whether each has not been overwritten yet."""
        rows = tf.gather(self._rows.read_value(), row_serials % self.ring)
        return rows, row_serials >= self.row_head - self.ring

    def _lay_out_rows(self, old: Storage, slots: tf.Tensor, ring: tf.Tensor) -> None:
        """Gives our slots the rows of these slots of `old`, which may be us, in a new ring."""
        held = slots < old.capacity
        item_rows = _newest(self.row_head, tf.cast(old.rows_of(slots), tf.int64), old.ring)
        places = tf.cast(item_rows % ring, tf.int32)
        owned = tf.where(held, item_rows[:, 0] % ring, ring)[:, None]
        owners = tf.tensor_scatter_nd_update(
            _empty([ring + 1], tf.int64), owned, serial_of(tf.gather(old.keys, slots))
        )
        rows = old.read_rows(_newest(self.row_head, tf.range(ring + 1), ring))[0]
        with tf.control_dependencies([places, owners, rows]):
            self._rows.assign(rows)
            self._row_owners.assign(owners)
            self._item_rows.assign(places)

    def grow(self, ring: tf.Tensor) -> None:
        """Makes the ring longer. XLA cannot compile this."""
        slots = tf.range(self.capacity + 1)
        self._lay_out_rows(self, tf.where(self.keys >= 0, slots, self.capacity), ring)

    def take_from(self, old: Storage, ring: int) -> tf.Tensor:
        """Eagerly takes the newest items that fit, keys and all. Returns each slot's old slot."""
        for name in ("row_head", "item_head", "_alpha"):
            if isinstance(variable := getattr(self, name), tf.Variable):
                variable.assign(getattr(old, name))
        newest = _newest(self.item_head, tf.range(self.capacity, dtype=tf.int64), self.capacity)
        slots = old.slots(newest)
        first_rows = _newest(self.row_head, tf.cast(old.rows_of(slots)[:, 0], tf.int64), old.ring)
        held = (slots < old.capacity) & (first_rows >= self.row_head - ring)
        slots = tf.concat([tf.where(held, slots, old.capacity), [old.capacity]], 0)

        _replace(self._rows, tf.zeros([0], tf.uint8))  # This frees its memory first.
        self._lay_out_rows(old, slots, tf.constant(ring, tf.int64))
        is_item = slots < old.capacity
        self.keys.assign(tf.where(is_item, tf.gather(old.keys, slots), _NONE))
        for name in ("times_sampled", "episode_steps", "_states"):
            if (variable := getattr(self, name)) is not None:
                variable.assign(tf.gather(getattr(old, name), slots))
        self.set_all_priorities(tf.where(is_item, tf.gather(old.priorities, slots), 0))
        self.size.assign(_count(held))
        # A uniform draw tries all serials from here on, so the evicted ones have to be left out.
        self.cleared_at.assign(tf.reduce_min(tf.where(held, newest, self.item_head)))
        return slots

    def _arrays(self) -> list[tf.Variable]:
        return [variable for variable in self.variables if variable.shape.rank]

    def free(self) -> None:
        """Gives up the arrays' memory. Nothing works until they are restored or allocated."""
        for array in self._arrays():
            _replace(array, tf.zeros([0], array.dtype))

    def allocate(self) -> None:
        """Gives the arrays their first shapes again after `free`. `clear` must follow."""
        _replace(self._rows, _empty([self.first_ring + 1, self._format.step_bytes], tf.uint8))
        _replace(self._row_owners, _empty([self.first_ring + 1], tf.int64))
        for array in self._arrays():
            if not isinstance(array, trackables.Resizable):
                _replace(array, _empty(array.shape, array.dtype))

    def clear(self) -> None:
        """Removes all items."""
        self.keys.assign(_empty(self.keys.shape, tf.int64))
        self.set_all_priorities(tf.zeros_like(self.priorities))
        self.cleared_at.assign(self.item_head)
        self.size.assign(0)


def default_ring(item_format: ItemFormat, capacity: int, num_envs: int) -> int:
    """Returns the length with which the ring of steps starts by default.

    Beyond its actions, an episode takes a row for its boundary step and one for each earlier
    frame of its first stack. Small steps get room for the worst case, one-action episodes.
    Large ones get 4%, which is enough if episodes have 25 actions for each frame of the stack.
    The ring grows if they have fewer.
    """
    if not item_format.episodic:
        return capacity * item_format.length
    actions = capacity * item_format.stride
    worst = capacity * (item_format.history + 1)
    share = max(_LEAST_SPARE_SHARE, _SPARE_BYTES_PER_STEP / item_format.step_bytes)
    spare = min(worst, max(math.ceil(share * actions), 32))
    small = item_format.step_bytes <= _SPARE_BYTES_PER_STEP
    return actions + (worst if small else spare) + (num_envs + 64 * small) * item_format.rows


def require_fit(item_format: ItemFormat, capacity: int, rows: int) -> None:
    """Raises `ValueError` if the buffer needs more memory than is available."""
    needed = capacity * (_BYTES_PER_ITEM + 4 * item_format.rows + item_format.state_bytes)
    needed += rows * (item_format.step_bytes + _BYTES_PER_ROW)
    available = memory.available_bytes()
    if needed > available:
        raise ValueError(
            f"capacity={capacity:,} needs {needed / 1e9:,.1f} GB of memory, and "
            f"{available / 1e9:,.1f} GB is available. Lower the capacity, store images as uint8, "
            "or set frame_stack if observations are stacked frames."
        )
    if rows >= 2**31:
        raise ValueError(f"capacity={capacity:,} needs {rows:,} steps; the limit is 2^31 - 1.")
