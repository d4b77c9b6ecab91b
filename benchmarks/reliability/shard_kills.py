"""Kills the servers of a sharded run, and checks that each comes back with its last save."""

from __future__ import annotations

import hashlib
import random
import time
from pathlib import Path

from reverb.cc import schema_pb2

from per_tfagents.replay.reverb import tables
from tests.support.cluster import Cluster
from tests.support.contents import saved_records
from tests.support.processes import Process

_SHARDS = 2
_FLAGS = [
    "--gin_file=cartpole_per",
    "--steps=100000000",
    "--gin_param=Experiment.target_return=None",
    "--gin_param=Experiment.capacity=5000",
    "--gin_param=Experiment.eval_every=512",
    "--gin_param=Experiment.eval_max_steps=20",
    "--gin_param=Experiment.server_checkpoint_seconds=0.5",
    "--gin_param=PrioritizedReverbReplayBuffer.timeout=300",
]


def _contents(save: Path) -> dict[int, tuple[float, str]]:
    """Returns each item's priority and a hash of its data, by its key."""
    chunks = {
        c.chunk_key: c for c in saved_records(save / "tables", "chunks", schema_pb2.ChunkData)
    }
    contents = {}
    for item in saved_records(save / "tables", "items", schema_pb2.PrioritizedItem):
        if item.table == tables.DEFAULT_NAME:
            data = hashlib.sha256(item.flat_trajectory.SerializeToString())
            for column in item.flat_trajectory.columns:
                for part in column.chunk_slices:
                    data.update(chunks[part.chunk_key].data.SerializeToString())
            contents[item.key] = (item.priority, data.hexdigest())
    return contents


def _restart(cluster: Cluster, shard: int) -> Process:
    """Starts a killed server again. Raises unless its first save equals the last before it."""
    last = cluster.server_saves(shard)[-1]
    expected = _contents(last)
    server = cluster.serve(shard)
    served = int(server.expect(r"Serving ([\d,]+) items")[1].replace(",", ""))
    server.until(lambda: cluster.server_saves(shard)[-1] != last)
    with server.paused():  # It would soon delete the save that is read here.
        restored = _contents(cluster.server_saves(shard)[-1])
    if not expected or served != len(expected) or restored != expected:
        raise AssertionError(f"{last} had {len(expected)} items, and came back as {served} others.")
    return server


def kill_and_restart(root: Path, kills: int, moments: random.Random) -> int:
    """Kills a random server, `kills` times. Returns the number of kills that hit a save.

    The learner and the actor are paused until the restarted server has been checked, so that they
    change nothing in it. They must then reconnect and go on.
    """
    during_saves = 0
    with Cluster(root, *_FLAGS, shards=_SHARDS) as cluster:
        servers = [cluster.serve(shard) for shard in range(_SHARDS)]
        learner, actor = cluster.learn(), cluster.collect(seed=1)

        def wait_for_training() -> None:
            before = len(cluster.metrics())
            learner.until(lambda: len(cluster.metrics()) >= before + 4, 400, period=0.2)

        for _ in range(kills):
            wait_for_training()
            time.sleep(moments.uniform(0, 2))
            shard = moments.randrange(_SHARDS)
            servers[shard].kill()
            during_saves += any(root.glob(f"server_{shard}/replay/*.partial"))
            with learner.paused(), actor.paused():
                servers[shard] = _restart(cluster, shard)
        wait_for_training()
    return during_saves
