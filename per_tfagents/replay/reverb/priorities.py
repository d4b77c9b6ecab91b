"""The way from errors to the priorities in a Reverb table."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from per_tfagents._util import memory
from per_tfagents.prioritization.ranks import KeyRanks
from per_tfagents.prioritization.state import PriorityState, Signals
from per_tfagents.replay.reverb.table_client import TableClient

_KEYS_PER_CALL = 5000
_RANKS_FILE = "ranks.npz"


class Update(NamedTuple):
    """A batch's update between `prepare` and `write`. Each field is `[B]`."""

    keys: tf.Tensor
    values: tf.Tensor  # Priorities, or errors that have yet to be ranked.
    usable: tf.Tensor
    insert_indices: tf.Tensor  # NaN where unknown.


class PriorityWriter:
    """Writes the priorities of a scheme that reads errors, and so keeps nothing for each item."""

    def __init__(self, table: TableClient, state: PriorityState) -> None:
        self._table = table
        self._state = state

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
        priorities, usable = self._state.apply_scheme(errors, usable, signals)
        return Update(*self._clipped(keys, priorities, usable), usable, insert_indices)

    def write(self, update: Update, abandoned: Callable[[], bool] = bool) -> None:
        """Traces the part that talks to the servers."""
        self._table.write_priorities(update.keys, update.values, abandoned)

    def note_draw(self, keys: np.ndarray, data: list[np.ndarray | tf.Tensor]) -> None:
        """Takes note of a batch that goes to a user, whose update will have only its keys."""

    def rerank(self) -> None:
        """Sorts the items by their errors, and writes the priorities of their ranks."""

    def reset(self) -> None:
        """Takes note that the table is empty."""

    def save(self, folder: Path) -> None:
        """Saves what is kept for each item."""

    def restore(self, folder: Path) -> None:
        """Loads what `save` wrote."""


class RankedPriorityWriter(PriorityWriter):
    """Writes the priorities of a scheme that reads ranks, which are kept in this process."""

    def __init__(self, table: TableClient, state: PriorityState, ranks: KeyRanks) -> None:
        super().__init__(table, state)
        self.ranks = ranks

    def prepare(
        self,
        keys: tf.Tensor,
        errors: tf.Tensor,
        mask: tf.Tensor,
        signals: Signals,
        insert_indices: tf.Tensor,
    ) -> Update:
        """Screens the errors. Python has to rank them before the scheme can be applied."""
        return Update(keys, errors, self._state.usable_mask(errors, mask), insert_indices)

    def write(self, update: Update, abandoned: Callable[[], bool] = bool) -> None:
        """Traces the ranking, the scheme, the update, and the sort that it may make due."""
        in_graph = self._table.connection.in_graph
        ranks, due = in_graph(self._rank, list(update), [tf.float64, tf.bool])
        priorities, usable = self._state.apply_scheme(
            tf.reshape(ranks, tf.shape(update.values)), update.usable
        )
        arguments = self._clipped(update.keys, priorities, usable)

        def rerank() -> None:
            in_graph(lambda: self._sort_and_send(abandoned), [], [])

        with tf.control_dependencies(self._table.write_priorities(*arguments, abandoned)):
            tf.cond(tf.reshape(due, []), rerank, lambda: None)

    def _record(self, keys: np.ndarray, indices: np.ndarray, errors: np.ndarray | float) -> None:
        """Where an insert index is unknown, the key's first sighting stands in for it."""
        newest = self._table.inserts - 1
        self.ranks.record(keys, np.where(np.isnan(indices), newest, indices), errors)

    def _rank(
        self, keys: np.ndarray, errors: np.ndarray, usable: np.ndarray, indices: np.ndarray
    ) -> tuple[np.ndarray, bool]:
        self._record(keys[usable], indices[usable], errors[usable])
        return self.ranks.ranks(errors)

    def note_draw(self, keys: np.ndarray, data: list[np.ndarray | tf.Tensor]) -> None:
        """Logs the items' insert indices, by which their eviction is recognized."""
        self._record(np.asarray(keys), self._table.layout.insert_indices_of_arrays(data), np.nan)

    def rerank(self) -> None:
        """Sorts the items that are still held, and writes the priorities of their ranks."""
        self._sort_and_send(bool)

    def _sort_and_send(self, abandoned: Callable[[], bool]) -> None:
        keys = self.ranks.sort(*self._table.counts())
        ranks = tf.constant(np.arange(1.0, len(keys) + 1))
        priorities, usable = self._state.apply_scheme(ranks, tf.ones_like(ranks, tf.bool))
        keys, priorities = keys[usable.numpy()], self._state.clip(priorities[usable]).numpy()
        for start in range(0, len(keys), _KEYS_PER_CALL):
            part = slice(start, start + _KEYS_PER_CALL)
            self._table.send_priorities(keys[part], priorities[part], abandoned)
        memory.trim()

    def reset(self) -> None:
        """Forgets all ranks."""
        self.ranks.reset()

    def save(self, folder: Path) -> None:
        """Saves the ranks."""
        self.ranks.save(folder / _RANKS_FILE)

    def restore(self, folder: Path) -> None:
        """Loads the ranks."""
        self.ranks.restore(folder / _RANKS_FILE)


def writer_for(table: TableClient, state: PriorityState, capacity: int) -> PriorityWriter:
    """Returns the writer that the buffer's scheme asks for."""
    period = state.scheme.rerank_period
    if period is None:
        return PriorityWriter(table, state)
    return RankedPriorityWriter(table, state, KeyRanks(capacity, int(period)))
