"""The refit of a BDQN with a value scale, in whose units all values here are.

With m and s the posterior mean and standard deviation, an action is untried to the degree

    untried = max(s - sqrt(noise_variance), 0)

because a single observation of it already brings s below the noise. Two values are backed up:

    greedy(state)     = max_a m(a) - 2 untried(a)
    optimistic(state) = max_a m_optimistic(a) + optimism * (2 untried(a) + 0.3 s(a))

The first does not trust what the regression extrapolates, which is what makes fitted value
iteration diverge. The second is held to the value scale, so that bonuses cannot add up without end.

Advantage learning (Bellemare et al. 2016) lowers an action's greedy target by a share of its gap to
the best action. That action keeps its value, and errors of the fit displace it less often.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf
from tf_agents.trajectories import Trajectory
from tf_agents.typing import types
from tf_agents.utils import common

from per_tfagents._compat import graphs
from per_tfagents.agents.bdqn.evidence import Regression
from per_tfagents.agents.bdqn.q_function import LARGEST_VALUE, FittedQFunction, UnitQFunction
from per_tfagents.agents.bdqn.refit import Refit
from per_tfagents.agents.bdqn.settings import Settings
from per_tfagents.agents.bdqn.table import Reader, States, Windows
from per_tfagents.agents.bdqn.targets import BellmanTargets

_UNTRIED_STDS = 2.0
# The rest of s adds up along a path, although its errors largely cancel, so it counts for less.
_NOISE_STDS = 0.3
_GREEDY_WITHIN_STDS = 2.0
_WIDEST_GAP = 0.1  # One this wide is safe from errors, and widening it would only strain the fit.
_FIRST_NOISE_VARIANCE = 0.1**2
_STATES_AT_FIRST_PERIOD = 1000


def value_bounds(windows: Windows) -> tuple[float, float]:
    """Returns the least and the greatest value that the rewards so far could add up to."""
    rewards, discount = windows.rewards[windows.acts], windows.discounts[windows.acts].max()
    horizon = 1 / max(1 - float(discount), 1e-9)
    low, high = min(float(rewards.min()), 0) * horizon, max(float(rewards.max()), 0) * horizon
    return max(low, -LARGEST_VALUE), min(high, LARGEST_VALUE)


def window_returns(
    windows: Windows, action_values: np.ndarray, state_values: np.ndarray, tolerance: np.ndarray
) -> np.ndarray:
    """Returns each window's return, cut before the first later action that is clearly not greedy.

    This is the cut of Watkins' Q(lambda). Without it, exploring actions would lower the value of
    every action before them.

    Args:
        windows: The windows.
        action_values: [S, A].
        state_values: What a window bootstraps from, [S].
        tolerance: How far below its state's value an action still counts as greedy, [S, A].
    """
    returns = state_values[windows.states[:, -1]]
    for step in reversed(range(windows.actions.shape[1])):
        returns = windows.rewards[:, step] + windows.discounts[:, step] * returns
        if step:
            state, action = windows.states[:, step], windows.actions[:, step]
            regret = state_values[state] - action_values[state, action]
            goes_on = windows.acts[:, step] & (regret <= tolerance[state, action])
            returns = np.where(goes_on, returns, state_values[state])
    return returns


class OptimisticRefit(Refit):
    """Fits the greedy and the optimistic heads. `target` gets them, with the new features."""

    target: FittedQFunction

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.reader = Reader(settings, self._inputs, self._encode, self._windows)
        # A regression with little noise has large weights that cancel, under which gradient steps
        # go astray. So the features are trained under a head of their own.
        head = tf.zeros(settings.shape)
        is_used = not settings.is_auto  # That mode has its own head.
        self.online = UnitQFunction(settings.features, settings, head, is_used, trainable=is_used)
        self._whole = self.online  # It has all the features, as far as training has taken them.
        self.target = self.acting = FittedQFunction(settings)
        self.bellman = BellmanTargets(self.target, self.target, settings)
        given = settings.noise_variance
        first = given / self.scale**2 if given else _FIRST_NOISE_VARIANCE
        self.noise_variance = tf.Variable(first, False, dtype=tf.float64, name="noise_variance")
        self.distinct_states = tf.Variable(0, False, dtype=tf.int64, name="states")

    @property
    def period(self) -> int:
        """The period, which doubles with a refit's work as far as it may."""
        first, longest = self._settings.refit_period, self._settings.max_refit_period
        work = self._work() if longest > first else 0
        return min(first * 2 ** int(math.log2(max(work, 1))), longest)

    def _work(self) -> float:
        return int(graphs.read(self.distinct_states)) / _STATES_AT_FIRST_PERIOD

    def error_variables(self) -> list[tf.Variable]:
        """Returns the rest of the trained network, which the policy does not hold."""
        return list(self.online.network.non_trainable_variables)

    def update_target(self) -> None:
        """Copies the features, and leaves the heads."""
        common.soft_variables_update(self._whole.network.variables, self.target.network.variables)

    def _inputs(self, chunk: Trajectory) -> types.NestedTensor:
        return chunk.observation

    def _encode(self, inputs: types.NestedTensor) -> States:
        features, mask = self._whole.encode(inputs)
        before, _ = self.target.encode(inputs)
        values = [self.target.values(before), self.target.exploring_values(before)]
        return States(features, mask, tf.stack(values, 1))

    def _windows(self, chunk: Trajectory, states: tf.Tensor) -> Windows:
        acts = tf.cumsum(tf.cast(chunk.is_boundary()[:, :-1], tf.int32), 1) == 0
        actions = tf.where(acts, tf.cast(chunk.action[:, :-1], tf.int32), 0)
        rewards = chunk.reward[:, :-1] * (self._settings.reward_scale / self.target.scale)
        discounts = chunk.discount[:, :-1] * self._settings.gamma
        return Windows(states, actions, rewards, discounts, acts)

    def _backup(
        self, regression: Regression, states: States, windows: Windows, widest_gaps: np.ndarray
    ) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
        """Returns a function from the greedy and the optimistic values to their targets, [2, N]."""
        std, noise_std = regression.std(), regression.noise_variance**0.5
        penalty = _UNTRIED_STDS * np.maximum(std - noise_std, 0)
        bonus = self._settings.optimism * (penalty + _NOISE_STDS * std)
        tolerance = _GREEDY_WITHIN_STDS * np.minimum(std, noise_std)
        low, high = value_bounds(windows)
        starts, actions = windows.states[:, 0], windows.actions[:, 0]

        def backup(mean: np.ndarray, optimistic_mean: np.ndarray) -> np.ndarray:
            trusted, hoped = mean - penalty, optimistic_mean + bonus
            best = np.stack([states.best(trusted), states.best(hoped)])
            greedy = np.clip(best[0], low, high)
            optimistic = np.clip(best[1], low, np.maximum(greedy, 1))
            gaps = best[:, starts] - [trusted[starts, actions], hoped[starts, actions]]
            returns = [
                window_returns(windows, mean, greedy, tolerance),
                window_returns(windows, hoped, optimistic, tolerance),
            ]
            widening = np.clip(gaps, 0, widest_gaps[:, None])
            return returns - self._settings.advantage_learning * widening

        return backup

    def _sweep(self, regression: Regression, states: States, windows: Windows) -> None:
        backup = self._backup(regression, states, windows, np.array([_WIDEST_GAP, 0]))
        values = states.values.swapaxes(0, 1)
        for _ in range(self._settings.refit_sweeps):
            regression.fit(backup(*values))
            values = regression.values
        if self._settings.noise_variance is None:
            regression.estimate_noise(value_square=1.0)

    def _finish(self, regression: Regression, states: States, windows: Windows) -> None:
        self.update_target()
        self.target.optimistic_mean.assign(regression.weights[1])
        self.target.bounds.assign(value_bounds(windows))
        self.distinct_states.assign(len(states.features))
