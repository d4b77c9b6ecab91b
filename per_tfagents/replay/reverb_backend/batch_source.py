"""The Reverb buffer as a train round sees it."""

from __future__ import annotations

import time
import weakref
from typing import Any

import numpy as np
import tensorflow as tf

from per_tfagents._compat import graphs
from per_tfagents.prioritization.state import PriorityState
from per_tfagents.replay import sample_info
from per_tfagents.replay.batch_source import BatchSource, Call
from per_tfagents.replay.errors import SourceInterruptedError
from per_tfagents.replay.items.fields import Fields
from per_tfagents.replay.reverb_backend import readers, tables
from per_tfagents.replay.reverb_backend.connection import OP_ERRORS, POLL_SECONDS, BrokenCallError
from per_tfagents.replay.reverb_backend.layouts import Layout
from per_tfagents.replay.reverb_backend.priorities import PriorityWriter, Update
from per_tfagents.replay.reverb_backend.table_client import TableClient
from per_tfagents.replay.reverb_backend.workers import Job
from per_tfagents.replay.sample_info import Sample, SampleInfo

# An op's name appears in its errors, which tells Reverb's failures from the agent's.
_SCOPE = "per_tfagents_reverb"
# How long a cancelled call is waited for if its update op may be stuck on a server that is gone.
_STUCK_SECONDS = 5.0
# Drawing ahead, and sending several updates as one, delays priorities by about 20 batches. That is
# done only in a table of many more.
_BATCHES_AHEAD = 8
_LEAST_BATCHES = 64

_Handle = tuple[Any, tf.Tensor]  # The session's handle, and the table's insert count.
_RawBatch = tuple[readers.Batch, tf.Tensor]  # A batch, and the table's insert count.


def decode_prioritized(
    layout: Layout, state: PriorityState, batch: readers.Batch, insert_count: tf.Tensor
) -> Sample:
    """Returns a raw batch's experience and its info with weights, and counts the batch."""
    experience, mask = layout.decode(batch.data)
    age = insert_count - 1 - layout.insert_indices(batch.data)
    age = tf.where(age < 0, tf.zeros_like(age), age)  # An unknown age stays NaN.
    return experience, sample_info.weighted(batch.draw, mask, age, state)


