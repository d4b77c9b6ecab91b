"""The Reverb buffer's draws and its snapshots."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from per_tfagents._compat import graphs
from per_tfagents.prioritization.state import PriorityState, Signals
from per_tfagents.replay import datasets, sample_info
from per_tfagents.replay.draws import Axes, Draws
from per_tfagents.replay.items.item_format import ItemFormat
from per_tfagents.replay.reverb import health, readers, tables
from per_tfagents.replay.reverb.connection import POLL_SECONDS
from per_tfagents.replay.reverb.layouts import Layout
from per_tfagents.replay.reverb.priorities import PriorityWriter
from per_tfagents.replay.reverb.table_client import TableClient
from per_tfagents.replay.reverb.workers import Job
from per_tfagents.replay.sample_info import Draw, Sample

_SNAPSHOT_READ_BYTES = 1 << 24
# How long a cancelled call is waited for if its update op may be stuck on a server that is gone.
_STUCK_SECONDS = 5.0

_Result = TypeVar("_Result")
RawBatch = tuple[readers.Batch, tf.Tensor]  # A batch, and the table's insert count.


def _decode_uniform(layout: Layout, batch: readers.Batch) -> Sample:
    experience, mask = layout.decode(batch.data)
    return experience, sample_info.unweighted(batch.draw, mask)


class ReverbDraws(Draws):
    """Draws through Python, where each read keeps the time-out and outlives a restart by itself.

    `decoders` holds the compiled `_decode`s of all the buffer's draws, since XLA never frees one.
    """

    def __init__(
        self,
        table: TableClient,
        state: PriorityState,
        priorities: PriorityWriter,
        decoders: dict[Hashable, Any],
        capacity: int,
        batch_size: int,
        uniform: bool,
    ) -> None:
        super().__init__(uniform, [state.batches], None)
        self._table = table
        self._state = state
        self._priorities = priorities
        self._capacity = capacity
        self._batch_size = batch_size
        alpha = None if uniform and len(table.names) > 1 else tables.fixed_alpha(state.scheme)
        self._reader = readers.Reader(table, batch_size, alpha)
        batch = readers.batch_spec(table.layout.specs, batch_size)
        self._spec = batch, tf.TensorSpec([], tf.float64)
        compiles = batch.data[0].shape.is_fully_defined()
        if (key := (batch_size, uniform)) not in decoders:
            with tf.init_scope():
                decoders[key] = graphs.traced(self._decode, *self._spec, jit_compile=compiles)
        self._decoder = decoders[key]
        # A bare XLA program runs on the calling thread, which saves two hand-overs between threads.
        self._decode_now = graphs.Direct(self._decoder, state.batches.device if compiles else None)

    def _decode(self, batch: readers.Batch, insert_count: tf.Tensor) -> Sample:
        layout, draw = self._table.layout, batch.draw
        if self.uniform:
            experience, info = _decode_uniform(layout, batch)
            if len(self._table.names) > 1:
                return experience, info
            # Without a uniform view the draws follow the priorities, which these weights undo.
            weight = 1 / (tf.cast(draw.table_size, tf.float64) * draw.probability)
            return experience, info._replace(weight=tf.cast(weight, tf.float32))
        experience, mask = layout.decode(batch.data)
        age = insert_count - 1 - layout.insert_indices(batch.data)
        age = tf.where(age < 0, tf.zeros_like(age), age)  # An unknown age stays NaN.
        steps = functools.partial(layout.episode_steps, batch.data)
        return experience, sample_info.weighted(draw, mask, age, steps, self._state)

    def _read(self) -> readers.Columns:
        columns = self._reader.read(ahead=True)
        if not self.uniform:
            self._priorities.note_draw(columns[0], columns[len(Draw._fields) :])
        return [*columns, np.float64(self._table.insert_count())]

    def draw_now(self, axes: Axes) -> Sample:
        """Reads a batch, and starts on the next."""
        return axes.shape(*self._decode_now(*map(graphs.tensor, self._read())))

    def draw(self) -> Sample:
        """Traces the same."""
        return self._decoder(*readers.from_python(self._table.connection, self._read, self._spec))

    def update(
        self, keys: tf.Tensor, errors: tf.Tensor, has_error: tf.Tensor, signals: Signals
    ) -> None:
        """Sends the priorities to the servers."""
        self._priorities.set_errors(keys, errors, has_error, signals, self._reader.is_abandoned)

    def run(self, call: Callable[[], _Result]) -> _Result:
        """Makes the call on a worker thread, so that this one hears signals."""
        connection, reader = self._table.connection, self._reader
        reader.abandoned = False
        with reader.lock:
            reader.session()
        job = connection.start(call, readers.ACTION)
        try:
            connection.wait(job.wait, readers.ACTION, progress=lambda: None)
        except BaseException:
            reader.abandoned = True
            self._wait_for_end(job)
            raise
        return connection.result(job)

    def _wait_for_end(self, job: Job[Any]) -> None:
        """Waits for a call that was given up, which ends with the step that it is taking."""
        connection, alive_at = self._table.connection, time.monotonic()
        while not job.wait(POLL_SECONDS):
            gone = connection.closed or any(shard.is_silent() for shard in connection.shards)
            if not (gone and self._table.updates_can_stick):
                alive_at = time.monotonic()
            elif time.monotonic() - alive_at > _STUCK_SECONDS:
                return


class Snapshots:
    """Finds distinct items by drawing from the uniform table, and keeps them in memory."""

    def __init__(self, table: TableClient, item_format: ItemFormat) -> None:
        self._table = table
        self._format = item_format
        item_bytes = sum(s.shape.num_elements() * s.dtype.size for s in table.layout.specs)
        self._read_size = int(np.clip(_SNAPSHOT_READ_BYTES // item_bytes, 1, 512))
        self._reader = readers.Reader(table, self._read_size, None)
        self._spec = readers.batch_spec(table.layout.specs, None)
        self._dataset_function = functools.cache(self._trace_dataset)

    def take(self, max_items: int, batch_size: int, coverage: float) -> tf.data.Dataset:
        """Returns batches of `max_items` items, or of the share `coverage` of all if fewer."""
        name = self._table.names[1]
        infos = self._table.connection.infos(readers.ACTION, health.sampling_obstacle(name))
        size = sum(info[name].current_size for info in infos)
        with self._reader.lock:
            try:
                columns = self._find(min(max_items, math.ceil(coverage * size)), size)
            finally:
                self._reader.close()  # What it has drawn ahead would be stale by the next snapshot.
        batch = tf.nest.pack_sequence_as(self._spec, columns)
        return datasets.plain(self._dataset_function(batch_size)(batch))

    def _find(self, count: int, size: int) -> list[np.ndarray]:
        """Draws until it has `count` distinct items of the table's `size`."""
        seen: set[int] = set()
        parts = []
        # With this many draws, a table that stays as it is loses an item once in e^20 times.
        for _ in range(math.ceil(size * (math.log(size) + 20) / self._read_size)):
            parts.append(self._reader.read_unseen(seen))
            if len(seen) >= count:
                break
        return [np.concatenate(column)[:count] for column in zip(*parts, strict=True)]

    def _trace_dataset(self, batch_size: int) -> Callable[[readers.Batch], tf.data.Dataset]:
        @tf.function(input_signature=[self._spec], autograph=False)
        def dataset(items: readers.Batch) -> tf.data.Dataset:
            def decode(start: tf.Tensor) -> Sample:
                batch = tf.nest.map_structure(lambda x: x[start : start + batch_size], items)
                experience, info = _decode_uniform(self._table.layout, batch)
                return self._format.without_lone_time_axis(experience), info

            starts = tf.data.Dataset.range(0, tf.size(items.draw.key, tf.int64), batch_size)
            return starts.map(datasets.as_written(decode))

        return dataset
