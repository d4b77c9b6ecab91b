"""The Bellman backups of a refit, as pure functions over a table of S states and N windows.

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

from typing import NamedTuple

import numpy as np

LARGEST_VALUE = 4.0
_UNTRIED_STDS = 2.0
# The rest of s adds up along a path, although its errors largely cancel, so it counts for less.
_NOISE_STDS = 0.3
_GREEDY_WITHIN_STDS = 2.0
_WIDEST_GAP = 0.1  # One this wide is safe from errors, and widening it would only strain the fit.


class Windows(NamedTuple):
    """N windows of n actions each.

    Attributes:
        states: Rows of the table of states, [N, n + 1].
        actions: [N, n].
        rewards: [N, n].
        discounts: [N, n], with gamma.
        acts: False where a step is not an action of the window's episode, [N, n].
    """

    states: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    discounts: np.ndarray
    acts: np.ndarray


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


class Backup:
    """Makes the greedy and the optimistic targets of a refit's sweeps.

    Args:
        windows: The windows to make targets for.
        std: The posterior standard deviations, [S, A].
        allowed: The action masks, [S, A].
        noise_std: The square root of the noise variance.
        optimism: Scales the bonus.
        advantage_learning: The share of an action's gap that its greedy target loses.
    """

    def __init__(
        self,
        windows: Windows,
        std: np.ndarray,
        allowed: np.ndarray,
        noise_std: float,
        optimism: float,
        advantage_learning: float,
    ) -> None:
        self._windows = windows
        self._allowed = allowed
        self._advantage_learning = advantage_learning
        self._penalty = _UNTRIED_STDS * np.maximum(std - noise_std, 0)
        self._bonus = optimism * (self._penalty + _NOISE_STDS * std)
        self._tolerance = _GREEDY_WITHIN_STDS * np.minimum(std, noise_std)
        self.bounds = value_bounds(windows)

    def _best(self, action_values: np.ndarray) -> np.ndarray:
        return np.where(self._allowed, action_values, -np.inf).max(1)

    def state_values(self, means: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the greedy and the optimistic values, each [S], from both means, [2, S, A]."""
        greedy = np.clip(self._best(means[0] - self._penalty), *self.bounds)
        optimistic = self._best(means[1] + self._bonus)
        return greedy, np.clip(optimistic, self.bounds[0], np.maximum(greedy, 1))

    def __call__(self, means: np.ndarray) -> np.ndarray:
        """Returns both targets, [2, N], from both means, [2, S, A]."""
        pairs = zip((means[0], means[1] + self._bonus), self.state_values(means), strict=True)
        greedy, optimistic = (window_returns(self._windows, *x, self._tolerance) for x in pairs)
        return np.stack([greedy - self._advantage_learning * self._gaps(means[0]), optimistic])

    def _gaps(self, mean: np.ndarray) -> np.ndarray:
        """Returns how far each window's first action is below the best of its state, [N]."""
        states, actions = self._windows.states[:, 0], self._windows.actions[:, 0]
        trusted = mean - self._penalty
        return np.clip(self._best(trusted)[states] - trusted[states, actions], 0, _WIDEST_GAP)
