"""How far rank-based replay drifts from rank^-alpha between sorts, and what a sort costs."""

from __future__ import annotations

import tempfile
import time
from typing import Any

import numpy as np
from absl import app

import per_tfagents as per
from benchmarks import results, training
from benchmarks.speed import peers
from per_tfagents.experiments import loop
from per_tfagents.experiments.config.experiment import load_config
from tests.support import contents


def _reported_errors(replay: Any, keys: np.ndarray) -> np.ndarray:
    """The last error of each key; negative or NaN if it has none."""
    if isinstance(replay, per.PrioritizedTFReplayBuffer):
        ranks = replay._in_graph.programs.ranks
        assert ranks is not None
        errors = ranks._errors
        return errors.numpy()[(keys % replay.capacity).astype(int)]
    entries = replay.store.priorities.ranks._merge()
    known = dict(zip(entries["key"].tolist(), entries["error"], strict=True))
    return np.array([known.get(key, np.nan) for key in keys.tolist()])


def _distance(replay: Any) -> tuple[float, float]:
    """The total variation from the law among ranked items, and the unranked items' mass."""
    stored = contents.priorities(replay)
    errors = _reported_errors(replay, np.array(list(stored), np.uint64))
    mass = np.array(list(stored.values())) ** replay.prioritization.alpha
    ranked = errors >= 0
    actual = mass[ranked][np.argsort(-errors[ranked])]
    law = np.arange(1, len(actual) + 1) ** -replay.prioritization.alpha
    return abs(actual / actual.sum() - law / law.sum()).sum() / 2, 1 - actual.sum() / mass.sum()


def drift(buffer: str, period: int) -> dict[str, float]:
    bindings = [f"RankBased.rerank_period = {period}"]
    experiment = load_config(
        "cartpole_rank",
        bindings,
        buffer=buffer,
        steps=20_000,
        eval_every=20_000,
        target_return=None,
    )
    samples: list[tuple[float, float]] = []
    with tempfile.TemporaryDirectory() as root, loop.Trainer(experiment, root) as run:

        def watch() -> bool:
            if run.source.env_steps > 6000 + 701 * len(samples):  # At all phases of the period.
                samples.append(_distance(run.replay))
            return False

        training.train_quietly(run, until=watch)
    distances, unranked = np.array(samples).T
    return {
        "mean_distance": round(distances.mean(), 3),
        "max_distance": round(distances.max(), 3),
        "unranked_mass": round(unranked.mean(), 3),
    }


def cost(buffer_class: Any, size: int) -> float:
    with peers.filled(
        buffer_class, size, prioritization=per.RankBased(rerank_period=10**9)
    ) as replay:
        keys = np.array(list(contents.priorities(replay)), np.uint64)
        for part in np.array_split(keys, size // 10_000):
            replay.update_from_td_errors(
                part, np.random.default_rng(part[0]).normal(size=len(part))
            )
        seconds = []
        for _ in range(4):
            started = time.perf_counter()
            replay.rerank()
            seconds.append(time.perf_counter() - started)
    return round(float(np.median(seconds[1:])), 3)


def main(_: list[str]) -> None:
    buffers = {
        "in_graph": per.PrioritizedTFReplayBuffer,
        "reverb": per.PrioritizedReverbReplayBuffer,
    }
    for buffer, buffer_class in buffers.items():
        for period in (250, 1000):
            results.record("ranks", {"buffer": buffer, "period": period}, drift(buffer, period))
        for size in (10**5, 10**6):
            results.record(
                "ranks", {"buffer": buffer, "size": size}, {"seconds": cost(buffer_class, size)}
            )


if __name__ == "__main__":
    app.run(main)
