"""The regression of a refit: one for each action, over a table of S states with D features.

With Phi_a and y_a the features and the targets of the rows that took action a:

    precision_a = I / prior_variance + Phi_a' Phi_a / noise_variance = L_a L_a'
    whitening_a = inverse(L_a)
    weights_a   = whitening_a' whitening_a Phi_a' y_a / noise_variance
    variance    = |whitening_a phi|^2

It is in NumPy, whose float64 routines are several times as fast as TensorFlow's.
"""

from __future__ import annotations

import contextlib

import numpy as np
import scipy.linalg

# The prior makes a precision positive definite, but rounding can lose it beside a huge Gram matrix
# of dependent features. Then these shares of its mean diagonal are added, in turn.
JITTERS = np.logspace(-15, 0, 16)
# A posterior with no noise would take the slightest misfit for certain knowledge.
_LEAST_NOISE_SHARE = 0.003**2
_NOISE_ROUNDS = 8
_NOISE_TOLERANCE = 1.1  # A smaller ratio of two estimates is not worth another factorization.
_BLOCK_ROWS = 256
_TINY = 1e-20


def whitening(gram: np.ndarray, prior_variance: float, noise_variance: float) -> np.ndarray:
    """Returns the inverse of the precision's lower Cholesky factor, for one action: [D, D]."""
    precision = gram / noise_variance
    diagonal = precision.diagonal() + 1 / prior_variance
    for jitter in (0, *JITTERS):
        np.fill_diagonal(precision, diagonal + jitter * diagonal.mean())
        with contextlib.suppress(np.linalg.LinAlgError):
            return scipy.linalg.lapack.dtrtri(np.linalg.cholesky(precision), lower=1)[0]
    return np.full_like(gram, np.nan)


