"""The time and the memory that `add_transitions` takes, at two sizes."""

from __future__ import annotations

import threading
import time
from typing import Any

import numpy as np
import psutil

import per_tfagents as per
from benchmarks import results
from benchmarks.speed.workloads import CARTPOLE
from per_tfagents._util import memory

_SIZES = (100_000, 1_000_000)


def _log(count: int) -> list[np.ndarray]:
    random = np.random.default_rng(0)
    states, ends = random.random((count + 1, 4)), random.random(count) < 0.01
    return [states[:-1], random.integers(0, 2, count), np.ones(count), states[1:], ends, 0 * ends]


def _measure(replay: Any, arrays: list[np.ndarray]) -> dict[str, float]:
    """Returns the seconds, and by how many MB the resident memory grew at most."""
    process, done, peak = psutil.Process(), threading.Event(), [0]

    def watch() -> None:
        while not done.wait(0.05):
            peak[0] = max(peak[0], process.memory_info().rss)

    memory.release()
    before, watcher, started = (
        process.memory_info().rss,
        threading.Thread(target=watch),
        time.time(),
    )
    watcher.start()
    replay.add_transitions(*arrays)
    replay.flush()
    seconds = time.time() - started
    done.set()
    watcher.join()
    return {"seconds": round(seconds, 1), "peak_growth_mb": round((peak[0] - before) / 1e6)}


def transitions() -> None:
    spec = CARTPOLE.agent().collect_data_spec
    kinds = {"in-graph": per.PrioritizedTFReplayBuffer, "Reverb": per.PrioritizedReverbReplayBuffer}
    for name, kind in kinds.items():
        for size in _SIZES:
            with kind(spec, capacity=size) as replay:
                replay.add_transitions(*_log(2000))  # This compiles the writes.
                replay.clear()
                outcome = _measure(replay, _log(size))
            results.record("importing", {"buffer": name, "transitions": size}, outcome)
