"""The Reverb buffer's datasets."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from per_tfagents._compat import graphs
from per_tfagents.replay import datasets
from per_tfagents.replay.reverb_backend import readers, tables
from per_tfagents.replay.reverb_backend.feed import Backend

_SNAPSHOT_READ_BYTES = 1 << 24


def endless(
    backend: Backend, batch_size: int, shape: Callable[..., Any], uniform: bool
) -> tf.data.Dataset:
    """Reverb's own dataset waits for ever, so each batch is fetched through Python."""
    reader, lock = backend.reader(batch_size, uniform), threading.Lock()
    spec = readers.batch_spec(backend.layout.specs, batch_size), tf.TensorSpec([], tf.float64)

    def read() -> list[Any]:
        with lock:
            return [*reader.read(ahead=True), np.float64(backend.connection.clock())]

    @tf.function(jit_compile=True, autograph=False)
    def decode(batch: readers.Batch, clock: tf.Tensor) -> Any:
        return backend.decode(batch, None if uniform else clock)

    ranks = None if uniform else backend.ranks

    def decode_and_note(batch: readers.Batch, clock: tf.Tensor) -> Any:
        if ranks is not None:
            tf.numpy_function(ranks.note, [batch.draw.key, backend.layout.births(batch.data)], [])
        return decode(batch, clock)

    # A bare XLA program runs on the calling thread, which saves two hand-overs.
    traced = decode if ranks is None else tf.function(decode_and_note, autograph=False)
    call = graphs.Direct(traced.get_concrete_function(*spec), backend.ledger.batches.device)
    return datasets.OnDemand(
        lambda: shape(*decode_and_note(*readers.from_python(backend.connection, read, spec))),
        lambda: shape(*call(*map(graphs.tensor, read()))),
    )


class Snapshots:
    """Finds distinct items by drawing from the uniform table, and keeps them in memory."""

    def __init__(self, backend: Backend, finish: Callable[[Any], Any]) -> None:
        self._backend = backend
        self._finish = finish
        item_bytes = sum(s.shape.num_elements() * s.dtype.size for s in backend.layout.specs)
        self._read_size = int(np.clip(_SNAPSHOT_READ_BYTES // item_bytes, 1, 512))
        self._reader = backend.reader(self._read_size, uniform=True)
        self._spec = readers.batch_spec(backend.layout.specs, None)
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
            columns = [np.asarray(column) for column in self._reader.read()]
            fresh = []
            for index, key in enumerate(columns[0].tolist()):
                if key not in seen and len(seen) < wanted:
                    seen.add(key)
                    fresh.append(index)
            parts.append([column[fresh] for column in columns])
            if len(seen) == wanted:
                break
        columns = [np.concatenate(column) for column in zip(*parts, strict=True)]
        batch = tf.nest.pack_sequence_as(self._spec, columns)
        return datasets.plain(self._dataset_of(batch_size)(batch))

    def _trace_dataset(self, batch_size: int) -> Callable[[readers.Batch], tf.data.Dataset]:
        @tf.function(input_signature=[self._spec], autograph=False)
        def dataset(items: readers.Batch) -> tf.data.Dataset:
            def decode(start: tf.Tensor) -> Any:
                batch = tf.nest.map_structure(lambda x: x[start : start + batch_size], items)
                experience, info = self._backend.decode(batch, None)
                return self._finish(experience), info

            starts = tf.data.Dataset.range(0, tf.size(items.draw.key, tf.int64), batch_size)
            return starts.map(datasets.as_written(decode))

        return dataset
