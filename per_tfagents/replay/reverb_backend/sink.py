"""Writes windows to Reverb."""

from __future__ import annotations

import collections
import threading
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from absl import logging

from per_tfagents.replay.item_format import ItemFormat
from per_tfagents.replay.reverb_backend import layouts, library
from per_tfagents.replay.reverb_backend.connection import POLL_SECONDS, Connection, Shard
from per_tfagents.replay.reverb_backend.workers import Job
from per_tfagents.replay.windowing import Window
from per_tfagents.support import graphs

# Reverb's writer queues without limit, and complains on stderr from 50 unconfirmed items on.
_MAX_PENDING = 48
_BURST = 48
_BURST_SECONDS = 0.02
_SHARD_RUN = 32  # Consecutive items that go to one shard, so that they can share rows.


class _Stream:
    """One `TrajectoryWriter`, driven below its Python layer, which costs more than the write."""

    def __init__(self, shard: Shard, keep_alive: int) -> None:
        reverb = library.load()
        # One cell to a chunk: an item is then sent at once, with no chunk left to fill.
        options = reverb.pybind.ConstantChunkerOptions(1, keep_alive)
        self.writer = shard.client._client.NewTrajectoryWriter(options, False)
        self.owner = reverb.TrajectoryWriter(self.writer)  # Closes it when collected.
        self.cells = 0
        self.pending = 0

    def confirmed(self, allowed: int, seconds: float) -> bool:
        try:
            self.owner.flush(allowed, max(int(1000 * seconds), 1))
        except library.load().DeadlineExceededError:
            return False
        self.pending = min(self.pending, allowed)
        return True


class ReverbSink:
    """Sends items in bursts, since one sent alone costs several times as much.

    An item waits until the burst is full, the buffer is used, or 20 ms have passed. Items that a
    time-out leaves unsent also wait here, and go first once the server is back.
    """

    def __init__(
        self,
        connection: Connection,
        layout: layouts.Layout,
        item_format: ItemFormat,
        tables: Sequence[str],
        insert_priority: tf.Variable,
        lanes: int,
    ) -> None:
        self._connection = connection
        self._layout = layout
        self._rows = item_format.rows
        self._tables = tables
        self._insert_priority = insert_priority
        self._keep_alive = 1 if layout.inline else (lanes + 2) * item_format.rows
        self._streams: dict[int, _Stream] = {}
        self._backlog: collections.deque[tuple[Window, float | None]] = collections.deque()
        self._written = 0
        self._timer_set = False
        self._lock = threading.RLock()  # The buffer may flush from another thread.
        connection.sinks.add(self)

    def wait_for_room(self) -> None:
        self._connection.require_usable()
        if len(self._backlog) >= _BURST:
            self._send()

    def write(self, windows: Sequence[Window], priorities: np.ndarray | None) -> None:
        values = [None] * len(windows) if priorities is None else priorities.tolist()
        self._backlog.extend(zip(windows, values, strict=True))
        self._set_timer()
        if len(self._backlog) > 2 * _BURST:
            self._send()

    def _set_timer(self) -> None:
        if self._backlog and not (self._timer_set or self._connection.closed):
            self._timer_set = True
            Job(self._send_soon)

    def _send_soon(self) -> None:
        """Runs in the background. It leaves errors for the writing thread to meet."""
        try:
            time.sleep(_BURST_SECONDS)
            self.send_what_fits()
        finally:
            self._timer_set = False
        self._set_timer()

    def send_what_fits(self) -> None:
        """Sends waiting items, as far as that needs no long wait."""
        if self._backlog and self._lock.acquire(timeout=POLL_SECONDS):
            try:
                self._send(patient=False)
            finally:
                self._lock.release()

    def _send(self, patient: bool = True) -> None:
        connection, failures = self._connection, 0
        run = 1 if self._layout.inline else _SHARD_RUN
        with self._lock:
            insert_priority = float(graphs.read(self._insert_priority))
            connection.clock()
            while self._backlog:
                index = self._written // run % len(connection.shards)
                stream = self._streams.get(index) or self._open(index)
                window, priority = self._backlog[0]
                try:
                    if stream.pending + len(self._tables) > _MAX_PENDING:
                        if patient:
                            self._confirm(stream, 0)
                        elif not stream.confirmed(0, _BURST_SECONDS):
                            return
                    self._create(stream, window, priority or insert_priority, connection.inserts)
                except RuntimeError as error:
                    failures += 1
                    self._replace(index, error, give_up=failures > 2)
                    if not patient:
                        return
                    connection.infos("writing to")
                    continue
                self._backlog.popleft()
                self._written += 1
                connection.inserts += 1

    def _open(self, index: int) -> _Stream:
        stream = self._streams[index] = _Stream(self._connection.shards[index], self._keep_alive)
        return stream

    def _replace(self, index: int, error: RuntimeError, give_up: bool = False) -> None:
        """A server that shuts down ends its streams for good."""
        self._connection.require_usable()
        stream = self._streams.pop(index)
        stream.owner.close()
        if give_up:
            raise error
        logging.warning(
            "The stream to %s broke (%s), and up to %d items with it. Reconnecting.",
            self._connection.shards[index].address,
            error,
            stream.pending,
        )

    def _create(self, stream: _Stream, window: Window, priority: float, birth: int) -> None:
        layout = self._layout
        if isinstance(layout, layouts.PackedLayout) and layout.inline:
            columns = [stream.writer.Append(layout.whole(window, birth))]
        else:
            columns = [list(c) for c in zip(*self._cells(stream, window, birth), strict=True)]
        for table in self._tables:
            stream.writer.CreateItem(table, priority, columns, [layout.inline] * len(columns))
            stream.pending += 1

    def _cells(self, stream: _Stream, window: Window, birth: int) -> list[list[Any]]:
        """References to the window's rows. A row is sent when the first item needs it."""
        shared = self._layout.shared_rows(window)
        expiring = stream.cells + self._rows - self._keep_alive
        cells = []
        for row in window.rows[:shared]:
            if row.place is None or row.place[0] is not stream or row.place[1] < expiring:
                cell = stream.writer.Append(self._layout.cell(row.data, True, birth))
                row.place = (stream, stream.cells, cell)
                stream.cells += 1
            cells.append(row.place[2])
        for _ in range(self._rows - shared):  # An item cannot name one cell twice.
            cells.append(
                stream.writer.Append(self._layout.cell(window.rows[-1].data, False, birth))
            )
            stream.cells += 1
        return cells

    def _confirm(self, stream: _Stream, allowed: int) -> None:
        connection = self._connection
        connection.wait(
            lambda seconds: stream.confirmed(allowed, seconds), "writing to", connection.can_insert
        )

    def flush(self) -> None:
        self._connection.require_usable()
        with self._lock:
            if self._backlog:
                self._send()
            for index, stream in list(self._streams.items()):
                try:
                    if stream.pending:
                        self._confirm(stream, 0)
                except RuntimeError as error:
                    self._replace(index, error)

    def close(self) -> None:
        """Drops what is unsent. A later write opens new streams."""
        with self._lock:
            self._backlog.clear()
            while self._streams:
                self._streams.popitem()[1].owner.close()
