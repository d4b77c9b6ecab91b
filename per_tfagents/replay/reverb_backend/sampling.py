"""The Reverb buffer's datasets."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from per_tfagents.replay import datasets
from per_tfagents.replay.reverb_backend import readers, tables
from per_tfagents.replay.reverb_backend.feed import Backend
from per_tfagents.replay.sample_info import Draw
from per_tfagents.support import graphs

_SNAPSHOT_READ_BYTES = 1 << 24


def _batch_spec(backend: Backend, size: int | None) -> readers.Batch:
    dtypes = (tf.uint64, tf.float64, tf.int64, tf.float64, tf.int32)
    return readers.Batch(
        Draw(*(tf.TensorSpec([size], dtype) for dtype in dtypes)),
        tuple(tf.TensorSpec([size, *spec.shape], spec.dtype) for spec in backend.layout.specs),
    )


class _Drawer:
    """Reads and decodes a batch in one call, under the watchdog."""

    def __init__(
        self, backend: Backend, batch_size: int, shape: Callable[..., Any], uniform: bool
    ) -> None:
        self._backend = backend
        self._reader = backend.reader(batch_size, uniform)
        self._ranks = None if uniform else backend.ranks
        self._call: graphs.Direct | None = None
        self._compiled = False
        self._lock = threading.Lock()

        @tf.function(jit_compile=True, autograph=False)
        def decode(batch: readers.Batch, clock: tf.Tensor) -> Any:
            return backend.decode(batch, None if uniform else clock)

        def finish(batch: readers.Batch, clock: tf.Tensor) -> Any:
            return shape(*decode(batch, clock))

        def draw(source: Any, clock: tf.Tensor) -> list[tf.Tensor]:
            batch = self._reader.fetch(source)
            seen = (
                [] if self._ranks is None else [batch.draw.key, backend.layout.births(batch.data)]
            )
            return tf.nest.flatten(finish(batch, clock)) + seen

        self._draw = draw
        traced = tf.function(finish, autograph=False).get_concrete_function(
            _batch_spec(backend, batch_size), tf.TensorSpec([], tf.float64)
        )
        self._pack = graphs.packer(traced.structured_outputs)
        self.spec = tf.nest.map_structure(
            lambda x: tf.TensorSpec(x.shape, x.dtype), traced.structured_outputs
        )

    def flat(self) -> list[tf.Tensor]:
        with self._lock:
            source, clock = self._reader.source(), self._backend.clock()
            if self._call is None:
                self._call = graphs.on_calling_thread(self._draw, source, clock)
            # The first call compiles, which may take longer than a short time-out.
            progress = None if self._compiled else lambda: None
            outputs = self._reader.run(self._call.flat, clock, progress=progress)
            self._compiled = True
        if self._ranks is None:
            return outputs
        self._ranks.note(outputs[-2].numpy(), outputs[-1].numpy())
        return outputs[:-2]

    def eagerly(self) -> Any:
        return self._pack(self.flat())

    def in_graph(self) -> Any:
        specs = tf.nest.flatten(self.spec)
        flat = tf.numpy_function(
            lambda: [x.numpy() for x in self.flat()], [], [spec.dtype for spec in specs]
        )
        shaped = [tf.ensure_shape(x, spec.shape) for x, spec in zip(flat, specs, strict=True)]
        return tf.nest.pack_sequence_as(self.spec, shaped)


def endless(
    backend: Backend, batch_size: int, shape: Callable[..., Any], uniform: bool
) -> tf.data.Dataset:
    """Reverb's own dataset waits for ever, so each batch is fetched through Python."""
    drawer = _Drawer(backend, batch_size, shape, uniform)
    return datasets.OnDemand(drawer.in_graph, drawer.eagerly)


class Snapshots:
    """Finds distinct items by drawing from the uniform table, and keeps them in memory."""

    def __init__(self, backend: Backend, finish: Callable[[Any], Any]) -> None:
        self._backend = backend
        self._finish = finish
        item_bytes = sum(s.shape.num_elements() * s.dtype.size for s in backend.layout.specs)
        self._read_size = int(np.clip(_SNAPSHOT_READ_BYTES // item_bytes, 1, 512))
        self._reader = backend.reader(self._read_size, uniform=True)
        self._call: graphs.Direct | None = None
        self._dataset_of = functools.cache(self._trace_dataset)

    def take(self, max_items: int, batch_size: int, coverage: float) -> tf.data.Dataset:
        connection = self._backend.connection
        table = tables.uniform_name(connection.table)
        infos = connection.infos("sampling from", connection.can_sample(table))
        size = sum(info[table].current_size for info in infos)
        wanted = min(max_items, math.ceil(coverage * size))
        seen: set[int] = set()
        parts = []
        self._reader.restart()  # Its read-ahead predates the newest items.
        # With this many draws, a table that stays as it is loses an item once in e^20 times.
        for _ in range(math.ceil(size * (math.log(size) + 20) / self._read_size)):
            columns = self._read()
            fresh = []
            for index, key in enumerate(columns[0].tolist()):
                if key not in seen and len(seen) < wanted:
                    seen.add(key)
                    fresh.append(index)
            parts.append([column[fresh] for column in columns])
            if len(seen) == wanted:
                break
        columns = [np.concatenate(column) for column in zip(*parts, strict=True)]
        batch = tf.nest.pack_sequence_as(_batch_spec(self._backend, None), columns)
        return datasets.plain(self._dataset_of(batch_size)(batch))

    def _read(self) -> list[np.ndarray]:
        if self._call is None:
            self._call = graphs.on_calling_thread(self._reader.fetch, self._reader.source())
        return [column.numpy() for column in self._reader.run(self._call.flat)]

    def _trace_dataset(self, batch_size: int) -> Callable[[readers.Batch], tf.data.Dataset]:
        @tf.function(input_signature=[_batch_spec(self._backend, None)], autograph=False)
        def dataset(items: readers.Batch) -> tf.data.Dataset:
            def decode(start: tf.Tensor) -> Any:
                batch = tf.nest.map_structure(lambda x: x[start : start + batch_size], items)
                experience, info = self._backend.decode(batch, None)
                return self._finish(experience), info

            starts = tf.data.Dataset.range(0, tf.size(items.draw.key, tf.int64), batch_size)
            return starts.map(datasets.as_written(decode))

        return dataset
