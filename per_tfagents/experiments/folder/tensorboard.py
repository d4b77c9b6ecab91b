"""Writes a run's metrics, and its agent's own summaries, for TensorBoard."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

import tensorflow as tf
from absl import logging

from per_tfagents._compat import graphs
from per_tfagents._util import paths
from per_tfagents.experiments.folder.metrics_file import Record

_AGENT_SUMMARY_PERIOD = 1000  # Gradient steps; only an agent outside XLA writes its own summaries.
_FLUSH_SECONDS = 60
# A writer that flushed by itself would raise a full disk's error inside a train step. These are
# about the largest values that TensorFlow takes, so that only `_flush` touches the disk.
_NEVER_FLUSH = {"max_queue": 2**31 - 1, "flush_millis": 2_000_000}


class TensorBoard:
    """The event files of one run. A failure to write them is logged, and never ends the run.

    Args:
        directory: Where the files go. It is made at the first write.
        train_step_counter: The agent's counter.
    """

    def __init__(self, directory: Path, train_step_counter: tf.Variable) -> None:
        self._directory = directory
        self._counter = train_step_counter
        self._resources = contextlib.ExitStack()
        self._writer: tf.summary.SummaryWriter | None = None
        self._flushed_at = -float("inf")
        # A traced train step keeps the writer that it was traced with, even after that has failed.
        self._graphs_may_write = graphs.variable(True, tf.bool, "graphs_may_write")

    def _should_record(self) -> bool | tf.Tensor:
        if tf.executing_eagerly():
            return True
        return tf.equal(self._counter % _AGENT_SUMMARY_PERIOD, 0) & self._graphs_may_write

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Collects the summaries that are written inside the block."""
        if time.monotonic() - self._flushed_at > _FLUSH_SECONDS:
            self._flush()
        writer = self._writer or tf.summary.create_noop_writer()
        with writer.as_default(), tf.summary.record_if(self._should_record):
            yield

    def write(self, record: Record) -> None:
        """Writes the numbers and the priority histograms of one line of metrics."""
        if self._writer is None:
            self._flush()
        step = record["env_steps"]
        with self.recording():
            for group, values in {"Run": record, "Replay": record["replay"]}.items():
                for name, value in values.items():
                    if isinstance(value, int | float):
                        tf.summary.scalar(f"{group}/{name}", value, step)
            if histogram := record["replay"]["priority_histogram"]:
                for name in ("stored", "drawn"):
                    tag = f"Replay/priorities_{name}"
                    _write_histogram(tag, histogram["edges"], histogram[name], step)
        if self._writer is not None:
            self._flush()

    def _flush(self) -> None:
        """Writes what is queued. After a failure it starts a new file, since the old is torn."""
        self._flushed_at = time.monotonic()
        try:
            self._writer = self._writer or self._open()
            type(self._writer).flush(self._writer)
        except (OSError, tf.errors.OpError) as error:
            self._writer = None
            self._graphs_may_write.assign(False)
            logging.error("Writing %s failed; it will have a gap: %s", self._directory, error)

    def _open(self) -> tf.summary.SummaryWriter:
        self._directory.mkdir(exist_ok=True)
        alias = self._resources.enter_context(paths.plain_alias(self._directory))
        writer = tf.summary.create_file_writer(str(alias), **_NEVER_FLUSH)
        # `as_default` flushes as it ends, and if that fails it leaves this writer as the default.
        writer.flush = lambda: None
        self._resources.callback(_close, writer)
        return writer

    def close(self) -> None:
        """Writes what is queued, if it can, and closes the files."""
        self._resources.close()


def _close(writer: tf.summary.SummaryWriter) -> None:
    with contextlib.suppress(tf.errors.OpError):
        writer.close()


def _write_histogram(tag: str, edges: list[float], shares: list[float], step: int) -> None:
    histogram = tf.compat.v1.HistogramProto(
        min=edges[0], max=edges[-1], num=1, bucket_limit=edges[1:], bucket=shares
    )
    summary = tf.compat.v1.Summary(value=[tf.compat.v1.Summary.Value(tag=tag, histo=histogram)])
    tf.summary.experimental.write_raw_pb(summary.SerializeToString(), step)
