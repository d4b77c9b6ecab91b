"""Writes into the in-graph buffer: from Python, many items to a call, and from a graph."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from per_tfagents._compat import graphs
from per_tfagents.replay.in_graph.guard import Guard
from per_tfagents.replay.in_graph.programs import Programs, pad_first_axis
from per_tfagents.replay.items import frames
from per_tfagents.replay.items.item_format import ItemFormat
from per_tfagents.replay.items.windows import Row, Window

_SMALLEST_CALL = 8
_MAX_CALL_BYTES = 1 << 22


def _call_size(count: int) -> int:
    """Rounds up to one of a few sizes, since XLA compiles once for each."""
    size = _SMALLEST_CALL
    while size < count:
        size *= 8
    return size


def _largest_call(row_bytes: int) -> int:
    return _call_size(min(_MAX_CALL_BYTES // max(row_bytes, 1), 4096) // 8 + 1)


class InGraphItemWriter:
    """The `ItemWriter` of all the buffer's streams. A row's `place` is its `add_windows` entry.

    It needs no guard, because the buffer never writes during a save, restore or clear.
    """

    def __init__(self, item_format: ItemFormat, programs: Programs) -> None:
        self._format = item_format
        self._programs = programs
        self._device = programs.storage.size.device
        self._limit = max(_largest_call(item_format.packer.width), _call_size(item_format.rows))
        self._calls: dict[int, graphs.Direct] = {}

    def write(self, windows: Sequence[Window], priorities: np.ndarray | None) -> None:
        """Stores windows, with those of their rows that are not stored yet."""
        storage = self._programs.storage
        if priorities is None:
            priorities = np.full(len(windows), np.nan)
        done = 0
        while done < len(windows):
            # A paused stream's rows may be close to being overwritten, and are stored again.
            stale = int(graphs.read(storage.row_head)) - storage.ring // 2
            rows: list[Row] = []
            items: list[list[int]] = []
            for window in windows[done : done + self._limit]:
                if len(rows) + self._format.rows > self._limit:
                    break
                oldest = window.rows[0].place
                again = oldest is None or 0 < oldest <= stale
                for row in window.rows:
                    if again or row.place is None:
                        rows.append(row)
                        row.place = -len(rows)
                items.append(self._format.padded([row.place for row in window.rows]))
            self._store(rows, items, priorities[done : done + len(items)])
            done += len(items)

    def _store(self, rows: list[Row], items: list[list[int]], priorities: np.ndarray) -> None:
        size = _call_size(max(len(rows), len(items)))
        data = np.zeros((size, self._format.packer.width), np.uint8)
        for index, row in enumerate(rows):
            data[index] = row.data
            row.place = None  # It stays so if the call fails.
        entries = np.zeros((size, self._format.rows), np.int64)
        entries[: len(items)] = items
        values = np.zeros(size)
        values[: len(items)] = priorities
        arguments = [graphs.tensor(array) for array in (data, entries, values)]
        if size not in self._calls:
            traced = self._programs.add_windows.get_concrete_function(*arguments)
            self._calls[size] = graphs.Direct(traced, self._device)
        base = int(self._calls[size].flat(*arguments)[0].numpy())
        for index, row in enumerate(rows):
            row.place = base + index + 1

    def write_rows(self, rows: np.ndarray, priorities: np.ndarray | None) -> None:
        """Stores independent items."""
        size = min(_call_size(len(rows)), _largest_call(rows[:1].nbytes))
        if priorities is None:
            priorities = np.full(len(rows), np.nan)
        for start in range(0, len(rows), size):
            count = min(size, len(rows) - start)
            chosen = np.minimum(np.arange(size), count - 1) + start
            arguments = rows[chosen], priorities[chosen], np.int64(count)
            with tf.device(self._device):
                self._programs.add_items(*map(tf.constant, arguments))

    def wait_for_room(self) -> None:
        """Returns at once, since the oldest items make room."""

    def flush(self) -> None:
        """Returns at once, since nothing waits here."""

    def close(self) -> None:
        """Does nothing, since the buffer's other streams use this writer too."""


class InGraphTensorWriter:
    """The buffer's `GraphWriter`."""

    def __init__(
        self, item_format: ItemFormat, programs: Programs, guard: Guard, num_envs: int
    ) -> None:
        self._format = item_format
        self._programs = programs
        self._guard = guard
        self._num_envs = num_envs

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

        def add() -> None:
            assertions = []
            if stacks and not graphs.in_xla():
                message = " Or: ".join(map(frames.not_a_stack_message, stacks.values()))
                assertions = graphs.require(self._programs.stacks_follow(leaves), message)
            with tf.control_dependencies(assertions):
                self._programs.add_steps(leaves)

        self._guard.run(add)

    def add_rows(self, rows: tf.Tensor, priorities: tf.Tensor | None) -> None:
        """Stores independent items."""
        count = tf.shape(rows, tf.int64)[0]
        if priorities is None:
            priorities = tf.fill([count], tf.constant(np.nan, tf.float64))
        rows, priorities = pad_first_axis([rows, priorities], _SMALLEST_CALL)
        self._guard.run(lambda: self._programs.add_items(rows, priorities, count))
