"""A Reverb server inside this process."""

from __future__ import annotations

import functools
import secrets
import shutil
import socket
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from absl import logging

from per_tfagents._util import checks
from per_tfagents.replay.reverb_backend import library


@functools.cache
def _warn_of_open_port() -> None:
    logging.warning(
        "Reverb listens on all network interfaces, with no authentication. Firewall its port, or "
        "use PrioritizedTFReplayBuffer, which opens none."
    )


@functools.cache
def _server_class() -> Any:
    class Server(library.load().Server):  # type: ignore[misc]
        """Knows whether it was stopped, which users can do through `local_server`."""

        stopped = False

        def stop(self) -> None:
            self.stopped = True
            super().stop()

    return Server


def _require_free(port: int) -> None:
    """gRPC would share a port in use, and split the clients between the two servers."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("", port))
        except OSError as error:
            raise ValueError(f"Cannot serve on port {port}: {error.strerror}.") from error


class EmbeddedServer:
    """Reverb's checkpointer deletes all else in its folder, so it gets a new one of its own.

    That folder exists only during a save.
    """

    def __init__(self, tables: Sequence[Any], port: int | None, checkpoint: Path | None) -> None:
        if port is not None:
            checks.number("port", checks.integer("port", port), 1, 65535)
            _require_free(port)
        self._tables = tables
        self.scratch = Path(tempfile.gettempdir()) / f"per_tfagents-{secrets.token_hex(8)}"
        self._remove_scratch = functools.partial(shutil.rmtree, self.scratch, ignore_errors=True)
        weakref.finalize(self, self._remove_scratch)
        self.server = self._start(port, checkpoint)
        self.address = f"localhost:{self.server.port}"
        _warn_of_open_port()

    def _start(self, port: int | None, checkpoint: Path | None) -> Any:
        reverb = library.load()
        checkpointer = reverb.checkpointers.DefaultCheckpointer(
            str(self.scratch), fallback_checkpoint_path=checkpoint and str(checkpoint)
        )
        return _server_class()([table.replace() for table in self._tables], port, checkpointer)

    def has_checkpoint(self) -> bool:
        """Whether some client has had the server write one."""
        return any(self.scratch.glob("*/DONE"))

    def discard_checkpoints(self) -> None:
        self._remove_scratch()

    def restart(self, checkpoint: Path) -> None:
        """Reverb loads only at start-up, so this starts again on the same port."""
        self.stop()
        port = self.server.port
        try:
            self.server = self._start(port, checkpoint)
        except (RuntimeError, ValueError):
            self.server = self._start(port, None)
            raise

    def stop(self) -> None:
        self.server.stop()
        self._remove_scratch()
