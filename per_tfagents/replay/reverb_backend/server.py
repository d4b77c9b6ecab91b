"""A Reverb server inside this process."""

from __future__ import annotations

import contextlib
import functools
import secrets
import shutil
import socket
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tf_agents.typing import types

from per_tfagents._compat import reverb_internals
from per_tfagents._util import checks, paths
from per_tfagents.replay.reverb_backend import interfaces, library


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
        self._interface = interfaces.LOOPBACK if interface is None else interface
        host = interfaces.host_of(self._interface)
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
            interfaces.confine(server.port, self._interface)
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
