"""A run's own memory over many steps through a small buffer, with evaluations and checkpoints.

Pages of mapped files, such as TensorFlow's code, do not count. The kernel drops them and reads them
again as it likes, which moves the resident size by hundreds of MB.
"""

from __future__ import annotations

import multiprocessing
import tempfile
from concurrent import futures
from typing import Any

import numpy as np
import psutil
from absl import app, flags

from benchmarks import results, training
from per_tfagents.experiments import loop
from per_tfagents.experiments.config.experiment import load_config

_STEPS = flags.DEFINE_integer("steps", 5_000_000, "Environment steps.")
_BUFFERS = flags.DEFINE_list("buffers", ["reverb", "in_graph"], "The buffers to soak.")
_CONFIGS = flags.DEFINE_list("configs", ["cartpole_per", "cartpole_rank"], "Their schemes.")
_CAPACITY = 50_000
_PARTS = 20


def soak(config: str, buffer: str, steps: int) -> dict[str, Any]:
    """Measures after each round, from when the buffer is full and has been saved once."""
    experiment = load_config(
        config,
        buffer=buffer,
        steps=steps,
        capacity=_CAPACITY,
        checkpoint_every=_CAPACITY,
        eval_every=25_000,
        target_return=None,
        num_envs=32,
        steps_per_round=256,
        updates_per_step=1 / 32,
    )
    process, sizes = psutil.Process(), []
    with tempfile.TemporaryDirectory() as root, loop.Trainer(experiment, root) as run:

        def watch() -> bool:
            if run.source.env_steps > _CAPACITY + 1000:
                memory = process.memory_info()
                sizes.append((memory.rss - memory.shared) / 1e6)
            return False

        training.train_quietly(run, until=watch)
    halfway = len(sizes) // 2
    return {
        "full_mb": round(sizes[0]),
        "halfway_mb": round(sizes[halfway]),
        "end_mb": round(sizes[-1]),
        "peak_growth_percent": round(100 * (max(sizes) / sizes[0] - 1), 1),
        "second_half_growth_percent": round(100 * (max(sizes[halfway:]) / sizes[halfway] - 1), 1),
        "least_mb": [round(part.min()) for part in np.array_split(sizes, _PARTS)],
        "most_mb": [round(part.max()) for part in np.array_split(sizes, _PARTS)],
    }


def main(_: list[str]) -> None:
    spawn = multiprocessing.get_context("spawn")
    with futures.ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        for buffer in _BUFFERS.value:
            for config in _CONFIGS.value:
                outcome = pool.submit(soak, config, buffer, _STEPS.value).result()
                results.record("soak", {"config": config, "buffer": buffer}, outcome)


if __name__ == "__main__":
    app.run(main)
