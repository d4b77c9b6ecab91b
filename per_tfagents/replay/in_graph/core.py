"""The in-graph buffer's operations, each one XLA program.

XLA locks a program's variables while it runs, so a prefetching dataset never sees half a write.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from per_tfagents.prioritization import schemes
from per_tfagents.replay import sample_info
from per_tfagents.replay.in_graph.lanes import Lanes, Windows
from per_tfagents.replay.in_graph.ranks import Ranks
from per_tfagents.replay.in_graph.sampler import Sampler
from per_tfagents.replay.in_graph.storage import Storage, serials
from per_tfagents.replay.items.item_format import ItemFormat
from per_tfagents.replay.ledger import Ledger

_xla = tf.function(jit_compile=True, autograph=False)


class Core(tf.Module):
    def __init__(
        self,
        item_format: ItemFormat,
        storage: Storage,
        sampler: Sampler,
        ledger: Ledger,
        lanes: int,
    ) -> None:
        super().__init__(name="core")
        self._format = item_format
        self.storage = storage
        self.sampler = sampler
        self.ledger = ledger
        self.lanes = Lanes(item_format, lanes) if item_format.episodic else None
        ranked = isinstance(ledger.scheme, schemes.RankBased)
        self.ranks = Ranks(storage.capacity) if ranked else None

    # Writing.

    def _insert(
        self, windows: Windows, keys: tf.Tensor, priorities: tf.Tensor | None, evicted: tf.Tensor
    ) -> None:
        """A priority that is None or NaN stands for the insert priority."""
        default = self.ledger.insert_priority * tf.ones_like(keys, tf.float64)
        if priorities is not None:
            default = tf.where(tf.math.is_nan(priorities), default, priorities)
        slots = self.storage.write_items(windows.rows, keys, default, windows.wanted, evicted)
        if self.ranks is not None:
            self.ranks.forget(slots)

    @_xla
    def commit(self, rows: tf.Tensor, items: tf.Tensor, priorities: tf.Tensor) -> tf.Tensor:
        """Writes what a Python sink has staged, and returns the serial of its first row.

        Args:
          rows: `[M, width]`; those that an item uses come first.
          items: `[M, R]`. An entry is a stored row's serial plus 1, or -1 - i for `rows[i]`.
            Unused items come last and are all 0.
          priorities: `[M]`
        """
        base = self.storage.row_head.read_value()
        order = tf.range(rows.shape[0], dtype=tf.int64)
        evicted = self.storage.write_rows(rows, base + order, order < -tf.reduce_min(items))
        windows = Windows(
            tf.where(items < 0, base - 1 - items, items - 1), tf.not_equal(items[:, 0], 0)
        )
        self._insert(windows, self.storage.item_head + order, priorities, evicted)
        return base

    @_xla
    def add_items(self, rows: tf.Tensor, priorities: tf.Tensor | None, count: tf.Tensor) -> None:
        """Writes the first `count` of `[N, T, width]` rows as independent items."""
        length = self._format.length
        order = tf.range(tf.shape(rows, tf.int64)[0])
        wanted = order < count
        if priorities is not None:
            usable = wanted & tf.math.is_finite(priorities)
            priorities = tf.where(usable, self.ledger.bound(priorities), np.nan)
        numbers = self.storage.row_head + order[:, None] * length + np.arange(length)
        evicted = self.storage.write_rows(
            tf.reshape(rows, [-1, rows.shape[2]]),
            tf.reshape(numbers, [-1]),
            tf.reshape(tf.tile(wanted[:, None], [1, length]), [-1]),
        )
        self._insert(Windows(numbers, wanted), self.storage.item_head + order, priorities, evicted)
        if priorities is not None:
            largest = tf.reduce_max(tf.where(usable, priorities, tf.zeros_like(priorities)))
            self.ledger.insert_priority.assign(tf.maximum(self.ledger.insert_priority, largest))

    @_xla
    def add_steps(self, leaves: list[tf.Tensor]) -> None:
        assert self.lanes is not None
        rows, windows, dropped = self.lanes.push(leaves, self.storage.row_head.read_value())
        self._insert_windows(windows, dropped, self.storage.write_rows(*rows))

    @_xla
    def interrupt_lanes(self) -> None:
        assert self.lanes is not None
        windows, dropped = self.lanes.interrupt(tf.ones(self.lanes.count, tf.bool))
        self._insert_windows(windows, dropped, tf.zeros([0], tf.int32))

    def _insert_windows(self, windows: Windows, dropped: tf.Tensor, evicted: tf.Tensor) -> None:
        self._insert(windows, serials(self.storage.item_head, windows.wanted), None, evicted)
        self.ledger.dropped_actions.assign_add(dropped)

    # Reading.

    def _describe(self, slots: tf.Tensor, probability: tf.Tensor) -> sample_info.Draw:
        storage = self.storage
        return sample_info.Draw(
            key=tf.bitcast(tf.gather(storage.keys, slots), tf.uint64),
            probability=probability,
            table_size=storage.size * tf.ones_like(slots, tf.int64),
            priority=tf.gather(storage.priorities, slots),
            times_sampled=tf.gather(storage.times_sampled, slots),
        )

    @_xla
    def draw(self, batch_size: int) -> tuple[Any, sample_info.SampleInfo]:
        storage = self.storage
        slots = self.sampler.prioritized(storage, batch_size)
        storage.times_sampled.scatter_nd_add(slots[:, None], tf.ones_like(slots))
        total = storage.tree.root()
        draw = self._describe(slots, storage.tree.get(slots) / total)
        # Always true. It makes a later update, which needs the key, depend on these two reads;
        # XLA would otherwise copy both arrays to keep them readable.
        held = (draw.priority > 0) & (draw.probability > 0)
        draw = draw._replace(key=tf.where(held, draw.key, tf.bitwise.invert(draw.key)))
        experience, mask = storage.read(slots)
        age = storage.item_head - 1 - tf.bitcast(draw.key, tf.int64)
        least = None if storage.min_tree is None else storage.min_tree.root() / total
        return experience, self.ledger.weigh(draw, mask, age, least)

    @_xla
    def draw_uniformly(self, batch_size: int) -> tuple[Any, sample_info.SampleInfo]:
        return self._read(self.sampler.uniform(self.storage, batch_size))

    @tf.function(
        input_signature=[tf.TensorSpec([None], tf.int64)], jit_compile=True, autograph=False
    )
    def read(self, keys: tf.Tensor) -> tuple[tuple[Any, sample_info.SampleInfo], tf.Tensor]:
        """The items with these keys, and whether each is still held."""
        slots = self.storage.slots(keys)
        return self._read(slots), slots < self.storage.capacity

    def _read(self, slots: tf.Tensor) -> tuple[Any, sample_info.SampleInfo]:
        chance = tf.ones_like(slots, tf.float64) / tf.cast(self.storage.size, tf.float64)
        experience, mask = self.storage.read(slots)
        return experience, sample_info.unweighted(self._describe(slots, chance), mask)

    @_xla
    def keys_by_age(self) -> tuple[tf.Tensor, tf.Tensor]:
        """Consecutive keys, and whether each is held."""
        keys, slots = self.storage.keys_by_age()
        return keys, slots < self.storage.capacity

    # Priorities.

    def _slots_to_update(self, keys: tf.Tensor, values: tf.Tensor, wanted: tf.Tensor) -> tf.Tensor:
        return self.storage.slots(tf.bitcast(keys, tf.int64), self.ledger.screen(values, wanted))

    def _set(self, slots: tf.Tensor, priorities: tf.Tensor) -> None:
        priorities = self.ledger.admit(priorities, slots < self.storage.capacity)
        self.storage.set_priorities(slots, priorities)

    @_xla
    def apply_errors(self, keys: tf.Tensor, errors: tf.Tensor, wanted: tf.Tensor) -> None:
        slots = self._slots_to_update(keys, errors, wanted)
        if self.ranks is None:
            self._set(slots, self.ledger.scheme.priorities(errors))
        else:
            self._set(slots, self.ranks.update(slots, errors))

    @_xla
    def apply_priorities(self, keys: tf.Tensor, priorities: tf.Tensor, wanted: tf.Tensor) -> None:
        self._set(self._slots_to_update(keys, priorities, wanted), priorities)

    @_xla
    def rerank(self) -> None:
        assert self.ranks is not None
        priorities = self.ranks.sort(self.storage)
        self.storage.set_all_priorities(
            tf.where(priorities > 0, self.ledger.bound(priorities), priorities)
        )

    def rerank_if_due(self) -> None:
        scheme = self.ledger.scheme
        if self.ranks is not None and isinstance(scheme, schemes.RankBased):
            tf.cond(self.ranks.updates >= scheme.rerank_period, self.rerank, lambda: None)

    def clear(self) -> None:
        self.storage.clear()
        self.ledger.reset()
        if self.lanes is not None:
            self.lanes.forget()
        if self.ranks is not None:
            self.ranks.reset()
