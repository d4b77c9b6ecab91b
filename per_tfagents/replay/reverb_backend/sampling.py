"""The Reverb buffer's draws for datasets, and its snapshots."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from per_tfagents._compat import graphs
from per_tfagents.prioritization.state import PriorityState
from per_tfagents.replay import datasets, sample_info
from per_tfagents.replay.backend import Draws
from per_tfagents.replay.items.item_format import ItemFormat
from per_tfagents.replay.reverb_backend import health, readers, tables
from per_tfagents.replay.reverb_backend.batch_source import decode_prioritized
from per_tfagents.replay.reverb_backend.layouts import Layout
from per_tfagents.replay.reverb_backend.priorities import PriorityWriter
from per_tfagents.replay.reverb_backend.table_client import TableClient
from per_tfagents.replay.sample_info import Draw, Sample

_SNAPSHOT_READ_BYTES = 1 << 24


def _decode_uniform(layout: Layout, batch: readers.Batch) -> Sample:
    experience, mask = layout.decode(batch.data)
    return experience, sample_info.unweighted(batch.draw, mask)


class Sampler:
    """Makes draws that go through Python, since Reverb's own dataset would wait for ever."""

    def __init__(
        self, table: TableClient, state: PriorityState, priorities: PriorityWriter
    ) -> None:
        self._table = table
        self._state = state
        self._priorities = priorities
        self._decoder = functools.cache(self._trace_decoder)  # XLA keeps each one for ever.

    def _spec(self, batch_size: int) -> tuple[readers.Batch, tf.TensorSpec]:
        """Returns the spec of a raw batch, and that of the table's insert count."""
        specs = self._table.layout.specs
        return readers.batch_spec(specs, batch_size), tf.TensorSpec([], tf.float64)

    def _trace_decoder(
        self, batch_size: int, uniform: bool
    ) -> tuple[Callable[..., Sample], graphs.Direct]:
        layout, state = self._table.layout, self._state

        @tf.function(jit_compile=True, autograph=False)
        def decode(batch: readers.Batch, insert_count: tf.Tensor) -> Sample:
            if uniform:
                return _decode_uniform(layout, batch)
            return decode_prioritized(layout, state, batch, insert_count)

        # A bare XLA program runs on the calling thread, which saves two hand-overs between threads.
        concrete = decode.get_concrete_function(*self._spec(batch_size))
        return decode, graphs.Direct(concrete, state.batches.device)

    def draws(self, batch_size: int, uniform: bool) -> Draws:
        """Returns the draws of one dataset, which has a reader of its own."""
        table, spec = self._table, self._spec(batch_size)
        reader = readers.Reader(
            table, batch_size, None if uniform else tables.fixed_alpha(self._state.scheme)
        )
        decode, call = self._decoder(batch_size, uniform)

        def read() -> readers.Columns:
            columns = reader.read(ahead=True)
            if not uniform:
                self._priorities.note_draw(columns[0], columns[len(Draw._fields) :])
            return [*columns, np.float64(table.insert_count())]

        return Draws(
            lambda: decode(*readers.from_python(table.connection, read, spec)),
            lambda axes: axes.shape(*call(*map(graphs.tensor, read()))),
        )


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
        infos = self._table.connection.infos("sampling from", health.sampling_obstacle(name))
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
            columns = [np.asarray(column) for column in self._reader.read()]
            fresh = []
            for index, key in enumerate(columns[0].tolist()):
                if key not in seen and len(seen) < count:
                    seen.add(key)
                    fresh.append(index)
            parts.append([column[fresh] for column in columns])
            if len(seen) == count:
                break
        return [np.concatenate(column) for column in zip(*parts, strict=True)]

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
