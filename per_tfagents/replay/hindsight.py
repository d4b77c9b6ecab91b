"""Hindsight experience replay (Andrychowicz et al. 2017): its functions, and their check."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import gin
import numpy as np
import tensorflow as tf

from per_tfagents._util import checks, limits
from per_tfagents.replay.items.item_format import ItemFormat
from per_tfagents.replay.items.windows import Leaves

GoalFunction = Callable[[Any, Any, Any], Any]
Info = Mapping[str, Any]
_KEYS = ("achieved_goal", "desired_goal")
_COMPARED_ROWS = 5000  # For this many rows, a function is called both singly and on batches.
_NUDGES = 32  # The tries at undoing the rounding of a pair of goals.
_TELLING_ENDS = 5


@gin.configurable
@dataclasses.dataclass(frozen=True)
class Hindsight:
    """Stores each action again, as if a state that was reached had been the goal.

    Observations must be dicts with `achieved_goal` and `desired_goal`. The two functions take
    `(achieved_goal, desired_goal, info)`, for one step or, with an array of infos, for a batch. In
    a run they default to the environment's own. An episode is refused unless they give its real
    rewards and its end.

    Args:
        compute_reward: Gives the reward for reaching `achieved_goal`.
        compute_terminated: Says whether reaching it ends the episode. With None, no goal does.
        strategy: Where a new goal comes from: a state after the action ("future"), the episode's
            last state ("final"), or any state that an action of the episode led to ("episode").
        goals: The number of further items for each action. With "final" they are all the same.
        seed: Seeds the choice of goals. None follows `np.random.seed`.
        get_info: Called after each action, it returns that step's `info`, or a list with each
            environment's. With None, `info` is empty. A run and `hindsight_for` set it.

    Raises:
        ValueError: If an argument is wrong.
    """

    compute_reward: GoalFunction | None = None
    compute_terminated: GoalFunction | None = None
    strategy: str = "future"
    goals: int = 4
    seed: int | None = None
    get_info: Callable[[], Info | Sequence[Info]] | None = None

    def __post_init__(self) -> None:
        for name in ("compute_reward", "compute_terminated", "get_info"):
            if not (getattr(self, name) is None or callable(getattr(self, name))):
                raise ValueError(f"{name} must be a function, got {getattr(self, name)!r}.")
        checks.one_of("strategy", self.strategy, ("future", "final", "episode"))
        object.__setattr__(self, "goals", checks.integer("goals", self.goals, 1, limits.GOALS))
        if self.seed is not None:
            object.__setattr__(self, "seed", checks.integer("seed", self.seed, 0))


class Pairs(NamedTuple):
    """The arguments of a function for N rows. A goal has an `[N, ...]` array for each field."""

    achieved: Leaves
    desired: Leaves
    infos: np.ndarray

    def take(self, index: Any) -> Pairs:
        """Returns a copy of some rows."""
        achieved, desired = ([x[index].copy() for x in goal] for goal in self[:2])
        return Pairs(achieved, desired, self.infos[index])


def _close(first: np.ndarray | float, second: np.ndarray | float) -> np.ndarray:
    return np.abs(first - second) <= 1e-6 + 1e-4 * np.abs(second)


class _Function:
    """One of the two functions. It gets batches only while they give what single rows give."""

    def __init__(self, name: str, function: GoalFunction | None, goal_spec: Any) -> None:
        self.name, self.function = name, function
        self._spec, self._is_nested = goal_spec, tf.nest.is_nested(goal_spec)
        self._ways = [self._together, self._singly]
        self._rows_to_compare = _COMPARED_ROWS

    def _call(self, pairs: Pairs) -> np.ndarray:
        assert self.function is not None
        achieved, desired = (
            tf.nest.pack_sequence_as(self._spec, goal) if self._is_nested else goal[0]
            for goal in pairs[:2]
        )
        return np.asarray(self.function(achieved, desired, pairs.infos), float)

    def _together(self, pairs: Pairs) -> np.ndarray:
        return self._call(pairs.take(np.s_[:])).reshape(len(pairs.infos))

    def _singly(self, pairs: Pairs) -> np.ndarray:
        return np.array([self._call(pairs.take(row)).item() for row in range(len(pairs.infos))])

    def __call__(self, pairs: Pairs) -> np.ndarray:
        """Returns the `[N]` values as floats, which are 0 if there is no function."""
        if self.function is None:
            return np.zeros(len(pairs.infos))
        results, failure = {}, None
        for way in self._ways:
            try:
                values = results[way] = way(pairs)
            except Exception as error:  # noqa: BLE001
                failure = error
            if results and self._rows_to_compare <= 0:
                break
        if not results:
            if self.name == "compute_terminated" and isinstance(failure, NotImplementedError):
                self.function = None
                return self(pairs)
            hint = "" if any(pairs.infos) else " These steps came with no info."
            raise ValueError(
                f"{self.name}(achieved_goal, desired_goal, info) must return one number for a pair "
                f"of goals, but that failed with {failure!r}.{hint}"
            ) from failure
        if not np.isfinite(values).all():
            raise ValueError(f"{self.name} returned a value that is not finite.")
        if self._rows_to_compare > 0:
            self._rows_to_compare -= len(values)
            self._ways = [way for way in results if _close(results[way], values).all()]
        return values

    def misfits(self, real: np.ndarray, pairs: Pairs, later_goal: Leaves) -> np.ndarray:
        """Returns the indices of the real steps whose values the function does not give.

        It may give one for goals within rounding of those stored, or for the goal shown next.
        """
        wrong = np.flatnonzero(~_close(self(pairs), real))
        if wrong.size and self.function is not None:
            self._rows_to_compare = max(self._rows_to_compare, 1)
            wrong = np.flatnonzero(~_close(self(pairs), real))
        for goal in (pairs.desired, later_goal):
            if wrong.size and self.function is not None:
                near = pairs._replace(desired=goal).take(wrong.repeat(_NUDGES))
                random = np.random.default_rng(0)
                for x, y in zip(near.achieved, near.desired, strict=True):
                    if x.dtype.kind == "f":
                        steps = random.uniform(-16, 16, x.shape) * (x != y)
                        x += steps * np.finfo(x.dtype).eps * np.maximum(abs(x), abs(y))
                values = self(near).reshape(-1, _NUDGES)
                nearest = real[wrong].clip(values.min(1), values.max(1))
                wrong = wrong[~_close(nearest, real[wrong])]
        return wrong


class GoalFunctions:
    """The user's two functions, applied to the goal fields of a spec and checked.

    Attributes:
        achieved: The indices of the achieved goal's fields.
        desired: Those of the desired goal's.
        reward: Maps `Pairs` to their rewards.
        terminated: Maps them to 1 where they end an episode, and otherwise to 0.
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
        self.reward, self.terminated = (
            _Function(name, getattr(hindsight, name), observation["achieved_goal"])
            for name in ("compute_reward", "compute_terminated")
        )
        self._columns = fields.index("reward"), item_format.discount
        # How near steps came to their goal, as their reward less that of being exactly on it.
        self._nearest_that_went_on = -np.inf
        self._nearer_ends: list[float] = []

    def check(self, episode: Leaves, infos: np.ndarray) -> bool:
        """Returns whether a real episode terminated, and not because of its goal.

        Raises:
            ValueError: If the functions do not give the episode's own rewards and end.
        """
        achieved, later = ([episode[i][1:] for i in x] for x in (self.achieved, self.desired))
        pairs = Pairs(achieved, [episode[i][:-1] for i in self.desired], infos[:-1])
        rewards, discounts = (episode[index][:-1].astype(float) for index in self._columns)
        if (wrong := self.reward.misfits(rewards, pairs, later)).size:
            raise ValueError(
                f"compute_reward gives {self.reward(pairs)[wrong[0]]:g} for a real step whose "
                f"reward was {rewards[wrong[0]]:g}. If a wrapper changes the rewards or the goals, "
                "give it a compute_reward that does the same. In a loop of your own, "
                "hindsight_for(env) gives the function the environment's own info and goals."
            )
        ended = np.zeros(len(rewards))
        ended[-1] = discounts[-1] == 0
        wrong = self.terminated.misfits(ended, pairs, later)
        if not ended[wrong].all():
            raise ValueError("compute_terminated is true at a real step that did not terminate.")
        if self._nearest_that_went_on < 0:
            nearness = rewards - self.reward(pairs._replace(desired=achieved))
            self._refuse_ends_at_goals(nearness[ended == 0], nearness[wrong])
        return bool(wrong.size)

    def _refuse_ends_at_goals(self, went_on: np.ndarray, unexplained: np.ndarray) -> None:
        """Raises `ValueError` if the steps that came nearest to their goal all terminated."""
        best = self._nearest_that_went_on = went_on.max(initial=self._nearest_that_went_on)
        ends = sorted([*self._nearer_ends, *unexplained])[-_TELLING_ENDS:]
        ends = self._nearer_ends = [x for x in ends if x > best and not _close(best, x)]
        # One end tells, if it is on the goal and no function says that the goal was not its cause.
        arrived = ends and self.terminated.function is None and ends[-1] > -1e-6
        if best > -np.inf and (arrived or len(ends) == _TELLING_ENDS):
            raise ValueError(
                "The environment terminates when its goal is reached, but no compute_terminated "
                "says so, and relabelled arrivals would not end. Give the environment or Hindsight "
                "a compute_terminated(achieved_goal, desired_goal, info), and start anew."
            )
