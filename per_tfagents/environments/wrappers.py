"""Gymnasium environments as `PyEnvironment`s, one at a time or as a batch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import ArrayLike
from tf_agents.environments import py_environment
from tf_agents.environments import wrappers as stock_wrappers
from tf_agents.trajectories import StepType, TimeStep
from tf_agents.typing import types
from tf_agents.utils import nest_utils

from per_tfagents._util import checks
from per_tfagents.environments import seeding, spaces

_FIRST, _MID, _LAST = int(StepType.FIRST), int(StepType.MID), int(StepType.LAST)
# The fields of a `TimeStep`, before they are made into arrays.
PlainStep = tuple[int, float, float, types.NestedArray]


class GymnasiumWrapper(py_environment.PyEnvironment):
    """One Gymnasium environment. Termination gives discount 0, and truncation keeps `discount`.

    The step after an episode's last resets the environment and ignores its action.

    Args:
        gym_env: The environment. Its spaces must be Box, Discrete, MultiDiscrete or MultiBinary, or
            a Dict or Tuple of them.
        discount: The discount of each step that does not terminate.
        seed: Seeds the first reset.

    Attributes:
        gym: The Gymnasium environment.

    Raises:
        TypeError: If `gym_env` is no Gymnasium environment.
        ValueError: If a space is of another kind. Also from `reset` and `step`, if an observation
            does not have its space's shape, or a reward is not one number.
    """

    def __init__(
        self, gym_env: gymnasium.Env[Any, Any], discount: float = 1.0, seed: int | None = None
    ) -> None:
        if not isinstance(gym_env, gymnasium.Env):
            raise TypeError(f"GymnasiumWrapper takes a gymnasium.Env, got {type(gym_env)}.")
        super().__init__()
        self.gym = gym_env
        self._discount = checks.fraction("discount", discount)
        self._observations = spaces.converter(gym_env.observation_space, "observation")
        self._actions = spaces.converter(gym_env.action_space, "action", is_action=True)
        self._info: dict[str, Any] = {}
        self._over = True
        self.seed(seed)

    def observation_spec(self) -> types.NestedArraySpec:
        """Returns the spec of one environment's observation."""
        return self._observations.spec

    def action_spec(self) -> types.NestedArraySpec:
        """Returns the spec of one environment's action."""
        return self._actions.spec

    def seed(self, seed: int | None) -> None:
        """Seeds the next reset. Later resets go on from there."""
        self._seed = None if seed is None else checks.integer("seed", seed, 0)

    def plain_reset(self) -> PlainStep:
        """Does what `reset` does, but returns a plain tuple, which a batch stacks faster."""
        seeding.seed_spaces(self.gym, self._seed)
        observation, self._info = self.gym.reset(seed=self._seed)
        self._seed, self._over = None, False
        return _FIRST, 0.0, 1.0, self._converted(observation)

    def plain_step(self, action: types.NestedArray) -> PlainStep:
        """Does what `step` does, but returns a plain tuple, which a batch stacks faster."""
        if self._over:
            return self.plain_reset()
        observation, reward, terminated, truncated, self._info = self.gym.step(
            self._actions.to_gym(action)
        )
        self._over = bool(terminated or truncated)
        discount = 0.0 if terminated else self._discount
        try:
            reward = float(reward)
        except (TypeError, ValueError):
            raise self._misbehaved(f"a reward that is not one number: {reward!r}") from None
        return _LAST if self._over else _MID, reward, discount, self._converted(observation)

    def _converted(self, observation: Any) -> types.NestedArray:
        try:
            return self._observations.from_gym(observation)
        except (ValueError, TypeError, LookupError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise self._misbehaved(f"an observation that does not fit its space: {cause}") from None

    def _misbehaved(self, what: str) -> ValueError:
        name = self.gym.spec.id if self.gym.spec else type(self.gym.unwrapped).__name__
        return ValueError(f"The environment {name} returned {what}.")

    def _reset(self) -> TimeStep:
        return _time_step(*self.plain_reset())

    def _step(self, action: types.NestedArray) -> TimeStep:
        return _time_step(*self.plain_step(action))

    def get_info(self) -> dict[str, Any]:
        """Returns the `info` of the last step or reset."""
        return self._info

    def render(self, mode: str = "rgb_array") -> Any:
        """Returns what the environment renders.

        Args:
            mode: The `render_mode` that the environment was made with.

        Raises:
            ValueError: If it was made with another.
        """
        if self.gym.render_mode != mode:
            raise ValueError(
                f"The environment has render_mode={self.gym.render_mode!r}. Load it with "
                f"render_mode={mode!r}."
            )
        return self.gym.render()

    def close(self) -> None:
        """Closes the Gymnasium environment."""
        self.gym.close()


def _innermost(env: Any) -> object:
    while isinstance(env, stock_wrappers.PyEnvironmentBaseWrapper):
        env = env.wrapped_env()
    return env.gym.unwrapped if isinstance(env, GymnasiumWrapper) else env


def _stepper(env: py_environment.PyEnvironment) -> Callable[[types.NestedArray], PlainStep]:
    if type(env) is GymnasiumWrapper:  # A subclass may have its own `_step`.
        return env.plain_step
    return functools.partial(_step, env)


class BatchedGymnasium(py_environment.PyEnvironment):
    """Steps several environments in turn. Each resets by itself, through its boundary step.

    `BatchedPyEnvironment` does the same, but spends more on nests than CartPole does on physics.
    """

    def __init__(self, envs: Sequence[py_environment.PyEnvironment]) -> None:
        super().__init__()
        if len({id(_innermost(env)) for env in envs}) < len(envs):
            raise ValueError(
                "The function must return a new environment each time that it is called."
            )
        self.envs = list(envs)
        self.prototype = self.envs[0]
        self._steppers = [_stepper(env) for env in envs]
        # A `PyEnvironment` often returns other dtypes than it declares.
        self._may_differ = any(type(env) is not GymnasiumWrapper for env in envs)

    @property
    def batched(self) -> bool:
        """Always true."""
        return True

    @property
    def batch_size(self) -> int:
        """The number of environments."""
        return len(self.envs)

    def observation_spec(self) -> types.NestedArraySpec:
        """Returns the spec of one environment's observation."""
        return self.envs[0].observation_spec()

    def action_spec(self) -> types.NestedArraySpec:
        """Returns the spec of one environment's action."""
        return self.envs[0].action_spec()

    def seed(self, seed: int | None) -> None:
        """Gives each environment its own seed. Batches with nearby seeds share none."""
        self.seed_each(seeding.seeds_for(seed, len(self.envs)))

    def seed_each(self, seeds: Sequence[int | None]) -> None:
        """Gives the environments these seeds."""
        for env, own in zip(self.envs, seeds, strict=True):
            seeding.seed_if_possible(env, own)

    def _reset(self) -> TimeStep:
        return self._stack(
            [
                env.plain_reset() if type(env) is GymnasiumWrapper else env.reset()
                for env in self.envs
            ]
        )

    def _step(self, action: types.NestedArray) -> TimeStep:
        actions = _unstack(action)
        if len(actions) != len(self.envs):
            raise ValueError(f"Got {len(actions)} actions for {len(self.envs)} environments.")
        return self._stack([step(a) for step, a in zip(self._steppers, actions, strict=True)])

    def _stack(self, steps: list[PlainStep]) -> TimeStep:
        step_types, rewards, discounts, observations = zip(*steps, strict=True)
        if not self._may_differ:
            return _time_step(step_types, rewards, discounts, _stack(observations))
        spec = self.observation_spec()
        stacked = nest_utils.map_structure_up_to(
            spec, lambda leaf, *values: np.array(values, leaf.dtype), spec, *observations
        )
        return _time_step(step_types, rewards, discounts, stacked)

    def get_info(self) -> list[dict[str, Any]]:
        """Returns each environment's last `info`."""
        return [info_of(env) for env in self.envs]

    def render(self, mode: str = "rgb_array") -> Any:
        """Returns what each environment renders."""
        return [env.render(mode) for env in self.envs]

    def close(self) -> None:
        """Closes every environment."""
        for env in self.envs:
            env.close()


def attribute_of(env: py_environment.PyEnvironment, name: str) -> Any:
    """Returns an attribute of the outermost wrapper or environment that has it, or None."""
    if hasattr(env, name) or not hasattr(env, "gym"):  # TF-Agents' wrappers pass both on.
        return getattr(env, name, None)
    try:
        return env.gym.get_wrapper_attr(name)
    except AttributeError:
        return None


def info_of(env: py_environment.PyEnvironment) -> dict[str, Any]:
    """Returns an environment's last `info`, which is empty if it has none."""
    try:
        return env.get_info() or {}
    except NotImplementedError:
        return {}


def _step(env: py_environment.PyEnvironment, action: types.NestedArray) -> TimeStep:
    """Resets after a last step, which a `PyEnvironment` need not do by itself."""
    before = env.current_time_step()
    return env.reset() if before is None or before.is_last() else env.step(action)


def _time_step(
    step_type: ArrayLike, reward: ArrayLike, discount: ArrayLike, observation: types.NestedArray
) -> TimeStep:
    return TimeStep(
        np.array(step_type, np.int32),
        np.array(reward, np.float32),
        np.array(discount, np.float32),
        observation,
    )


def _stack(values: Sequence[types.NestedArray]) -> types.NestedArray:
    if isinstance(values[0], dict):
        return {key: _stack([value[key] for value in values]) for key in values[0]}
    if isinstance(values[0], tuple):
        return tuple(map(_stack, zip(*values, strict=True)))
    return np.array(values)


def _unstack(batch: types.NestedArray) -> list[types.NestedArray]:
    if isinstance(batch, dict):
        return [dict(zip(batch, row, strict=True)) for row in _unstack(tuple(batch.values()))]
    if isinstance(batch, tuple):
        return list(zip(*map(_unstack, batch), strict=True))
    return list(np.asarray(batch))
