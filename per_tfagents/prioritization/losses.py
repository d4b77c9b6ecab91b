"""Losses that stand in for prioritized sampling."""

from __future__ import annotations

import gin
import tensorflow as tf

from per_tfagents._util import checks


@gin.configurable(denylist=["targets", "predictions"])
def pal_loss(
    targets: tf.Tensor, predictions: tf.Tensor, alpha: float = 0.4, threshold: float = 1.0
) -> tf.Tensor:
    """Computes the prioritized approximation loss (Fujimoto et al. 2020), a `td_errors_loss_fn`.

    Under uniform replay its expected gradient is that of a Huber loss under
    `LossAdjusted(alpha, threshold)`. With d = |targets - predictions| and k = threshold:

        k^alpha * d^2 / 2                  if d <= k
        k * d^(1 + alpha) / (1 + alpha)    otherwise

    divided by the batch's mean of max(d, k)^alpha, which carries no gradient.

    Args:
        targets: The TD targets.
        predictions: The predicted values, of the same shape.
        alpha: The alpha of the prioritized replay to imitate.
        threshold: The size of error at which the loss stops being quadratic.

    Returns:
        The loss of each element, in the shape of the inputs.

    Raises:
        ValueError: If `alpha` is negative, or `threshold` is not positive.
    """
    checks.number("alpha", alpha)
    checks.positive("threshold", threshold)
    size = tf.abs(targets - predictions)
    clipped = tf.maximum(size, threshold)
    loss = tf.where(
        size <= threshold,
        threshold**alpha * tf.square(size) / 2,
        threshold * clipped ** (1 + alpha) / (1 + alpha),
    )
    return loss / tf.stop_gradient(tf.reduce_mean(clipped**alpha))
