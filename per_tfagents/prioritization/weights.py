"""Importance weights that undo the bias of prioritized draws."""

from __future__ import annotations

import tensorflow as tf


def importance_weights(
    probability: tf.Tensor,
    size: tf.Tensor,
    beta: tf.Tensor | float,
    normalize: str | None,
    least_probability: tf.Tensor | None = None,
) -> tf.Tensor:
    """Returns w = (N * P)^-beta (Schaul et al. 2015, section 3.4), as float32.

    Args:
      probability: `[B]` float64, the chance P of each draw.
      size: `[B]`, the item count N at each draw.
      beta: 0 leaves the bias and 1 removes it.
      normalize: "batch" divides by the batch's largest weight, "buffer" by the weight of
        `least_probability`, and None by nothing.
      least_probability: The smallest P in the buffer.
    """
    size = tf.cast(size, tf.float64)
    relative = size * probability
    if normalize == "batch":
        relative /= tf.reduce_min(relative)
    elif normalize == "buffer":
        relative /= size * least_probability
    return tf.pow(tf.cast(relative, tf.float32), -tf.cast(beta, tf.float32))


def effective_sample_share(weights: tf.Tensor) -> tf.Tensor:
    """Returns (sum w)^2 / (B * sum w^2): 1 for equal weights, and 1 / B if one dominates."""
    return tf.square(tf.reduce_mean(weights)) / tf.reduce_mean(tf.square(weights))
