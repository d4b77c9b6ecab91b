"""Runs calls that may never return on other threads, so that the caller can give up on them."""

from __future__ import annotations

import queue
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

_Result = TypeVar("_Result")

_CLOSING_SECONDS = 0.25  # Enough for threads that are not stuck. Only the exit waits for the rest.
_EXIT_SECONDS = 3.0  # Longer than a health check waits for a server that is gone.


def _join(threads: Iterable[threading.Thread], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for thread in list(threads):
        if thread is not threading.current_thread():
            thread.join(max(deadline - time.monotonic(), 0))


# A thread that returns from C++ while Python is shutting down aborts the process, so the exit waits
# a while for every pool's threads. At exit, finalizers run newest first, so this one runs after
# those that close the pools.
_all_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
weakref.finalize(_all_threads, _join, _all_threads, _EXIT_SECONDS)


class Job(Generic[_Result]):
    """One call on a worker thread. Get one from `Workers.submit`."""

    def __init__(self, function: Callable[[], _Result]) -> None:
        self._function: Callable[[], _Result] | None = function
        self._value: Any = None
        self._error: BaseException | None = None
        self._running = threading.Lock()
        self._running.acquire()

    def wait(self, seconds: float) -> bool:
        """Returns whether the job ended in time. Ctrl-C interrupts the wait."""
        done = self._running.acquire(timeout=max(seconds, 0.0))
        if done:
            self._running.release()
        return done

    def result(self) -> _Result:
        """Returns what the ended call returned, or raises what it raised."""
        if self._error is not None:
            raise self._error
        return self._value

    def run(self, before_waking: Callable[[], None]) -> None:
        """Makes the call, on the worker's thread."""
        function, self._function = self._function, None
        try:
            self._value = function() if function else None
        except BaseException as error:  # noqa: BLE001 - `result` raises it in the caller.
            self._error = error
        del function
        before_waking()
        self._running.release()


_Inbox = queue.SimpleQueue["Job[Any] | None"]


class Workers:
    """A pool of threads that grows as needed.

    They are daemons. `ThreadPoolExecutor` would wait at exit for one that is stuck in Reverb.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()  # A finalizer may call `close` while its thread holds this.
        self._threads: dict[_Inbox, threading.Thread] = {}
        self._idle: list[_Inbox] = []
        self._background_error: Exception | None = None
        self._closed = False

    def submit(self, function: Callable[[], _Result]) -> Job[_Result]:
        """Starts a call whose outcome the caller will fetch."""
        job = Job(function)
        with self._lock:
            inbox = self._idle.pop() if self._idle else self._start_thread()
            inbox.put(job)
            if self._closed:
                inbox.put(None)
        return job

    def _start_thread(self) -> _Inbox:
        inbox: _Inbox = queue.SimpleQueue()
        thread = threading.Thread(target=self._work, args=[inbox], name="per_tfagents", daemon=True)
        self._threads[inbox] = thread
        thread.start()
        _all_threads.add(thread)
        return inbox

    def _work(self, inbox: _Inbox) -> None:
        def become_idle() -> None:
            with self._lock:
                if not self._closed:
                    self._idle.append(inbox)

        while job := inbox.get():
            job.run(become_idle)
            del job  # An idle thread must not keep a result alive.

    def in_background(self, function: Callable[[], object]) -> None:
        """Starts a call that nobody waits for. `raise_background_error` reports its failure."""

        def noting_errors() -> None:
            try:
                function()
            except Exception as error:  # noqa: BLE001
                with self._lock:
                    self._background_error = self._background_error or error

        self.submit(noting_errors)

    def raise_background_error(self) -> None:
        """Raises the first error that a background call has met since this was last called."""
        if self._background_error is not None:
            with self._lock:
                error, self._background_error = self._background_error, None
            if error is not None:
                raise error

    def close(self) -> None:
        """Ends the threads. One that is stuck in a call ends as soon as the call does."""
        with self._lock:
            self._closed = True
            threads, self._threads, self._idle = self._threads, {}, []
        for inbox in threads:
            inbox.put(None)
        _join(threads.values(), _CLOSING_SECONDS)
