"""A server, two actors and a learner on this machine. The server is killed on the way."""

from __future__ import annotations

import contextlib
import tempfile
from pathlib import Path

import portpicker
from absl import app

from benchmarks import results
from benchmarks.processes import Process, command
from per_tfagents.experiments import folder


class Cluster(contextlib.ExitStack):
    def __init__(self, root: Path, *flags: str) -> None:
        super().__init__()
        self._root = root
        self._flags = flags
        self._port = portpicker.pick_unused_port()

    def _start(self, *arguments: str) -> Process:
        return self.enter_context(
            command(*arguments, *self._flags, env={"TMPDIR": str(self._root)})
        )

    def serve(self) -> Process:
        return self._start("serve", f"--root_dir={self._root}/server", f"--port={self._port}")

    def collect(self, seed: int) -> Process:
        return self._start("collect", f"--server_address=localhost:{self._port}", f"--seed={seed}")

    def learn(self) -> Process:
        address = f"--server_address=localhost:{self._port}"
        return self._start("learn", address, f"--root_dir={self._root}/learner")

    def server_saves(self) -> list[Path]:
        return sorted(self._root.glob("server/replay/replay-*[0-9]"))

    def metrics(self) -> list[dict[str, float]]:
        return folder.read_metrics(self._root / "learner")


def main(_: list[str]) -> None:
    flags = "--gin_file=cartpole_per", "--gin_param=Experiment.server_checkpoint_seconds=10"
    with tempfile.TemporaryDirectory() as root, Cluster(Path(root), *flags) as cluster:
        server, learner = cluster.serve(), cluster.learn()
        actors = [cluster.collect(seed) for seed in (1, 2)]
        learner.until(lambda: len(cluster.metrics()) >= 2 and cluster.server_saves())
        server.kill()
        killed_at = cluster.metrics()[-1]["env_steps"]
        restored = cluster.serve().expect(r"Serving ([\d,]+) items")[1]
        codes = [process.wait(900) for process in (learner, *actors)]
        last = cluster.metrics()[-1]
    outcome = {
        "killed_after_steps": killed_at,
        "items_restored": restored,
        "exit_codes": codes,
        **{name: last[name] for name in ("env_steps", "eval_return", "seconds")},
    }
    results.record("cluster", {}, outcome)


if __name__ == "__main__":
    app.run(main)
