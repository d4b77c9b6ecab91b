"""The Reverb buffer's path from a raw batch to weights, and from errors back to the table."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from per_tfagents._compat import graphs
from per_tfagents.replay import sample_info
from per_tfagents.replay.batch_source import BatchSource
from per_tfagents.replay.ledger import Ledger
from per_tfagents.replay.reverb_backend import readers, tables
from per_tfagents.replay.reverb_backend.connection import Connection
from per_tfagents.replay.reverb_backend.layouts import Layout
from per_tfagents.replay.reverb_backend.ranks import Ranks


class Update(NamedTuple):
    keys: tf.Tensor
    values: tf.Tensor  # Priorities; or errors, if they still have to be ranked.
    usable: tf.Tensor
    births: tf.Tensor


class Backend:
    """What the buffer's readers and updates share."""

    def __init__(
        self, connection: Connection, layout: Layout, ledger: Ledger, ranks: Ranks | None
    ) -> None:
        self.connection = connection
        self.layout = layout
        self.ledger = ledger
        self.ranks = ranks

    def reader(self, batch_size: int, uniform: bool) -> readers.Reader:
        table, alpha = self.connection.table, self.ledger.scheme.alpha
        if uniform:
            table, alpha = tables.uniform_name(table), 0.0
        return readers.make(self.connection, table, self.layout.specs, batch_size, alpha)

    def clock(self) -> tf.Tensor:
        return graphs.tensor(np.float64(self.connection.clock()))

    def decode(
        self, batch: readers.Batch, clock: tf.Tensor | None
    ) -> tuple[Any, sample_info.SampleInfo]:
        """With a `clock` the batch is a prioritized one, and is weighted and counted."""
        experience, mask = self.layout.decode(batch.data)
        if clock is None:
            return experience, sample_info.unweighted(batch.draw, mask)
        age = clock - 1 - self.layout.births(batch.data)
        return experience, self.ledger.weigh(
            batch.draw, mask, tf.where(age < 0, tf.zeros_like(age), age)
        )

    def from_priorities(self, keys: tf.Tensor, priorities: tf.Tensor, wanted: tf.Tensor) -> Any:
        """Arguments for the update op. No item has the key 0, so Reverb passes it by."""
        usable = self.ledger.screen(priorities, wanted)
        return tf.where(usable, keys, tf.zeros_like(keys)), self.ledger.admit(priorities, usable)

    def from_errors(
        self, keys: tf.Tensor, errors: tf.Tensor, wanted: tf.Tensor, births: tf.Tensor
    ) -> Update:
        usable = self.ledger.screen(errors, wanted)
        if self.ranks is None:
            errors = self.ledger.admit(self.ledger.scheme.priorities(errors), usable)
        return Update(tf.where(usable, keys, tf.zeros_like(keys)), errors, usable, births)

    def write(self, update: Update) -> None:
        priorities = update.values
        if self.ranks is not None:
            arguments = [update.keys, update.births, update.values, update.usable]
            priorities = self.connection.in_graph(self.ranks.update, arguments, tf.float64)
        self.connection.write_priorities(update.keys, priorities)


class ReverbFeed(BatchSource):
    in_graph = False

    def __init__(self, backend: Backend, batch_size: int) -> None:
        self._backend = backend
        self._reader = backend.reader(batch_size, uniform=False)
        self._compiled = False
        self.device = backend.ledger.batches.device

    def wait_until_ready(self) -> tuple[Any, tf.Tensor]:
        return self._reader.source(), self._backend.clock()

    def run(self, call: graphs.Direct, source: Any, *arguments: tf.Tensor) -> Any:
        result = self._reader.run(call, source[1], *arguments, progress=self._progress)
        self._compiled = True
        return result

    def _progress(self) -> int | None:
        """The first call compiles, for any length of time, while it holds the variables."""
        return int(graphs.read(self._backend.ledger.batches)) if self._compiled else None

    def fetch(self, source: Any) -> tuple[readers.Batch, tf.Tensor]:
        return self._reader.fetch(source[0]), source[1]

    def decode(self, batch: Any) -> tuple[Any, sample_info.SampleInfo]:
        return self._backend.decode(*batch)

    def prioritize(self, batch: Any, errors: tf.Tensor, wanted: tf.Tensor) -> Update:
        births = self._backend.layout.births(batch[0].data)
        return self._backend.from_errors(batch[0].draw.key, errors, wanted, births)

    def commit(self, source: Any, update: Update) -> None:
        self._backend.write(update)
