"""Writes windows to Reverb."""

from __future__ import annotations

import collections
import contextlib
import functools
import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from per_tfagents._compat import graphs, reverb_internals
from per_tfagents.replay.items.item_format import ItemFormat
from per_tfagents.replay.items.windows import Row, Window
from per_tfagents.replay.reverb import health, layouts, library
from per_tfagents.replay.reverb.connection import POLL_SECONDS, BrokenCallError
from per_tfagents.replay.reverb.health import Shard
from per_tfagents.replay.reverb.table_client import TableClient

_ACTION = "writing to"
# Reverb's writer queues without limit, and complains on stderr from 50 unconfirmed items on.
_MAX_PENDING = 48
_BURST = 48
_BURST_SECONDS = 0.02
_SHARD_RUN = 32  # This many consecutive items go to one shard, so that they can share rows.


class _Stream:
    """One `TrajectoryWriter`, and the items that its server has not confirmed yet."""

    def __init__(self, shard: Shard, keep_alive: int) -> None:
        reverb = library.load()
        # With one cell to a chunk, an item is sent at once, with no chunk left to fill.
        options = reverb.pybind.ConstantChunkerOptions(1, keep_alive)
        self.client = shard.client
        self.writer = reverb_internals.native_writer(self.client, options)
        self.owner = reverb.TrajectoryWriter(self.writer)  # This closes it when collected.
        # The newest cells, which the writer keeps alive, under the row that each holds.
        self.cells: collections.OrderedDict[Row, list[Any]] = collections.OrderedDict()
        self.unconfirmed: list[tuple[Window, float]] = []

    def confirmed(self, seconds: float) -> bool:
        """Returns whether the server confirms all items within that time."""
        try:
            self.owner.flush(0, max(int(1000 * seconds), 1))
        except library.load().DeadlineExceededError:
            return False
        self.unconfirmed.clear()
        return True


