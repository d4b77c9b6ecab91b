"""Reads raw batches, within the time-out and across restarts."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from per_tfagents.replay.errors import WaitCancelledError
from per_tfagents.replay.reverb import health, tables
from per_tfagents.replay.reverb.connection import BrokenCallError, Connection, Progress
from per_tfagents.replay.reverb.sessions import Session
from per_tfagents.replay.reverb.table_client import TableClient
from per_tfagents.replay.reverb.workers import Job
from per_tfagents.replay.sample_info import Draw

ACTION = "sampling from"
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


def fetch(handle: tf.data.Iterator) -> Batch:
    """Traces a read from the session whose `handle` the function will be called with."""
    sample = handle.get_next()
    return Batch(Draw(*sample.info), sample.data)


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
        self._connection = table.connection
        self._name, self._alpha = table.names[alpha is None], alpha or 0.0
        self._obstacle = health.sampling_obstacle(self._name)
        self._batch_size = batch_size
        self._checked_at = 0.0
        self._session: Session | None = None
        self._read_ahead: Job[Columns] | None = None
        self.lock = threading.RLock()
        self.prefetch = 0
        self.abandoned = False
        table.readers.add(self)

    def set_prefetch(self, batches: int) -> None:
        """Sets `prefetch`. A change ends the session."""
        if batches != self.prefetch:
            self.prefetch = batches
            self.close()

    def session(self) -> Session:
        """Returns the open session, or waits until the table can be sampled and opens one."""
        connection, session = self._connection, self._session
        connection.require_usable()
        if session is not None and session.generation == connection.generation:
            is_recent = time.monotonic() - self._checked_at < _RECHECK_SECONDS
            is_whole = len(session.shards) == len(connection.shards)
            if is_whole or is_recent or self._wait_for_shards() == session.shards:
                return session
        self.close()
        self._table.flush()  # The first batches would otherwise hold only the earliest items.
        reading = self._wait_for_shards(), self._name, self._table.layout.specs, self._batch_size
        self._session = connection.retrying(
            lambda: Session(*reading, self._alpha, self.prefetch, connection.generation), ACTION
        )
        return self._session

    def _wait_for_shards(self) -> list[health.Shard]:
        """Waits until any shard has enough items, and returns all that have."""
        infos = self._connection.infos(ACTION, self._obstacle, self.is_abandoned)
        self._checked_at = time.monotonic()
        return self._ready(infos)

    def _ready(self, infos: Sequence[tables.ServerInfo]) -> list[health.Shard]:
        pairs = zip(self._connection.shards, infos, strict=True)
        return [shard for shard, info in pairs if not tables.why_no_sample(info[self._name])]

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
            # This can take seconds, and so can freeing the iterators, which the job also does.
            self._connection.workers.in_background(lambda: session.cancellation.start_cancel())

    def finish(self, job: Job[Any], session: Session, progress: Progress | None = None) -> Any:
        """Waits for a call that reads from `session`. If it fails, the session is given up."""

        def obstacle(infos: Sequence[tables.ServerInfo]) -> health.Cause | None:
            # Each batch reads from all the session's shards, so one that was cleared blocks it.
            if (ready := self._ready(infos)) and not {*session.shards} <= {*ready}:
                raise BrokenCallError("A shard has lost its items.")
            return self._obstacle(infos)

        try:
            self._connection.wait(
                job.wait,
                ACTION,
                obstacle,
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
            self._connection.before_call(ACTION)
            session = self.session()
            job = self._read_ahead or self._connection.start(session.next_batch, ACTION)
            self._read_ahead = None
            batch = self.finish(job, session)
            if ahead:
                self._read_ahead = self._connection.workers.submit(session.next_batch)
            return batch

        self._table.send_waiting_items()
        with self.lock:
            return self._connection.retry(attempt, ACTION, self.is_abandoned)

    def read_unseen(self, seen: set[int]) -> list[np.ndarray]:
        """Returns the rows of the next batch whose keys are not in `seen`, and adds those to it."""
        columns, fresh = [*map(np.asarray, self.read())], []
        for index, key in enumerate(columns[0].tolist()):
            if key not in seen:
                seen.add(key)
                fresh.append(index)
        return [column[fresh] for column in columns]
