"""A Reverb server inside this process, confined to one network interface.

Reverb always listens on all of them, so its socket is tied to a device once it exists. Linux has
allowed that without privileges since version 5.7.
"""

from __future__ import annotations

import contextlib
import functools
import ipaddress
import os
import secrets
import shutil
import socket
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil
from tf_agents.typing import types

from per_tfagents._compat import reverb_internals
from per_tfagents._util import checks, paths
from per_tfagents.replay.reverb import library

ALL = "all"
LOOPBACK = "lo"


@functools.cache
def _server_class() -> Any:
    class Server(library.load().Server):  # type: ignore[misc]
        """Knows whether it was stopped, which users can do through `local_server`."""

        stopped = False

        def stop(self) -> None:
            if not self.stopped:
                self.stopped = True
                super().stop()

    return Server


def _require_free(port: int) -> None:
    """Refuses a port in use, which gRPC would share, splitting the clients between two servers."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("", port))
        except OSError as error:
            raise ValueError(f"Cannot serve on port {port}: {error.strerror}.") from error


class EmbeddedServer:
    """Runs a `reverb.Server`, and restarts it to load a checkpoint.

    Attributes:
        scratch: Where Reverb writes a checkpoint. It deletes all else there, so this is a new
            folder of its own, which exists only during a save.
    """

    def __init__(
        self,
        tables: Sequence[types.ReverbTable],
        port: int | None,
        interface: str | None,
        checkpoint: Path | None,
    ) -> None:
        self._interface = LOOPBACK if interface is None else interface
        host = host_of(self._interface)
        if port is not None:
            port = checks.integer("port", port, 1, 65535)
            _require_free(port)
        self._tables = tables
        self.scratch = paths.plain_temporary_directory() / f"per_tfagents-{secrets.token_hex(8)}"
        weakref.finalize(self, shutil.rmtree, self.scratch, ignore_errors=True)
        self.server = self._start(port, checkpoint)
        self.address = f"{host}:{self.server.port}"

    def _start(self, port: int | None, checkpoint: Path | None) -> types.ReverbServer:
        with paths.plain_alias(checkpoint) if checkpoint else contextlib.nullcontext() as alias:
            checkpointer = library.load().checkpointers.DefaultCheckpointer(
                str(self.scratch), fallback_checkpoint_path=alias and str(alias)
            )
            server = _server_class()([t.replace() for t in self._tables], port, checkpointer)
        try:
            confine(server.port, self._interface)
        except BaseException:
            server.stop()
            raise
        return server

    @property
    def stopped(self) -> bool:
        """Whether the server has been stopped, by us or through `local_server`."""
        return self.server.stopped

    def has_checkpoint(self) -> bool:
        """Returns whether some client has had the server write a checkpoint."""
        return any(self.scratch.glob("*/DONE"))

    def discard_checkpoints(self) -> None:
        """Deletes the scratch folder."""
        shutil.rmtree(self.scratch, ignore_errors=True)

    def restart(self, checkpoint: Path) -> None:
        """Starts again on the same port, since Reverb loads a checkpoint only at start-up."""
        self._stop()
        port = self.server.port
        try:
            self.server = self._start(port, checkpoint)
        except Exception:
            self.server = self._start(port, None)
            raise

    def _stop(self) -> None:
        self.server.stop()
        reverb_internals.free_server(self.server)
        self.discard_checkpoints()

    def close(self) -> None:
        """Stops the server for good, and frees its items and threads."""
        self._stop()
        self._tables = ()


def host_of(interface: str) -> str:
    """Returns the host name at which a server on `interface` answers this machine.

    Raises:
        ValueError: If there is no such interface, or it has no address.
    """
    if interface in (ALL, LOOPBACK):
        return "localhost"
    known = psutil.net_if_addrs()
    for family, form in ((socket.AF_INET, "{}"), (socket.AF_INET6, "[{}]")):
        for address in known.get(interface, ()):
            if address.family == family and "%" not in address.address:  # Not link-local.
                return form.format(address.address)
    raise ValueError(
        f"interface must be {ALL!r} or the name of a network interface that has an address, got "
        f"{interface!r}. This machine has {', '.join(known)}."
    )


def confine(port: int, interface: str) -> None:
    """Has this process's server on `port` answer only through `interface`.

    Raises:
        OSError: If the system does not allow that.
    """
    if interface == ALL:
        return
    listeners = [each for each in _sockets(port) if each.status == psutil.CONN_LISTEN]
    try:
        if not listeners:
            raise OSError("its socket is not listed in /proc")
        for listener in listeners:
            with socket.socket(fileno=os.dup(listener.fd)) as own:
                own.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, interface.encode())
    except OSError as error:
        raise OSError(
            f"The Reverb server was stopped, since it cannot be confined to {interface!r}: "
            f"{error}. That needs Linux 5.7 or later. Use the in-graph buffer, which opens no "
            f"port, or interface={ALL!r} behind a firewall."
        ) from error
    for early in _sockets(port):  # A connection from before that moment would outlive it.
        if early.raddr and not _is_loopback(early.laddr.ip):
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(early.fd)) as own:
                own.shutdown(socket.SHUT_RDWR)


def _sockets(port: int) -> list[Any]:
    return [each for each in psutil.Process().net_connections("tcp") if each.laddr.port == port]


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback
