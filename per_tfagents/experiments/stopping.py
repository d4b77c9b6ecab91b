"""Turns Ctrl-C and SIGTERM into a request that a loop honours at its next safe point."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Protocol

from per_tfagents.replay.errors import WaitCancelledError

_second_signal_ends_process = False


def end_process_at_second_signal() -> None:
    """Has a second signal end the process on the spot, which suits a command but not a notebook."""
    global _second_signal_ends_process
    _second_signal_ends_process = True


class Cancellable(Protocol):
    """Something whose calls can block on a server."""

    def cancel_waits_when(
        self, requested: Callable[[], bool]
    ) -> contextlib.AbstractContextManager[object]:
        """Inside the block, a blocked call raises `WaitCancelledError` once `requested()`."""


class _Interrupted(BaseException):
    """Ends the work inside `Stop.at_once`."""


class Stop:
    """Whether a run has been asked to stop.

    Attributes:
        signal: The number of the signal that asked, if one has.
    """

    def __init__(self) -> None:
        self.signal: int | None = None
        self._at_once = False

    def requested(self) -> bool:
        """Returns whether a signal has come."""
        return self.signal is not None

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Inside the block, a first signal is only noted, and a second acts as it did before.

        Signals reach only the main thread, so on another this does nothing.
        """
        is_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()

        def handle(number: int, _: object) -> None:
            self.signal = number
            restore(to_default=_second_signal_ends_process)
            if self._at_once:
                raise _Interrupted

        def restore(to_default: bool = False) -> None:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None or to_default else handler)

        before = {number: signal.getsignal(number) for number in numbers}
        try:
            for number in numbers:
                signal.signal(number, handle)
            yield
        finally:
            restore()

    @contextlib.contextmanager
    def interruptible(self, waiter: Cancellable) -> Iterator[None]:
        """Leaves the block quietly if a signal finds it blocked on `waiter`, or in `at_once`."""
        try:
            with waiter.cancel_waits_when(self.requested):
                yield
        except (_Interrupted, WaitCancelledError):
            if not self.requested():
                raise

    @contextlib.contextmanager
    def at_once(self) -> Iterator[None]:
        """Has a signal end the block on the spot. It is for slow work that is safe to abandon."""
        self._at_once = True
        try:
            if self.requested():
                raise _Interrupted
            yield
        finally:
            self._at_once = False