class ReverbBatchSource(BatchSource):
    """Reads and updates the table from a train round. `BatchSource` describes the methods."""

    in_graph = False

    def __init__(
        self,
        table: TableClient,
        state: PriorityState,
        priorities: PriorityWriter,
        batch_size: int,
        capacity: int,
        fields: Fields,
        uniform: bool,
    ) -> None:
        self._table = table
        self._state = state
        self._priorities = priorities
        self._fields = fields
        self._uniform = uniform
        alpha = None if uniform and len(table.names) > 1 else tables.fixed_alpha(state.scheme)
        self._reader = readers.Reader(table, batch_size, alpha)
        self._batch_size = batch_size
        self._capacity = capacity
        self._may_lag = False
        self._compiled: weakref.WeakSet[Call] = weakref.WeakSet()
        self.device = state.batches.device
        self.eta = state.eta

    def wait_until_ready(self) -> _Handle:
        """Waits until the table can be sampled."""
        is_large = min(self._table.inserts, self._capacity) >= _LEAST_BATCHES * self._batch_size
        with self._reader.lock:
            self._reader.set_prefetch(_BATCHES_AHEAD if self._may_lag and is_large else 0)
            handle = self._reader.session().handle
        return handle, graphs.tensor(np.float64(self._table.insert_count()))

    def run(self, call: Call, handle: _Handle, *arguments: tf.Tensor) -> Any:
        """Makes the call on a worker thread, and cancels it if the wait for it fails."""
        if not self._reader.prefetch:  # Otherwise this call's batches are already drawn.
            self._table.send_waiting_items()
        with self._reader.lock:
            session = self._reader.session()
            tensors = tf.nest.flatten((session.handle, handle[1]), expand_composites=True)
            job = self._reader.start(
                lambda: call(*tensors, *arguments, cancellation=session.cancellation)
            )
            try:
                result = self._reader.finish(job, session, lambda: self._progress(call))
            except BaseException as error:
                self._wait_for_end(job)
                if _is_reverbs_failure(error):
                    raise SourceInterruptedError(str(error)) from error
                raise
        self._compiled.add(call)
        return result

    def _progress(self, call: Call) -> int | None:
        """The first call compiles, for any length of time, while it holds the variables."""
        return int(graphs.read(self._state.batches)) if call in self._compiled else None

    def _wait_for_end(self, job: Job[Any]) -> None:
        """Waits for a cancelled call, which ends with the gradient step that it is taking."""
        connection, alive_at = self._table.connection, time.monotonic()
        while not job.wait(POLL_SECONDS):
            gone = connection.closed or any(shard.is_silent() for shard in connection.shards)
            if not (gone and self._table.updates_can_stick):
                alive_at = time.monotonic()
            elif time.monotonic() - alive_at > _STUCK_SECONDS:
                return

    def allow_lag(self) -> None:
        """Takes note, and draws ahead from the time that the table is large enough."""
        self._may_lag = len(self._table.connection.shards) == 1

    def block_size(self) -> int:
        """Allows blocks while it draws ahead, but not for ranks, whose period counts updates."""
        joins = self._reader.prefetch and self._state.scheme.rerank_period is None
        return _BATCHES_AHEAD if joins else 1

    def fetch(self, handle: _Handle) -> _RawBatch:
        """Reads the next batch from the servers."""
        with tf.name_scope(_SCOPE):
            return self._reader.fetch(handle[0]), handle[1]

    def decode(self, batch: _RawBatch) -> Sample:
        """Unpacks the batch, and weights it."""
        if not self._uniform:
            sample = decode_prioritized(self._table.layout, self._state, *batch)
            return self._fields.decode_strings(sample)
        self._state.batches.assign_add(1)
        experience, mask = self._table.layout.decode(batch[0].data)
        # Without a uniform view the draws follow the priorities, which these weights undo.
        draw = batch[0].draw
        weight = tf.cast(1 / (tf.cast(draw.table_size, tf.float64) * draw.probability), tf.float32)
        return self._fields.decode_strings((experience, SampleInfo(*draw, weight, mask)))

    def prioritize(self, batch: _RawBatch, errors: tf.Tensor, has_error: tf.Tensor) -> Update:
        """Does the part of the update that compiles under XLA."""
        indices = self._table.layout.insert_indices(batch[0].data)
        return self._priorities.prepare(batch[0].draw.key, errors, has_error, indices)

    def commit(self, handle: _Handle, update: Update) -> None:
        """Sends the priorities to the servers."""
        with tf.name_scope(_SCOPE):
            self._priorities.write(update, self._reader.is_closed)


class SharingBatchSource(ReverbBatchSource):
    """A source for a round that has other sources too.

    A call can be cancelled through only one session. So this one reads through Python, where each
    read keeps the time-out and outlives a restart by itself.
    """

    def wait_until_ready(self) -> tuple[()]:  # type: ignore[override]
        """Waits until the table can be sampled."""
        super().wait_until_ready()
        return ()

    def run(self, call: Call, handle: Any, *arguments: tf.Tensor) -> Any:
        """Makes the call on a worker thread, so that this one hears signals."""
        connection = self._table.connection
        job = self._reader.start(lambda: call(*arguments))
        try:
            connection.wait(job.wait, "sampling from", progress=lambda: None)
        except BaseException:
            self._wait_for_end(job)
            raise
        return connection.result(job)

    def fetch(self, handle: Any) -> _RawBatch:
        """Reads the next batch from the servers."""

        def read() -> readers.Columns:
            return [*self._reader.read(), np.float64(self._table.insert_count())]

        batch = readers.batch_spec(self._table.layout.specs, self._batch_size)
        spec = batch, tf.TensorSpec([], tf.float64)
        return readers.from_python(self._table.connection, read, spec)

    def commit(self, handle: Any, update: Update) -> None:
        """Sends the priorities to the servers."""
        self._priorities.write(update)


def _is_reverbs_failure(error: BaseException) -> bool:
    is_op = isinstance(error, OP_ERRORS) and _SCOPE in error.message
    return is_op or isinstance(error, BrokenCallError)
