"""Keeps the buffer's programs from running during a save, restore or clear."""

from __future__ import annotations

import contextlib
import secrets
import weakref
from collections.abc import Callable, Iterator
from typing import TypeVar

import tensorflow as tf

from per_tfagents._compat import graphs
from per_tfagents._util.locks import SharedLock

_Result = TypeVar("_Result")


class Guard:
    """Two locks: one for calls from Python, and one for calls inside a user's graph.

    XLA locks a program's variables while it runs, so programs are safe beside each other. A save,
    restore or clear takes many ops, and so needs the variables to itself.

    Attributes:
        lock: Is shared for an eager call of programs that were not traced through `trace`.
    """

    def __init__(self, device: str) -> None:
        self._device = device
        self.lock = SharedLock()
        with tf.device("CPU:0"):
            self._mutex = tf.raw_ops.MutexV2(shared_name=f"per_tfagents_{secrets.token_hex(8)}")
        weakref.finalize(self, graphs.destroy_resource, self._mutex).atexit = False

    def trace(self, programs: Callable[[], _Result]) -> _Result:
        """Traces `programs` on the buffer's device. They must not use the guard again."""
        if graphs.in_xla():  # It has no mutex op.
            return programs()
        # As one op, this cannot hold the mutex while it waits for an input that needs the mutex.
        return graphs.as_one_op(lambda: self._under_mutex(programs))

    def _under_mutex(self, programs: Callable[[], _Result]) -> _Result:
        graph = tf.compat.v1.get_default_graph()
        lock = tf.raw_ops.MutexLock(mutex=self._mutex)
        with tf.control_dependencies([lock]), tf.device(self._device):
            result = programs()
        with tf.control_dependencies(graph.get_operations()):
            tf.raw_ops.ConsumeMutexLock(mutex_lock=lock)
        return result

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """Waits for the running programs, and keeps all others waiting until the block ends."""
        with self.lock.exclusive():
            with tf.device("CPU:0"):
                held = [tf.raw_ops.MutexLock(mutex=self._mutex)]
            try:
                yield
            finally:
                held.clear()  # Dropping the tensor releases the mutex.
