"""The way to the in-graph buffer's variables, at which one update and then one chunk may wait.

A call into TensorFlow costs more than the work in it. So a loop's priority update and its writes
wait here, and run inside its next draw. Whatever else uses the variables applies them first.

A user's graph can use the variables at any time, without passing through Python. So once one has
been traced on the buffer, nothing waits any longer.
"""

from __future__ import annotations

import contextlib
import secrets
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from per_tfagents._compat import forks, graphs
from per_tfagents._util.locks import SharedLock
from per_tfagents.replay.draws import Axes
from per_tfagents.replay.in_graph.programs import Programs
from per_tfagents.replay.in_graph.room import Room
from per_tfagents.replay.items.item_format import ItemFormat
from per_tfagents.replay.items.windows import Row, Window
from per_tfagents.replay.sample_info import Sample
from per_tfagents.replay.sharing import Runner

_Result = TypeVar("_Result")
SMALLEST_CALL = 8
_MOST_ROWS = 512
_MAX_CALL_BYTES = 1 << 22


class Gate:
    """Keeps all uses of the variables in order.

    XLA locks a program's variables while it runs, so programs are safe beside each other. A save,
    restore or clear takes many ops, and so needs the variables to itself. It keeps out calls from
    Python with one lock, train calls with another, and a user's graphs with a mutex op.

    Attributes:
        room: Keeps the ring long enough. Use it inside `run`.
    """

    def __init__(self, programs: Programs, run: Runner[Programs], may_grow: bool) -> None:
        self.room = Room(programs, run, may_grow, self.exclusive)
        self._programs = programs
        self._run = run
        self._update: tuple[Sequence[tf.Tensor], bool] | None = None
        self._chunk: Chunk | None = None
        # These two save a read. Any use of the variables that may change them resets them.
        self._has_items = False
        self._head: int | None = None  # Where the last chunk ended.
        self._is_open = False
        self._is_exclusive = False
        self._is_used_under_xla = False
        self._readers: set[weakref.ref[Any]] = set()
        self._lock = threading.RLock()
        self._training = SharedLock()
        with tf.device("CPU:0"):
            self._mutex = tf.raw_ops.MutexV2(shared_name=f"per_tfagents_{secrets.token_hex(8)}")
        weakref.finalize(self, graphs.destroy_resource, self._mutex).atexit = False

    # What may wait.

    def write(self, items: Iterable[tuple[Window, float]]) -> None:
        """Adds windows, each with its priority, to the chunk."""
        with self._lock:
            for window, priority in items:
                if self._chunk is None:
                    storage = self._programs.storage
                    head, self._head = self._head, None
                    if head is None or self._is_open:
                        head = int(graphs.read(storage.row_head))
                    self._chunk = Chunk(self._programs.item_format, storage.first_ring, head)
                if not self._chunk.add(window, priority):
                    self.apply()
            if self._is_open or self._readers:
                self.apply()

    def update(self, tensors: Sequence[tf.Tensor], raw: bool, may_wait: bool) -> None:
        """Takes the arguments of `Programs.update`. An update that makes a sort due never waits."""
        with self._lock:
            self.apply()
            self._update = tensors, raw
            sorts = not raw and self._programs.sort_is_due(after_updates=1)
            if sorts or not may_wait or self._is_open or self._readers:
                self.apply()
            if sorts:
                self._run(Programs.rerank)

    def apply(self) -> None:
        """Runs whatever waits."""
        forks.refuse_forked_child()
        with self._lock:
            if self._update is None and self._chunk is None:
                return
            if not tf.executing_eagerly():
                with tf.init_scope():
                    self.apply()
            update, self._update = self._update, None
            if update is not None:
                self._run(Programs.update, *update[0], raw=update[1])
            chunk, self._chunk = self._chunk, None
            if chunk:
                self.room.keep(chunk.oldest, chunk.end, len(chunk))
                head = self._run(Programs.add_chunk, *chunk.tensors())
                self._head = chunk.written_at(int(head.numpy()))

    def draw(self, size: int, uniform: bool, axes: Axes) -> Sample:
        """Draws now. If an update waits, one call runs it, the chunk and the draw.

        Raises:
            ValueError: If the buffer is empty.
        """
        with self._lock:
            self._require_items()
            if self._update is None:
                self.apply()
                return self._run(Programs.draw, size=size, uniform=uniform, axes=axes)
            (update, raw), chunk = self._update, self._chunk
            self._update = self._chunk = None
            if chunk:
                self.room.keep(chunk.oldest, chunk.end, len(chunk))
            sample = self._run(
                Programs.update_write_and_draw,
                *update,
                *(chunk.tensors() if chunk else ()),
                split=len(update),
                raw=raw,
                size=size,
                uniform=uniform,
                axes=axes,
            )
            if chunk:  # It has waited, so there is no graph that could have moved the head.
                self._head = chunk.written_at(chunk.head)
            return sample

    def _require_items(self) -> None:
        """Raises `ValueError` if the buffer is empty. A chunk never leaves it so."""
        forks.refuse_forked_child()
        if not self._chunk and (self._is_open or not self._has_items):
            self._programs.require_items()
            self._has_items = True

    def open(self) -> None:
        """Ends the waiting for good, because other code can now use the variables unannounced."""
        self._is_open = True
        self.apply()

    def open_for(self, reader: object) -> None:
        """Does what `open` does, for as long as `reader` lives."""
        self._readers.add(weakref.ref(reader, self._readers.discard))
        self.apply()

    def discard(self) -> None:
        """Drops whatever waits and all that is known, because the variables are being replaced."""
        with self._lock:
            self._update = self._chunk = None
            self._has_items, self._head = False, None
            self.room.forget()

    # All other uses of the variables.

    def run(self, programs: Callable[[], _Result]) -> _Result:
        """Runs `programs` now, or traces them into a user's graph, which opens the gate."""
        if not tf.executing_eagerly():
            self.open()
        return self.run_unannounced(programs)

    def run_unannounced(self, programs: Callable[[], _Result]) -> _Result:
        """Does what `run` does, for a dataset that will call `open` or `open_for` by itself."""
        if tf.executing_eagerly():
            with self._lock:
                self.apply()
                self._has_items, self._head = False, None
                return programs()
        if graphs.in_xla():  # It has no mutex op.
            self._is_used_under_xla = True
            return programs()
        # As one op, this cannot hold the mutex while it waits for an input that needs the mutex.
        return graphs.as_one_op(lambda: self._under_mutex(programs))

    def _under_mutex(self, programs: Callable[[], _Result]) -> _Result:
        graph = tf.compat.v1.get_default_graph()
        lock = tf.raw_ops.MutexLock(mutex=self._mutex)
        with tf.control_dependencies([lock]), tf.device(self._run.device):
            result = programs()
        with tf.control_dependencies(graph.get_operations()):
            tf.raw_ops.ConsumeMutexLock(mutex_lock=lock)
        return result

    def train(self, call: Callable[[], _Result]) -> _Result:
        """Makes a long call that draws and updates. Other threads may write and draw meanwhile.

        Raises:
            ValueError: If the buffer is empty.
        """
        with self._lock:
            self._require_items()
            self.apply()
            self._training.acquire_shared()
        try:
            return call()
        finally:
            self._training.release_shared()

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """Returns a block that has the variables to itself. It may be entered again."""
        with self._lock, self._training.exclusive():
            self.apply()
            self._has_items, self._head = False, None
            was_exclusive = self._is_exclusive
            with tf.device("CPU:0"):
                held = [] if was_exclusive else [tf.raw_ops.MutexLock(mutex=self._mutex)]
            try:
                self._is_exclusive = True
                yield
            finally:
                self._is_exclusive = was_exclusive
                held.clear()  # Dropping the tensor releases the mutex.

    def read_variables(self) -> list[tf.Tensor]:
        """Returns the values of all that a save holds, as they are at one moment.

        Only another XLA program can keep out one of a user's, and that has to copy the values.
        """
        if self._is_used_under_xla or not tf.executing_eagerly():
            return self.run(lambda: self._run(Programs.read_variables))
        with self.exclusive():
            return [v.read_value_no_copy() for v in self._programs.saved_variables()]


