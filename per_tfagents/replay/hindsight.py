"""Hindsight experience replay (Andrychowicz et al. 2017): episodes again, with other goals."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import gin
import numpy as np
import tensorflow as tf

from per_tfagents._util import checks, limits
from per_tfagents.replay.items.item_format import FIRST, LAST, MID, ItemFormat
from per_tfagents.replay.items.windows import Leaves, Row, Window

GoalFunction = Callable[[Any, Any, dict[str, Any]], Any]
_KEYS = ("achieved_goal", "desired_goal")
_CHECKED_EPISODES = 10
_CHUNK_BYTES = 1 << 24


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


class GoalFunctions:
    """The user's two functions, applied to the goal fields of a spec and checked.

    A goal is a list with an `[N, ...]` array for each of its fields.

    Attributes:
        achieved: The indices of the achieved goal's fields.
        desired: Those of the desired goal's.
    """

    def __init__(self, item_format: ItemFormat, hindsight: Hindsight) -> None:
        if not isinstance(hindsight, Hindsight):
            raise TypeError(f"hindsight must be a Hindsight(...), got {hindsight!r}.")
        fields, observation = item_format.fields, item_format.fields.spec.observation
        if not (isinstance(observation, Mapping) and set(_KEYS) <= observation.keys()):
            found = (
                f"the keys {sorted(observation)}" if isinstance(observation, Mapping) else "none"
            )
            raise ValueError(
                "Hindsight needs Dict observations with the keys 'achieved_goal' and "
                f"'desired_goal', but these have {found}."
            )
        self.achieved, self.desired = (fields.under(f"observation.{key}") for key in _KEYS)
        shapes = [[fields.all[i].shape for i in part] for part in (self.achieved, self.desired)]
        if shapes[0] != shapes[1]:
            raise ValueError(f"achieved_goal and desired_goal differ in shape: {shapes}.")
        goal_fields = {*self.achieved, *self.desired}
        if any(i in item_format.stacks.usual or fields.all[i].is_string for i in goal_fields):
            raise ValueError("Hindsight cannot relabel a goal that is a frame stack or a string.")
        if any(
            tf.nest.is_nested(x) or x.shape.rank for x in (fields.spec.reward, fields.spec.discount)
        ):
            raise ValueError(f"Hindsight needs a scalar reward, got {fields.spec.reward}.")
        if hindsight.compute_reward is None:
            raise ValueError(
                "Hindsight needs compute_reward(achieved_goal, desired_goal, info), such as "
                "env.unwrapped.compute_reward."
            )
        self._hindsight = hindsight
        self._structure = observation["achieved_goal"]
        # No axis of a goal has this length, so a function that reduces the wrong one is noticed.
        count = 2 + max([0, *(size for shape in shapes[0] for size in shape)])
        probe = [
            np.zeros((count, *fields.all[i].shape), fields.all[i].dtype) for i in self.achieved
        ]
        with np.errstate(all="ignore"):
            self.rewards(probe, probe)
            self.terminations(probe, probe)

    @property
    def can_terminate(self) -> bool:
        """Whether a goal can end an episode."""
        return self._hindsight.compute_terminated is not None

    def _call(self, name: str, achieved: Leaves, desired: Leaves) -> np.ndarray:
        goals = [tf.nest.pack_sequence_as(self._structure, list(x)) for x in (achieved, desired)]
        return np.asarray(getattr(self._hindsight, name)(*goals, {}))

    def _one_for_each(self, name: str, values: np.ndarray, count: int) -> np.ndarray:
        if values.shape != (count,):
            raise ValueError(
                f"{name} was given a batch of {count} goals, and must return shape ({count},), but "
                f"returned shape {values.shape}. Reduce over the last axis only."
            )
        return values

    def rewards(self, achieved: Leaves, desired: Leaves) -> np.ndarray:
        """Returns the `[N]` rewards."""
        values = self._call("compute_reward", achieved, desired)
        return self._one_for_each("compute_reward", values, len(achieved[0]))

    def terminations(self, achieved: Leaves, desired: Leaves) -> np.ndarray:
        """Returns whether each of the N pairs ends an episode."""
        name, count = "compute_terminated", len(achieved[0])
        if not self.can_terminate:
            return np.zeros(count, bool)
        values = self._call(name, achieved, desired)
        if not values.ndim:  # Gymnasium-Robotics' own take only one goal at a time.
            rows = ([[x[i] for x in part] for part in (achieved, desired)] for i in range(count))
            values = np.array([self._call(name, *row) for row in rows])
        return self._one_for_each(name, values, count).astype(bool)


class Relabeller:
    """Keeps the open episodes of `num_envs` environments, and relabels each when it ends."""

    def __init__(self, item_format: ItemFormat, hindsight: Hindsight, num_envs: int) -> None:
        self._format = item_format
        self._hindsight = hindsight
        self._functions = GoalFunctions(item_format, hindsight)
        seed = np.random.randint(2**31) if hindsight.seed is None else hindsight.seed
        self._random = np.random.default_rng(seed)
        self._reward = item_format.fields.index("reward")
        self._next_step_type = item_format.fields.index("next_step_type")
        self._episodes: list[list[Leaves]] = [[] for _ in range(num_envs)]
        self._checks_left = _CHECKED_EPISODES
        self._usual_discount = 1.0

    def push(self, leaves: Leaves, axes: int) -> list[Window]:
        """Takes a step of each environment. Returns the windows of the episodes that it ends."""
        count, fields = len(self._episodes), self._format.fields.all
        copies = [x.reshape(count, *f.shape).copy() for x, f in zip(leaves, fields, strict=True)]
        windows = []
        for env, step_type in enumerate(copies[self._format.step_type].tolist()):
            if step_type == FIRST:
                windows += self._end(env, axes)
            self._episodes[env].append([leaf[env] for leaf in copies])
            if step_type == LAST:
                windows += self._end(env, axes)
        return windows

    def end_episodes(self, axes: int) -> list[Window]:
        """Ends the open episodes at their last known observation, and returns their windows."""
        return [window for env in range(len(self._episodes)) for window in self._end(env, axes)]

    def forget(self) -> None:
        """Drops the open episodes."""
        self._episodes = [[] for _ in self._episodes]

    def _end(self, env: int, axes: int) -> list[Window]:
        steps, self._episodes[env] = self._episodes[env], []
        if len(steps) < 2:
            return []
        item_format, last = self._format, len(steps) - 1
        episode = [np.array(column) for column in zip(*steps, strict=True)]
        fails = self._ends_whatever_the_goal(episode)
        discounts = episode[item_format.discount][:last]
        self._usual_discount = discounts.max() or self._usual_discount
        self._check_rewards(episode)
        starts = np.arange(0, last, item_format.stride).repeat(self._hindsight.goals)
        goals = goal_steps(self._hindsight.strategy, starts, last, self._random)
        size = max(_CHUNK_BYTES // (item_format.length * sum(x[0].nbytes for x in episode)), 1)
        windows = []
        for at in range(0, len(starts), size):
            part = slice(at, at + size)
            leaves, lengths = self._relabel(episode, starts[part], goals[part], fails)
            windows += self._windows(leaves, lengths, starts[part], axes)
        return windows

    def _own_goals(self, episode: Leaves, actions: slice) -> tuple[Leaves, Leaves]:
        """Returns what those actions achieved, and what was desired when they were taken."""
        achieved = [episode[index][1:][actions] for index in self._functions.achieved]
        return achieved, [episode[index][:-1][actions] for index in self._functions.desired]

    def _ends_whatever_the_goal(self, episode: Leaves) -> bool:
        """Returns whether the episode terminated, and not because its own goal was reached."""
        if episode[self._format.discount][-2]:
            return False
        return not self._functions.terminations(*self._own_goals(episode, np.s_[-1:]))[0]

    def _check_rewards(self, episode: Leaves) -> None:
        """Warns once if the function does not give the rewards that the environment gave."""
        if self._checks_left:
            self._checks_left -= 1
            ours = self._functions.rewards(*self._own_goals(episode, np.s_[:]))
            # A few can differ at a threshold, since the goals have been rounded to float32.
            if np.mean(~np.isclose(ours, episode[self._reward][:-1], 1e-3, 1e-4)) > 0.1:
                self._checks_left = 0
                warnings.warn(
                    "For an episode's own goal, compute_reward gives other rewards than the "
                    "environment gave, so relabelled items follow another reward than real ones. "
                    "Does a wrapper change the rewards or the goals?",
                    RuntimeWarning,
                    stacklevel=2,
                )

    def _relabel(
        self, episode: Leaves, starts: np.ndarray, goals: np.ndarray, fails: bool
    ) -> tuple[Leaves, np.ndarray]:
        """Returns N windows as `[N, T, ...]` fields, and how many steps of each are real."""
        item_format, functions, last = self._format, self._functions, len(episode[0]) - 1
        at = np.minimum(starts[:, None] + np.arange(item_format.length), last)
        leaves = [leaf[at] for leaf in episode]
        for achieved, desired in zip(functions.achieved, functions.desired, strict=True):
            leaves[desired][...] = episode[achieved][goals][:, None]

        acts = at < last
        reached = [episode[index][at[acts] + 1] for index in functions.achieved]
        wanted = [leaves[index][acts] for index in functions.desired]
        leaves[self._reward][acts] = functions.rewards(reached, wanted)
        if not np.isfinite(leaves[self._reward][acts]).all():
            raise ValueError("compute_reward returned a reward that is not finite.")
        terminal = (at == last - 1) & fails
        terminal[acts] |= functions.terminations(reached, wanted)
        leaves[item_format.discount][acts] = np.where(
            terminal[acts], 0, self._discounts(leaves)[acts]
        )
        leaves[self._next_step_type][...] = np.where(terminal | (at == last - 1), LAST, MID)

        is_over = ~acts | (np.cumsum(terminal, 1) - terminal > 0)
        boundary = {
            item_format.step_type: LAST,
            self._next_step_type: FIRST,
            self._reward: 0,
            item_format.discount: 1,
        }
        for index, value in boundary.items():
            leaves[index][is_over] = value
        return leaves, np.minimum((~is_over).sum(1) + 1, item_format.length)

    def _discounts(self, leaves: Leaves) -> np.ndarray:
        """Returns the discounts that the steps have unless they terminate."""
        discounts = leaves[self._format.discount]
        ended = (discounts == 0) & (leaves[self._next_step_type] == LAST)
        return np.where(ended, self._usual_discount, discounts)

    def _windows(
        self, leaves: Leaves, lengths: np.ndarray, starts: np.ndarray, axes: int
    ) -> list[Window]:
        item_format, count = self._format, len(starts)
        flat = [leaf.reshape(count * item_format.length, *leaf.shape[2:]) for leaf in leaves]
        rows = item_format.packer.pack(flat, len(flat[0]), 0, axes)
        firsts = [leaf[:, 0] for leaf in leaves]
        ages = range(item_format.history, 0, -1)
        earlier = [item_format.packer.pack(firsts, count, age, axes)[:, None] for age in ages]
        rows = np.concatenate([*earlier, rows.reshape(count, item_format.length, -1)], 1)
        sizes = (lengths + item_format.history).tolist()
        return [
            Window([*map(Row, item[:size])], start)
            for item, size, start in zip(rows, sizes, starts.tolist(), strict=True)
        ]
