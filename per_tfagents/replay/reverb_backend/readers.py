"""Reads raw batches from one table, or from several shards as if they were one."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import cancellation

from per_tfagents._compat import graphs
from per_tfagents.replay import datasets
from per_tfagents.replay.reverb_backend import library, tables
from per_tfagents.replay.reverb_backend.connection import BROKEN, Connection
from per_tfagents.replay.reverb_backend.workers import Job
from per_tfagents.replay.sample_info import Draw

_RECHECK_SECONDS = 0.5


class Batch(NamedTuple):
    draw: Draw
    data: tuple[tf.Tensor, ...]


def batch_spec(specs: tuple[tf.TensorSpec, ...], size: int | None) -> Batch:
    dtypes = (tf.uint64, tf.float64, tf.int64, tf.float64, tf.int32)
    return Batch(
        Draw(*(tf.TensorSpec([size], dtype) for dtype in dtypes)),
        tuple(tf.TensorSpec([size, *spec.shape], spec.dtype) for spec in specs),
    )


def from_python(connection: Connection, read: Callable[[], list[Any]], spec: Any) -> Any:
    """The flat arrays or tensors of `read()`, as a graph's tensors in the shape of `spec`."""
    specs = tf.nest.flatten(spec)
    flat = connection.in_graph(lambda: [*map(np.asarray, read())], [], [s.dtype for s in specs])
    shaped = [tf.ensure_shape(x, s.shape) for x, s in zip(flat, specs, strict=True)]
    return tf.nest.pack_sequence_as(spec, shaped)