class Regression:
    """The posterior of N rows, for K sets of targets that share one covariance.

    Args:
        features: float32 [S, D].
        states: Each row's state, [N].
        actions: Each row's action, [N].
        num_actions: A.
        prior_variance: The variance of a weight before any evidence.
        noise_variance: The variance of a target.
        weight: How many rows of the buffer each of these stands for.

    Attributes:
        whitening: [A, D, D].
        weights: The posterior means of the last `fit`, [K, A, D].
        values: What they predict, [K, S, A].
    """

    def __init__(
        self,
        features: np.ndarray,
        states: np.ndarray,
        actions: np.ndarray,
        num_actions: int,
        prior_variance: float,
        noise_variance: float,
        weight: float = 1.0,
    ) -> None:
        self._features, self._states, self._actions = features, states, actions
        self._shape = len(features), num_actions
        self._cells = np.ravel_multi_index((states, actions), self._shape)
        self._prior_variance, self._weight = prior_variance, weight
        self._shrunk: list[np.ndarray] = []
        self._gram = np.empty((num_actions, features.shape[1], features.shape[1]))
        for gram, counts in zip(self._gram, self._sum_by_cell(np.ones(len(states))).T, strict=True):
            rows = features[counts > 0] * np.sqrt(counts[counts > 0, None])
            np.matmul(rows.T, rows, out=gram)
        self._added_moment: np.ndarray | float = 0.0
        self._factorize(noise_variance)

    def fit(self, targets: np.ndarray) -> None:
        """Sets `weights` and `values` from the targets, [K, N]."""
        sums = np.concatenate([self._sum_by_cell(each) for each in targets], 1)
        # The rounding of float32 sums would be divided by the noise, so these are float64.
        blocks = (np.s_[at : at + _BLOCK_ROWS] for at in range(0, len(sums), _BLOCK_ROWS))
        moments = sum(sums[at].T @ self._features[at].astype(np.float64) for at in blocks)
        self._targets = targets
        self._moments = np.reshape(moments, (len(targets), self._shape[1], -1))
        self._solve()

    def estimate_noise(self, value_square: float) -> None:
        """Refits under the noise that maximizes the evidence of the first set of targets.

        That is the fixed point of MacKay's (1992) update:

            noise_variance = sum of squared residuals / (rows - fitted weights)
            fitted weights = sum over actions of D - trace(covariance) / prior_variance

        Args:
            value_square: The square of a typical value. The noise is at least 0.3% of that value.
        """
        for _ in range(_NOISE_ROUNDS):
            estimate = max(float(self._unexplained()[0]), _LEAST_NOISE_SHARE * value_square)
            if 1 / _NOISE_TOLERANCE <= estimate / self.noise_variance <= _NOISE_TOLERANCE:
                return
            self._factorize(estimate)
            self._solve()

    def shrink(self) -> None:
        """Refits the means, now and in later fits, under priors as wide as the last fit bears out.

        Each set of targets gets the prior variance that it has beyond its noise. One that is all
        noise thus keeps a mean of 0, however many weights there are. The covariance stays.
        """
        for targets, noise in zip(self._targets, self._unexplained() + _TINY, strict=True):
            explained = max(targets.var() - noise, noise / len(targets))
            explained = min(explained, self._prior_variance * noise / self.noise_variance)
            roots = [whitening(gram, explained, noise) for gram in self._gram]
            self._shrunk.append(np.stack(roots) / noise**0.5)
        self._solve()

    def add(self, gram: np.ndarray, moment: np.ndarray) -> None:
        """Refits with the evidence of other rows, which then counts in each later `fit` too."""
        self._gram += gram
        self._added_moment = self._added_moment + moment
        self._factorize(self.noise_variance)
        self._solve()

    def evidence(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns Phi' Phi, [A, D, D], and Phi' y, [A, D], for the first set of targets."""
        return self._gram, self._moments[0] + self._added_moment

    def std(self) -> np.ndarray:
        """Returns every action's posterior standard deviation, [S, A]."""
        triangular_product = scipy.linalg.blas.strmm  # It does half a full product's work.
        whitened = (triangular_product(1, x, self._features.T, lower=1) for x in self.whitening)
        return np.sqrt(np.stack([np.einsum("ds,ds->s", x, x) for x in whitened], 1))

    def deviations(self, rows: slice) -> np.ndarray:
        """Returns B rows' standard deviations: fitted, without that row, and before any, [3, B].

        Leaving a row out turns its variance v into v / (1 - v / noise_variance). That is what the
        posterior would say of the next transition, which it has not been fitted to.
        """
        features = self._features[self._states[rows]].astype(np.float64)
        variance = np.zeros(len(features))
        for action, matrix in enumerate(self.whitening):
            took = self._actions[rows] == action
            variance[took] = np.sum((features[took] @ matrix.T) ** 2, 1)
        prior = self._prior_variance * np.sum(features**2, 1)
        left_out = variance / np.maximum(1 - variance * self._weight / self.noise_variance, 1e-15)
        return np.sqrt([variance, np.minimum(left_out, prior), prior])

    def _sum_by_cell(self, values: np.ndarray) -> np.ndarray:
        """Adds up the rows' values by state and action: [N] to [S, A]."""
        return np.bincount(self._cells, values, np.prod(self._shape)).reshape(self._shape)

    def _unexplained(self) -> np.ndarray:
        """Returns each set's squared residuals, over the rows less the fitted weights: [K]."""
        residuals = self._targets - self.values.reshape(len(self.values), -1)[:, self._cells]
        fitted = self.weights[0].size - np.sum(self.whitening**2) / self._prior_variance
        return np.sum(residuals**2, 1) / max(len(self._cells) - fitted, 1)

    def _factorize(self, noise_variance: float) -> None:
        self.noise_variance = noise_variance
        variances = self._prior_variance, noise_variance / self._weight
        self.whitening = np.stack([whitening(gram, *variances) for gram in self._gram])

    def _solve(self) -> None:
        moments, roots = (self._moments + self._added_moment)[..., None], self._shrunk
        if not roots:
            moments *= self._weight / self.noise_variance
            roots = [self.whitening] * len(moments)
        pairs = zip(roots, moments, strict=True)
        self.weights = np.stack([root.swapaxes(1, 2) @ (root @ x) for root, x in pairs])[..., 0]
        values = self._features @ np.concatenate(self.weights).T.astype(np.float32)
        self.values = values.reshape(len(values), len(self.weights), -1).swapaxes(0, 1)
