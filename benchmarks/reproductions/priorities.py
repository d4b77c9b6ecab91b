"""The default agent under each way of choosing what to replay, on tasks of five kinds.

Runs are short enough that the speed of learning shows. `priorities_report` sums them up.
"""

from __future__ import annotations

import functools
import tempfile
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from absl import app, flags

from benchmarks.reproductions import pool

EVALUATIONS = 20
_NOISE = 3.0  # Its deviation, where each reward has the size 1.


class Task(NamedTuple):
    """`floor` is about a random policy's return, and `good` a good one's. They count as 0 and 1."""

    group: str
    env: str
    steps: int
    floor: float
    good: float
    episodes: int = 10


TASKS = {
    "cartpole": Task("dense", "CartPole-v1", 30_000, 20, 500),
    "acrobot": Task("dense", "Acrobot-v1", 40_000, -500, -80),
    "lunar_lander": Task("dense", "LunarLander-v3", 60_000, -200, 200, episodes=5),
    "mountain_car": Task("rare", "MountainCar-v0", 120_000, -200, -100),
    "door_key": Task("rare", "MiniGrid-DoorKey-5x5-v0", 30_000, 0, 0.97),
    "frozen_lake_8x8": Task("rare", "FrozenLake8x8-v1", 100_000, 0, 0.86, episodes=32),
    "taxi": Task("rare", "Taxi-v4", 40_000, -200, 8, episodes=20),
    "noisy_cartpole": Task("noisy", "CartPole-v1", 30_000, 20, 500),
    "noisy_acrobot": Task("noisy", "Acrobot-v1", 40_000, -500, -80),
    "pendulum": Task("continuous", "Pendulum-v1", 6_000, -1200, -150),
    "inverted_pendulum": Task("continuous", "InvertedPendulum-v5", 8_000, 5, 1000, episodes=5),
    "breakout": Task("MinAtar", "MinAtar/Breakout-v1", 1_000_000, 0.5, 25, episodes=16),
    "space_invaders": Task("MinAtar", "MinAtar/SpaceInvaders-v1", 1_000_000, 4, 150, episodes=16),
}
_UNIFORM, _QUANTILES = "Experiment.prioritization = @Uniform()", "value_agent.head = 'quantile'"
ARMS = {
    "uniform": [_UNIFORM],
    "uniform, half the rate": [_UNIFORM],
    "uniform, twice the rate": [_UNIFORM],
    "proportional 0.6": ["Experiment.prioritization = @Proportional()"],
    "proportional 0.3": ["Experiment.prioritization = @Proportional()", "Proportional.alpha = 0.3"],
    "ranks": ["Experiment.prioritization = @RankBased()"],
    "loss-adjusted": ["Experiment.prioritization = @LossAdjusted()"],
    "LaBER": [_UNIFORM, "make_train_step.large_batch = 4"],
    "recency": [],
    "reducible loss": [],
    "reliable": [],
    # Only a head that learns the return's distribution has an uncertainty, and SAC has none.
    "learnable, quantiles": [_QUANTILES],
    "uniform, quantiles": [_UNIFORM, _QUANTILES],
}
_FIRST_RATE = "learning_rate/LinearSchedule.start"
_RATES = {"uniform, half the rate": 0.5, "uniform, twice the rate": 2.0}
_EXAMPLES = {
    "recency": "Recency",
    "reducible loss": "ReducibleLoss",
    "reliable": "Reliable",
    "learnable, quantiles": "Learnable",
}

_TASKS = flags.DEFINE_list("tasks", list(TASKS), "Which to run.")
_ARMS = flags.DEFINE_multi_string("arm", list(ARMS), "Which to compare. It can be repeated.")


class NoisyRewards(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Adds noise to the rewards in about half of the states. The best policy stays the same."""

    def __init__(self, env: str) -> None:
        super().__init__(gymnasium.make(env))
        self._clean = 0.0

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        self._clean = 0.0
        return self.env.reset(**options)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        seen, reward, terminated, truncated, _ = self.env.step(action)
        self._clean += float(reward)
        noise = self.np_random.normal(0, _NOISE) * (seen[1] > 0)
        return seen, float(reward) + noise, terminated, truncated, {"clean": self._clean}


def _noisy_share(items: Any) -> float:
    rewards = items.reward.numpy()[:, :-1]
    return float(np.mean(rewards != rewards.round()))


def train(case: dict[str, Any], more: list[str]) -> dict[str, Any]:
    import per_tfagents as per
    from examples import signal_schemes
    from per_tfagents.experiments.config import resolving

    task, arm = TASKS[case["task"]], case["arm"]
    is_noisy = task.group == "noisy"
    settings: dict[str, Any] = {
        "env": functools.partial(NoisyRewards, task.env) if is_noisy else task.env,
        "steps": task.steps,
        "seed": case["seed"],
        "eval_every": task.steps // EVALUATIONS,
        "eval_episodes": task.episodes,
        "log_info": ["clean"] * is_noisy,
    }
    if arm in _EXAMPLES:
        settings["prioritization"] = getattr(signal_schemes, _EXAMPLES[arm])()
    bindings = [*ARMS[arm], *more]
    experiment = per.load_config([], bindings, **settings)
    if arm in _RATES:
        rate = resolving.resolve(experiment).config.value(_FIRST_RATE) * _RATES[arm]
        experiment = per.load_config([], [*bindings, f"{_FIRST_RATE} = {rate}"], **settings)
    with tempfile.TemporaryDirectory() as root, per.train(experiment, root, verbose=False) as run:
        metric = "eval_clean" if is_noisy else "eval_return"
        outcome = {
            "seconds": round(run.metrics[-1]["seconds"]),
            "curve": [round(record[metric], 2) for record in run.metrics],
        }
        # No scheme can learn of a goal before it is reached. Taxi's penalties hide when that is.
        if task.group == "rare" and case["task"] != "taxi":
            has_goal = [(each["train_return"] or task.floor) > task.floor for each in run.metrics]
            outcome["evaluations_before_goal"] = [*has_goal, True].index(True)
        if is_noisy:
            drawn = _noisy_share(run.replay.get_next(4096)[0])
            stored = _noisy_share(next(iter(run.replay.snapshot(4096, 4096)))[0])
            outcome["pull_of_noise"] = round(drawn / stored, 2)
    return outcome


def main(_: list[str]) -> None:
    cases = [
        {"arm": arm, "task": task}
        for task in _TASKS.value
        for arm in _ARMS.value
        if _QUANTILES not in ARMS[arm] or TASKS[task].group != "continuous"
    ]
    pool.record_all("priorities", train, cases)


if __name__ == "__main__":
    app.run(main)
