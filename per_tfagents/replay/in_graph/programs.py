"""The in-graph buffer's operations, each of which a `Runner` makes into one XLA program.

XLA locks a program's variables while it runs, so a prefetching dataset never sees half a write.
"""

from __future__ import annotations

import functools

import numpy as np
import tensorflow as tf

from per_tfagents._compat import graphs
from per_tfagents.prioritization.ranks import SlotRanks, for_slots
from per_tfagents.prioritization.state import PriorityState, Signals
from per_tfagents.replay import sample_info, saving, updates
from per_tfagents.replay.draws import Axes
from per_tfagents.replay.in_graph.sampler import Sampler
from per_tfagents.replay.in_graph.storage import SERIAL_BITS, Storage, serial_of, serials
from per_tfagents.replay.in_graph.windower import BatchedWindower, Windows
from per_tfagents.replay.items.item_format import ItemFormat
from per_tfagents.replay.sample_info import Sample

_EMPTY = "Cannot sample: the replay buffer is empty (it holds 0 items). Collect some steps first."


def padded_length(length: tf.Tensor, least: int) -> tf.Tensor:
    """Rounds `length` up to `least` times a power of 2, since XLA compiles once for each length."""
    choices = tf.constant([least << shift for shift in range(32 - least.bit_length())])
    return tf.gather(choices, tf.searchsorted(choices, [length])[0])


def pad_first_axis(tensors: list[tf.Tensor], least: int) -> list[tf.Tensor]:
    """Pads tensors of one length to `padded_length`, unless they are part of a larger program."""
    if graphs.in_xla():
        return tensors
    length = tf.shape(tensors[0])[0]
    extra = padded_length(length, least) - length
    return [tf.pad(x, [[0, extra]] + [[0, 0]] * (x.shape.rank - 1)) for x in tensors]


