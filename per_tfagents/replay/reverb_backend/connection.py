"""Talks to one table, on one server or on several shards, and bounds every wait."""

from __future__ import annotations

import contextlib
import math
import os
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from per_tfagents._util import checks
from per_tfagents.replay.errors import ReplayTimeoutError, WaitCancelledError
from per_tfagents.replay.reverb_backend import tables
from per_tfagents.replay.reverb_backend.server import EmbeddedServer
from per_tfagents.replay.reverb_backend.shard import Shard
from per_tfagents.replay.reverb_backend.workers import Job

POLL_SECONDS = 0.1
_SYNC_SECONDS = 1.0
_SLOW_STEP_SECONDS = 120.0

# What a TensorFlow op raises when its server shuts down or restarts.
_OP_ERRORS = (
    tf.errors.CancelledError,
    tf.errors.DataLossError,
    tf.errors.InternalError,
    tf.errors.NotFoundError,
    tf.errors.OutOfRangeError,
    tf.errors.UnavailableError,
)

# Looks at the table's info on each shard, and says which shard holds a call up and why.
Obstacle = Callable[[Sequence[dict[str, Any]]], tuple[int, str] | None]


class ReconnectedError(RuntimeError):
    """The call was waiting on a connection that has since been replaced."""


BROKEN = (*_OP_ERRORS, ReconnectedError)


