"""The settings of hindsight experience replay (Andrychowicz et al. 2017)."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import gin
import numpy as np

from per_tfagents._util import checks, limits

GoalFunction = Callable[[Any, Any, dict[str, Any]], Any]


@gin.configurable
@dataclasses.dataclass(frozen=True)
class Hindsight:
    """Stores each action again, as if a state that was reached had been the goal.

    Observations must be dicts with `achieved_goal` and `desired_goal`. The two functions take
    `(achieved_goal, desired_goal, info)`, with a leading batch axis and an empty `info`, and return
    a value for each row. In a run they default to the environment's own.

    Args:
        compute_reward: Gives the reward for reaching `achieved_goal`.
        compute_terminated: Says whether reaching it ends the episode. With None, no goal does, and
            each step keeps its discount.
        strategy: Where a new goal comes from: a state after the action ("future"), the episode's
            last state ("final"), or any state that an action of the episode led to ("episode").
        goals: The number of further items for each action. With "final" they are all the same.
        seed: Seeds the choice of goals. None follows `np.random.seed`.

    Raises:
        ValueError: If an argument is wrong.
    """

    compute_reward: GoalFunction | None = None
    compute_terminated: GoalFunction | None = None
    strategy: str = "future"
    goals: int = 4
    seed: int | None = None

    def __post_init__(self) -> None:
        for name in ("compute_reward", "compute_terminated"):
            if not (getattr(self, name) is None or callable(getattr(self, name))):
                raise ValueError(f"{name} must be a function, got {getattr(self, name)!r}.")
        checks.one_of("strategy", self.strategy, ("future", "final", "episode"))
        object.__setattr__(self, "goals", checks.integer("goals", self.goals, 1, limits.GOALS))
        if self.seed is not None:
            object.__setattr__(self, "seed", checks.integer("seed", self.seed, 0))


def goal_steps(
    strategy: str, starts: np.ndarray, last: int, random: np.random.Generator
) -> np.ndarray:
    """Returns, for each action in `starts`, the step whose state becomes its goal.

    Args:
        strategy: As for `Hindsight`.
        starts: `[N]` indices of actions. Action t leads from step t to step t + 1.
        last: The index of the episode's last step.
        random: The source of the choices.
    """
    first: dict[str, np.ndarray | int] = {"future": starts + 1, "final": last, "episode": 1}
    return random.integers(first[strategy], last + 1, len(starts))
