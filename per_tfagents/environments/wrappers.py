"""The boundary between an environment and the library, at which values are copied and checked.

An environment gets an action of its own, and the library gets new arrays that fit their specs.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
import tensorflow as tf
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from tf_agents.environments.py_environment import PyEnvironment
from tf_agents.environments.tf_environment import TFEnvironment
from tf_agents.environments.wrappers import PyEnvironmentBaseWrapper
from tf_agents.specs import tensor_spec
from tf_agents.trajectories import StepType, TimeStep
from tf_agents.typing import types

from per_tfagents._compat import graphs, random_ops
from per_tfagents._util import checks
from per_tfagents.environments import seeding, spaces

Info = dict[str, Any]
_MISFITS = ValueError, TypeError, LookupError


class Adapter(PyEnvironment):
    """What the adapters of one Gymnasium environment and of a vector environment share.

    Attributes:
        gym: The Gymnasium environment.
        observations: Converts its observations.
        actions: Converts its actions.
        discount: The discount of each step that does not terminate.
    """

    def __init__(self, gym: Any, discount: float, seed: int | None, outer: spaces.Shape) -> None:
        super().__init__()
        self.gym, self._outer = gym, outer
        self.observations, self.actions = (
            spaces.Converter(getattr(gym, f"{'single_' * len(outer)}{name}_space"), name)
            for name in ("observation", "action")
        )
        self._check_reward = spaces.checker(self.reward_spec(), "reward")
        self.discount = checks.fraction("discount", discount)
        self._info: Any = {}
        self.seed(seed)

    @property
    def batched(self) -> bool:
        """Whether it is a vector environment."""
        return bool(self._outer)

    @property
    def batch_size(self) -> int | None:
        """The size of a vector environment, or None."""
        return self._outer[0] if self._outer else None

    def observation_spec(self) -> types.NestedArraySpec:
        """Returns the spec of one environment's observation."""
        return self.observations.spec

    def action_spec(self) -> types.NestedArraySpec:
        """Returns the spec of one environment's action."""
        return self.actions.spec

    def seed(self, seed: int | None) -> None:
        """Seeds the next reset. Later resets go on from there."""
        self._seed = None if seed is None else checks.integer("seed", seed, 0)

    def _checked(self, observation: Any, reward: Any) -> tuple[Any, np.ndarray]:
        try:
            outer = self._outer
            return self.observations.from_gym(observation, outer), self._check_reward(reward, outer)
        except _MISFITS as error:
            raise _misfit(self, error) from None

    def render(self, mode: str = "rgb_array") -> Any:
        """Returns what the environment renders. It must have been made with that `render_mode`."""
        if self.gym.render_mode != mode:
            raise ValueError(
                f"The environment has render_mode={self.gym.render_mode!r}. Load it with "
                f"render_mode={mode!r}."
            )
        return self.gym.render()

    def close(self) -> None:
        """Closes the Gymnasium environment."""
        self.gym.close()


class GymnasiumWrapper(Adapter):
    """One Gymnasium environment. Termination gives discount 0, and truncation keeps `discount`.

    The step after an episode's last resets the environment and ignores its action.

    Args:
        gym_env: The environment. Its spaces must be Box, Discrete, MultiDiscrete or MultiBinary, or
            a Dict or Tuple of them.
        discount: The discount of each step that does not terminate.
        seed: Seeds the first reset.

    Raises:
        TypeError: If `gym_env` is no Gymnasium environment.
        ValueError: If a space is of another kind. Also from `reset` and `step`, if an observation
            does not fit its space, or a reward is not one finite number.
    """

    def __init__(
        self, gym_env: gymnasium.Env[Any, Any], discount: float = 1.0, seed: int | None = None
    ) -> None:
        if not isinstance(gym_env, gymnasium.Env):
            raise TypeError(f"GymnasiumWrapper takes a gymnasium.Env, got {type(gym_env)}.")
        super().__init__(gym_env, discount, seed, ())

    def _reset(self) -> TimeStep:
        seeding.seed_spaces(self.gym, self._seed)
        seen, self._info = self.gym.reset(seed=self._seed)
        self._seed, self._over = None, False
        return self._time_step(StepType.FIRST, 0.0, 1.0, seen)

    def _step(self, action: types.NestedArray) -> TimeStep:
        if self._over:
            return self._reset()
        action = self.actions.to_gym(action, ())
        seen, reward, terminated, truncated, self._info = self.gym.step(action)
        self._over = bool(terminated or truncated)
        step_type = StepType.LAST if self._over else StepType.MID
        return self._time_step(step_type, reward, 0.0 if terminated else self.discount, seen)

    def _time_step(self, step_type: Any, reward: Any, discount: float, seen: Any) -> TimeStep:
        observation, reward = self._checked(seen, reward)
        return TimeStep(step_type, reward, np.array(discount, np.float32), observation)

    def get_info(self) -> Info:
        """Returns the `info` of the last step or reset."""
        return self._info