def call_size(count: int) -> int:
    """Rounds up to one of a few sizes, since XLA compiles once for each."""
    size = SMALLEST_CALL
    while size < count:
        size *= 8
    return size


def largest_call(entry_bytes: int) -> int:
    """Returns the most rows or items, of that size each, that one call should carry."""
    return call_size(min(_MAX_CALL_BYTES // max(entry_bytes, 1), 4096) // 8 + 1)


class Chunk:
    """Items, and those of their rows that the ring does not hold yet.

    A row learns its serial only once its chunk has been written. So if a chunk is lost to an error,
    later items that need its rows bring them again.

    Args:
        item_format: The shape of the items.
        ring: The least number of rows that the buffer has ever held.
        head: The serial that the buffer would give to its next row.

    Attributes:
        oldest: The serial of the oldest row that the items need.
    """

    def __init__(self, item_format: ItemFormat, ring: int, head: int) -> None:
        self._format = item_format
        self.head = self.oldest = head
        # A stream that has paused for longer stores its rows again, before they are overwritten.
        self._reach = min(ring // 2, ring - item_format.rows)
        most = min(largest_call(item_format.packer.width), _MOST_ROWS)
        self._limit = max(most, call_size(item_format.rows)) - item_format.rows
        self._data: list[np.ndarray] = []
        self._states: list[np.ndarray] = []
        self._serials: dict[Row, int] = {}
        self._items: list[tuple[list[int], float]] = []

    def __len__(self) -> int:
        """Returns the number of items."""
        return len(self._items)

    @property
    def end(self) -> int:
        """The serial that follows those of the new rows."""
        return self.head + len(self._data)

    def add(self, window: Window, priority: float) -> bool:
        """Adds an item, and returns whether there is room for another.

        The serials of an item's rows rise, since the item goes when its first row is overwritten.
        """
        data, serials, least = self._data, [], self.head + len(self._data) - self._reach
        for row in window.rows:
            serial = self._serials.get(row, row.serial)
            if serial < least or serial < 0:
                data.append(row.data)
                serial = self._serials[row] = self.head + len(data) - 1
            serials.append(least := serial)
        if serials[0] < self.oldest:
            self.oldest = serials[0]
        if self._format.state_bytes:
            self._states.append(window.rows[self._format.history].data[self._format.state])
        self._items.append(([window.start, *self._format.padded(serials)], priority))
        return len(data) <= self._limit and len(self._items) <= self._limit

    def tensors(self) -> list[tf.Tensor]:
        """Returns the arguments of `Programs.add_chunk`."""
        size = call_size(max(len(self._data), len(self)))
        rows = np.zeros((size, self._format.packer.width), np.uint8)
        if self._data:
            np.concatenate(self._data, out=rows[: len(self._data)].reshape(-1))
        if self._states:
            rows[: len(self), self._format.state] = self._states
        numbers = [self.head, len(self._data)]
        for item, _ in self._items:
            numbers += item
        numbers += [-1] * (size - len(self)) * (self._format.rows + 1)
        priorities = [priority for _, priority in self._items] + [0.0] * (size - len(self))
        return [*map(graphs.tensor, (rows, np.array(numbers, np.int64), np.array(priorities)))]

    def written_at(self, head: int) -> int:
        """Gives the rows their serials, and returns the next. A graph may have moved the head."""
        shift = head - self.head
        for row, serial in self._serials.items():
            row.serial = serial + shift
        return head + len(self._data)
