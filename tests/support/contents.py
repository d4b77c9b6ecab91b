"""Reads everything that a buffer holds, without drawing from it by priority."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import Any

import tensorflow as tf

import per_tfagents as per


def saved_records(checkpoint: Path, name: str, message: Any) -> list[Any]:
    """The "items" or "chunks" of a Reverb checkpoint, each parsed as a `message`."""
    records = tf.data.TFRecordDataset(str(checkpoint / f"{name}.tfrecord"), "ZLIB")
    return [message.FromString(record) for record in records.as_numpy_iterator()]


def priorities(replay: Any) -> dict[int, float]:
    """By key. Reverb lists its items nowhere but in a checkpoint."""
    if isinstance(replay, per.PrioritizedTFReplayBuffer):
        batches = replay.as_dataset(4096, single_deterministic_pass=True).as_numpy_iterator()
        return {
            k: p
            for _, i in batches
            for k, p in zip(i.key.tolist(), i.priority.tolist(), strict=True)
        }
    from reverb.cc import schema_pb2

    replay.flush()
    items = saved_records(Path(replay.py_client.checkpoint()), "items", schema_pb2.PrioritizedItem)
    replay._connection.embedded.discard_checkpoints()
    return {item.key: item.priority for item in items if item.table == replay.table_name}


def digest(replay: Any) -> str:
    """A hash of the items' steps, keys and priorities."""
    steps = []
    if replay.num_frames():
        for experience, _ in replay.snapshot(replay.capacity, 4096).as_numpy_iterator():
            rows = zip(*tf.nest.flatten(experience), strict=True)
            steps += [b"".join(field.tobytes() for field in row) for row in rows]
    everything = repr((sorted(steps), sorted(priorities(replay).items())))
    return hashlib.sha256(everything.encode()).hexdigest()[:16]
