"""The ranks of errors, for a scheme that reads those.

For items in numbered slots, all methods compile under XLA. The slot `capacity` is a spare one,
where masked-out writes go.

A server's items are known only by their keys. Reverb reports neither new keys nor evictions. But it
evicts the oldest item, and every draw tells an item's insert index, which is the number of items
inserted before it. So an item is gone once `size` later ones have been inserted.
"""

from __future__ import annotations

import threading
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from per_tfagents._compat import graphs
from per_tfagents.prioritization.schemes import Scheme

_UNRANKED = -1.0  # Sorts after every absolute error.
# The saved log calls the insert index "birth".
_INSERT_INDEX = "birth"
_ENTRY = np.dtype([("key", "<u8"), (_INSERT_INDEX, "<f8"), ("error", "<f8")])
_LEAST_LOG_LENGTH = 1024


def _head_start(period: int, ranked: Any, before: Any, where: Any = np.where) -> Any:
    """Returns the count of updates with which a period begins, after a sort of `ranked` items.

    A sort of few items tells few ranks apart, and before the first all ranks are 1. So the first
    update brings a sort, and while their number grows fast, the next comes after as many updates.
    """
    return where((2 * ranked > 3 * before) & (ranked < period), period - ranked, 0 * ranked)


class SlotRanks(tf.Module):
    """Gives a scheme the rank that each error has among the errors of the last sort."""

    def __init__(self, capacity: int, period: int) -> None:
        super().__init__(name="ranks")
        self._capacity = capacity
        self._period = period
        # These three names are checkpoint keys.
        self._errors = graphs.variable(np.full(capacity + 1, _UNRANKED), tf.float64, "errors")
        self._sorted = graphs.variable(np.full(capacity + 1, _UNRANKED), tf.float64, "sorted")
        self.updates = graphs.variable(period - 1, tf.int64, "updates")  # Towards the next sort.

    def rank(self, slots: tf.Tensor, errors: tf.Tensor) -> tf.Tensor:
        """Records the errors, and returns their ranks."""
        self._errors.scatter_nd_update(slots[:, None], errors)
        self.updates.assign_add(1)

        # This is a binary search, because XLA's `searchsorted` compares against every element.
        def halve(step: tf.Tensor, larger: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            probe = tf.gather(self._sorted, tf.minimum(larger + step - 1, self._capacity))
            return step // 2, tf.where(probe > errors, larger + step, larger)

        first = 1 << (self._capacity.bit_length() - 1)
        _, larger = tf.while_loop(lambda step, _: step > 0, halve, (first, tf.zeros_like(slots)))
        return tf.cast(larger + 1, tf.float64)

    def forget(self, slots: tf.Tensor) -> None:
        """Drops the errors of the items that `slots` held before."""
        unranked = tf.fill(tf.shape(slots), tf.constant(_UNRANKED, tf.float64))
        self._errors.scatter_nd_update(slots[:, None], unranked)

    def is_due(self, after_updates: int = 0) -> bool | tf.Tensor:
        """Returns whether a sort is due, or will be after more updates."""
        updates = graphs.read(self.updates) if tf.executing_eagerly() else self.updates
        return updates + after_updates >= self._period

    def sort(self, slots_by_age: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Sorts the items by their last error, with ties to the older, for ranking later errors.

        Args:
            slots_by_age: `[capacity]`, the oldest first, with the spare slot for a missing item.

        Returns:
            Slots and their ranks. The spare slot stands for an item without an error.
        """
        held = slots_by_age < self._capacity
        errors = tf.where(held, tf.gather(self._errors, slots_by_age), _UNRANKED)
        errors, order = tf.math.top_k(errors, self._capacity)  # Ties go to the lower index.
        ranked, before = (tf.math.count_nonzero(x >= 0) for x in (errors, self._sorted))
        self.updates.assign(_head_start(self._period, ranked, before, where=tf.where))
        self._sorted.assign(tf.pad(errors, [[0, 1]], constant_values=_UNRANKED))
        slots = tf.where(errors >= 0, tf.gather(slots_by_age, order), self._capacity)
        return slots, tf.cast(tf.range(1, self._capacity + 1), tf.float64)

    def reset(self) -> None:
        """Forgets the last sort."""
        self._sorted.assign(tf.fill(self._sorted.shape, tf.constant(_UNRANKED, tf.float64)))
        self.updates.assign(self._period - 1)

    def take_from(self, old: SlotRanks, old_slots: tf.Tensor) -> None:
        """Keeps each item's error, given its old slot, and as much of the last sort as fits."""
        errors, ordered = old.errors_and_sort()
        is_item = old_slots < tf.size(errors) - 1
        self._errors.assign(tf.where(is_item, tf.gather(errors, old_slots), _UNRANKED))
        ordered = ordered[: self._capacity]
        spare = self._capacity + 1 - ordered.shape[0]
        self._sorted.assign(tf.pad(ordered, [[0, spare]], constant_values=_UNRANKED))
        self.updates.assign(old.updates)

    def errors_and_sort(self) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the errors by slot, and those of the last sort, the largest first."""
        return self._errors.read_value(), self._sorted.read_value()


def for_slots(scheme: Scheme, capacity: int) -> SlotRanks | None:
    """Returns the ranks that `scheme` asks for, if any."""
    return None if scheme.rerank_period is None else SlotRanks(capacity, int(scheme.rerank_period))


class KeyRanks:
    """Logs each key that is drawn or updated, and merges the log by key whenever it is full.

    The log never holds more than a few times `capacity` entries. Any thread may use it.
    """

    def __init__(self, capacity: int, period: int) -> None:
        self._capacity = capacity
        self._period = period
        self._lock = threading.RLock()
        self.reset()

    def reset(self) -> None:
        """Forgets every key and error."""
        with self._lock:
            self._log = np.empty(_LEAST_LOG_LENGTH, _ENTRY)
            self._used = 0
            self._ascending_errors = np.empty(0)
            self._updates = self._period - 1

    def record(
        self, keys: np.ndarray, insert_indices: np.ndarray, errors: np.ndarray | float = np.nan
    ) -> None:
        """Logs keys, with their errors if there are any. A key's lowest insert index counts."""
        with self._lock:
            if self._used + len(keys) > len(self._log):
                self._merge(len(keys))
            entries = self._log[self._used : self._used + len(keys)]
            entries["key"], entries[_INSERT_INDEX], entries["error"] = keys, insert_indices, errors
            self._used += len(keys)

    def _merge(self, room: int = 0) -> np.ndarray:
        """Leaves one entry for each key, oldest first, with its last error."""
        log = self._log[: self._used]
        keys, groups = np.unique(log["key"], return_inverse=True)
        merged = np.empty(len(keys), _ENTRY)
        merged["key"], merged[_INSERT_INDEX], merged["error"] = keys, np.inf, np.nan
        np.minimum.at(merged[_INSERT_INDEX], groups, log[_INSERT_INDEX])
        reported = ~np.isnan(log["error"])
        merged["error"][groups[reported]] = log["error"][reported]
        # Evicted keys stay for a while, so that a late error for one is recognized as late.
        merged = merged[np.argsort(merged[_INSERT_INDEX], kind="stable")[-2 * self._capacity :]]
        self._used = len(merged)
        self._log = np.empty(max(2 * self._used + room, _LEAST_LOG_LENGTH), _ENTRY)
        self._log[: self._used] = merged
        return merged

    def ranks(self, errors: np.ndarray) -> tuple[np.ndarray, bool]:
        """Counts an update. Returns the errors' ranks in the last sort, and if a sort is due."""
        with self._lock:
            smaller = np.searchsorted(self._ascending_errors, errors, "right")
            self._updates += 1
            return len(self._ascending_errors) - smaller + 1.0, self._updates >= self._period

    def sort(self, size: int, inserts: int) -> np.ndarray:
        """Returns the keys of the held items that have an error, the largest error first.

        Args:
            size: The number of items that the server holds.
            inserts: The number of items that it has ever taken.
        """
        with self._lock:
            entries = self._merge()
            entries = entries[max(len(entries) - size, 0) :]
            held = entries[_INSERT_INDEX] >= inserts - size
            entries = entries[held & ~np.isnan(entries["error"])]
            entries = entries[np.argsort(-entries["error"], kind="stable")]
            before = len(self._ascending_errors)
            self._updates = int(_head_start(self._period, len(entries), before))
            self._ascending_errors = entries["error"][::-1].copy()
            return entries["key"]

    def save(self, path: Path) -> None:
        """Writes everything to an `.npz` file."""
        with self._lock:
            log, errors = self._merge(), self._ascending_errors
            np.savez(path, log=log, ascending=errors, updates=self._updates)

    def restore(self, path: Path) -> None:
        """Reads what `save` wrote."""
        with self._lock, np.load(path) as saved:
            self._log, self._ascending_errors = saved["log"], saved["ascending"]
            self._used, self._updates = len(self._log), int(saved["updates"])
