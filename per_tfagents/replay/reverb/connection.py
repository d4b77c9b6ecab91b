"""Talks to one table, on one server or on several shards, and bounds every wait.

Reverb's own calls wait for ever and ignore Ctrl-C. So each runs on a worker thread, while the
caller polls it and checks the servers' health.
"""

from __future__ import annotations

import collections
import contextlib
import math
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TypeVar

import numpy as np
import tensorflow as tf

from per_tfagents._compat import forks
from per_tfagents._util import checks
from per_tfagents.replay.errors import ReplayTimeoutError, WaitCancelledError
from per_tfagents.replay.reverb import health
from per_tfagents.replay.reverb.health import Cause, Health, Obstacle, Shard
from per_tfagents.replay.reverb.server import EmbeddedServer
from per_tfagents.replay.reverb.tables import ServerInfo
from per_tfagents.replay.reverb.workers import Job, Workers

POLL_SECONDS = 0.1
_CANCEL_AFTER_SECONDS = 0.5  # A call that has been blocked for less is left to finish.
_SLOW_STEP_SECONDS = 120.0
_ATTEMPTS = 3

# What one of Reverb's TensorFlow ops raises when its server shuts down or restarts.
OP_ERRORS = (
    tf.errors.CancelledError,
    tf.errors.DataLossError,
    tf.errors.InternalError,
    tf.errors.NotFoundError,
    tf.errors.OutOfRangeError,
    tf.errors.UnavailableError,
)

_Result = TypeVar("_Result")
# Returns a value that changes whenever long work has advanced, or None if there is no telling.
Progress = Callable[[], object]


class BrokenCallError(RuntimeError):
    """A server's shutdown or restart broke one of Reverb's calls."""


@contextlib.contextmanager
def reverb_ops() -> Iterator[None]:
    """Turns the failure of an op into `BrokenCallError`, in a block that has only Reverb's ops."""
    try:
        yield
    except OP_ERRORS as error:
        raise BrokenCallError(f"Reverb broke off the call: {error.message}") from error


def _refuse_closed(*_: object) -> NoReturn:
    raise RuntimeError("This replay buffer is closed.")


