"""Reads raw batches from one table, or from several shards as if they were one."""

from __future__ import annotations

import abc
import functools
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from per_tfagents._compat import graphs
from per_tfagents._compat.datasets import next_element
from per_tfagents.replay import datasets
from per_tfagents.replay.errors import WaitCancelledError
from per_tfagents.replay.reverb import health, library, tables
from per_tfagents.replay.reverb.connection import Connection, Progress, reverb_ops
from per_tfagents.replay.reverb.table_client import TableClient
from per_tfagents.replay.reverb.workers import Job
from per_tfagents.replay.sample_info import Draw

_ACTION = "sampling from"
_RECHECK_SECONDS = 0.5

Columns = list[np.ndarray | tf.Tensor]  # A batch's flat tensors: the fields of `Draw`, then data.


class Batch(NamedTuple):
    """A batch as Reverb gives it, with a tensor for each column of the table."""

    draw: Draw
    data: tuple[tf.Tensor, ...]


def batch_spec(specs: tuple[tf.TensorSpec, ...], size: int | None) -> Batch:
    """Returns the spec of a batch from a table with these columns."""
    dtypes = (tf.uint64, tf.float64, tf.int64, tf.float64, tf.int32)
    return Batch(
        Draw(*(tf.TensorSpec([size], dtype) for dtype in dtypes)),
        tuple(tf.TensorSpec([size, *spec.shape], spec.dtype) for spec in specs),
    )


def from_python(connection: Connection, read: Callable[[], Columns], spec: Any) -> Any:
    """Returns the flat values of `read()` as a graph's tensors, in the structure of `spec`."""
    specs = tf.nest.flatten(spec)
    flat = connection.in_graph(lambda: [*map(np.asarray, read())], [], [s.dtype for s in specs])
    shaped = [tf.ensure_shape(x, s.shape) for x, s in zip(flat, specs, strict=True)]
    return tf.nest.pack_sequence_as(spec, shaped)


@datasets.as_written
def _with_length(sample: Any) -> Any:
    return sample._replace(data=(*sample.data, tf.shape(sample.data[0])[0]))


