"""Bytes for each stored step, and the cost of equal buffers, each in a fresh process."""

from __future__ import annotations

import gc
import itertools
import multiprocessing
import time
from collections.abc import Callable
from concurrent import futures

import numpy as np
import psutil

import per_tfagents as per
from benchmarks import results
from benchmarks.speed import stock
from benchmarks.speed.workloads import ATARI, CARTPOLE, MINATAR, Workload

_WORKLOADS = {workload.name: workload for workload in (CARTPOLE, MINATAR, ATARI)}
_BUFFERS = ("stock", "Reverb", "in-graph")
_STEPS = 30_000


def _with_noise(workload: Workload) -> list[object]:
    """The same steps, with frames that cannot be compressed."""
    count = len(workload.steps)
    frames = np.random.default_rng(0).integers(0, 256, (84, 84, count + 3), np.uint8)
    return [
        s._replace(observation=frames[..., i : i + 4].copy()) for i, s in enumerate(workload.steps)
    ]


def _bytes_per_step(name: str, buffer: str) -> float:
    """Reverb: growth of resident memory after warm-up. In-graph: the size of the variables."""
    workload = _WORKLOADS[name.removesuffix(" noise")]
    spec, frame_stack = workload.agent().collect_data_spec, 4 if workload is ATARI else 1
    if buffer == "in-graph":
        replay = per.PrioritizedTFReplayBuffer(spec, capacity=100_000, frame_stack=frame_stack)
        return sum(v.shape.num_elements() * v.dtype.size for v in replay.variables) / 100_000
    steps = _with_noise(workload) if name.endswith("noise") else workload.steps
    if buffer == "stock":
        baseline = stock.StockReverb(workload, spec)
        observer = baseline.observer
    else:
        remote = per.PrioritizedReverbReplayBuffer(spec, capacity=100_000, frame_stack=frame_stack)
        observer = workload.fill(remote.observer())
    before = psutil.Process().memory_info().rss
    for step in itertools.islice(itertools.cycle(steps), _STEPS):
        observer(step)
    observer.flush()
    return (psutil.Process().memory_info().rss - before) / _STEPS


def _use_a_new_buffer(spec: object, steps: list[object]) -> float:
    """Returns the CPU seconds that it takes to make one, write, draw, update and close it."""
    started = time.process_time()
    with per.PrioritizedTFReplayBuffer(spec, capacity=100_000) as replay:
        observer = replay.observer()
        for index, step in enumerate(steps):
            observer(step)
            if index % 4 == 3:
                info = replay.get_next(64)[1]
                replay.update_from_td_errors(info.key, info.weight)
    return time.process_time() - started


def _equal_buffers() -> dict[str, float]:
    spec = CARTPOLE.agent().collect_data_spec
    steps = CARTPOLE.steps[:40]
    per.PrioritizedTFReplayBuffer(spec, capacity=1)  # Starting XLA is not the first one's cost.
    first, second = _use_a_new_buffer(spec, steps), _use_a_new_buffer(spec, steps)
    sizes = []
    for _ in range(21):
        _use_a_new_buffer(spec, steps)
        gc.collect()
        sizes.append(psutil.Process().memory_info().rss)
    return {
        "CPU seconds until a first buffer is ready": first,
        "CPU seconds until an equal one is ready": second,
        "MiB kept for each closed equal buffer": (sizes[-1] - sizes[0]) / 20 / 2**20,
    }


def _in_a_new_process(
    measure: str, buffer: str, function: Callable[..., float], *arguments: str
) -> None:
    with futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        value = pool.submit(function, *arguments).result()
    results.record("footprint", {"measure": measure, "side": buffer}, {"value": round(value, 1)})


def memory() -> None:
    for buffer in _BUFFERS:
        for name in (*_WORKLOADS, "Atari noise"):
            _in_a_new_process(f"{name}: bytes a step", buffer, _bytes_per_step, name, buffer)


def equal_buffers() -> None:
    with futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        values = pool.submit(_equal_buffers).result()
    for measure, value in values.items():
        case = {"measure": measure, "side": "in-graph"}
        results.record("footprint", case, {"value": round(value, 2)})


def table() -> str:
    rows: dict[str, list[str]] = {}
    for row in results.load("footprint"):
        cells = rows.setdefault(row["measure"], [""] * len(_BUFFERS))
        cells[_BUFFERS.index(row["side"])] = f"{row['value']:,g}"
    lines = ["| Measure | Stock | Reverb | In-graph |", "|---" * 4 + "|"]
    return "\n".join(lines + [f"| {name} | {' | '.join(cells)} |" for name, cells in rows.items()])