class Connection:
    """Owns the clients of the shards, and the threads on which their calls run.

    Attributes:
        timeout: The seconds after which a blocked call raises `ReplayTimeoutError`, or None.
        embedded: The server, if it runs in this process.
    """

    def __init__(
        self,
        addresses: Sequence[str],
        table: str,
        timeout: float | None,
        embedded: EmbeddedServer | None = None,
    ) -> None:
        if not addresses or len(set(addresses)) < len(addresses):
            raise ValueError(f"server_address must list each shard once, got {addresses!r}.")
        self.timeout = None if timeout is None else checks.positive("timeout", timeout)
        self.shards = [Shard(address) for address in addresses]
        self.table = table
        self.embedded = embedded
        self.closed = False
        self.workers = Workers()
        self._end_workers = weakref.finalize(self, self.workers.close)  # This also runs at exit.
        self._limit = self.timeout or math.inf
        self._fresh_starts = 0
        self._suspect = False  # The last call timed out.
        self._cancellations: list[Callable[[], bool]] = []
        self._python_errors: collections.deque[Exception] = collections.deque(maxlen=8)
        self._traced_functions: dict[object, Callable[..., Any]] = {}

    @property
    def generation(self) -> int:
        """A number that goes up whenever open iterators and calls in progress become useless."""
        return self._fresh_starts + sum(shard.restarts for shard in self.shards)

    def start_afresh(self) -> None:
        """Takes note that the table's contents have been replaced."""
        self._fresh_starts += 1

    def require_usable(self) -> None:
        """Raises `RuntimeError` if the connection is closed, or belongs to a parent process."""
        forks.refuse_forked_child()
        if self.closed:
            _refuse_closed()

    @contextlib.contextmanager
    def cancel_waits_when(self, requested: Callable[[], bool]) -> Iterator[None]:
        """Inside the block, a call that is blocked once `requested()` is true is cancelled."""
        self._cancellations.append(requested)
        try:
            yield
        finally:
            self._cancellations.remove(requested)

    def _has_expired(self, blocked_since: float, abandoned: Callable[[], bool]) -> bool:
        """Returns whether the time-out has passed, and raises if the wait is cancelled."""
        blocked = time.monotonic() - blocked_since
        requested = any(requested() for requested in self._cancellations.copy())
        if abandoned() or (requested and blocked > _CANCEL_AFTER_SECONDS):
            raise WaitCancelledError(f"The wait for table '{self.table}' was cancelled.")
        return blocked > self._limit

    def timeout_error(self, action: str, cause: Cause | None) -> ReplayTimeoutError:
        """Returns the error to raise. The next call will first check that the servers answer."""
        self._suspect = True
        where = ", ".join(shard.address for shard in self.shards)
        reason = "the server answers, but the call is stuck"
        if cause is not None:
            where, reason = self.shards[cause.shard].address, cause.reason
        return ReplayTimeoutError(
            f"Timed out after {self._limit:g} s {action} table '{self.table}' at {where}: {reason}."
        )

    def _start_health_check(self, obstacle: Obstacle | None) -> Job[Health]:
        return self.workers.submit(lambda: health.check_health(self.shards, obstacle))

    def _first_silent(self, otherwise: Cause | None) -> Cause | None:
        """Finds the shard that a pending health check is stuck on."""
        probes = [self.workers.submit(shard.info) for shard in self.shards]
        for index, probe in enumerate(probes):
            if not probe.wait(POLL_SECONDS) or probe.result() is None:
                return health.silence(self.shards, index)
        return otherwise

    def infos(
        self,
        action: str,
        obstacle: Obstacle | None = None,
        abandoned: Callable[[], bool] = bool,
    ) -> list[ServerInfo]:
        """Waits until all shards answer and `obstacle` is gone. Returns the tables of each."""
        started = time.monotonic()
        cause: Cause | None = health.silence(self.shards, 0)
        while True:
            self.require_usable()
            health_check = self._start_health_check(obstacle)
            while not health_check.wait(POLL_SECONDS):
                if self._has_expired(started, abandoned):
                    raise self.timeout_error(action, self._first_silent(cause))
            infos, cause = health_check.result()
            if cause is None:
                self._suspect = False
                return infos
            if self._has_expired(started, abandoned):
                raise self.timeout_error(action, cause)
            time.sleep(POLL_SECONDS / 5)

    def wait(
        self,
        done: Callable[[float], bool],
        action: str,
        obstacle: Obstacle | None = None,
        progress: Progress | None = None,
        *,
        generation: int | None = None,
        abandoned: Callable[[], bool] = bool,
    ) -> None:
        """Polls `done(seconds)` until it is true.

        Args:
            done: Waits for at most that long, and returns whether the work has ended.
            action: What the work is, for an error message: "sampling from".
            obstacle: Says whether the state of the tables blocks the work.
            progress: If given, the work may be long. Time then counts only while a server is silent
                or `obstacle` holds, or once `progress()` has stood still for minutes.
            generation: The `generation` that the work began in, if a restart makes it useless.
            abandoned: Returns true once nobody wants the work's result any longer.

        Raises:
            ReplayTimeoutError: If the work was blocked for longer than the time-out.
            WaitCancelledError: If the wait was cancelled or abandoned.
            BrokenCallError: If `generation` has passed.
        """
        healthy_at = moved_at = time.monotonic()
        health_check, cause = None, None
        mark: object = None
        while not done(min(POLL_SECONDS, self._limit)):
            self.require_usable()
            if generation not in (None, self.generation):
                raise BrokenCallError("The server restarted during the call.")
            now = time.monotonic()
            if progress is not None:
                before, mark = mark, progress()
                if mark is None or mark != before:
                    moved_at = now
                if None not in (mark, before) and mark != before:
                    healthy_at = now
            health_check = health_check or self._start_health_check(obstacle)
            if health_check.wait(POLL_SECONDS / 5):
                cause, health_check = health_check.result().cause, None
                if cause is None and progress is not None:
                    healthy_at = now
            if now - moved_at > max(self._limit, _SLOW_STEP_SECONDS) and progress is not None:
                raise self.timeout_error(action, cause)
            if self._has_expired(healthy_at, abandoned):
                blamed = cause if health_check is None else self._first_silent(cause)
                if blamed is not None or progress is None:
                    raise self.timeout_error(action, blamed)

    def before_call(self, action: str) -> None:
        """Waits for the servers if they may be gone, since a call that sticks cannot be ended."""
        self.require_usable()
        self.workers.raise_background_error()
        if self._suspect or (self.embedded and self.embedded.stopped):
            self.infos(action)

    def start(self, function: Callable[[], _Result], action: str) -> Job[_Result]:
        """Starts a call on a worker thread."""
        self.before_call(action)
        return self.workers.submit(function)

    def result(self, job: Job[_Result]) -> _Result:
        """Returns an ended job's result. An error from `in_graph` gets its own type back."""
        try:
            return job.result()
        except tf.errors.OpError as error:
            for original in reversed(self._python_errors.copy()):
                if f"{type(original).__name__}: {original}" in error.message:
                    raise original from None
            raise

    def run(self, function: Callable[[], _Result], action: str, **waiting: Any) -> _Result:
        """Calls `function` once. `waiting` has further arguments for `wait`."""
        job = self.start(function, action)
        self.wait(job.wait, action, **waiting)
        return self.result(job)

    def retry(
        self, attempt: Callable[[], _Result], action: str, abandoned: Callable[[], bool] = bool
    ) -> _Result:
        """Calls `attempt`, and calls it again once the servers are back if a restart broke it."""
        for _ in range(_ATTEMPTS - 1):
            with contextlib.suppress(BrokenCallError):
                return attempt()
            self.infos(action, abandoned=abandoned)
        return attempt()

    def retrying(
        self, function: Callable[[], _Result], action: str, abandoned: Callable[[], bool] = bool
    ) -> _Result:
        """Runs a call that consists of Reverb's ops, and that is safe to repeat, until it works."""

        def attempt() -> _Result:
            with reverb_ops():
                return self.run(function, action, generation=self.generation, abandoned=abandoned)

        return self.retry(attempt, action, abandoned)

    def in_graph(self, function: Callable[..., Any], inputs: list[tf.Tensor], dtypes: Any) -> Any:
        """Does what `tf.numpy_function` does, and lets `result` raise the function's own error."""
        # TensorFlow keeps what it is given for ever, so that must not refer to the buffer directly.
        functions, errors, index = self._traced_functions, self._python_errors, object()
        functions[index] = function

        def noting_errors(*arrays: np.ndarray) -> Any:
            try:
                return functions.get(index, _refuse_closed)(*arrays)
            except Exception as error:
                errors.append(error)
                raise

        return tf.numpy_function(noting_errors, inputs, dtypes)

    def close(self) -> None:
        """Ends the clients, the threads and an embedded server.

        An update op in a user's graph then fails, where it would otherwise wait for ever.
        """
        self.closed = True
        for shard in self.shards:
            shard.close()
        if self.embedded is not None:
            self.embedded.close()
        self._end_workers()
        self._python_errors.clear()
        self._traced_functions.clear()
