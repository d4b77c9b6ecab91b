"""The scores that a scheme reads, errors or their ranks, for items kept in numbered slots.

All methods compile under XLA. The slot `capacity` is a spare one, where masked-out writes go.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from per_tfagents._compat import graphs
from per_tfagents.prioritization.schemes import Scheme

_UNRANKED = -1.0  # Sorts after every absolute error.


class SlotScores(tf.Module):
    """Gives a scheme each error as it is, which needs no state."""

    def scores(self, slots: tf.Tensor, errors: tf.Tensor) -> tf.Tensor:
        """Takes the new errors of `slots`, and returns what the scheme makes priorities from."""
        return errors

    def forget(self, slots: tf.Tensor) -> None:
        """Takes note that `slots` hold new items."""

    def is_due(self, after_updates: int = 0) -> bool | tf.Tensor:
        """Returns whether it is time to sort all items again, or will be after more updates."""
        return False

    def sort(self, slots_by_age: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Sorts the items by their last error, and gives ties to the older.

        Args:
            slots_by_age: `[capacity]`, the oldest first, with the spare slot for a missing item.

        Returns:
            Slots and their ranks. The spare slot stands for an item without an error.
        """
        return slots_by_age[:0], tf.zeros([0], tf.float64)

    def reset(self) -> None:
        """Takes note that the buffer is empty."""

    def take_from(self, old: Any, old_slots: tf.Tensor) -> None:
        """Takes over the scores of a buffer of another size, given each slot's old slot."""


class SlotRanks(SlotScores):
    """Gives a scheme the rank that each error has among the errors of the last sort."""

    def __init__(self, capacity: int, period: int) -> None:
        super().__init__(name="ranks")
        self._capacity = capacity
        self._period = period
        # These three names are checkpoint keys.
        self._errors = graphs.variable(np.full(capacity + 1, _UNRANKED), tf.float64, "errors")
        self._sorted = graphs.variable(np.full(capacity + 1, _UNRANKED), tf.float64, "sorted")
        self.updates = graphs.variable(0, tf.int64, "updates")  # Since the last sort.

    def scores(self, slots: tf.Tensor, errors: tf.Tensor) -> tf.Tensor:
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
        """Returns whether `period` updates have come since the last sort."""
        updates = graphs.read(self.updates) if tf.executing_eagerly() else self.updates
        return updates + after_updates >= self._period

    def sort(self, slots_by_age: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Sorts the errors, and keeps them for ranking later ones."""
        held = slots_by_age < self._capacity
        errors = tf.where(held, tf.gather(self._errors, slots_by_age), _UNRANKED)
        errors, order = tf.math.top_k(errors, self._capacity)  # Ties go to the lower index.
        self._sorted.assign(tf.pad(errors, [[0, 1]], constant_values=_UNRANKED))
        self.updates.assign(0)
        slots = tf.where(errors >= 0, tf.gather(slots_by_age, order), self._capacity)
        return slots, tf.cast(tf.range(1, self._capacity + 1), tf.float64)

    def reset(self) -> None:
        """Forgets the last sort."""
        self._sorted.assign(tf.fill(self._sorted.shape, tf.constant(_UNRANKED, tf.float64)))
        self.updates.assign(0)

    def take_from(self, old: SlotRanks, old_slots: tf.Tensor) -> None:
        """Keeps each item's error, and as much of the last sort as fits."""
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


def scores_for(scheme: Scheme, capacity: int) -> SlotScores:
    """Returns the scores that `scheme` asks for."""
    if scheme.rerank_period is None:
        return SlotScores()
    return SlotRanks(capacity, int(scheme.rerank_period))