class ReverbItemWriter:
    """An `ItemWriter` that sends items in bursts, since one sent alone costs several times as much.

    An item waits until the burst is full, the buffer is used, or 20 ms have passed. Items that a
    time-out or a broken stream leaves unconfirmed also wait here, and go first once the server is
    back. So one that arrived just before the break can be stored twice.
    """

    def __init__(
        self,
        table: TableClient,
        item_format: ItemFormat,
        insert_priority: tf.Variable,
        num_envs: int,
    ) -> None:
        self._table = table
        self._connection = table.connection
        self._layout = table.layout
        self._format = item_format
        self._rows = item_format.rows
        self._insert_priority = insert_priority
        self._keep_alive = 1 if self._layout.inline else (num_envs + 2) * item_format.rows
        self._streams: dict[int, _Stream] = {}  # By the index of the shard.
        self._backlog: collections.deque[tuple[Window, float]] = collections.deque()
        self._written = 0
        self._timer_set = False
        self._lock = threading.RLock()  # The buffer may flush from another thread.
        table.writers.add(self)

    def wait_for_room(self) -> None:
        """Sends the backlog if it makes a burst."""
        self._connection.require_usable()
        self._connection.workers.raise_background_error()
        if len(self._backlog) >= _BURST:
            self._send_all()

    def write(self, windows: Sequence[Window], priorities: np.ndarray | None) -> None:
        """Adds windows to the backlog."""
        values = [math.nan] * len(windows) if priorities is None else priorities.tolist()
        self._backlog.extend(zip(windows, values, strict=True))
        self._set_timer()
        if len(self._backlog) > 2 * _BURST:
            self._send_all()

    def write_rows(self, rows: np.ndarray, priorities: np.ndarray | None) -> None:
        """Adds independent items to the backlog."""
        lengths = [self._rows] * len(rows)
        if self._format.may_have_padding:
            lengths = self._format.real_lengths(tf.constant(rows)).numpy().tolist()
        pairs = zip(rows, lengths, strict=True)
        self.write([Window([*map(Row, item[:length])], 0) for item, length in pairs], priorities)

    def _set_timer(self) -> None:
        if self._backlog and not (self._timer_set or self._connection.closed):
            self._timer_set = True
            self._connection.workers.in_background(self._send_soon)

    def _send_soon(self) -> None:
        try:
            time.sleep(_BURST_SECONDS)
            self.send_what_fits()
        finally:
            self._timer_set = False
        self._set_timer()

    def send_what_fits(self) -> None:
        """Sends waiting items, as far as that needs no long wait and no stream is broken."""
        if self._backlog and self._lock.acquire(timeout=POLL_SECONDS):
            try:
                with contextlib.suppress(BrokenCallError):
                    self._send(wait=False, confirm=False)
            finally:
                self._lock.release()

    def _send_all(self, confirm: bool = False) -> None:
        self._connection.retry(functools.partial(self._send, wait=True, confirm=confirm), _ACTION)

    def _send(self, wait: bool, confirm: bool) -> None:
        """Sends the backlog, and raises `BrokenCallError` with nothing lost if a stream breaks."""
        shards = self._connection.shards
        with self._lock:
            try:
                self._reclaim(lambda index, stream: stream.client is not shards[index].client)
                if self._empty_backlog(wait) and confirm:
                    for stream in self._streams.values():
                        self._confirm(stream)
            except RuntimeError as error:  # A server that shuts down ends its streams for good.
                self._connection.require_usable()
                self._reclaim(lambda *_: True)
                raise BrokenCallError(f"The write broke off: {error}") from error

    def _reclaim(self, broken: Callable[[int, _Stream], bool]) -> None:
        """Closes broken streams, and queues their unconfirmed items again."""
        for index, stream in list(self._streams.items()):
            if broken(index, stream):
                with contextlib.suppress(RuntimeError):
                    stream.confirmed(0)
                self._backlog.extendleft(reversed(stream.unconfirmed))
                self._streams.pop(index).owner.close()

    def _empty_backlog(self, wait: bool) -> bool:
        """Returns whether it did. Without `wait`, it stops when a server is slow to confirm."""
        connection, table = self._connection, self._table
        run = 1 if self._layout.inline else _SHARD_RUN
        insert_priority = float(graphs.read(self._insert_priority))
        table.insert_count()
        while self._backlog:
            index = self._written // run % len(connection.shards)
            if index not in self._streams:
                self._streams[index] = _Stream(connection.shards[index], self._keep_alive)
            stream = self._streams[index]
            if len(stream.unconfirmed) >= _MAX_PENDING // len(table.names):
                if wait:
                    self._confirm(stream)
                elif not stream.confirmed(_BURST_SECONDS):
                    return False
            window, priority = self._backlog[0]
            priority = insert_priority if math.isnan(priority) else priority
            self._create(stream, window, priority, layouts.label_of(window, table.inserts))
            self._backlog.popleft()
            self._written += 1
            table.inserts += 1
        return True

    def _create(self, stream: _Stream, window: Window, priority: float, label: int) -> None:
        layout = self._layout
        if isinstance(layout, layouts.PackedLayout) and layout.inline:
            columns = [stream.writer.Append(layout.whole(window, label))[:1]]
        else:
            columns = [list(c) for c in zip(*self._cells(stream, window, label), strict=True)]
        are_cells = [layout.inline] * len(columns)
        if isinstance(layout, layouts.PackedLayout) and self._format.state_bytes:
            columns.append(stream.writer.Append([None, layout.state(window)])[1:])
            are_cells.append(True)
        for table in self._table.names:
            stream.writer.CreateItem(table, priority, columns, are_cells)
        stream.unconfirmed.append((window, priority))

    def _cells(self, stream: _Stream, window: Window, label: int) -> list[list[Any]]:
        """Returns references to the window's rows. A row is sent when an item first needs it."""
        while len(stream.cells) > self._keep_alive - self._rows:  # This item may push them out.
            stream.cells.popitem(last=False)
        shared = self._layout.shared_rows(window)
        # An item cannot name one cell twice, so each row of padding is a new one.
        padding = [Row(window.rows[-1].data) for _ in range(self._rows - shared)]
        rows = window.rows[:shared] + padding
        for position, row in enumerate(rows):
            if row not in stream.cells:
                cell = self._layout.cell(row.data, position >= shared, label)
                stream.cells[row] = stream.writer.Append(cell)[: len(cell)]
        return [stream.cells[row] for row in rows]

    def _confirm(self, stream: _Stream) -> None:
        if stream.unconfirmed:
            connection = self._connection
            obstacle = health.inserting_obstacle(connection.table)
            connection.wait(stream.confirmed, _ACTION, obstacle, generation=connection.generation)

    def flush(self) -> None:
        """Returns once the servers have confirmed every item."""
        self._connection.require_usable()
        self._connection.workers.raise_background_error()
        self._send_all(confirm=True)

    def close(self) -> None:
        """Drops what is unsent. A later write opens new streams."""
        with self._lock:
            self._backlog.clear()
            while self._streams:
                self._streams.popitem()[1].owner.close()
