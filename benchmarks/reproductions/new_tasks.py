"""The config `bdqn` on several tasks, changing only `value_scale`, beside epsilon-greedy DDQN.

A run's score is the mean of its last three greedy evaluations, of twenty.
"""

from __future__ import annotations

import multiprocessing
import os
import tempfile
from typing import Any, NamedTuple

import numpy as np
from absl import app, flags

from benchmarks import results


class Task(NamedTuple):
    env: str
    steps: int
    value_scale: float
    options: dict[str, Any] | None = None
    episodes: int = 10


def _deep_sea(size: int, episodes: int, scale: float = 1, **options: Any) -> Task:
    options |= {"size": size, "reward_scale": scale}
    return Task("bsuite/DeepSea-v0", size * episodes, scale, options)


TASKS = {
    "deep_sea_x0.01": _deep_sea(20, 1000, 0.01),
    "deep_sea": _deep_sea(20, 1000),
    "deep_sea_x100": _deep_sea(20, 1000, 100),
    "stochastic_deep_sea": _deep_sea(14, 3000, deterministic=False),
    "frozen_lake": Task("FrozenLake8x8-v1", 20_000, 1, {"is_slippery": False}, episodes=1),
    "mountain_car": Task("MountainCar-v0", 120_000, 70),
    "cartpole": Task("CartPole-v1", 50_000, 100),
    "acrobot": Task("Acrobot-v1", 50_000, 60),
}

_TASKS = flags.DEFINE_list("tasks", list(TASKS), "Which to run.")
_AGENTS = flags.DEFINE_list("agents", ["bdqn", "ddqn"], "Which to run.")
_SEEDS = flags.DEFINE_list("seeds", ["0", "1", "2", "3", "4"], "Seeds.")
_JOBS = flags.DEFINE_integer("jobs", 2, "Runs at a time, with one thread each.")
_BINDINGS = flags.DEFINE_multi_string("gin_bindings", [], "Further bindings.")


def _train(job: tuple[dict[str, Any], list[str]]) -> tuple[dict[str, Any], dict[str, Any]]:
    import per_tfagents as per

    case, more = job
    task = TASKS[case["task"]]
    options, is_deep_sea = dict(task.options or {}), "DeepSea" in task.env
    if is_deep_sea:
        options["mapping_seed"] = case["seed"]
    bindings = [
        f"suite_gymnasium.load.gym_kwargs = {options!r}",
        f"Experiment.steps = {task.steps}",
        f"Experiment.eval_every = {task.steps // 20}",
        f"Experiment.eval_episodes = {task.episodes}",
        "Experiment.target_return = None",
        f"Experiment.log_info = {['on_optimal_path'] * is_deep_sea}",
    ]
    config = {"bdqn": "bdqn", "ddqn": "cartpole_in_graph"}[case["agent"]]
    if case["agent"] == "bdqn":
        bindings.append(f"bdqn_agent.value_scale = {task.value_scale}")
    experiment = per.load_config(config, [*bindings, *more], env=task.env, seed=case["seed"])
    with tempfile.TemporaryDirectory() as root, per.train(experiment, root, verbose=False) as run:
        # The noise of stochastic Deep Sea's rewards would hide the policy in so few episodes.
        metric = "eval_on_optimal_path" if is_deep_sea else "eval_return"
        curve = [round(record[metric], 2) for record in run.metrics]
        seconds = round(run.metrics[-1]["seconds"])
    return case, {"score": round(float(np.mean(curve[-3:])), 2), "seconds": seconds, "curve": curve}


def main(_: list[str]) -> None:
    for name in ("TF_NUM_INTRAOP_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ.setdefault(name, "1")
    jobs = [
        ({"agent": agent, "task": task, "seed": int(seed)}, _BINDINGS.value)
        for agent in _AGENTS.value
        for task in _TASKS.value
        for seed in _SEEDS.value
    ]
    with multiprocessing.get_context("spawn").Pool(_JOBS.value) as pool:
        for case, outcome in pool.imap_unordered(_train, jobs):
            results.record("new_tasks", case, outcome)


if __name__ == "__main__":
    app.run(main)
