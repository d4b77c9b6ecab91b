"""The tasks and the schemes of the study of schemes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple


class Task(NamedTuple):
    """A task of the study.

    Attributes:
        config: The bundled config that all schemes start from.
        env: Its environment.
        steps: The length of a run.
        floor: About the return of a policy that has learned nothing.
        solved: The return of a good policy. Gains are given as shares of the range up to it.
        changes: The bindings to try for uniform replay, one at a time.
    """

    config: str
    env: str
    steps: int
    floor: float
    solved: float = math.nan
    changes: Sequence[str] = ()


def _changes(learning_rate: float, n_step: int, target_period: int) -> list[str]:
    """Returns half and twice a config's first learning rate, and the two other values."""
    return [
        f"learning_rate/LinearSchedule.start = {learning_rate / 2}",
        f"learning_rate/LinearSchedule.start = {learning_rate * 2}",
        f"Experiment.n_step = {n_step}",
        f"DdqnAgent.target_update_period = {target_period}",
    ]


CLASSIC = {
    "CartPole": Task("cartpole_per", "CartPole-v1", 50_000, 0, 500, _changes(0.004, 10, 100)),
    "Acrobot": Task("acrobot_per", "Acrobot-v1", 100_000, -500, -80, _changes(0.001, 3, 200)),
    "MountainCar": Task(
        "mountain_car_per", "MountainCar-v0", 120_000, -200, -110, _changes(0.002, 5, 25)
    ),
    "LunarLander": Task(
        "lunar_lander_per", "LunarLander-v3", 100_000, -200, 200, _changes(0.001, 5, 200)
    ),
}
# The config of these was not tuned for any scheme, so uniform replay has no search here.
MINATAR = {
    "Breakout": Task("minatar_per", "MinAtar/Breakout-v1", 250_000, 0),
    "SpaceInvaders": Task("minatar_per", "MinAtar/SpaceInvaders-v1", 250_000, 0),
}
TASKS = CLASSIC | MINATAR

UNIFORM = "uniform"  # With the config's settings, as all the other schemes have them.
TUNED_UNIFORM = "tuned uniform"  # With the best of a task's `changes`.
SCHEMES = {
    UNIFORM: ["Experiment.prioritization = @Uniform()"],
    TUNED_UNIFORM: ["Experiment.prioritization = @Uniform()"],
    "proportional": ["Experiment.prioritization = @Proportional()"],
    "rank-based": ["Experiment.prioritization = @RankBased()"],
    "loss-adjusted": [
        "Experiment.prioritization = @LossAdjusted()",
        "DdqnAgent.td_errors_loss_fn = @element_wise_huber_loss",  # The method is defined with it.
    ],
    "LaBER": ["Experiment.prioritization = @Uniform()", "make_train_step.large_batch = 4"],
}
