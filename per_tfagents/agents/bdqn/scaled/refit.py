"""Refits the greedy and the optimistic heads, which share one posterior covariance.

The sums are over distinct states, and in NumPy, whose float64 routines are several times as fast
as TensorFlow's. `evidence.py` has the formulas.
"""

from __future__ import annotations

import functools

import numpy as np
import scipy.linalg
import tensorflow as tf
import threadpoolctl
from tf_agents.utils import common

from per_tfagents.agents.bdqn import chunks, health, noise
from per_tfagents.agents.bdqn.q_function import QFunction
from per_tfagents.agents.bdqn.scaled import backups
from per_tfagents.agents.bdqn.scaled.q_function import FittedQFunction
from per_tfagents.agents.bdqn.scaled.states import StateReader, States

_FIRST_NOISE_VARIANCE = 0.1**2
_LEAST_GIVEN_NOISE_VARIANCE = 1e-10  # Below it, rounding could make a precision singular.
_thread_pools = functools.cache(threadpoolctl.ThreadpoolController)


class _Regression:
    """Each action's regression on the first steps of the windows, for any targets."""

    def __init__(self, states: States, windows: backups.Windows, prior_variance: float) -> None:
        self._features = features = states.features
        self._prior_variance = prior_variance
        self._shape = states.allowed.shape
        self.cells = np.ravel_multi_index(
            (windows.states[:, 0], windows.actions[:, 0]), self._shape
        )
        self._grams = []
        for counts in self._sum_by_cell(np.ones(len(self.cells))).T:
            rows = features[counts > 0] * np.sqrt(counts[counts > 0, None])
            self._grams.append(rows.T @ rows)

    def _sum_by_cell(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.cells, values, self._shape[0] * self._shape[1]).reshape(self._shape)

    def factorize(self, noise_variance: float) -> None:
        """Sets the noise, and `whitening`, [A, D, D], as `evidence.whitening` defines it."""
        self.noise_variance = noise_variance
        prior = np.eye(self._features.shape[1]) / self._prior_variance
        factors = [np.linalg.cholesky(prior + gram / noise_variance) for gram in self._grams]
        self.whitening = np.stack([scipy.linalg.lapack.dtrtri(x, lower=1)[0] for x in factors])

    def std(self) -> np.ndarray:
        """Returns every action's posterior standard deviation, [S, A]."""
        whitened = (self._features @ matrix.T.astype(np.float32) for matrix in self.whitening)
        return np.sqrt(np.stack([np.einsum("sd,sd->s", x, x) for x in whitened], 1))

    def solve(self, targets: np.ndarray) -> np.ndarray:
        """Returns the posterior means, [K, A, D], for K sets of targets, [K, N]."""
        sums = np.concatenate([self._sum_by_cell(each) for each in targets], 1)
        # The rounding of float32 sums would be divided by the noise, so these are float64.
        moments = sum(
            sums[part].T @ self._features[part].astype(np.float64) for part in _blocks(len(sums))
        )
        moments = np.reshape(moments, (len(targets), self._shape[1], -1, 1)) / self.noise_variance
        return (self.whitening.swapaxes(1, 2) @ (self.whitening @ moments))[..., 0]

    def predict(self, weights: np.ndarray) -> np.ndarray:
        """Returns the values, [K, S, A], of weights [K, A, D]."""
        values = self._features @ np.concatenate(weights).T.astype(np.float32)
        return values.reshape(len(values), len(weights), -1).swapaxes(0, 1)


def _blocks(count: int, size: int = 256) -> list[slice]:
    return [slice(start, start + size) for start in range(0, count, size)]


