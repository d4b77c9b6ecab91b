"""The config `bdqn`, given only an environment and its steps, beside the default agent.

A run's score is the mean of its last three greedy evaluations, of twenty.
"""

from __future__ import annotations

import functools
import tempfile
import time
from typing import Any, NamedTuple
from unittest import mock

import gymnasium
import numpy as np
from absl import app, flags

from benchmarks.reproductions import pool


class Task(NamedTuple):
    env: str
    steps: int
    options: dict[str, Any] | None = None
    episodes: int = 10


def _deep_sea(size: int, episodes: int, **options: Any) -> Task:
    return Task("bsuite/DeepSea-v0", size * episodes, options | {"size": size})


TASKS = {
    "deep_sea_x0.01": _deep_sea(20, 1000, reward_scale=0.01),
    "deep_sea": _deep_sea(20, 1000),
    "deep_sea_x100": _deep_sea(20, 1000, reward_scale=100),
    "stochastic_deep_sea": _deep_sea(14, 3000, deterministic=False),
    "frozen_lake": Task("FrozenLake8x8-v1", 20_000, {"is_slippery": False}, episodes=1),
    "mountain_car": Task("MountainCar-v0", 120_000),
    "cartpole": Task("CartPole-v1", 50_000),
    "acrobot": Task("Acrobot-v1", 50_000),
    "taxi": Task("Taxi-v4", 50_000, episodes=100),
    "deep_sea_50": _deep_sea(50, 2000),
    "deep_sea_pixels": _deep_sea(20, 1500),
    "door_key_8x8": Task("MiniGrid-DoorKey-8x8-v0", 200_000),
    **{
        name.lower(): Task(f"MinAtar/{name}-v1", 1_000_000, episodes=32)
        for name in ("Breakout", "SpaceInvaders", "Asterix", "Freeway", "Seaquest")
    },
}
AGENTS = {
    "bdqn": [],
    "ucb": ["bdqn_agent.exploration = @UpperConfidenceBound()"],
    "ids": ["bdqn_agent.exploration = @InformationDirected()"],
    "default": ["Experiment.prioritization = @Proportional()"],  # As BDQN has.
}

_TASKS = flags.DEFINE_list("tasks", list(TASKS), "Which to run.")
_AGENTS = flags.DEFINE_list("agents", ["bdqn", "default"], f"Any of {', '.join(AGENTS)}.")


def _in_pixels(options: dict[str, Any]) -> gymnasium.Env[Any, Any]:
    """Returns Deep Sea as a grey image, with a row of new noise above it at every step."""
    from per_tfagents.environments.families import DeepSea

    env, size = DeepSea(**options), options["size"]

    def draw(cells: np.ndarray) -> np.ndarray:
        return np.vstack([env.np_random.integers(0, 256, size), 255 * cells]).astype(np.uint8)

    space = gymnasium.spaces.Box(0, 255, (size + 1, size), np.uint8)
    return gymnasium.wrappers.TransformObservation(env, draw, space)


def train(case: dict[str, Any], more: list[str]) -> dict[str, Any]:
    import per_tfagents as per

    task = TASKS[case["task"]]
    options, is_deep_sea = dict(task.options or {}), "DeepSea" in task.env
    if is_deep_sea:
        options["mapping_seed"] = case["seed"]
    env: Any = task.env
    if case["task"] == "deep_sea_pixels":
        env, options = functools.partial(_in_pixels, options), {}
    bindings = [
        f"suite_gymnasium.load.gym_kwargs = {options or None!r}",
        f"Experiment.eval_every = {task.steps // 20}",
        f"Experiment.eval_episodes = {task.episodes}",
        f"Experiment.log_info = {['on_optimal_path'] * is_deep_sea}",
    ]
    config = ["bdqn"] * (case["agent"] != "default")
    settings = {"env": env, "steps": task.steps, "seed": case["seed"]}
    experiment = per.load_config(config, [*bindings, *AGENTS[case["agent"]], *more], **settings)
    refits: list[float] = []
    fit = per.BdqnAgent.fit_posterior

    def timed(*arguments: Any) -> None:
        start = time.monotonic()
        fit(*arguments)
        refits.append(time.monotonic() - start)

    with (
        mock.patch.object(per.BdqnAgent, "fit_posterior", timed),
        tempfile.TemporaryDirectory() as root,
        per.train(experiment, root, verbose=False) as run,
    ):
        # The noise of stochastic Deep Sea's rewards would hide the policy in so few episodes.
        metric = "eval_on_optimal_path" if is_deep_sea else "eval_return"
        curve = [round(record[metric], 2) for record in run.metrics]
        seconds = run.metrics[-1]["seconds"]
    return {
        "score": round(float(np.mean(curve[-3:])), 2),
        "seconds": round(seconds),
        "refit_share": round(sum(refits) / seconds, 2),
        "curve": curve,
    }


def main(_: list[str]) -> None:
    cases = [{"agent": agent, "task": task} for agent in _AGENTS.value for task in _TASKS.value]
    pool.record_all("new_tasks", train, cases)


if __name__ == "__main__":
    app.run(main)
