"""Estimates a regression's noise variance from its residuals.

This is MacKay's (1992) update, whose fixed point maximizes the evidence:

    noise_variance = sum of squared residuals / (rows - fitted weights)
    fitted weights = sum over heads of D - trace(posterior covariance) / prior_variance
"""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from per_tfagents._util import checks

MOST_ROUNDS = 8
_LEAST_SHARE = 0.003**2
_TOLERANCE = 1.1


def checked(noise_variance: float | str) -> float | None:
    """Returns a positive variance, or None for "auto"."""
    if isinstance(noise_variance, str):
        if noise_variance != "auto":
            raise ValueError(f"noise_variance must be a number or 'auto', got {noise_variance!r}.")
        return None
    return checks.positive("noise_variance", noise_variance)


def variable(first: float) -> tf.Variable:
    """Returns a variable for the estimate."""
    return tf.Variable(first, dtype=tf.float64, trainable=False, name="noise_variance")


def read(noise_variance: float | tf.Variable) -> float:
    """Returns the present value, also of a mirrored variable."""
    return float(tf.convert_to_tensor(noise_variance, tf.float64))


def estimate(
    squares: float, rows: int, whitening: np.ndarray, prior_variance: float, value_square: float
) -> float:
    """Returns the next estimate.

    Args:
        squares: The sum of the squared residuals, under the present estimate.
        rows: Their number.
        whitening: `evidence.whitening` under the present estimate, [A, D, D].
        prior_variance: The variance of a weight before any evidence.
        value_square: The square of a typical value. The floor is 0.3% of that value, since a
            posterior with no noise would take the slightest misfit for certain knowledge.
    """
    heads, size, _ = whitening.shape
    fitted_weights = heads * size - np.sum(whitening**2) / prior_variance
    return max(float(squares / max(rows - fitted_weights, 1)), _LEAST_SHARE * value_square)


def is_close(first: float, second: float) -> bool:
    """Returns whether two estimates differ too little to be worth another factorization."""
    return max(first, second) <= _TOLERANCE * min(first, second)
