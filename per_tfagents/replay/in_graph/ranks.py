"""Ranks of errors for the in-graph buffer. All methods compile under XLA."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from per_tfagents._compat import graphs
from per_tfagents.replay.in_graph.storage import Storage
from per_tfagents.replay.in_graph.sum_tree import scatter

_UNRANKED = -1.0  # Sorts after every absolute error.


class Ranks(tf.Module):
    """Each slot's last error, and the errors as they stood at the last sort, largest first."""

    def __init__(self, capacity: int) -> None:
        super().__init__(name="ranks")
        self._capacity = capacity
        self._errors = graphs.variable(np.full(capacity + 1, _UNRANKED), tf.float64, "errors")
        self._sorted = graphs.variable(np.full(capacity + 1, _UNRANKED), tf.float64, "sorted")
        self.updates = graphs.variable(0, tf.int64, "updates")  # Since the last sort.

    def forget(self, slots: tf.Tensor) -> None:
        scatter(self._errors, slots, tf.fill(tf.shape(slots), tf.constant(_UNRANKED, tf.float64)))

    def update(self, slots: tf.Tensor, errors: tf.Tensor) -> tf.Tensor:
        """Records errors, and returns 1 / the rank that each has among the sorted ones."""
        scatter(self._errors, slots, errors)
        self.updates.assign_add(1)

        # A binary search by hand: XLA's `searchsorted` compares against every element.
        def halve(step: tf.Tensor, larger: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            probe = tf.gather(self._sorted, tf.minimum(larger + step - 1, self._capacity))
            return step // 2, tf.where(probe > errors, larger + step, larger)

        first = 1 << (self._capacity.bit_length() - 1)
        _, larger = tf.while_loop(lambda step, _: step > 0, halve, (first, tf.zeros_like(slots)))
        return 1 / tf.cast(larger + 1, tf.float64)

    def sort(self, storage: Storage) -> tf.Tensor:
        """Sorts the errors again, and returns the new priority of every slot."""
        _, slots = storage.keys_by_age()
        errors = tf.where(slots < self._capacity, tf.gather(self._errors, slots), _UNRANKED)
        errors, order = tf.math.top_k(errors, self._capacity)  # Ties go to the lower index.
        self._sorted.assign(tf.pad(errors, [[0, 1]], constant_values=_UNRANKED))
        self.updates.assign(0)
        ranked = tf.where(errors >= 0, tf.gather(slots, order), self._capacity)
        reciprocals = 1 / tf.cast(tf.range(1, self._capacity + 1), tf.float64)
        return tf.tensor_scatter_nd_update(storage.priorities, ranked[:, None], reciprocals)

    def reset(self) -> None:
        self._sorted.assign(np.full(self._capacity + 1, _UNRANKED))
        self.updates.assign(0)
