"""Gymnasium environments as `PyEnvironment`s, one at a time or as a batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from tf_agents.environments import py_environment
from tf_agents.trajectories import StepType, TimeStep

from per_tfagents._util import checks
from per_tfagents.environments import spaces

_FIRST, _MID, _LAST = int(StepType.FIRST), int(StepType.MID), int(StepType.LAST)


class GymnasiumWrapper(py_environment.PyEnvironment):
    """One Gymnasium environment. Termination gives discount 0, and truncation keeps `discount`.

    The step after an episode's last resets the environment and ignores its action.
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
        self._actions = spaces.converter(gym_env.action_space, "action")
        self._info: dict[str, Any] = {}
        self._over = True
        self.seed(seed)

    def observation_spec(self) -> Any:
        return self._observations.spec

    def action_spec(self) -> Any:
        return self._actions.spec

    def seed(self, seed: int | None) -> None:
        """Seeds the next reset. Later resets go on from there."""
        self._seed = None if seed is None else checks.integer("seed", seed, 0)

    def _restart(self) -> tuple[int, float, float, Any]:
        observation, self._info = self.gym.reset(seed=self._seed)
        self._seed, self._over = None, False
        return _FIRST, 0.0, 1.0, self._observations.from_gym(observation)

    def _advance(self, action: Any) -> tuple[int, float, float, Any]:
        if self._over:
            return self._restart()
        observation, reward, terminated, truncated, self._info = self.gym.step(
            self._actions.to_gym(action)
        )
        self._over = bool(terminated or truncated)
        discount = 0.0 if terminated else self._discount
        observation = self._observations.from_gym(observation)
        return _LAST if self._over else _MID, float(reward), discount, observation

    def _reset(self) -> TimeStep:
        return _time_step(*self._restart())

    def _step(self, action: Any) -> TimeStep:
        return _time_step(*self._advance(action))

    def get_info(self) -> dict[str, Any]:
        return self._info

    def render(self, mode: str = "rgb_array") -> Any:
        if self.gym.render_mode != mode:
            raise ValueError(
                f"The environment has render_mode={self.gym.render_mode!r}. Load it with "
                f"render_mode={mode!r}."
            )
        return self.gym.render()

    def close(self) -> None:
        self.gym.close()


class BatchedGymnasium(py_environment.PyEnvironment):
    """Steps several environments in turn. Each resets by itself, through its boundary step.

    `BatchedPyEnvironment` does the same, but spends more on nests than CartPole does on physics.
    """

    def __init__(self, envs: Sequence[py_environment.PyEnvironment]) -> None:
        super().__init__()
        self.envs = list(envs)
        self._steppers = [
            env._advance if type(env) is GymnasiumWrapper else env.step for env in envs
        ]

    @property
    def batched(self) -> bool:
        return True

    @property
    def batch_size(self) -> int:
        return len(self.envs)

    def observation_spec(self) -> Any:
        return self.envs[0].observation_spec()

    def action_spec(self) -> Any:
        return self.envs[0].action_spec()

    def seed(self, seed: int | None) -> None:
        """Gives each environment its own seed. Batches with nearby seeds share none."""
        seeds = np.random.SeedSequence(seed).generate_state(len(self.envs)).tolist()
        for env, own in zip(self.envs, seeds, strict=True):
            env.seed(None if seed is None else own)

    def _reset(self) -> TimeStep:
        return self._stack(
            [env._restart() if type(env) is GymnasiumWrapper else env.reset() for env in self.envs]
        )

    def _step(self, action: Any) -> TimeStep:
        actions = _unstack(action)
        if len(actions) != len(self.envs):
            raise ValueError(f"Got {len(actions)} actions for {len(self.envs)} environments.")
        return self._stack([step(a) for step, a in zip(self._steppers, actions, strict=True)])

    @staticmethod
    def _stack(steps: list[tuple[int, float, float, Any]]) -> TimeStep:
        step_types, rewards, discounts, observations = zip(*steps, strict=True)
        return _time_step(step_types, rewards, discounts, _stack(observations))

    def get_info(self) -> list[dict[str, Any]]:
        return [env.get_info() for env in self.envs]

    def render(self, mode: str = "rgb_array") -> Any:
        return [env.render(mode) for env in self.envs]

    def close(self) -> None:
        for env in self.envs:
            env.close()


def _time_step(step_type: Any, reward: Any, discount: Any, observation: Any) -> TimeStep:
    return TimeStep(
        np.array(step_type, np.int32),
        np.array(reward, np.float32),
        np.array(discount, np.float32),
        observation,
    )


def _stack(values: Sequence[Any]) -> Any:
    if isinstance(values[0], dict):
        return {key: _stack([value[key] for value in values]) for key in values[0]}
    if isinstance(values[0], tuple):
        return tuple(map(_stack, zip(*values, strict=True)))
    return np.array(values)


def _unstack(batch: Any) -> list[Any]:
    if isinstance(batch, dict):
        return [dict(zip(batch, row, strict=True)) for row in _unstack(tuple(batch.values()))]
    if isinstance(batch, tuple):
        return list(zip(*map(_unstack, batch), strict=True))
    return list(np.asarray(batch))