class Session(abc.ABC):
    """Open iterators on the servers, which last until a call on them fails or a server restarts.

    Attributes:
        handle: What a traced function is given, so that `Reader.fetch` can read in it.
        cancellation: Ends the session's blocked reads.
        cancelled: Whether the session has been given up.
    """

    handle: Any

    def __init__(self, connection: Connection, table: str, specs: tuple[tf.TensorSpec, ...]):
        self.generation = connection.generation
        self.cancellation = graphs.CancellationManager()
        self.cancelled = False
        self._connection = connection
        self._table = table
        self._specs = specs

    def _iterator(self, shard: int, batch_size: int, prefetch: int = 0) -> tf.data.Iterator:
        # The worker holds up to twice its draws in flight. More would make the priorities staler.
        in_flight = 2 * batch_size if prefetch else max(3 * batch_size // 4, 1)
        vary = self._specs[0].shape[0] is None  # Then the last column is each item's length.
        specs = self._specs[:-1] if vary else self._specs
        with tf.device("CPU:0"):
            dataset = library.load().TrajectoryDataset(
                self._connection.shards[shard].target,
                self._table,
                dtypes=tuple(spec.dtype for spec in specs),
                shapes=tuple(spec.shape for spec in specs),
                max_in_flight_samples_per_worker=in_flight,
                num_workers_per_iterator=1,
            )
            if vary:
                dataset = dataset.map(_with_length).padded_batch(batch_size, drop_remainder=True)
            else:
                dataset = dataset.batch(batch_size, drop_remainder=True)
            return iter(datasets.plain(dataset.prefetch(prefetch) if prefetch else dataset))

    def _read(self, iterator: tf.data.Iterator) -> list[tf.Tensor]:
        with reverb_ops():
            return next_element(iterator, self.cancellation)

    @abc.abstractmethod
    def next_batch(self) -> Columns:
        """Reads a batch, for however long that blocks."""


class _OneServer(Session):
    """A session on a table that one server holds."""

    def __init__(self, *arguments: Any, batch_size: int, prefetch: int = 0) -> None:
        super().__init__(*arguments)
        self.handle = self._iterator(0, batch_size, prefetch)

    def next_batch(self) -> Columns:
        return self._read(self.handle)


class _Shards(Session):
    """A session that picks each draw's shard in proportion to the shard's mass.

    A draw reveals its shard's mass, priority^alpha / probability. The chance reported is the
    share used times the shard's own probability, so it is true even when a mass is out of date.
    """

    handle = ()

    def __init__(self, *arguments: Any, batch_size: int, alpha: float) -> None:
        super().__init__(*arguments)
        self._batch_size = batch_size
        self._alpha = alpha
        self._block = max(1, batch_size // (2 * len(self._connection.shards)))
        self._random = np.random.default_rng()
        self._iterators: dict[int, tf.data.Iterator] = {}
        self._leftovers: dict[int, list[np.ndarray]] = {}
        self._checked_at = -np.inf

    def _admit_shards(self) -> None:
        """Opens an iterator on each shard that now has enough items."""
        connection, now = self._connection, time.monotonic()
        recent = self._iterators and now - self._checked_at < _RECHECK_SECONDS
        if recent or len(self._iterators) == len(connection.shards):
            return
        self._checked_at = now
        obstacle = health.sampling_obstacle(self._table)
        for index, info in enumerate(connection.infos(_ACTION, obstacle, lambda: self.cancelled)):
            if index not in self._iterators and not tables.why_no_sample(info[self._table]):
                self._iterators[index] = self._iterator(index, self._block)

    def _read_block(self, index: int) -> list[np.ndarray]:
        return [column.numpy() for column in self._read(self._iterators[index])]

    def next_batch(self) -> Columns:
        self._admit_shards()
        indices = sorted(self._iterators)
        newest = [self._read_block(index) for index in indices]
        draws = [Draw(*(column[-1] for column in block[: len(Draw._fields)])) for block in newest]
        masses = np.array([draw.priority**self._alpha / draw.probability for draw in draws])
        shares = masses / masses.sum()
        counts = self._random.multinomial(self._batch_size, shares)
        parts = []
        for index, block, share, count in zip(indices, newest, shares, counts, strict=True):
            blocks = [self._leftovers[index], block] if index in self._leftovers else [block]
            while sum(len(columns[0]) for columns in blocks) < count:
                blocks.append(self._read_block(index))
            columns = [np.concatenate(column) for column in zip(*blocks, strict=True)]
            # At most a block is kept for the next batch, so a light shard does not go stale.
            self._leftovers[index] = [column[count:][-self._block :] for column in columns]
            keys, probability, *others = (column[:count] for column in columns)
            parts.append([keys, probability * share, *others])
        order = self._random.permutation(self._batch_size)
        batch = [np.concatenate(column)[order] for column in zip(*parts, strict=True)]
        batch[Draw._fields.index("table_size")][:] = sum(draw.table_size for draw in draws)
        return batch


class Reader:
    """Reads batches of one size, and opens a new `Session` whenever the last is of no more use.

    Attributes:
        lock: Is held by the thread whose call uses the session.
        prefetch: The number of batches that are drawn before they are asked for.
        abandoned: While it is true, reads raise `WaitCancelledError`.
    """

    def __init__(self, table: TableClient, batch_size: int, alpha: float | None) -> None:
        """Reads by priority under `alpha`, or from the uniform view if that is None."""
        self._table = table
        self._connection = connection = table.connection
        name = table.names[alpha is None]
        self._obstacle = health.sampling_obstacle(name)
        self._spec = batch_spec(table.layout.specs, batch_size)
        self._sharded = len(connection.shards) > 1
        kind: Callable[..., Session] = _OneServer
        if self._sharded:
            kind = functools.partial(_Shards, alpha=alpha or 0.0)
        self._open = functools.partial(
            kind, connection, name, table.layout.specs, batch_size=batch_size
        )
        self._session: Session | None = None
        self._read_ahead: Job[Columns] | None = None
        self.lock = threading.RLock()
        self.prefetch = 0
        self.abandoned = False
        table.readers.add(self)

    def set_prefetch(self, batches: int) -> None:
        """Sets `prefetch`, for a table on one server. A change ends the session."""
        if batches != self.prefetch:
            self.prefetch = batches
            self._open = functools.partial(self._open, prefetch=batches)
            self.close()

    def session(self) -> Session:
        """Returns the open session, or waits until the table can be sampled and opens one."""
        connection, session = self._connection, self._session
        connection.require_usable()
        if session is None or session.generation != connection.generation:
            self.close()
            self._table.flush()  # The first batches would otherwise hold only the earliest items.
            connection.infos(_ACTION, self._obstacle, self.is_abandoned)
            session = self._session = connection.retrying(self._open, _ACTION)
        return session

    def is_abandoned(self) -> bool:
        """Returns `abandoned`."""
        return self.abandoned

    def is_closed(self) -> bool:
        """Returns whether the last session has been given up."""
        return self._session is None

    def close(self) -> None:
        """Gives up the session, and cancels its reads. The next use opens another."""
        session, self._session, self._read_ahead = self._session, None, None
        if session is not None:
            session.cancelled = True
            # This can take seconds, and so can freeing the iterators, which the job also does.
            self._connection.workers.in_background(lambda: session.cancellation.start_cancel())

    def start(self, function: Callable[[], Any]) -> Job[Any]:
        """Starts a call that reads from the session."""
        return self._connection.start(function, _ACTION)

    def finish(self, job: Job[Any], session: Session, progress: Progress | None = None) -> Any:
        """Waits for a call that reads from `session`. If it fails, the session is given up."""
        try:
            self._connection.wait(
                job.wait,
                _ACTION,
                self._obstacle,
                progress,
                generation=session.generation,
                abandoned=self.is_abandoned,
            )
            return self._connection.result(job)
        except BaseException:
            self.close()
            raise

    def read(self, ahead: bool = False) -> Columns:
        """Returns the next batch, with no graph. `ahead` also starts on the one after."""

        def attempt() -> Columns:
            if self.abandoned:
                raise WaitCancelledError("The call that was reading has been given up.")
            self._connection.before_call(_ACTION)
            session = self.session()
            job, self._read_ahead = self._read_ahead or self.start(session.next_batch), None
            batch = self.finish(job, session)
            if ahead and not self._sharded:
                self._read_ahead = self._connection.workers.submit(session.next_batch)
            return batch

        self._table.send_waiting_items()
        with self.lock:
            return self._connection.retry(attempt, _ACTION, self.is_abandoned)

    def fetch(self, handle: Any) -> Batch:
        """Traces a read from the session whose `handle` the function will be called with."""
        if self._sharded:
            return from_python(self._connection, self._next_of_open_session, self._spec)
        sample = handle.get_next()
        return Batch(Draw(*sample.info), sample.data)

    def _next_of_open_session(self) -> Columns:
        if (session := self._session) is None:
            raise tf.errors.CancelledError(None, None, "The call has been given up.")
        return session.next_batch()