class VectorAdapter(Adapter):
    """A Gymnasium vector environment, with the time steps that `GymnasiumWrapper`s would give.

    Next-step autoreset is TF-Agents' boundary step. In the other modes no environment can sit that
    step out, so it takes one in an episode that is thrown away, and is then reset again.
    """

    def __init__(self, gym: Any, discount: float, seed: int | None) -> None:
        super().__init__(gym, discount, seed, (gym.num_envs,))
        # Gymnasium 1.3 keeps the mode in metadata that other vector environments may share.
        declared = gym.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(gym.unwrapped, "autoreset_mode", declared))

    def _reset(self) -> TimeStep:
        seen, info = self.gym.reset(seed=self._seed and self._seed % 2**30)  # ALE's are int32.
        self._seed, self._over = None, np.zeros(self._outer, bool)
        self._info = [(info, index) for index in range(self.gym.num_envs)]
        observation, zeros = self._checked(seen, self._over)
        return TimeStep(zeros.astype(np.int32), zeros, zeros + 1, observation)

    def _step(self, action: types.NestedArray) -> TimeStep:
        seen, reward, *flags, info = self.gym.step(self.actions.to_gym(action, self._outer))
        observation, reward = self._checked(seen, reward)
        terminated, ended = np.array(flags[0], bool), np.logical_or(*flags)
        first, last = self._over, ended & ~self._over
        self._info = [(info, index) for index in range(len(first))]
        if self._mode != AutoresetMode.NEXT_STEP:
            self._restart(first | ended & (self._mode == AutoresetMode.DISABLED), observation)
        for index in np.flatnonzero(last & (self._mode == AutoresetMode.SAME_STEP)):
            try:
                _put(observation, index, self.observations.from_gym(info["final_obs"][index], ()))
            except _MISFITS as error:
                raise _misfit(self, error) from None
            self._info[index] = info.get("final_info", info), index
        self._over = last
        return TimeStep(
            np.where(first, StepType.FIRST, np.where(last, StepType.LAST, StepType.MID)),
            np.where(first, np.float32(0), reward),
            np.where(first, 1, self.discount * ~terminated).astype(np.float32),
            observation,
        )

    def _restart(self, mask: np.ndarray, observation: types.NestedArray) -> None:
        """Resets some environments, and puts in the first observations of those that were over."""
        if not mask.any():
            return
        seen, info = self.gym.reset(options={"reset_mask": mask.copy()})
        fresh, _ = self._checked(seen, mask)
        for index in np.flatnonzero(self._over):
            self._info[index] = info, index

        def take(old: np.ndarray, new: np.ndarray) -> None:
            if not np.array_equal(old[~mask], new[~mask]):
                raise ValueError(
                    f"{self.gym} changed other environments than those in reset_mask. Make it with "
                    "next-step autoreset."
                )
            old[self._over] = new[self._over]

        spaces.map_leaves(take, observation, fresh)

    def get_info(self) -> list[Info]:
        """Returns each environment's `info` of the last step or reset."""
        return [_own_info(*each) for each in self._info]


def _put(batch: types.NestedArray, index: int, value: types.NestedArray) -> None:
    spaces.map_leaves(lambda array, leaf: array.__setitem__(index, leaf), batch, value)


def _own_info(info: Any, index: int) -> Any:
    """Picks one environment's part of an `info`, in which `_key` says who has `key`."""
    if not isinstance(info, dict):
        return info[index] if isinstance(info, list | tuple) or np.ndim(info) else info
    masks = {f"_{key}" for key in info}
    keys = [key for key in info if key not in masks and _own_info(info.get(f"_{key}", 1), index)]
    return {key: _own_info(info[key], index) for key in keys}


class Checked(PyEnvironmentBaseWrapper):
    """Gives any `PyEnvironment` the guarantees of a `GymnasiumWrapper`."""

    def __init__(self, env: PyEnvironment) -> None:
        super().__init__(env, handle_auto_reset=True)
        self.time_step_spec, self.reward_spec = env.time_step_spec, env.reward_spec
        self._checks = spaces.map_named(spaces.checker, env.time_step_spec())

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)  # Or else a copy asks the environment that it still lacks.

    def _reset(self) -> TimeStep:
        return self._checked(self.wrapped_env().reset())

    def _step(self, action: types.NestedArray) -> TimeStep:
        return self._checked(self.wrapped_env().step(spaces.map_leaves(copy.copy, action)))

    def _checked(self, step: TimeStep) -> TimeStep:
        try:
            return spaces.map_leaves(lambda check, value: check(value), self._checks, step)
        except _MISFITS as error:
            raise _misfit(self, error) from None

    def get_info(self) -> Info:
        """Returns the environment's last `info`, which is empty if it has none."""
        try:
            return self.wrapped_env().get_info() or {}
        except NotImplementedError:
            return {}


