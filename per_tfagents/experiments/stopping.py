"""Turns Ctrl-C and SIGTERM into a request that a loop honours at its next safe point."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from per_tfagents.replay.errors import ReplayTimeoutError
from per_tfagents.replay.reverb_backend.connection import Connection

_HURRIED_TIMEOUT = 0.5


class _Interrupted(BaseException):
    pass


class Stop:
    def __init__(self) -> None:
        self.signal: int | None = None
        self._abrupt = False

    def requested(self) -> bool:
        return self.signal is not None

    @contextlib.contextmanager
    def listening(self, connections: Sequence[Connection] = ()) -> Iterator[None]:
        """A first signal ends the block soon, even if it is waiting on one of `connections`."""
        timeouts = [connection.timeout for connection in connections]

        def handle(number: int, _: Any) -> None:
            self.signal = number
            for each in numbers:  # A second signal ends the process.
                signal.signal(each, signal.SIG_DFL)
            for connection in connections:
                connection.timeout = _HURRIED_TIMEOUT
            if self._abrupt:
                raise _Interrupted

        is_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
        before = [signal.signal(number, handle) for number in numbers]
        try:
            yield
        except (_Interrupted, ReplayTimeoutError):
            if not self.requested():
                raise
        finally:
            for number, handler in zip(numbers, before, strict=True):
                signal.signal(number, signal.SIG_DFL if self.requested() else handler)
            for connection, timeout in zip(connections, timeouts, strict=True):
                connection.timeout = timeout

    @contextlib.contextmanager
    def at_once(self) -> Iterator[None]:
        """For slow work that changes nothing worth saving: a signal ends it on the spot."""
        self._abrupt = True
        try:
            if self.requested():
                raise _Interrupted
            yield
        finally:
            self._abrupt = False