def _iterator(address: str, table: str, specs: tuple[tf.TensorSpec, ...], batch_size: int) -> Any:
    """The worker holds up to twice its draws in flight; more would make the priorities staler."""
    with tf.device("CPU:0"):
        dataset = library.load().TrajectoryDataset(
            address,
            table,
            dtypes=tuple(spec.dtype for spec in specs),
            shapes=tuple(spec.shape for spec in specs),
            max_in_flight_samples_per_worker=max(3 * batch_size // 4, 1),
            num_workers_per_iterator=1,
        )
        return iter(datasets.plain(dataset.batch(batch_size, drop_remainder=True)))


class Reader:
    """Reads one server. `source` makes an iterator, and `fetch` reads it in a graph."""

    def __init__(
        self, connection: Connection, table: str, specs: tuple[tf.TensorSpec, ...], batch_size: int
    ) -> None:
        self._connection = connection
        self._table = table
        self._specs = specs
        self._batch_size = batch_size
        self._obstacle = connection.can_sample(table)
        self._source: Any = None
        self._next: Any = None
        self._ahead: tuple[Job, Any] | None = None
        self._handles: list[tf.Tensor] = []
        self._generation = -1

    def _open(self) -> Any:
        address = self._connection.shards[0].target
        iterator = _iterator(address, self._table, self._specs, self._batch_size)
        self._next = graphs.next_element(iterator)
        return iterator

    def restart(self) -> None:
        self._generation = -1

    def source(self) -> Any:
        connection = self._connection
        if self._generation != connection.generation:
            if self._ahead is not None:
                Job(self._ahead[1].start_cancel)
            self._source, self._handles, self._ahead = None, [], None
            connection.flush()  # Or the first batches would hold only the earliest items.
            connection.infos("sampling from", self._obstacle)
            self._source = connection.retrying(self._open, "sampling from")
            self._handles = tf.nest.flatten(self._source, expand_composites=True)
            self._generation = connection.generation
        return self._source

    def fetch(self, source: Any) -> Batch:
        sample = source.get_next()
        return Batch(Draw(*sample.info), sample.data)

    def read(self, ahead: bool = False) -> list[Any]:
        """The next batch's flat tensors, with no graph. `ahead` also starts on the one after."""

        def call(*_: tf.Tensor, cancellation: Any) -> list[Any]:
            return self._next(cancellation)

        batch = self.run(call)
        if ahead and len(self._connection.shards) == 1:
            manager = cancellation.CancellationManager()
            self._ahead = Job(functools.partial(self._next, manager)), manager
        return batch

    def run(self, call: Any, *arguments: tf.Tensor, progress: Any = None) -> Any:
        """Calls a function of `(source, *arguments)`. If the wait fails, it is cancelled."""
        self._connection.send_waiting_items()
        for attempts_left in (2, 1, 0):
            source = self.source()
            if self._ahead is None:
                manager = cancellation.CancellationManager()
                tensors = [*self._handles, *arguments]
                job: Any = functools.partial(self._call, call, source, tensors, manager)
            else:
                (job, manager), self._ahead = self._ahead, None
            try:
                return self._connection.run(job, "sampling from", self._obstacle, progress)
            except BaseException as error:
                self.restart()
                Job(manager.start_cancel)  # This can take seconds.
                if not (attempts_left and isinstance(error, BROKEN)):
                    raise
        raise AssertionError("unreachable")

    def _call(self, call: Any, source: Any, tensors: list[tf.Tensor], manager: Any) -> Any:
        """Holds `source`, which must outlive a call that its caller has given up on."""
        return call(*tensors, cancellation=manager)


class ShardedReader(Reader):
    """Picks each draw's shard in proportion to the shard's mass.

    A draw reveals its shard's mass, priority^alpha / probability. The chance reported is the
    share used times the shard's own probability, so it is true even when a mass is out of date.
    """

    def __init__(self, *arguments: Any, alpha: float) -> None:
        super().__init__(*arguments)
        self._alpha = alpha
        self._block = max(1, self._batch_size // (2 * len(self._connection.shards)))
        self._random = np.random.default_rng()
        self._iterators: dict[int, Any] = {}
        self._checked_at = 0.0
        self._pools: dict[int, list[np.ndarray]] = {}
        self._manager: Any = None
        self._next = lambda _: self._mix()

    def _open(self) -> tuple[()]:
        self._iterators, self._pools, self._checked_at = {}, {}, 0.0
        return ()

    def _call(self, call: Any, source: Any, tensors: list[tf.Tensor], manager: Any) -> Any:
        self._manager = manager
        return call(*tensors, cancellation=manager)

    def fetch(self, source: Any) -> Batch:
        return from_python(self._connection, self._mix, batch_spec(self._specs, self._batch_size))

    def _admit_shards(self) -> None:
        """A shard takes part once it has enough items."""
        shards, now = self._connection.shards, time.monotonic()
        if len(self._iterators) == len(shards) or now - self._checked_at < _RECHECK_SECONDS:
            return
        self._checked_at = now
        for index, infos in enumerate(self._connection.infos("sampling from", self._obstacle)):
            if index in self._iterators or tables.why_no_sample(infos[self._table]):
                continue
            iterator = _iterator(shards[index].target, self._table, self._specs, self._block)
            self._iterators[index] = graphs.next_element(iterator)

    def _read_block(self, index: int) -> list[np.ndarray]:
        return [column.numpy() for column in self._iterators[index](self._manager)]

    def _mix(self) -> list[np.ndarray]:
        self._admit_shards()
        indices = sorted(self._iterators)
        newest = [self._read_block(index) for index in indices]
        draws = [Draw(*(column[-1] for column in block[:5])) for block in newest]
        masses = np.array([draw.priority**self._alpha / draw.probability for draw in draws])
        shares = masses / masses.sum()
        counts = self._random.multinomial(self._batch_size, shares)
        parts = []
        for index, block, share, count in zip(indices, newest, shares, counts, strict=True):
            blocks = [self._pools[index], block] if index in self._pools else [block]
            while sum(len(columns[0]) for columns in blocks) < count:
                blocks.append(self._read_block(index))
            columns = [np.concatenate(column) for column in zip(*blocks, strict=True)]
            # At most a block is kept for the next batch, so a light shard does not go stale.
            self._pools[index] = [column[count:][-self._block :] for column in columns]
            taken = [column[:count] for column in columns]
            taken[1] = taken[1] * share
            parts.append(taken)
        order = self._random.permutation(self._batch_size)
        batch = [np.concatenate(column)[order] for column in zip(*parts, strict=True)]
        batch[2][:] = sum(draw.table_size for draw in draws)
        return batch


def make(
    connection: Connection,
    table: str,
    specs: tuple[tf.TensorSpec, ...],
    batch_size: int,
    alpha: float,
) -> Reader:
    if len(connection.shards) == 1:
        return Reader(connection, table, specs, batch_size)
    return ShardedReader(connection, table, specs, batch_size, alpha=alpha)
