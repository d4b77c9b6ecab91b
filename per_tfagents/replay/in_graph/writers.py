"""Writes into the in-graph buffer: from Python, many items to a call, and from a graph."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import tensorflow as tf

from per_tfagents._compat import graphs
from per_tfagents.replay.in_graph.gate import SMALLEST_CALL, Gate, call_size, largest_call
from per_tfagents.replay.in_graph.programs import Programs, pad_first_axis
from per_tfagents.replay.items import frames
from per_tfagents.replay.items.windows import Block, Row, Window
from per_tfagents.replay.sharing import Runner

_FEW_ITEMS = 64  # No more than this are cheaper to add to the chunk than to give their own call.
_INSERT_PRIORITIES = itertools.repeat(math.nan)

CallPython = Callable[[Callable[..., object], list[tf.Tensor]], None]


def _filled(rows: np.ndarray, size: int, value: int) -> np.ndarray:
    return np.pad(rows, [(0, size - len(rows)), (0, 0)], constant_values=value)


class InGraphWriter:
    """The `ItemWriter` of all the buffer's streams, and its `GraphWriter`."""

    def __init__(
        self, programs: Programs, run: Runner[Programs], gate: Gate, call_python: CallPython
    ) -> None:
        self._storage = programs.storage
        self._call_python = call_python
        self._format = programs.item_format
        self._windower = programs.windower
        self._run = run
        self._gate = gate
        item_format, storage = programs.item_format, programs.storage
        self._worst_case = storage.capacity * (item_format.stride + item_format.history + 1)

    def write(self, windows: Sequence[Window], priorities: np.ndarray | None) -> None:
        """Stores windows, with those of their rows that are not stored yet."""
        values = _INSERT_PRIORITIES if priorities is None else priorities.tolist()
        self._gate.write(zip(windows, values))  # noqa: B905

    def write_rows(self, rows: np.ndarray, priorities: np.ndarray | None) -> None:
        """Stores independent items."""
        if len(rows) <= _FEW_ITEMS and not self._format.may_have_padding:
            self.write([Window([*map(Row, item)], 0) for item in rows], priorities)
            return
        size = min(call_size(len(rows)), largest_call(rows[:1].nbytes))
        values = np.full(len(rows), np.nan) if priorities is None else priorities

        def add() -> None:
            for start in range(0, len(rows), size):
                count = min(size, len(rows) - start)
                chosen = np.minimum(np.arange(size), count - 1) + start
                arrays = rows[chosen], values[chosen], np.int64(count)
                self._gate.room.make(count * self._format.rows, count)
                self._run(Programs.add_items, *map(graphs.tensor, arrays))

        self._gate.run(add)

    def add_stream(self, blocks: Iterable[Block]) -> None:
        """Stores the consecutive blocks of one stream, in calls of few sizes."""
        reach = self._format.rows
        # An item may start in an earlier call, and a graph may have written rows since then.
        recent = np.zeros(reach, np.int64)

        def add(rows: np.ndarray, items: np.ndarray, starts: np.ndarray, size: int) -> np.ndarray:
            head = int(graphs.read(self._storage.row_head))
            serials = np.concatenate([recent, head + np.arange(len(rows))])[items + reach]
            oldest = serials[-self._storage.capacity :].min(initial=head)  # Of those that stay.
            self._gate.room.keep(int(oldest), head + len(rows), len(items))
            listed = _filled(np.column_stack([starts, serials]), size, -1)
            arrays = _filled(rows, size, 0), np.append([head, len(rows)], listed)
            tensors = map(graphs.tensor, (*arrays, np.full(size, np.nan)))
            head = int(self._run(Programs.add_chunk, *tensors))
            return np.concatenate([recent, head + np.arange(len(rows))])[-reach:]

        for rows, items, starts in blocks:
            size = min(call_size(len(rows) + reach), largest_call(rows[0].nbytes))
            size = max(size, call_size(2 * reach))
            stride = size - reach  # Several items can end in an episode's last row.
            for at in range(0, len(rows), stride):
                own = slice(*np.searchsorted(items[:, -1], [at, at + stride]))
                part = rows[at : at + stride], items[own] - at, starts[own]
                recent = self._gate.run(functools.partial(add, *part, size))

    def wait_for_room(self) -> None:
        """Returns at once, since the oldest items make room."""

    def flush(self) -> None:
        """Returns at once, since a draw applies whatever is waiting."""

    def close(self) -> None:
        """Does nothing, since the buffer's other streams use this writer too."""

    def check_num_envs(self, count: int | None) -> None:
        """Raises `ValueError` if the windower has another number of environments."""
        if self._windower is not None and count not in (None, self._windower.num_envs):
            raise ValueError(
                f"add_batch got {count} environments, but the buffer was made with "
                f"batch_size={self._windower.num_envs}."
            )

    def add_steps(self, leaves: list[tf.Tensor]) -> None:
        """Takes one step of each environment, unless one of them breaks its frame stack."""
        assert self._windower is not None
        if not tf.executing_eagerly():
            leaves = [tf.ensure_shape(x, [self._windower.num_envs, *x.shape[1:]]) for x in leaves]
        stacks = self._format.stacks.by_choice[self._format.stacks.writable[0]]

        def add() -> None:
            checks = []
            if stacks and not graphs.in_xla():
                message = " Or: ".join(map(frames.not_a_stack_message, stacks.values()))
                checks = graphs.require(self._run(Programs.stacks_follow, *leaves), message)
            with tf.control_dependencies(checks):
                self._run(Programs.add_steps, *leaves)

        self._make_room(self._windower.num_envs)
        self._gate.run(add)

    def _make_room(self, steps: int) -> None:
        """Makes room now, or has a graph ask Python for it when it is due, which XLA cannot."""
        if self._storage.first_ring >= self._worst_case:
            return
        rows = steps * (self._format.history + 1)

        def make() -> None:
            self._gate.run(lambda: self._gate.room.make(rows, 0))

        if tf.executing_eagerly():
            make()
        elif graphs.in_xla():
            self._reserve(self._worst_case)
        else:
            tf.cond(
                self._storage.row_head + rows > self._gate.room.safe_head,
                lambda: self._call_python(make, []),
                lambda: None,
            )

    def _reserve(self, rows: int) -> None:
        with tf.init_scope():
            self._gate.run(lambda: self._gate.room.require(rows))

    def end_episodes(self) -> None:
        """Ends the episodes that `add_steps` has open, and writes their waiting windows."""
        if self._windower is not None and self._windower.any_open():
            self._gate.run(lambda: self._run(Programs.end_episodes))

    def add_rows(self, rows: tf.Tensor, priorities: tf.Tensor | None) -> None:
        """Traces a write of independent items. They get all the room that they can need, now."""
        self._reserve(self._storage.capacity * self._format.rows)
        count = tf.shape(rows, tf.int64)[0]
        if priorities is None:
            priorities = tf.fill([count], tf.constant(np.nan, tf.float64))
        padded = pad_first_axis([rows, priorities], SMALLEST_CALL)
        self._gate.run(lambda: self._run(Programs.add_items, *padded, count))
