"""Small environments of the kinds that users bring."""

import gymnasium
import numpy as np
from gymnasium import spaces
from tf_agents.environments.py_environment import PyEnvironment
from tf_agents.specs import ArraySpec, BoundedArraySpec
from tf_agents.trajectories import time_step as ts


class Cards(gymnasium.Env):
    """Four cards are played one by one, and a card pays 1 if it is the one that is called for.

    A played card is masked out, and playing it again is an error. So the last mask is empty.
    """

    action_space = spaces.Discrete(4, start=10)
    observation_space = spaces.Dict(
        {"called": spaces.Discrete(4, start=10), "action_mask": spaces.MultiBinary(4)}
    )

    def __init__(self, stuck_after=None):
        self._stuck_after = stuck_after

    def _observe(self):
        if self._stuck_after == 4 - self._mask.sum():
            self._mask[:] = 0
        left = np.flatnonzero(self._mask)
        self._called = 10 + (self.np_random.choice(left) if left.size else 0)
        return {"called": self._called, "action_mask": self._mask.copy()}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._mask, self._score = np.ones(4, np.int8), 0
        return self._observe(), {}

    def step(self, action):
        assert self._mask[action - 10], f"Card {action} is not legal."
        self._mask[action - 10] = 0
        reward, over = float(action == self._called), not self._mask.any()
        self._score += reward
        info = {"is_success": self._score == 4, "deck": "red"} if over else {}
        return self._observe(), reward, over, False, info


class Everything(gymnasium.Env):
    """Observes every kind of space at once, for three steps."""

    observation_space = spaces.Dict(
        {
            "camera": spaces.Box(0, 255, (3, 8, 8), np.uint8),
            "parts": spaces.Tuple((spaces.Discrete(3), spaces.MultiDiscrete([2, 3], start=[1, 1]))),
            "position": spaces.Box(990, 1010, (2,), np.float64),
        }
    )

    def __init__(self, continuous=False):
        box = spaces.Box(-0.1, 0.1, (2,), np.float64)
        self.action_space = box if continuous else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        self._steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self._steps += 1
        return self.observation_space.sample(), float(np.sum(action)), self._steps == 3, False, {}


class Walk(PyEnvironment):
    """A TF-Agents environment with no seed, no info and no automatic reset. Going right pays."""

    def observation_spec(self):
        return ArraySpec((1,), np.float32)

    def action_spec(self):
        return BoundedArraySpec((), np.int32, 0, 1)

    def _reset(self):
        self._steps = 0
        return ts.restart(np.zeros(1))

    def _step(self, action):
        self._steps += 1
        assert self._steps <= 3
        make = ts.termination if self._steps == 3 else ts.transition
        return make(np.full(1, self._steps), float(action))


class Cue(gymnasium.Env):
    """Shows one of two cues at the start, and pays 1 for naming it after `delay` blank steps."""

    observation_space, action_space = spaces.Discrete(4), spaces.Discrete(2)

    def __init__(self, delay=3):
        self._delay = delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._cue, self._steps = int(self.np_random.integers(2)), 0
        return self._cue, {}

    def step(self, action):
        self._steps += 1
        over = self._steps > self._delay
        return (
            2 + (self._steps == self._delay),
            float(over and action == self._cue),
            over,
            False,
            {},
        )


gymnasium.register("Cue-v0", Cue)


def play(env, policy, seed):
    """Returns the return of one episode of a Gymnasium environment."""
    observation, _ = env.reset(seed=seed)
    policy.reset()
    total, over = 0.0, False
    while not over:
        observation, reward, terminated, truncated, _ = env.step(policy.act(observation))
        total, over = total + reward, terminated or truncated
    return total