class Connection:
    def __init__(self, addresses: Sequence[str], table: str, timeout: float | None) -> None:
        if not addresses or len(set(addresses)) < len(addresses):
            raise ValueError(f"server_address must list each shard once, got {addresses!r}.")
        self.shards = [Shard(address) for address in addresses]
        self.table = table
        self.timeout = timeout
        self.closed = False
        self.sinks: weakref.WeakSet[Any] = weakref.WeakSet()
        self._fresh_starts = 0
        self.inserts = 0  # Counts our inserts at once, and those of others within a second.
        self._synced_at = time.monotonic()
        self._pid = os.getpid()
        self._suspect = False
        self._cancel_requested: Callable[[], bool] = bool
        self._failure: Exception | None = None
        self.embedded: EmbeddedServer | None = None

    @property
    def generation(self) -> int:
        """Goes up when readers have to start afresh."""
        return self._fresh_starts + sum(shard.renewals for shard in self.shards)

    @property
    def timeout(self) -> float | None:
        return None if self._timeout == math.inf else self._timeout

    @timeout.setter
    def timeout(self, seconds: float | None) -> None:
        self._timeout = math.inf if seconds is None else checks.positive("timeout", seconds)

    @contextlib.contextmanager
    def cancel_waits_when(self, requested: Callable[[], bool]) -> Any:
        """Inside the block, a call that stays blocked once `requested()` is true is cancelled."""
        before, self._cancel_requested = self._cancel_requested, requested
        try:
            yield
        finally:
            self._cancel_requested = before

    def _expired(self, since: float) -> bool:
        waited = time.monotonic() - since
        if waited > 0.5 and self._cancel_requested():
            raise WaitCancelledError
        return waited > self._timeout

    def require_usable(self) -> None:
        if os.getpid() != self._pid:
            raise RuntimeError(
                "A Reverb buffer cannot be used in a forked child process, where gRPC hangs. Start "
                "the child with the 'spawn' method, and give it the server_address."
            )
        if self.closed:
            raise RuntimeError("This replay buffer is closed.")

    def send_waiting_items(self) -> None:
        """So that what was written before a draw or an update also reaches the table before it."""
        for sink in list(self.sinks):
            sink.send_what_fits()

    def flush(self) -> None:
        for sink in list(self.sinks):
            sink.flush()

    def can_sample(self, table: str) -> Obstacle:
        """Sampling can go on while any shard allows it."""

        def obstacle(infos: Sequence[dict[str, Any]]) -> tuple[int, str] | None:
            causes = [tables.why_no_sample(info[table]) for info in infos]
            return (0, str(causes[0])) if all(causes) else None

        return obstacle

    def can_insert(self, infos: Sequence[dict[str, Any]]) -> tuple[int, str] | None:
        causes = (tables.why_no_insert(info[self.table]) for info in infos)
        return next(((index, cause) for index, cause in enumerate(causes) if cause), None)

    def _look(self, obstacle: Obstacle | None) -> tuple[list[Any], tuple[int, str] | None]:
        infos = []
        for index, shard in enumerate(self.shards):
            infos.append(shard.info())
            if infos[-1] is None:
                return infos, self._silence(index)
        return infos, obstacle(infos) if obstacle else None  # type: ignore[arg-type]

    def _silence(self, index: int) -> tuple[int, str]:
        answered = self.shards[index].answered
        return index, "the server stopped answering" if answered else "no server answers"

    def give_up(self, action: str, cause: tuple[int, str] | None) -> ReplayTimeoutError:
        self._suspect = True
        where = ", ".join(shard.address for shard in self.shards)
        reason = "the server answers, but the call is stuck"
        if cause is not None:
            where, reason = self.shards[cause[0]].address, cause[1]
        return ReplayTimeoutError(
            f"Timed out after {self._timeout:g} s {action} table '{self.table}' at {where}: "
            f"{reason}."
        )

    def infos(self, action: str, obstacle: Obstacle | None = None) -> list[dict[str, Any]]:
        """Waits until all shards answer and `obstacle` is gone. Returns the info of each."""
        started, cause = time.monotonic(), self._silence(0)
        while True:
            self.require_usable()
            look = Job(lambda: self._look(obstacle))
            while not look.wait(POLL_SECONDS):
                if self._expired(started):
                    raise self.give_up(action, self._first_silent(cause))
            infos, found = look.result()
            if found is None:
                self._suspect = False
                return infos
            cause = found
            if self._expired(started):
                raise self.give_up(action, cause)
            time.sleep(POLL_SECONDS / 5)

    def _first_silent(self, last_known: tuple[int, str]) -> tuple[int, str]:
        """For a look that has not come back. It is stuck at a shard that does not answer."""
        looks = [Job(shard.info) for shard in self.shards]
        for index, look in enumerate(looks):
            if not look.wait(POLL_SECONDS) or look.result() is None:
                return self._silence(index)
        return last_known

    def wait(
        self,
        done: Callable[[float], bool],
        action: str,
        obstacle: Obstacle | None = None,
        progress: Callable[[], object] | None = None,
    ) -> None:
        """Polls `done(seconds)` until it is true, or the time-out has passed.

        With `progress`, the work may be long: time counts only while a server is silent, while
        `obstacle` holds, or once `progress()` has stood still for minutes. None from it means
        that there is no telling.
        """
        healthy_at = moved_at = time.monotonic()
        look, mark, cause, generation = None, None, None, self.generation
        while not done(min(POLL_SECONDS, self._timeout)):
            self.require_usable()
            if self.generation != generation:
                raise ReconnectedError("The server restarted during the call.")
            now = time.monotonic()
            if progress is not None:
                before, mark = mark, progress()
                if mark is None or mark != before:
                    moved_at = now
                if None not in (mark, before) and mark != before:
                    healthy_at = now
            look = look or Job(lambda: self._look(obstacle))
            if look.wait(POLL_SECONDS / 5):
                cause, look = look.result()[1], None
                if cause is None and progress is not None:
                    healthy_at = now
            if now - moved_at > max(self._timeout, _SLOW_STEP_SECONDS) and progress is not None:
                raise self.give_up(action, cause)
            if self._expired(healthy_at):
                blamed = cause if look is None else self._first_silent(cause)  # type: ignore[arg-type]
                if blamed is not None or progress is None:
                    raise self.give_up(action, blamed)

    def run(
        self,
        function: Callable[[], Any] | Job,
        action: str,
        obstacle: Obstacle | None = None,
        progress: Callable[[], object] | None = None,
    ) -> Any:
        """Calls `function`, or joins it if it has started, under the rules of `wait`."""
        self.require_usable()
        if self._suspect or (self.embedded and self.embedded.server.stopped):
            self.infos(action)  # A stuck call cannot be ended, so start none that would stick.
        job = function if isinstance(function, Job) else Job(function)
        self.wait(job.wait, action, obstacle, progress)
        try:
            return job.result()
        except tf.errors.OpError as error:
            failure, self._failure = self._failure, None
            if failure is not None and str(failure) in error.message:
                raise failure from None
            raise

    def retrying(
        self, function: Callable[[], Any], action: str, progress: Callable[[], object] | None = None
    ) -> Any:
        """`run`, for a call that is safe to repeat if a server's restart breaks it."""
        for _ in range(2):
            with contextlib.suppress(*BROKEN):
                return self.run(function, action, None, progress)
            self.infos(action)
        return self.run(function, action, None, progress)

    def counts(self) -> tuple[int, int]:
        """The items held and the items ever inserted, over all shards."""
        infos = [info[self.table] for info in self.infos("reading")]
        inserts = sum(map(tables.inserts, infos))
        self.inserts = max(self.inserts, inserts)
        return sum(info.current_size for info in infos), inserts

    def clock(self) -> int:
        """`inserts`. Now and then, this has it updated in the background."""
        if (now := time.monotonic()) - self._synced_at > _SYNC_SECONDS:
            self._synced_at = now
            Job(self._sync)
        return self.inserts

    def _sync(self) -> None:
        generation = self.generation
        infos, cause = self._look(None)
        if cause is None and generation == self.generation:
            inserts = sum(tables.inserts(info[self.table]) for info in infos)
            if inserts > self.inserts:
                self.inserts = inserts

    def close(self) -> None:
        """Also makes an update op in a user's graph fail, where it would wait for ever."""
        self.closed = True
        for shard in self.shards:
            shard.release()

    def start_afresh(self) -> None:
        """For when the table's contents have been replaced."""
        self._fresh_starts += 1
        self.inserts = 0
        self.counts()

    def send_priorities(self, keys: np.ndarray, priorities: np.ndarray) -> None:
        """Every shard gets every key, and ignores those that it does not hold."""
        updates = dict(zip(keys.tolist(), priorities.tolist(), strict=True))

        def send() -> None:
            try:
                for shard in self.shards:
                    shard.client.mutate_priorities(self.table, updates)
            except RuntimeError as error:
                raise ReconnectedError(f"The update broke off: {error}") from error

        self.retrying(send, "updating priorities in")

    def write_priorities(self, keys: tf.Tensor, priorities: tf.Tensor) -> None:
        """The update, in a graph.

        Reverb's op retries for ever, on one of TensorFlow's few threads. So it is used only where
        the server cannot die on its own, or where there is no time-out to keep.
        """
        with tf.device("CPU:0"):
            if self.embedded or self.timeout is None:
                for shard in self.shards:
                    shard.tf_client.update_priorities(self.table, keys, priorities)
            else:
                self.in_graph(self.send_priorities, [keys, priorities], [])

    def in_graph(self, function: Callable[..., Any], inputs: list[tf.Tensor], dtypes: Any) -> Any:
        """`tf.numpy_function`, which also lets `run` raise the function's own exception."""

        def noting(*arrays: np.ndarray) -> Any:
            try:
                return function(*arrays)
            except Exception as error:
                self._failure = error
                raise

        return tf.numpy_function(noting, inputs, dtypes)
