"""Trains CartPole to its target on servers, two actors and a learner, and kills a server midway.

It runs once with one server and once with two shards, and fails unless the target is reached.
"""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

from absl import app, flags

from benchmarks import results
from tests.support.cluster import Cluster

_SHARDS = flags.DEFINE_multi_integer("shards", [1, 2], "The numbers of servers to try.")
_KILLED = flags.DEFINE_integer("killed", -1, "The shard to kill. Shard 0 carries the weights.")
_STEPS = flags.DEFINE_integer("steps", 200_000, "Environment steps within which to succeed.")


def survive_a_kill(root: Path, shards: int) -> dict[str, Any]:
    """Kills one server once it has saved, restarts it, and waits for the run to end."""
    settings = [
        "--gin_file=cartpole_per",
        f"--steps={_STEPS.value}",
        "--gin_param=Experiment.server_checkpoint_seconds=10",
    ]
    killed = _KILLED.value % shards
    with Cluster(root, *settings, shards=shards) as cluster:
        servers = [cluster.serve(shard) for shard in range(shards)]
        learner = cluster.learn()
        actors = [cluster.collect(seed) for seed in (1, 2)]
        learner.until(lambda: len(cluster.metrics()) >= 2 and cluster.server_saves(killed), 400)
        servers[killed].kill()
        killed_at = cluster.metrics()[-1]["env_steps"]
        restored = cluster.serve(killed).expect(r"Serving ([\d,]+) items")[1]
        codes = [process.wait(1800) for process in (learner, *actors)]
        if any(codes) or "Reached the target" not in learner.output:
            outputs = "\n".join(process.output for process in (learner, *actors))
            raise RuntimeError(f"The run failed, with exit codes {codes}:\n{outputs}")
        last = cluster.metrics()[-1]
    return {
        "killed_shard": killed,
        "killed_after_steps": killed_at,
        "items_restored": restored,
        "exit_codes": codes,
        **{name: last[name] for name in ("env_steps", "eval_return", "seconds")},
    }


def main(_: list[str]) -> None:
    for shards in _SHARDS.value:
        with tempfile.TemporaryDirectory() as root:
            results.record("cluster", {"shards": shards}, survive_a_kill(Path(root), shards))


if __name__ == "__main__":
    app.run(main)
