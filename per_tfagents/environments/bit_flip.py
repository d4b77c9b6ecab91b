"""The bit-flipping task of the hindsight replay paper (Andrychowicz et al. 2017, section 3.1)."""

from __future__ import annotations

from typing import Any

import gymnasium
import numpy as np

from per_tfagents._util import checks

ID = "BitFlip-v0"

_Observation = dict[str, np.ndarray]


class BitFlip(gymnasium.Env[Any, Any]):
    """Each action flips one of `bits` bits, and the goal is a random pattern of them.

    The reward is -1 until the pattern is reached, which gives 0 and ends the episode. An episode
    is cut off after `bits` actions. Random actions almost never succeed beyond about 15 bits.
    """

    def __init__(self, bits: int = 25) -> None:
        self._bits = checks.integer("bits", bits, 2)
        pattern = gymnasium.spaces.Box(0, 1, (self._bits,), np.uint8)
        keys = ("observation", "achieved_goal", "desired_goal")
        self.observation_space = gymnasium.spaces.Dict(dict.fromkeys(keys, pattern))
        self.action_space = gymnasium.spaces.Discrete(self._bits)

    def _observe(self) -> _Observation:
        state, goal = self._state.copy(), self._goal.copy()
        return {"observation": state, "achieved_goal": state.copy(), "desired_goal": goal}

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[_Observation, dict[str, Any]]:
        """Draws a state, and a goal that differs from it."""
        super().reset(seed=seed)
        self._state = self._goal = np.zeros(self._bits, np.uint8)
        while (self._state == self._goal).all():
            self._state, self._goal = self.np_random.integers(0, 2, (2, self._bits), np.uint8)
        self._steps = 0
        return self._observe(), {}

    def step(self, action: int) -> tuple[_Observation, float, bool, bool, dict[str, Any]]:
        """Flips a bit. The info has `is_success`."""
        self._state[action] ^= 1
        self._steps += 1
        reached = bool(self.compute_terminated(self._state, self._goal, {}))
        truncated = self._steps == self._bits and not reached
        return self._observe(), reached - 1.0, reached, truncated, {"is_success": reached}

    def compute_terminated(
        self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: object
    ) -> np.ndarray:
        """Returns whether the patterns are equal, under any leading axes."""
        return (achieved_goal == desired_goal).all(-1)

    def compute_reward(
        self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: object
    ) -> np.ndarray:
        """Returns 0 where the patterns are equal, and otherwise -1."""
        return self.compute_terminated(achieved_goal, desired_goal, info) - np.float32(1)
