"""The config `bdqn` on several tasks, changing only `value_scale`, beside epsilon-greedy DDQN.

A run's score is the mean of its last three greedy evaluations, of twenty.
"""

from __future__ import annotations

import tempfile
from typing import Any, NamedTuple

import numpy as np
from absl import app, flags

from benchmarks.reproductions import pool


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


def _train(case: dict[str, Any], more: list[str]) -> dict[str, Any]:
    import per_tfagents as per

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
    if case["agent"] == "bdqn":
        bindings.append(f"bdqn_agent.value_scale = {task.value_scale}")
    else:
        bindings.append("Experiment.normalize_observations = False")
    settings = {"env": task.env, "seed": case["seed"], "buffer": "in_graph"}
    experiment = per.load_config(case["agent"], [*bindings, *more], **settings)
    with tempfile.TemporaryDirectory() as root, per.train(experiment, root, verbose=False) as run:
        # The noise of stochastic Deep Sea's rewards would hide the policy in so few episodes.
        metric = "eval_on_optimal_path" if is_deep_sea else "eval_return"
        curve = [round(record[metric], 2) for record in run.metrics]
        seconds = round(run.metrics[-1]["seconds"])
    return {"score": round(float(np.mean(curve[-3:])), 2), "seconds": seconds, "curve": curve}


def main(_: list[str]) -> None:
    cases = [{"agent": agent, "task": task} for agent in _AGENTS.value for task in _TASKS.value]
    pool.record_all("new_tasks", _train, cases)


if __name__ == "__main__":
    app.run(main)
