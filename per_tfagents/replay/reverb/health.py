"""The clients of each Reverb server, and whether it answers or why it might block a call."""

from __future__ import annotations

import itertools
import math
import secrets
import socket
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf
from tf_agents.typing import types

from per_tfagents._compat import graphs, reverb_internals
from per_tfagents.replay.reverb import library, tables
from per_tfagents.replay.reverb.tables import ServerInfo

_channel_numbers = itertools.count()
_SLOWEST_CLOCK = 0.99  # The rate of a server's clock, against ours.
_ROUNDING_SECONDS = 0.02
_NEVER_SEEN = (-1.0, math.inf)


class Shard:
    """Holds the Python and the TensorFlow client of one server.

    After an outage, gRPC waits up to half a minute before it tries an address again. So when the
    port opens again, the clients are replaced, under a target that gRPC has not seen.

    Attributes:
        target: What the present Python client connects to.
        restarts: How often the server has been seen to start anew.
    """

    def __init__(self, address: str) -> None:
        host, _, port = str(address).rpartition(":")
        if not (isinstance(address, str) and host and port.isdigit()):
            raise ValueError(f"server_address must look like 'host:port', got {address!r}.")
        self.address = address
        self.has_answered = False
        self.restarts = 0
        self._last_seen = _NEVER_SEEN  # The server's uptime, and when it gave that.
        self._endpoint = (host.strip("[]"), int(port))
        # The stock buffer's fixed name sends all updates to the first server, and a client with no
        # name is lost whenever TensorFlow's seed is set. Traced graphs find the client by this
        # name, so they follow a renewal.
        self._name = f"per_tfagents_{secrets.token_hex(8)}"
        self._was_down = False
        self._lock = threading.Lock()
        self._connect(address)
        resource = reverb_internals.resource_of(self.tf_client)
        self._release = weakref.finalize(self, graphs.destroy_resource, resource)
        self._release.atexit = False

    def _connect(self, target: str) -> None:
        reverb = library.load()
        self.target = target
        self._client: types.ReverbClient | None = reverb.Client(target)
        # Reverb never frees a TensorFlow client whose op has run. If that client shared the other's
        # connection, the descriptors of both would stay open for ever.
        with tf.init_scope(), tf.device("CPU:0"):
            self.tf_client = reverb.TFClient(self._new_target(), self._name)

    def _new_target(self) -> str:
        return f"dns:///{self.address}?channel={next(_channel_numbers)}"

    @property
    def client(self) -> types.ReverbClient:
        """The `reverb.Client`, until the shard is closed."""
        if (client := self._client) is None:
            raise RuntimeError("This replay buffer is closed.")
        return client

    def is_silent(self) -> bool:
        """Returns whether nothing listens at the address."""
        try:
            socket.create_connection(self._endpoint, timeout=1).close()
        except OSError:
            return True
        return False

    def info(self) -> ServerInfo | None:
        """Returns the server's tables, or None if it does not answer within about a second."""
        if self._was_down:
            if self.is_silent():
                return None
            self._renew()
        least_uptime = self._least_uptime() - _ROUNDING_SECONDS
        try:
            infos: ServerInfo = self.client.server_info(timeout=1)
        except (library.load().DeadlineExceededError, RuntimeError):
            self._was_down = not self.has_answered or self.is_silent()
            return None
        self.has_answered = True
        uptime = tables.uptime(infos)
        has_restarted = uptime < least_uptime  # It was back before we saw that it had gone.
        self.restarts += has_restarted
        # The answer to a slow call may be old, and must not lower what is known.
        if has_restarted or uptime > self._least_uptime():
            self._last_seen = uptime, time.monotonic()
        return infos

    def _least_uptime(self) -> float:
        """Returns the least time for which the server has now run, unless it has restarted."""
        uptime, seen_at = self._last_seen
        return uptime + _SLOWEST_CLOCK * max(time.monotonic() - seen_at, 0)

    def _renew(self) -> None:
        with self._lock:
            if self._was_down and self._release.alive:
                graphs.destroy_resource(reverb_internals.resource_of(self.tf_client))
                self._connect(self._new_target())
                self._was_down, self._last_seen = False, _NEVER_SEEN
                self.restarts += 1

    def close(self) -> None:
        """Frees the clients, and with them their sockets."""
        with self._lock:
            self._client = None
            self._release()


class Cause(NamedTuple):
    """The index of the shard that holds a call up, and the reason in words."""

    shard: int
    reason: str


class Health(NamedTuple):
    """The result of a health check: each shard's tables, or what is wrong."""

    infos: list[ServerInfo]
    cause: Cause | None


# Finds from each shard's tables whether their state blocks some kind of call.
Obstacle = Callable[[Sequence[ServerInfo]], Cause | None]


def sampling_obstacle(table: str) -> Obstacle:
    """Returns the obstacle to sampling, which can go on while any shard allows it."""

    def obstacle(infos: Sequence[ServerInfo]) -> Cause | None:
        reasons = [tables.why_no_sample(info[table]) for info in infos]
        return Cause(0, str(reasons[0])) if all(reasons) else None

    return obstacle


def inserting_obstacle(table: str) -> Obstacle:
    """Returns the obstacle to inserting, which every shard must allow."""

    def obstacle(infos: Sequence[ServerInfo]) -> Cause | None:
        reasons = (tables.why_no_insert(info[table]) for info in infos)
        return next((Cause(index, reason) for index, reason in enumerate(reasons) if reason), None)

    return obstacle


def silence(shards: Sequence[Shard], index: int) -> Cause:
    """Describes a shard that does not answer."""
    answered = shards[index].has_answered
    return Cause(index, "the server stopped answering" if answered else "no server answers")


def check_health(shards: Sequence[Shard], obstacle: Obstacle | None = None) -> Health:
    """Asks each shard in turn. This can block for a second or more on each."""
    infos: list[ServerInfo] = []
    for index, shard in enumerate(shards):
        if (info := shard.info()) is None:
            return Health(infos, silence(shards, index))
        infos.append(info)
    return Health(infos, obstacle(infos) if obstacle else None)
