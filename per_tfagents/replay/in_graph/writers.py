"""Writes into the in-graph buffer: from Python, many items to a call, and from a graph."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from per_tfagents._compat import graphs
from per_tfagents.replay.in_graph.programs import Programs, pad_first_axis
from per_tfagents.replay.in_graph.staging import Call, Staging
from per_tfagents.replay.items import frames
from per_tfagents.replay.items.item_format import ItemFormat
from per_tfagents.replay.items.windows import Row, Window

_SMALLEST_CALL = 8
_MOST_WAITING_ROWS = 512
_MAX_CALL_BYTES = 1 << 22


def _call_size(count: int) -> int:
    """Rounds up to one of a few sizes, since XLA compiles once for each."""
    size = _SMALLEST_CALL
    while size < count:
        size *= 8
    return size


def _largest_call(row_bytes: int) -> int:
    return _call_size(min(_MAX_CALL_BYTES // max(row_bytes, 1), 4096) // 8 + 1)


class _Windows:
    """Windows that will be written in one call. An entry of `items` is a row's serial plus 1."""

    def __init__(self, item_format: ItemFormat, programs: Programs) -> None:
        self._format = item_format
        self._programs = programs
        self.base = 0  # The serial of the first of `rows`.
        self.rows: list[Row] = []
        self.items: list[list[int]] = []
        self.priorities: list[float] = []

    def close(self) -> Call:
        """Returns the call of `add_windows`, and starts to gather anew."""
        rows, items, priorities = self.rows, self.items, self.priorities
        self.rows, self.items, self.priorities = [], [], []
        size = _call_size(max(len(rows), len(items)))
        data = np.zeros((size, self._format.packer.width), np.uint8)
        if rows:
            data[: len(rows)] = [row.data for row in rows]
        entries = np.zeros((size, self._format.rows), np.int64)
        if items:
            entries[: len(items)] = items
        entries = np.where(entries > self.base, self.base - entries, entries)
        values = np.zeros(size)
        values[: len(items)] = priorities
        arguments = [*map(graphs.tensor, (data, entries, values))]
        return Call(("windows", size), self._programs.add_windows, arguments)


class InGraphItemWriter:
    """The `ItemWriter` of all the buffer's streams. It gathers their windows into one call.

    A row's `place` is the count of `Known.failures` when it was written, and its serial plus 1.
    """

    def __init__(self, item_format: ItemFormat, programs: Programs, staging: Staging) -> None:
        self._format = item_format
        self._programs = programs
        self._staging = staging
        most = min(_largest_call(item_format.packer.width), _MOST_WAITING_ROWS)
        self._limit = max(most, _call_size(item_format.rows))
        self._gathered = _Windows(item_format, programs)

    def write(self, windows: Sequence[Window], priorities: np.ndarray | None) -> None:
        """Stores windows, with those of their rows that are not stored yet."""
        staging, gathered, storage = self._staging, self._gathered, self._programs.storage
        values = [math.nan] * len(windows) if priorities is None else priorities.tolist()
        with staging.lock:
            head = staging.current(staging.known.row_head, storage.row_head)
            for window, priority in zip(windows, values, strict=True):
                if max(len(gathered.rows), len(gathered.items)) + self._format.rows > self._limit:
                    head = self._apply(head)
                head = self._gather(window, priority, head)
            if not staging.is_on:
                self._apply(head)

    def _gather(self, window: Window, priority: float, head: int) -> int:
        """Adds a window whose new rows get the serials from `head` on. Returns the next serial."""
        staging, gathered, before = self._staging, self._gathered, head
        if not gathered.items:
            gathered.base = head
        # Rows are stored again if an error may have lost them, or if their stream has paused for
        # so long that they are close to being overwritten.
        failures, oldest = staging.known.failures, window.rows[0].place
        stale = head - self._programs.storage.ring // 2
        again = oldest is None or oldest[0] != failures or oldest[1] <= stale
        rows, items = len(gathered.rows), len(gathered.items)
        try:
            for row in window.rows:
                if again or row.place is None:
                    head += 1
                    row.place = (failures, head)
                    gathered.rows.append(row)
            gathered.items.append(self._format.padded([row.place[1] for row in window.rows]))
            gathered.priorities.append(priority)
            staging.known.row_head = head
            staging.gather(gathered, head - before + 1)
        except BaseException:  # After Ctrl-C, half a window would shift the rows of all later ones.
            del gathered.rows[rows:], gathered.items[items:], gathered.priorities[items:]
            staging.known.row_head = before
            staging.known.failures += 1
            raise
        return head

    def _apply(self, head: int) -> int:
        """Stores what has been gathered, and returns the serial of the next row."""
        rows, base = self._gathered.rows, self._gathered.base
        if not self._gathered.items:
            return head
        # Another thread's graph may have written rows since `base` was read.
        shift = int(self._staging.apply()[0].numpy()) - base
        for row in {id(row): row for row in rows}.values() if shift else ():
            row.place = (row.place[0], row.place[1] + shift)
        return head + shift

    def write_rows(self, rows: np.ndarray, priorities: np.ndarray | None) -> None:
        """Stores independent items."""
        size = min(_call_size(len(rows)), _largest_call(rows[:1].nbytes))
        if priorities is None:
            priorities = np.full(len(rows), np.nan)
        for start in range(0, len(rows), size):
            count = min(size, len(rows) - start)
            chosen = np.minimum(np.arange(size), count - 1) + start
            arguments = [*map(graphs.tensor, (rows[chosen], priorities[chosen], np.int64(count)))]
            call = Call(("items", size), self._programs.add_items, arguments)
            self._staging.add(call, count * (rows.shape[1] + 1))

    def wait_for_room(self) -> None:
        """Returns at once, since the oldest items make room."""

    def flush(self) -> None:
        """Returns at once, since a draw applies whatever is waiting."""

    def close(self) -> None:
        """Does nothing, since the buffer's other streams use this writer too."""


