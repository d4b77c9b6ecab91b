"""Lets one learner at a time train from a server.

The holder keeps writing a claim with a rising heartbeat to a small table. A new learner is refused
while that heartbeat moves, and takes over once it has stood still, as it does after a kill. Each
claim outranks the one that it replaced, so the claim in a restarted server's save displaces nobody.
"""

from __future__ import annotations

import contextlib
import secrets
import threading
import time
from typing import Any, NamedTuple

import tensorflow as tf

from per_tfagents._compat import graphs
from per_tfagents.replay.errors import ReplayTimeoutError, WaitCancelledError
from per_tfagents.replay.reverb import weights_table

TABLE = "learner_lease"
_HEARTBEAT_SECONDS = 0.5
_EXPIRY_SECONDS = 5.0
_RELEASED = 0


class _Claim(NamedTuple):
    """What the table holds. Of two claims, the one with the greater `rank` wins."""

    generation: int = 0
    tie_break: int = 0
    heartbeat: int = _RELEASED

    @property
    def rank(self) -> tuple[int, int]:
        return self.generation, self.tie_break


def _claim_variable() -> tf.Variable:
    return graphs.variable(list(_Claim()), tf.int64, "claim")


def make_table(task: dict[str, Any]) -> weights_table.Table:
    """Returns the server's table for the lease, labelled with the task that the server is for."""
    return weights_table.make_table([_claim_variable()], TABLE, label=task)


class Lease:
    """Holds the sole right to learn from one server, until it is closed.

    Args:
        address: The server's.
        timeout: The longest wait for the server, in seconds.

    Raises:
        RuntimeError: If another learner holds it.
    """

    def __init__(self, address: str, timeout: float | None) -> None:
        self._address = address
        self._variable = _claim_variable()
        self._closing = threading.Event()
        self._failure: Exception | None = None
        with contextlib.ExitStack() as on_failure:
            self._channel = weights_table.WeightsChannel(address, [self._variable], timeout, TABLE)
            on_failure.callback(self._channel.close)
            self._claim = _Claim(self._expired_claim().generation + 1, secrets.randbits(62), 1)
            self._write(self._claim)
            on_failure.pop_all()
        self._thread = threading.Thread(target=self._keep, name="learner lease", daemon=True)
        self._thread.start()

    def _read(self) -> _Claim:
        return _Claim(*self._variable.numpy().tolist()) if self._channel.pull() else _Claim()

    def _write(self, claim: _Claim) -> None:
        self._variable.assign(list(claim))
        self._channel.push()

    def _refusal(self) -> RuntimeError:
        return RuntimeError(
            f"Another learner is training from the server at {self._address}. Stop it first, or "
            "give this one a server of its own."
        )

    def _expired_claim(self) -> _Claim:
        """Returns the server's claim, once it is plain that nobody is renewing it."""
        claim, deadline = self._read(), time.monotonic() + _EXPIRY_SECONDS
        while claim.heartbeat != _RELEASED and time.monotonic() < deadline:
            time.sleep(_HEARTBEAT_SECONDS / 2)
            before, claim = claim, self._read()
            if claim != before and claim.heartbeat != _RELEASED:
                raise self._refusal()
        return claim

    def _renew(self, heartbeat: int) -> None:
        if self._read().rank > self._claim.rank:
            raise self._refusal()
        self._claim = self._claim._replace(heartbeat=heartbeat)
        self._write(self._claim)

    def _keep(self) -> None:
        try:
            with self._channel.cancel_waits_when(self._closing.is_set):
                while not self._closing.wait(_HEARTBEAT_SECONDS):
                    # Whether to give up on a silent server is for the learner's own calls to say.
                    with contextlib.suppress(ReplayTimeoutError):
                        self._renew(self._claim.heartbeat + 1)
                self._renew(_RELEASED)
        except (WaitCancelledError, ReplayTimeoutError):
            pass  # The server is gone, and the claim expires by itself.
        except Exception as error:  # noqa: BLE001 - `check` raises it on the learner's thread.
            self._failure = error

    def check(self) -> None:
        """Raises if the lease is lost, as when this process was paused and another took over."""
        if self._failure is not None:
            raise self._failure

    def close(self) -> None:
        """Releases the lease, so that the next learner need not wait for it to expire."""
        self._closing.set()
        self._thread.join()
        self._channel.close()