class TFAdapter(PyEnvironment):
    """A `TFEnvironment` as a checked batch. Like any, it must reset itself when an episode ends.

    Attributes:
        tf_env: The environment.
    """

    def __init__(self, env: TFEnvironment, seed: int | None) -> None:
        super().__init__()
        self.tf_env, specs = env, (env.time_step_spec(), env.action_spec())
        self._specs = tensor_spec.to_nest_array_spec(specs)
        self._checks = spaces.map_named(spaces.checker, self._specs[0])
        actions = tensor_spec.add_outer_dims_nest(specs[1], [env.batch_size])
        # Under one global seed, the random ops of all copies would draw the same numbers.
        self._key = graphs.variable(np.random.randint(2**31), tf.int64, "seed")
        with random_ops.seeded(self._key) as self._draws:
            self._reset_call = graphs.direct(tf.function(env.reset), inline=True)
            self._step_call = graphs.direct(tf.function(env.step), actions, inline=True)
        self.seed(seed)

    def calls_python(self) -> bool:
        """Returns whether its step does, as a `TFPyEnvironment`'s does."""
        return self._step_call.calls_python()

    @property
    def batched(self) -> bool:
        """Always true."""
        return True

    @property
    def batch_size(self) -> int:
        """The number of environments."""
        return int(self.tf_env.batch_size)

    def observation_spec(self) -> types.NestedArraySpec:
        """Returns the spec of one environment's observation."""
        return self._specs[0].observation

    def action_spec(self) -> types.NestedArraySpec:
        """Returns the spec of one environment's action."""
        return self._specs[1]

    def seed(self, seed: int | None) -> None:
        """Seeds the environment's random ops, and calls its own `seed` if it has one."""
        if seed is not None:
            self._key.assign(seed % 2**31)
            self._draws.assign(0)
            if hasattr(self.tf_env, "seed"):
                seeding.seed_if_possible(self.tf_env, seed)

    def close(self) -> None:
        """Closes the environment, if it can be."""
        getattr(self.tf_env, "close", bool)()

    def _reset(self) -> TimeStep:
        return self.checked(self._reset_call(), self.batch_size)

    def _step(self, action: types.NestedArray) -> TimeStep:
        leaves = spaces.map_leaves(lambda spec, x: np.array(x, spec.dtype), self._specs[1], action)
        step = self._step_call(*map(graphs.tensor, tf.nest.flatten(leaves)))
        return self.checked(step, self.batch_size)

    def checked(self, step: TimeStep, size: int) -> TimeStep:
        """Returns the tensors of `size` environments as arrays, or raises `ValueError`."""
        outer = (size,)
        try:
            return spaces.map_leaves(lambda check, x: check(x.numpy(), outer), self._checks, step)
        except _MISFITS as error:
            raise _misfit(self.tf_env, error) from None

    def get_info(self) -> list[Info]:
        """Returns an empty `info` for each environment."""
        return [{} for _ in range(self.batch_size)]


def _misfit(env: PyEnvironment, error: Exception) -> ValueError:
    inner = layers(env)[-1]
    name = getattr(getattr(inner, "spec", None), "id", type(inner).__name__)
    cause = f"it has no {error}" if isinstance(error, KeyError) else error
    return ValueError(f"The environment {name} returned a step that does not fit: {cause}.")


def layers(env: Any) -> list[Any]:
    """Returns each wrapper of either library, from the outside in, and then the environment.

    Of a `SyncVectorEnv`'s environments, that is the first.
    """
    if isinstance(env, PyEnvironmentBaseWrapper):
        return [env, *layers(env.wrapped_env())]
    if isinstance(env, Adapter | SyncVectorEnv):
        return [env, *layers(env.gym if isinstance(env, Adapter) else env.envs[0])]
    return [env, *layers(env.env)] if isinstance(env, gymnasium.Wrapper | VectorWrapper) else [env]


def attributes(env: PyEnvironment, name: str) -> Iterator[Any]:
    """Yields an attribute of each layer that has it, from the outside in."""
    for layer in layers(env):
        if hasattr(layer, name):
            yield getattr(layer, name)
        elif isinstance(layer, AsyncVectorEnv) and layer.call("has_wrapper_attr", name)[0]:
            yield layer.call("get_wrapper_attr", name)[0]