class InGraphTensorWriter:
    """The buffer's `GraphWriter`."""

    def __init__(
        self, item_format: ItemFormat, programs: Programs, staging: Staging, num_envs: int
    ) -> None:
        self._format = item_format
        self._programs = programs
        self._staging = staging
        self._num_envs = num_envs
        self._most_writes = num_envs * (item_format.rows + 1)  # Rows and items, in one step.

    def check_num_envs(self, count: int | None) -> None:
        """Raises `ValueError` if the windower has another number of environments."""
        if self._format.episodic and count not in (None, self._num_envs):
            raise ValueError(
                f"add_batch got {count} environments, but the buffer was made with "
                f"batch_size={self._num_envs}."
            )

    def add_steps(self, leaves: list[tf.Tensor]) -> None:
        """Takes one step of each environment, unless one of them breaks its frame stack."""
        if not tf.executing_eagerly():
            leaves = [tf.ensure_shape(x, [self._num_envs, *x.shape[1:]]) for x in leaves]
        stacks = self._format.stacks.by_choice[self._format.stacks.writable[0]]

        def check() -> list[tf.Operation]:
            message = " Or: ".join(map(frames.not_a_stack_message, stacks.values()))
            return graphs.require(self._programs.stacks_follow(leaves), message)

        def add() -> None:
            with tf.control_dependencies(check() if stacks and not graphs.in_xla() else []):
                self._programs.add_steps(leaves)

        if not tf.executing_eagerly():
            self._staging.run(add)
            return
        with self._staging.lock:
            if stacks:
                self._staging.run(check)
            self._staging.add(Call("steps", self._add_flat_steps, leaves), self._most_writes)

    def _add_flat_steps(self, *leaves: tf.Tensor) -> None:
        self._programs.add_steps(list(leaves))

    def end_episodes(self) -> None:
        """Ends the episodes that `add_steps` has open, and writes their waiting windows."""
        self._staging.apply()
        if self._programs.windower is not None and self._programs.windower.any_open():
            call = Call("end", self._programs.end_episodes)
            self._staging.add(call, self._most_writes, at_once=True)

    def add_rows(self, rows: tf.Tensor, priorities: tf.Tensor | None) -> None:
        """Traces a write of independent items."""
        count = tf.shape(rows, tf.int64)[0]
        if priorities is None:
            priorities = tf.fill([count], tf.constant(np.nan, tf.float64))
        rows, priorities = pad_first_axis([rows, priorities], _SMALLEST_CALL)
        self._staging.run(lambda: self._programs.add_items(rows, priorities, count))
