"""Starts `serve`, `collect` and `learn` as processes on the loopback interface."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

import portpicker

from per_tfagents.experiments.folder import metrics_file
from tests.support.processes import Process, command


class Cluster(contextlib.ExitStack):
    """The processes of one distributed run under `root`. All are killed when the block ends."""

    def __init__(self, root: Path, *flags: str, shards: int = 1) -> None:
        super().__init__()
        self._root = root
        self._flags = flags
        self._ports = [portpicker.pick_unused_port() for _ in range(shards)]
        self._addresses = "--server_address=" + ",".join(f"localhost:{p}" for p in self._ports)

    def _start(self, name: str, *flags: str) -> Process:
        return self.enter_context(
            command(name, *self._flags, *flags, env={"TMPDIR": str(self._root)})
        )

    def serve(self, shard: int = 0) -> Process:
        root = self._root / f"server_{shard}"
        return self._start("serve", f"--root_dir={root}", f"--port={self._ports[shard]}")

    def collect(self, seed: int, *flags: str) -> Process:
        return self._start("collect", self._addresses, f"--seed={seed}", *flags)

    def learn(self) -> Process:
        return self._start("learn", self._addresses, f"--root_dir={self._root}/learner")

    def server_saves(self, shard: int = 0) -> list[Path]:
        return sorted(self._root.glob(f"server_{shard}/replay/replay-*[0-9]"))

    def metrics(self) -> list[dict[str, Any]]:
        return metrics_file.read(self._root / "learner")
