"""The clients of one Reverb server."""

from __future__ import annotations

import itertools
import secrets
import socket
import threading
import weakref
from typing import Any

import tensorflow as tf

from per_tfagents.replay.reverb_backend import library

_channel_numbers = itertools.count()


def _destroy(handle: tf.Tensor) -> None:
    with tf.init_scope():
        tf.raw_ops.DestroyResourceOp(resource=handle)


class Shard:
    """After an outage, gRPC waits up to half a minute before it tries an address again.

    So when the port opens again, the clients are replaced, under a target that gRPC has not seen.
    """

    def __init__(self, address: str) -> None:
        host, _, port = str(address).rpartition(":")
        if not (isinstance(address, str) and host and port.isdigit()):
            raise ValueError(f"server_address must look like 'host:port', got {address!r}.")
        self.address = address
        self.answered = False
        self.renewals = 0
        self._endpoint = (host.strip("[]"), int(port))
        # A name of its own. The stock buffer's fixed one sends all updates to the first server,
        # and a client with no name is lost whenever TensorFlow's seed is set. Traced graphs find
        # the client by this name, so they follow a renewal.
        self._name = f"per_tfagents_{secrets.token_hex(8)}"
        self._was_down = False
        self._lock = threading.Lock()
        self._connect(address)
        self.release = weakref.finalize(self, _destroy, self.tf_client._handle)
        self.release.atexit = False

    def _connect(self, target: str) -> None:
        reverb = library.load()
        self.target = target
        self.client = reverb.Client(target)
        with tf.init_scope(), tf.device("CPU:0"):
            self.tf_client = reverb.TFClient(target, self._name)

    def _port_is_open(self) -> bool:
        try:
            socket.create_connection(self._endpoint, timeout=1).close()
        except OSError:
            return False
        return True

    def info(self) -> dict[str, Any] | None:
        """The server's tables, or None if it does not answer within about a second."""
        if self._was_down:
            if not self._port_is_open():
                return None
            self._renew()
        try:
            infos: dict[str, Any] = self.client.server_info(timeout=1)
        except (library.load().DeadlineExceededError, RuntimeError):
            self._was_down = not (self.answered and self._port_is_open())
            return None
        self.answered = True
        return infos

    def _renew(self) -> None:
        with self._lock:
            if self._was_down and self.release.alive:
                _destroy(self.tf_client._handle)
                self._connect(f"dns:///{self.address}?channel={next(_channel_numbers)}")
                self._was_down = False
                self.renewals += 1
