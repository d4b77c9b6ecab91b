"""The maths of Bayesian linear regression with several heads, as pure float64 functions.

With B rows, D features and A heads, and Phi_a, y_a the rows of head a:

    precision_a = I / prior_variance + Phi_a' Phi_a / noise_variance
    mean_a      = solve(precision_a, Phi_a' y_a / noise_variance)
"""

from typing import NamedTuple

import tensorflow as tf

# Jitter is relative to the precision's mean diagonal, and grows tenfold with each attempt.
_FIRST_JITTER = 1e-15
_MAX_ATTEMPTS = 16


class Evidence(NamedTuple):
    """Sufficient statistics: `gram` is Phi' Phi, [A, D, D], and `moment` is Phi' y, [A, D]."""

    gram: tf.Tensor
    moment: tf.Tensor

    def plus(self, other: "Evidence") -> "Evidence":
        """Returns the evidence of both sets of rows."""
        return Evidence(self.gram + other.gram, self.moment + other.moment)

    def times(self, weight: float) -> "Evidence":
        """Returns the evidence of the same rows, each counting `weight` times."""
        return Evidence(self.gram * weight, self.moment * weight)

    def is_finite(self) -> tf.Tensor:
        """Returns False if any row held NaN or infinity, or the sums overflowed."""
        return tf.reduce_all(tf.math.is_finite(self.gram)) & tf.reduce_all(
            tf.math.is_finite(self.moment)
        )


def with_bias(features: tf.Tensor) -> tf.Tensor:
    """Appends a column of ones: [B, D] to [B, D + 1]."""
    return tf.pad(features, [[0, 0], [0, 1]], constant_values=1)


def moment(features: tf.Tensor, heads: tf.Tensor, targets: tf.Tensor, num_heads: int) -> tf.Tensor:
    """Returns each head's Phi' y, [A, D], from features [B, D], heads [B] and targets [B]."""
    routed = tf.one_hot(heads, num_heads, dtype=tf.float64) * tf.cast(targets, tf.float64)[:, None]
    return tf.matmul(routed, tf.cast(features, tf.float64), transpose_a=True)


def gather(features: tf.Tensor, heads: tf.Tensor, targets: tf.Tensor, num_heads: int) -> Evidence:
    """Returns the evidence in features [B, D], heads [B] and targets [B]."""
    features = tf.cast(features, tf.float64)
    # Splitting the rows costs B D^2 for all heads together; masking them would cost A B D^2.
    rows = [tf.boolean_mask(features, tf.equal(heads, head)) for head in range(num_heads)]
    gram = tf.stack([tf.matmul(part, part, transpose_a=True) for part in rows])
    return Evidence(gram, moment(features, heads, targets, num_heads))


def precision_factor(gram: tf.Tensor, prior_variance: float, noise_variance: float) -> tf.Tensor:
    """Returns the lower Cholesky factor L of each head's precision, [A, D, D].

    The prior makes the precision positive definite, but rounding can lose it beside a huge Gram
    matrix of dependent features. Only a head whose factorization fails gets jitter.
    """
    identity = tf.eye(gram.shape[-1], dtype=tf.float64)
    precision = identity / prior_variance + gram / noise_variance
    size = tf.reduce_mean(tf.linalg.diag_part(precision), axis=-1)[:, None, None]

    def failed(factor: tf.Tensor) -> tf.Tensor:
        return ~tf.reduce_all(tf.linalg.diag_part(factor) > 0, axis=-1)

    def retry(factor: tf.Tensor, jitter: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        steadied = tf.linalg.cholesky(precision + jitter * size * identity)
        return tf.where(failed(factor)[:, None, None], steadied, factor), jitter * 10

    factor, _ = tf.while_loop(
        lambda factor, _: tf.reduce_any(failed(factor)),
        retry,
        (tf.linalg.cholesky(precision), tf.constant(_FIRST_JITTER, tf.float64)),
        maximum_iterations=_MAX_ATTEMPTS,
    )
    return factor


def posterior_mean(factor: tf.Tensor, moment: tf.Tensor, noise_variance: float) -> tf.Tensor:
    """Solves L L' mean = moment / noise_variance for each head, [A, D]."""
    return tf.linalg.cholesky_solve(factor, moment[..., None] / noise_variance)[..., 0]


def whitening(factor: tf.Tensor) -> tf.Tensor:
    """Solves L W = I, [A, D, D]. The variance of phi . w is then |W phi|^2."""
    identity = tf.eye(factor.shape[-1], batch_shape=factor.shape[:1], dtype=factor.dtype)
    return tf.linalg.triangular_solve(factor, identity)
