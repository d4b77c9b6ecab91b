"""The way from errors to the priorities in a Reverb table."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from per_tfagents._util import memory
from per_tfagents.prioritization.ranks import KeyRanks
from per_tfagents.prioritization.state import PriorityState, Signals
from per_tfagents.replay.reverb.table_client import TableClient

_KEYS_PER_CALL = 5000


class Update(NamedTuple):
    """A batch's update between `prepare` and `write`. Each field is `[B]`."""

    keys: tf.Tensor
    values: tf.Tensor  # Priorities, or errors that have yet to be ranked.
    usable: tf.Tensor
    insert_indices: tf.Tensor  # NaN where unknown.


class PriorityWriter:
    """Writes a scheme's priorities.

    Attributes:
        ranks: Those of the items, kept in this process, or None if the scheme reads errors.
    """

    def __init__(self, table: TableClient, state: PriorityState, capacity: int) -> None:
        self._table = table
        self._state = state
        period = state.scheme.rerank_period
        self.ranks = None if period is None else KeyRanks(capacity, int(period))

    def _clipped(
        self, keys: tf.Tensor, priorities: tf.Tensor, usable: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the arguments of the update op. No item has the key 0, so Reverb ignores it."""
        keys = tf.where(usable, keys, tf.zeros_like(keys))
        return keys, self._state.clip_and_track_max(priorities, usable)

    def set_priorities(self, keys: tf.Tensor, priorities: tf.Tensor, mask: tf.Tensor) -> None:
        """Traces an update from raw priorities."""
        usable = self._state.usable_mask(priorities, mask)
        self._table.write_priorities(*self._clipped(keys, priorities, usable))

    def set_errors(
        self,
        keys: tf.Tensor,
        errors: tf.Tensor,
        mask: tf.Tensor,
        signals: Signals,
        abandoned: Callable[[], bool] = bool,
    ) -> None:
        """Traces an update from absolute errors, for items whose draw `note_draw` has seen."""
        unknown = tf.fill(tf.shape(keys), tf.constant(np.nan, tf.float64))
        self.write(self.prepare(keys, errors, mask, signals, unknown), abandoned)

    def prepare(
        self,
        keys: tf.Tensor,
        errors: tf.Tensor,
        mask: tf.Tensor,
        signals: Signals,
        insert_indices: tf.Tensor,
    ) -> Update:
        """Traces the part of an update from absolute errors that compiles under XLA."""
        usable = self._state.usable_mask(errors, mask)
        if self.ranks is not None:  # Python has to rank them before the scheme can be applied.
            return Update(keys, errors, usable, insert_indices)
        priorities, usable = self._state.apply_scheme(errors, usable, signals)
        return Update(*self._clipped(keys, priorities, usable), usable, insert_indices)

    def write(self, update: Update, abandoned: Callable[[], bool] = bool) -> None:
        """Traces the part that talks to the servers: any ranking, the update, and a sort if due."""
        if self.ranks is None:
            self._table.write_priorities(update.keys, update.values, abandoned)
            return
        in_graph = self._table.connection.in_graph
        ranks, due = in_graph(self._rank, list(update), [tf.float64, tf.bool])
        priorities, usable = self._state.apply_scheme(
            tf.reshape(ranks, tf.shape(update.values)), update.usable
        )
        arguments = self._clipped(update.keys, priorities, usable)

        def rerank() -> None:  # The scheme stays in the graph, since eager ops leak a little.
            keys = tf.reshape(in_graph(self._sort, [], tf.uint64), [-1])
            send = functools.partial(self._send, abandoned=abandoned)
            in_graph(send, [keys, *self._by_rank(keys)], [])

        with tf.control_dependencies(self._table.write_priorities(*arguments, abandoned)):
            tf.cond(tf.reshape(due, []), rerank, lambda: None)

    def _record(self, keys: np.ndarray, indices: np.ndarray, errors: np.ndarray | float) -> None:
        """Where an insert index is unknown, the key's first sighting stands in for it."""
        assert self.ranks is not None
        newest = self._table.inserts - 1
        self.ranks.record(keys, np.where(np.isnan(indices), newest, indices), errors)

    def _rank(
        self, keys: np.ndarray, errors: np.ndarray, usable: np.ndarray, indices: np.ndarray
    ) -> tuple[np.ndarray, bool]:
        assert self.ranks is not None
        self._record(keys[usable], indices[usable], errors[usable])
        return self.ranks.ranks(errors)

    def note_draw(self, keys: np.ndarray, data: list[np.ndarray | tf.Tensor]) -> None:
        """Takes note of a batch that goes to a user, whose update will have only its keys.

        The ranks log the items' insert indices, by which their eviction is recognized.
        """
        if self.ranks is not None:
            indices = self._table.layout.insert_indices_of_arrays(data)
            self._record(np.asarray(keys), indices, np.nan)

    def rerank(self) -> None:
        """Sorts the items that are still held, and writes the priorities of their ranks."""
        keys = self._sort()
        priorities, usable = self._by_rank(keys)
        self._send(keys, priorities.numpy(), usable.numpy())

    def _sort(self) -> np.ndarray:
        assert self.ranks is not None
        return self.ranks.sort(*self._table.counts())

    def _by_rank(self, keys: np.ndarray | tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the priorities of sorted keys, and the mask of those that can be used."""
        ranks = tf.cast(tf.range(tf.size(keys)) + 1, tf.float64)
        priorities, usable = self._state.apply_scheme(ranks, tf.ones_like(ranks, tf.bool))
        return self._state.clip(priorities), usable

    def _send(
        self,
        keys: np.ndarray,
        priorities: np.ndarray,
        usable: np.ndarray,
        abandoned: Callable[[], bool] = bool,
    ) -> None:
        keys, priorities = keys[usable], priorities[usable]
        for start in range(0, len(keys), _KEYS_PER_CALL):
            part = slice(start, start + _KEYS_PER_CALL)
            self._table.send_priorities(keys[part], priorities[part], abandoned)
        memory.trim()