class ScaledRefit(tf.Module):
    """Gives the fitted Q-function the newest features, and heads that are fitted to them.

    Args:
        reader: Reads the windows.
        online: The Q-function that gradient steps train.
        fitted: The one to replace.
        prior_variance: The variance of a value before any evidence.
        noise_variance: The variance of a target, or None to estimate it.
        optimism: Scales the bonus.
        advantage_learning: The share of an action's gap that its greedy target loses.
        sweeps: The number of Bellman backups in a refit.
    """

    def __init__(
        self,
        reader: StateReader,
        online: QFunction,
        fitted: FittedQFunction,
        *,
        prior_variance: float,
        noise_variance: float | None,
        optimism: float,
        advantage_learning: float,
        sweeps: int,
    ) -> None:
        super().__init__(name="refit")
        self._reader, self._online, self._fitted = reader, online, fitted
        self._prior_variance, self._optimism, self._sweeps = prior_variance, optimism, sweeps
        self._advantage_learning = advantage_learning
        self._given_noise = noise_variance and max(noise_variance, _LEAST_GIVEN_NOISE_VARIANCE)
        self.noise_variance = noise.variable(self._given_noise or _FIRST_NOISE_VARIANCE)
        self.distinct_states = tf.Variable(0, dtype=tf.int64, trainable=False, name="states")

    def __call__(self, read: chunks.Reader) -> health.Fit:
        """Refits, changing nothing on an error."""
        if (table := self._reader(read())) is None:
            raise ValueError(chunks.EMPTY)
        states, windows = table
        if not ((windows.actions >= 0) & (windows.actions < self._online.num_actions)).all():
            raise ValueError(chunks.UNKNOWN_ACTION)
        if not all(np.isfinite(x).all() for x in (*states, windows.rewards, windows.discounts)):
            raise ValueError(chunks.NOT_FINITE)
        # NumPy and SciPy each have threads that spin while they wait, and so starve each other.
        with _thread_pools().limit(limits=1, user_api="blas"):
            return self._fit(states, windows)

    def _fit(self, states: States, windows: backups.Windows) -> health.Fit:
        regression = _Regression(states, windows, self._prior_variance)
        regression.factorize(self._given_noise or noise.read(self.noise_variance))
        noise_std = regression.noise_variance**0.5
        backup = backups.Backup(
            windows,
            regression.std(),
            states.allowed,
            noise_std,
            self._optimism,
            self._advantage_learning,
        )
        means = states.means.swapaxes(0, 1)
        for _ in range(self._sweeps):
            targets = backup(means)
            weights = regression.solve(targets)
            means = regression.predict(weights)

        for _ in range(0 if self._given_noise else noise.MOST_ROUNDS):
            squares = np.sum((targets[0] - means[0].ravel()[regression.cells]) ** 2)
            estimate = noise.estimate(
                squares, len(regression.cells), regression.whitening, self._prior_variance, 1.0
            )
            if noise.is_close(estimate, regression.noise_variance):
                break
            regression.factorize(estimate)
            weights = regression.solve(targets)
            means = regression.predict(weights)

        self._assign(regression, weights, backup.bounds)
        self.distinct_states.assign(len(states.features))
        return self._describe(regression, states, windows, means)

    def _assign(
        self, regression: _Regression, weights: np.ndarray, bounds: tuple[float, float]
    ) -> None:
        fitted = self._fitted
        common.soft_variables_update(self._online.network.variables, fitted.network.variables)
        fitted.mean.assign(weights[0])
        fitted.optimistic_mean.assign(weights[1])
        fitted.whitening.assign(regression.whitening)
        fitted.bounds.assign(bounds)
        self.noise_variance.assign(regression.noise_variance)

    def _describe(
        self, regression: _Regression, states: States, windows: backups.Windows, means: np.ndarray
    ) -> health.Fit:
        chosen = np.s_[:: max(len(windows.states) // health.SAMPLE_SIZE, 1), 0]
        rows, actions = windows.states[chosen], windows.actions[chosen]
        greedy, optimistic = means[:, rows, actions]
        return health.Fit(
            features=states.features[rows],
            actions=actions,
            values=greedy,
            bonuses=np.maximum(optimistic - greedy, 0),
            whitening=regression.whitening,
            prior_variance=self._prior_variance,
            noise_variance=regression.noise_variance,
            reward_range=float(np.ptp(windows.rewards[windows.acts])),
        )
