"""Holds back the writes and updates that come from Python, until something could see them.

A call into TensorFlow costs more than the work in it. So a loop's writes and its priority update
wait here, and run inside its next draw. Whatever else uses the variables applies them first.

A user's graph can use the variables at any time, without passing through Python. So once one has
been traced on the buffer, nothing waits any longer.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import re
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import tensorflow as tf

from per_tfagents._compat import forks, graphs
from per_tfagents.replay.in_graph.guard import Guard
from per_tfagents.replay.in_graph.programs import Programs

_Result = TypeVar("_Result")

_MOST_WAITING = 10
# Compiling takes about a second, so calls are joined only once their sequence has repeated.
_JOIN_AT_REPEAT = 3
_MOST_JOINED = 16
_LARGE_CAPACITY = 10_000


class Call(NamedTuple):
    """One call of one of the buffer's programs.

    Attributes:
        kind: Is equal for calls that run the same program on the same dtypes and shapes.
        program: Can be traced under XLA.
        arguments: Tensors that nobody will change.
        alone: Runs the call at once. By default that is `program`, compiled.
    """

    kind: Hashable
    program: Callable[..., Any]
    arguments: Sequence[tf.Tensor] = ()
    alone: Callable[[], object] | None = None


class Batch(Protocol):
    """Writes that are still being gathered into one call."""

    def close(self) -> Call:
        """Returns the call, and starts to gather anew."""


@dataclasses.dataclass
class Known:
    """What the variables will hold after the waiting calls, which saves applying those to look.

    As a context, it counts the errors that leave the block, and forgets the rest at each.

    Attributes:
        row_head: The serial of the next row, or None. Only windows from Python keep it up to date.
        least_size: A number that the size is not below. Each write lowers it.
        updates: The updates since the ranks were sorted, or None.
        failures: The number of times that waiting calls may have been lost to an error.
    """

    row_head: int | None = None
    least_size: int = 0
    updates: int | None = None
    failures: int = 0

    def forget(self) -> None:
        """Takes note that other code may have changed the variables."""
        self.row_head, self.least_size, self.updates = None, 0, None

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None:
            self.failures += 1
            self.forget()


class Staging:
    """The way to the buffer's variables, with the calls that are waiting.

    Attributes:
        lock: Held by whoever adds a call, or uses `known`.
        known: What is known of the variables without reading them.
    """

    def __init__(self, programs: Programs) -> None:
        self.lock = threading.RLock()
        self.known = Known()
        self._programs = programs
        self._device = programs.storage.size.device
        self._guard = Guard(self._device)
        self._waiting: list[Call] = []
        self._batch: Batch | None = None
        self._is_stopped = False
        self._readers: set[weakref.ref[Any]] = set()
        self._repeats: collections.Counter[Hashable] = collections.Counter()
        self._alone: dict[Hashable, graphs.Direct] = {}
        self._joined: dict[Hashable, graphs.Direct | None] = {}

    @property
    def is_on(self) -> bool:
        """Whether calls may wait."""
        return not (self._is_stopped or self._readers)

    def stop(self) -> None:
        """Ends the staging for good, because other code can now use the variables unannounced."""
        with self.lock:
            self._is_stopped = True
            self.apply()

    def pause_for(self, reader: object) -> None:
        """Does what `stop` does, for as long as `reader` lives."""
        with self.lock:
            self._readers.add(weakref.ref(reader, self._readers.discard))
            self.apply()

    # Adding calls.

    def add(self, call: Call, writes: int = 0, *, at_once: bool = False) -> None:
        """Adds a call that writes at most this many rows and items, each of which may evict one."""
        forks.refuse_forked_child()
        with self.lock:
            self._close_batch()
            self._waiting.append(call)
            if writes:
                self.known.row_head = None
                self.known.least_size -= writes
            if at_once or not self.is_on or len(self._waiting) > _MOST_WAITING:
                self.apply()

    def gather(self, batch: Batch, writes: int) -> None:
        """Notes that `batch` has grown, and will follow the waiting calls. It needs the lock."""
        self._batch = batch
        self.known.least_size -= writes

    def _close_batch(self) -> None:
        if self._batch is not None:
            with self.known:
                self._waiting.append(self._batch.close())
            self._batch = None

    def current(self, known: int | None, variable: tf.Variable) -> int:
        """Returns a field of `known` if it holds, and otherwise reads it. It needs the lock."""
        if known is not None and self.is_on:
            return known
        self.apply()
        return int(graphs.read(variable))

    # Running them.

    def apply(self) -> list[tf.Tensor]:
        """Runs the waiting calls, and returns the outputs of the last."""
        forks.refuse_forked_child()
        outputs: list[tf.Tensor] = []
        with self.lock:
            if self._waiting or self._batch is not None:
                with contextlib.nullcontext() if tf.executing_eagerly() else tf.init_scope():
                    self._close_batch()
                    while self._waiting:
                        outputs = self._run_first()
        return outputs

    def _run_first(self) -> list[tf.Tensor]:
        call = self._waiting[0]
        compiled = None if call.alone else self._compiled(call)
        with self.known:
            del self._waiting[0]
            if compiled is not None:
                return compiled.flat(*call.arguments)
            assert call.alone is not None
            with tf.device(self._device):
                call.alone()
        return []

    def _compiled(self, call: Call) -> graphs.Direct:
        if call.kind not in self._alone:
            self._alone[call.kind] = graphs.compiled(call.program, call.arguments, self._device)
        return self._alone[call.kind]

    def require_items(self) -> None:
        """Raises `ValueError` if the waiting calls leave the buffer empty."""
        forks.refuse_forked_child()
        with self.lock:
            if self.known.least_size <= 0 or not self.is_on:
                self.apply()
                self.known.least_size = self._programs.checked_size()

    def draw(self, draw: Call) -> Any:
        """Runs the waiting calls and then `draw`, as one program if they have come that way before.

        Raises:
            ValueError: If the buffer is empty.
        """
        with self.lock:
            self.require_items()
            self._close_batch()
            joined = self._join(draw) if self._waiting else None
            if joined is None:
                self.apply()
                return self._compiled(draw)()
            arguments = [tensor for call in self._waiting for tensor in call.arguments]
            with self.known:
                self._waiting.clear()
                return joined(*arguments)

    def _join(self, draw: Call) -> graphs.Direct | None:
        kinds = (*[call.kind for call in self._waiting], draw.kind)
        if kinds not in self._joined and len(self._joined) < _MOST_JOINED:
            if len(self._repeats) > 100 * _MOST_JOINED:
                self._repeats.clear()
            self._repeats[kinds] += 1
            if self._repeats[kinds] >= _JOIN_AT_REPEAT:
                self._joined[kinds] = self._compile_joined([*self._waiting, draw])
        return self._joined.get(kinds)

    def _compile_joined(self, calls: list[Call]) -> graphs.Direct | None:
        """Returns None if XLA would copy the storage, which costs more than the calls saved."""
        joined = self._programs.in_order([call.program for call in calls])
        program = tf.function(joined, jit_compile=True, autograph=False)
        examples = [list(call.arguments) for call in calls]
        capacity = self._programs.storage.capacity
        if capacity >= _LARGE_CAPACITY:
            with tf.device(self._device):
                text = program.experimental_get_compiler_ir(*examples)("optimized_hlo")
            if any(int(rows) >= capacity for rows in re.findall(r"\[(\d+)\S* copy\(", text)):
                return None
        return graphs.compiled(program, examples, self._device)

    # All other uses of the variables.

    def run(self, programs: Callable[[], _Result]) -> _Result:
        """Runs `programs` after the waiting calls, or traces them and so ends the staging.

        They must not use this object again.
        """
        if tf.executing_eagerly():
            with tf.device(self._device):
                return self.run_function(programs)
        self.stop()
        return self._guard.trace(programs)

    def run_unannounced(self, programs: Callable[[], _Result]) -> _Result:
        """Does what `run` does, for a dataset that will call `stop` or `pause_for` by itself."""
        return self.run(programs) if tf.executing_eagerly() else self._guard.trace(programs)

    def run_function(
        self, function: Callable[[], _Result], *, needs_items: bool = False
    ) -> _Result:
        """Applies the waiting calls, and then a function that runs programs but writes no rows."""
        with self.lock:
            self.apply()
            if needs_items:
                self.require_items()
            self._guard.lock.acquire_shared()
        try:
            return function()
        finally:
            self._guard.lock.release_shared()
            with self.lock:
                self.known.updates = None

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """Applies the waiting calls, for a block that has the variables to itself."""
        with self.lock:
            self.apply()
            try:
                with self._guard.exclusive():
                    yield
            finally:
                self.known.forget()

    def discard(self) -> None:
        """Drops the waiting calls, because the variables are being replaced."""
        with self.lock:
            self._close_batch()
            self._waiting.clear()
            self.known.forget()
