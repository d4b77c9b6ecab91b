"""A lock that many threads can share, or one can hold alone."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator


class SharedLock:
    """A readers-writer lock. A thread that waits to hold it alone goes before later sharers."""

    def __init__(self) -> None:
        self._entry = threading.RLock()
        self._count_lock = threading.Lock()
        self._left = threading.Condition(self._count_lock)
        self._sharers = 0

    def acquire_shared(self) -> None:
        """Takes the lock together with any other sharers. A thread must not take it twice."""
        with self._entry, self._count_lock:
            self._sharers += 1

    def release_shared(self) -> None:
        """Gives it back."""
        with self._count_lock:
            self._sharers -= 1
            self._left.notify()

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """Waits for the sharers to leave, and holds the lock alone."""
        with self._entry:
            with self._left:
                self._left.wait_for(lambda: not self._sharers)
            yield