class Programs:
    """The buffer's whole state, and the writes, draws and updates on it."""

    def __init__(
        self,
        item_format: ItemFormat,
        storage: Storage,
        sampler: Sampler,
        state: PriorityState,
        num_envs: int,
    ) -> None:
        self.item_format = item_format
        self.storage = storage
        self.sampler = sampler
        self.state = state
        self.num_envs = num_envs
        self.windower = BatchedWindower(item_format, num_envs) if item_format.episodic else None
        self.ranks = for_slots(state.scheme, storage.capacity)
        self._key_tag = graphs.variable(0, tf.int64, "key_tag")  # It is in no save.

    def variables(self, storage: Storage, ranks: SlotRanks | None) -> tf.Module:
        """Returns a module of these two and our other variables, under their stored names."""
        return saving.group(
            storage=storage,
            sampler=self.sampler,
            priority_state=self.state,
            windower=self.windower,
            ranks=ranks,
        )

    def saved_variables(self) -> tuple[tf.Variable, ...]:
        """Returns all that a save holds, always in the same order."""
        with tf.init_scope():
            return self.variables(self.storage, self.ranks).variables

    def read_variables(self) -> list[tf.Tensor]:
        """Returns the values of `saved_variables`."""
        return [variable.read_value() for variable in self.saved_variables()]

    def change_key_tag(self) -> None:
        """Eagerly gives the items that follow a tag that no key handed out so far has."""
        largest = max(int(self._key_tag), int(tf.reduce_max(self.storage.keys))) >> SERIAL_BITS
        self._key_tag.assign((largest + 1) % 2**16 << SERIAL_BITS)

    def oldest_row(self, newest: tf.Tensor) -> tf.Tensor:
        """Does what the storage's method does."""
        return self.storage.oldest_row(newest)

    def grow(self, ring: int) -> None:
        """Makes the ring longer, outside XLA. No paused episode may take its new rows for old."""
        if self.windower is not None:
            self.windower.forget(before=self.storage.row_head - self.storage.first_ring // 2)
        self.storage.grow(tf.constant(ring, tf.int64))

    def update_write_and_draw(
        self, *tensors: tf.Tensor, split: int, raw: bool, size: int, uniform: bool, axes: Axes
    ) -> Sample:
        """Does a loop's round. The first `split` tensors are `update`'s, and the rest a chunk."""
        self.update(*tensors[:split], raw=raw)
        if tensors[split:]:
            # This is 0. It makes the writes depend on the update's reads, without which XLA would
            # copy whole arrays to keep them readable.
            trees = filter(None, [self.storage.tree, self.storage.min_tree])
            zero = tf.cast(tf.add_n([tree.root() for tree in trees]) < 0, tf.int64)
            rows, numbers, priorities = tensors[split:]
            self.add_chunk(rows, numbers + zero, priorities)
        return self.draw(size, uniform, axes)

    # Writing. A priority that is None or NaN stands for the insert priority.

    def _insert(
        self, windows: Windows, order: tf.Tensor, priorities: tf.Tensor | None, evicted: tf.Tensor
    ) -> tf.Tensor:
        values = self.state.insert_priority * tf.ones_like(order, tf.float64)
        if priorities is not None:
            values = tf.where(tf.math.is_nan(priorities), values, priorities)
        slots = self.storage.write_items(
            windows.rows,
            windows.starts,
            self.storage.item_head + order,
            self._key_tag,
            values,
            windows.write_mask,
            evicted,
        )
        if self.ranks is not None:
            self.ranks.forget(slots)
        return slots

    def add_chunk(self, rows: tf.Tensor, numbers: tf.Tensor, priorities: tf.Tensor) -> tf.Tensor:
        """Writes windows that were made in Python, and returns the serial of the first new row.

        Args:
            rows: `[M, width]`, the real ones first. Row i's place for a state has item i's.
            numbers: The serial that was expected for the first of `rows`, how many are real, and
                then for each of M items its place in its episode and the serials of its rows.
                Unused items come last, and are all -1.
            priorities: `[M]`.
        """
        expected, count = numbers[0], numbers[1]
        listed = tf.reshape(numbers[2:], [rows.shape[0], -1])
        starts, items = listed[:, 0], listed[:, 1:]
        head = self.storage.row_head.read_value()
        order = tf.range(rows.shape[0], dtype=tf.int64)
        evicted = self.storage.write_rows(rows, head + order, order < count)
        row_serials = tf.where(items < expected, items, items - expected + head)
        windows = Windows(row_serials, starts, items[:, 0] >= 0)
        self.storage.write_states(self._insert(windows, order, priorities, evicted), rows)
        return head

    def add_items(self, rows: tf.Tensor, priorities: tf.Tensor, count: tf.Tensor) -> None:
        """Writes the first `count` of `[N, T, width]` rows as independent items."""
        length = rows.shape[1]
        order = tf.range(tf.shape(rows, tf.int64)[0])
        write_mask = order < count
        row_serials = self.storage.row_head + order[:, None] * length + np.arange(length)
        evicted = self.storage.write_rows(
            tf.reshape(rows, [-1, rows.shape[2]]),
            tf.reshape(row_serials, [-1]),
            tf.reshape(tf.tile(write_mask[:, None], [1, length]), [-1]),
        )
        if self.item_format.may_have_padding:  # Padding repeats an item's last real row.
            lasts = row_serials[:, 0] + self.item_format.real_lengths(rows) - 1
            row_serials = tf.minimum(row_serials, lasts[:, None])
        windows = Windows(row_serials, 0 * order, write_mask)
        self.storage.write_states(self._insert(windows, order, priorities, evicted), rows[:, 0])

    def stacks_follow(self, *leaves: tf.Tensor) -> tf.Tensor:
        """Returns whether every environment's frame stack follows from its last one."""
        assert self.windower is not None
        return ~tf.reduce_any(self.windower.broken_stacks([*leaves], self.storage))

    def add_steps(self, *leaves: tf.Tensor) -> None:
        """Takes one step of each environment, and writes the windows that they finish."""
        assert self.windower is not None
        rows, windows, dropped = self.windower.push([*leaves], self.storage)
        self._insert_windows(windows, dropped, self.storage.write_rows(*rows))

    def end_episodes(self) -> None:
        """Ends the episodes that `add_steps` has open, and writes their waiting windows."""
        assert self.windower is not None
        windows, dropped = self.windower.end_episodes(tf.ones(self.windower.num_envs, tf.bool))
        self._insert_windows(windows, dropped, tf.zeros([0], tf.int32))

    def _insert_windows(self, windows: Windows, dropped: tf.Tensor, evicted: tf.Tensor) -> None:
        self._insert(windows, serials(0, windows.write_mask), None, evicted)
        self.state.dropped_actions.assign_add(dropped)

    # Reading.

    def require_items(self) -> list[tf.Operation]:
        """Raises `ValueError` if the buffer is empty. In a graph, it returns the assertion."""
        size = graphs.read(self.storage.size) if tf.executing_eagerly() else self.storage.size
        return graphs.require(size > 0, _EMPTY)

    def _describe(self, slots: tf.Tensor, probability: tf.Tensor) -> sample_info.Draw:
        storage = self.storage
        return sample_info.Draw(
            key=tf.bitcast(tf.gather(storage.keys, slots), tf.uint64),
            probability=probability,
            table_size=storage.size * tf.ones_like(slots, tf.int64),
            priority=tf.gather(storage.priorities, slots),
            times_sampled=tf.gather(storage.times_sampled, slots),
        )

    def draw(self, size: int, uniform: bool, axes: Axes) -> Sample:
        """Draws a batch, by priority or uniformly."""
        if uniform:
            return axes.shape(*self._read(self.sampler.uniform(self.storage, size)))
        return axes.shape(*self._draw_by_priority(size))

    def _draw_by_priority(self, batch_size: int) -> Sample:
        storage = self.storage
        storage.follow_alpha(self.state.batches)
        slots = self.sampler.prioritized(storage, batch_size)
        storage.times_sampled.scatter_nd_add(slots[:, None], tf.ones_like(slots))
        total = storage.tree.root()
        draw = self._describe(slots, storage.tree.get(slots) / total)
        # This is always true. It makes a later update, which needs the key, depend on these two
        # reads. XLA would otherwise copy both arrays to keep them readable.
        held = (draw.priority > 0) & (draw.probability > 0)
        draw = draw._replace(key=tf.where(held, draw.key, tf.bitwise.invert(draw.key)))
        experience, mask = storage.read(slots)
        age = storage.item_head - 1 - serial_of(tf.bitcast(draw.key, tf.int64))
        least = None if storage.min_tree is None else storage.min_tree.root() / total
        steps = functools.partial(tf.gather, storage.episode_steps, slots)
        return experience, sample_info.weighted(draw, mask, age, steps, self.state, least)

    def read(self, keys: tf.Tensor) -> tuple[Sample, tf.Tensor]:
        """Returns the items with these keys, and whether each is still held."""
        slots = self.storage.slots_of_keys(keys)
        return self._read(slots), slots < self.storage.capacity

    def _read(self, slots: tf.Tensor) -> Sample:
        chance = tf.ones_like(slots, tf.float64) / tf.cast(self.storage.size, tf.float64)
        experience, mask = self.storage.read(slots)
        return experience, sample_info.unweighted(self._describe(slots, chance), mask)

    def keys_by_age(self) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns `[capacity]` keys, oldest first, and whether each is held."""
        slots = self.storage.slots_by_age()
        return tf.gather(self.storage.keys, slots), slots < self.storage.capacity

    # Priorities.

    def _apply_scheme(
        self, slots: tf.Tensor, scores: tf.Tensor, signals: Signals
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the slots for which the scheme gives a usable priority, and the priorities."""
        priorities, usable = self.state.apply_scheme(scores, slots < self.storage.capacity, signals)
        return tf.where(usable, slots, self.storage.capacity), priorities

    def update(self, *arguments: tf.Tensor, raw: bool) -> None:
        """Does what `update_items` does, with the arguments as a user gives them."""
        self.update_items(*updates.by_item(*arguments, raw=raw, eta=self.state.eta), raw=raw)

    def flat_signals(self, signals: Signals) -> list[tf.Tensor]:
        """Returns those that the scheme needs, as `update_items` takes them."""
        return list(tf.nest.flatten({name: signals[name] for name in self.state.needs}))

    def update_items(
        self, keys: tf.Tensor, values: tf.Tensor, mask: tf.Tensor, *signals: tf.Tensor, raw: bool
    ) -> None:
        """Gives items `raw` priorities, or else the scheme's priorities for absolute errors."""
        usable = self.state.usable_mask(values, mask)
        slots = self.storage.slots_of_keys(tf.bitcast(keys, tf.int64), usable)
        if not raw:
            spec = self.item_format.fields.spec
            layout = {name: spec if name == "experience" else 0 for name in self.state.needs}
            named = tf.nest.pack_sequence_as(layout, signals)
            scores = values if self.ranks is None else self.ranks.rank(slots, values)
            slots, values = self._apply_scheme(slots, scores, named)
        priorities = self.state.clip_and_track_max(values, slots < self.storage.capacity)
        self.storage.set_priorities(slots, priorities)

    def sort_is_due(self, after_updates: int = 0) -> bool | tf.Tensor:
        """Returns whether it is time for `rerank`, or will be after more updates."""
        return self.ranks is not None and self.ranks.is_due(after_updates)

    def rerank(self) -> None:
        """Sorts all items by their errors, and gives each the priority of its rank."""
        assert self.ranks is not None
        slots, priorities = self._apply_scheme(*self.ranks.sort(self.storage.slots_by_age()), {})
        self.storage.set_all_priorities(
            tf.tensor_scatter_nd_update(
                self.storage.priorities, slots[:, None], self.state.clip(priorities)
            )
        )
