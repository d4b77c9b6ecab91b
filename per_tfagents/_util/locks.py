"""A lock that many threads can share, or one can hold alone."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator


class SharedLock:
    """A readers-writer lock. A thread that waits to hold it alone goes before later sharers."""

    def __init__(self) -> None:
        self._entry = threading.RLock()
        self._left = threading.Condition(threading.Lock())
        self._sharers = 0

    @contextlib.contextmanager
    def shared(self) -> Iterator[None]:
        """Holds the lock together with any other sharers. It must not be nested."""
        with self._entry, self._left:
            self._sharers += 1
        try:
            yield
        finally:
            with self._left:
                self._sharers -= 1
                self._left.notify()

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """Waits for the sharers to leave, and holds the lock alone."""
        with self._entry:
            with self._left:
                self._left.wait_for(lambda: not self._sharers)
            yield
