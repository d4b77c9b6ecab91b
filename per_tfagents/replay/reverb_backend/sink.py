"""Writes windows to Reverb."""

from __future__ import annotations

import collections
import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from per_tfagents._compat import graphs
from per_tfagents.replay.items.item_format import ItemFormat
from per_tfagents.replay.items.windows import Window
from per_tfagents.replay.reverb_backend import layouts, library
from per_tfagents.replay.reverb_backend.connection import POLL_SECONDS, Connection
from per_tfagents.replay.reverb_backend.shard import Shard
from per_tfagents.replay.reverb_backend.workers import Job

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
        self.client = shard.client
        self.unconfirmed: list[tuple[Window, float]] = []

    def confirmed(self, seconds: float) -> bool:
        try:
            self.owner.flush(0, max(int(1000 * seconds), 1))
        except library.load().DeadlineExceededError:
            return False
        self.unconfirmed.clear()
        return True


class ReverbSink:
    """Sends items in bursts, since one sent alone costs several times as much.

    An item waits until the burst is full, the buffer is used, or 20 ms have passed. Items that a
    time-out or a broken stream leaves unconfirmed also wait here, and go first once the server is
    back. So one that arrived just before the break can be stored twice.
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

    def _send(self, patient: bool = True, confirm: bool = False) -> None:
        for attempts_left in (2, 1, 0):
            try:
                with self._lock:
                    self._reclaim(lambda index, stream: stream.client is not self._client(index))
                    if self._empty_backlog(patient) and confirm:
                        for stream in self._streams.values():
                            self._confirm(stream)
                    return
            except RuntimeError:  # A server that shuts down ends its streams for good.
                self._connection.require_usable()
                self._reclaim(lambda *_: True)
                if not patient:
                    return
                if not attempts_left:
                    raise
                self._connection.infos("writing to")

    def _client(self, index: int) -> Any:
        return self._connection.shards[index].client

    def _reclaim(self, broken: Callable[[int, _Stream], bool]) -> None:
        """Closes broken streams, and queues their unconfirmed items again."""
        with self._lock:
            for index, stream in list(self._streams.items()):
                if broken(index, stream):
                    with contextlib.suppress(RuntimeError):
                        stream.confirmed(0)
                    self._backlog.extendleft(reversed(stream.unconfirmed))
                    self._streams.pop(index).owner.close()

    def _empty_backlog(self, patient: bool) -> bool:
        connection = self._connection
        run = 1 if self._layout.inline else _SHARD_RUN
        insert_priority = float(graphs.read(self._insert_priority))
        connection.clock()
        while self._backlog:
            index = self._written // run % len(connection.shards)
            if index not in self._streams:
                self._streams[index] = _Stream(connection.shards[index], self._keep_alive)
            stream = self._streams[index]
            if len(stream.unconfirmed) >= _MAX_PENDING // len(self._tables):
                if patient:
                    self._confirm(stream)
                elif not stream.confirmed(_BURST_SECONDS):
                    return False
            window, priority = self._backlog[0]
            self._create(stream, window, priority or insert_priority, connection.inserts)
            self._backlog.popleft()
            self._written += 1
            connection.inserts += 1
        return True

    def _create(self, stream: _Stream, window: Window, priority: float, birth: int) -> None:
        layout = self._layout
        if isinstance(layout, layouts.PackedLayout) and layout.inline:
            columns = [stream.writer.Append(layout.whole(window, birth))]
        else:
            columns = [list(c) for c in zip(*self._cells(stream, window, birth), strict=True)]
        for table in self._tables:
            stream.writer.CreateItem(table, priority, columns, [layout.inline] * len(columns))
        stream.unconfirmed.append((window, priority))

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

    def _confirm(self, stream: _Stream) -> None:
        if stream.unconfirmed:
            self._connection.wait(stream.confirmed, "writing to", self._connection.can_insert)

    def flush(self) -> None:
        self._connection.require_usable()
        self._send(confirm=True)

    def close(self) -> None:
        """Drops what is unsent. A later write opens new streams."""
        with self._lock:
            self._backlog.clear()
            while self._streams:
                self._streams.popitem()[1].owner.close()
