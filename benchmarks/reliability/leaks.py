"""What closed buffers leave behind, and how much memory an in-graph restore takes."""

from __future__ import annotations

import gc
import tempfile
import threading
import time
from typing import Any

import numpy as np
import psutil
import tensorflow as tf
from absl import app, flags

import per_tfagents as per
from benchmarks import results

_BUFFERS = flags.DEFINE_integer("buffers", 200, "How many of each kind to make and close.")
_WARM_UP = 10
_MIB = 2**20
_PROCESS = psutil.Process()


def _usage() -> np.ndarray:
    gc.collect()
    time.sleep(0.5)
    return np.array([_PROCESS.num_threads(), _PROCESS.num_fds(), _PROCESS.memory_info().rss])


def _use_one(buffer_class: Any) -> None:
    with buffer_class(tf.TensorSpec([4]), capacity=1000) as replay:
        replay.add_items(np.ones((8, 4), np.float32))
        _, info = next(iter(replay.as_dataset(4)))
        replay.update_from_td_errors(info.key, info.weight)


def left_behind(buffer_class: Any) -> dict[str, float]:
    """Each buffer is written, sampled, updated and closed."""
    for _ in range(_WARM_UP):
        _use_one(buffer_class)
    before = _usage()
    for _ in range(_BUFFERS.value):
        _use_one(buffer_class)
    threads, descriptors, memory = (_usage() - before).tolist()
    each = round(memory / _MIB / _BUFFERS.value, 2)
    return {"more_threads": threads, "more_descriptors": descriptors, "mib_for_each": each}


def restore_peak() -> dict[str, float]:
    """The buffer's size, and how far resident memory rises above its level while restoring."""
    replay = per.PrioritizedTFReplayBuffer(tf.TensorSpec([10_000], tf.uint8), capacity=100_000)
    replay.add_items(np.ones((8, 10_000), np.uint8))
    with tempfile.TemporaryDirectory() as folder:
        replay.save(folder)
        before = peak = _usage()[2]
        restoring = threading.Thread(target=replay.restore, args=[folder])
        restoring.start()
        while restoring.is_alive():
            peak = max(peak, _PROCESS.memory_info().rss)
            time.sleep(0.001)
    size = sum(v.shape.num_elements() * v.dtype.size for v in replay.variables)
    return {"buffer_mib": round(size / _MIB), "extra_mib": round((peak - before) / _MIB)}


def main(_: list[str]) -> None:
    # The restore comes last, since the memory that it frees later would hide a leak.
    for buffer_class in (per.PrioritizedReverbReplayBuffer, per.PrioritizedTFReplayBuffer):
        results.record("leaks", {"case": buffer_class.__name__}, left_behind(buffer_class))
    results.record("leaks", {"case": "in-graph restore"}, restore_peak())


if __name__ == "__main__":
    app.run(main)
