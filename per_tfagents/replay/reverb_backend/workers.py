"""Runs calls that may never return on other threads, so that the caller can give up on them.

The threads are daemons. `ThreadPoolExecutor` would wait for a stuck one at exit.
"""

from __future__ import annotations

import atexit
import os
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

_idle: list[queue.SimpleQueue[Job]] = []
_busy: set[Job] = set()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)
    os.register_at_fork(after_in_child=_busy.clear)


@atexit.register
def _let_short_jobs_end() -> None:
    """A thread that returns from C++ while Python is shutting down can abort the process."""
    deadline = time.monotonic() + 0.25
    for job in list(_busy):
        job.wait(deadline - time.monotonic())


class Job:
    def __init__(self, function: Callable[[], Any]) -> None:
        self._function: Callable[[], Any] | None = function
        self._value: Any = None
        self._error: BaseException | None = None
        self._running = threading.Lock()
        self._running.acquire()
        try:
            inbox = _idle.pop()
        except IndexError:
            inbox = queue.SimpleQueue()
            threading.Thread(target=_work, args=(inbox,), name="per_tfagents", daemon=True).start()
        _busy.add(self)
        inbox.put(self)

    def wait(self, seconds: float) -> bool:
        """Whether the job ended in time. Ctrl-C interrupts the wait."""
        done = self._running.acquire(timeout=max(seconds, 0.0))
        if done:
            self._running.release()
        return done

    def result(self) -> Any:
        if self._error is not None:
            raise self._error
        return self._value

    def _run(self, inbox: queue.SimpleQueue[Job]) -> None:
        try:
            self._value = self._function() if self._function else None
        except BaseException as error:  # noqa: BLE001 - `result` raises it in the caller.
            self._error = error
        self._function = None
        _busy.discard(self)
        _idle.append(inbox)
        self._running.release()


def _work(inbox: queue.SimpleQueue[Job]) -> None:
    while True:
        inbox.get()._run(inbox)
