"""Large batch experience replay, or LaBER (Lahire et al. 2022). It all compiles under XLA."""

from __future__ import annotations

import tensorflow as tf

from per_tfagents.replay.sample_info import Sample, SampleInfo

# Every item keeps this share of the mean error, so that the weights are finite, and the gradient
# is unbiased also for a loss that a TD error of 0 leaves standing, such as an actor's.
_FLOOR = 1e-6


def draw(errors: tf.Tensor, size: int, seed: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Draws row i with chance G_i / sum(G), and weights it by mean(G) / G_i.

    Args:
        errors: `[M]` float64 absolute errors G. If one is not finite, neither are the weights.
        size: B, the number of rows to draw, with replacement.
        seed: The seed of a stateless random op.

    Returns:
        The `[B]` rows, and their float32 weights.
    """
    mean = tf.reduce_mean(errors)
    errors = tf.where(tf.equal(mean, 0), tf.ones_like(errors), errors + _FLOOR * mean)
    ends = tf.cumsum(errors)
    targets = tf.random.stateless_uniform([size], seed, dtype=tf.float64, alg="philox") * ends[-1]
    rows = tf.minimum(tf.searchsorted(ends, targets, side="right"), tf.size(errors) - 1)
    return rows, tf.cast(tf.reduce_mean(errors) / tf.gather(errors, rows), tf.float32)


def select(sample: Sample, errors: tf.Tensor, size: int, step: tf.Tensor) -> Sample:
    """Returns the batch to train on, from a large one and its fresh errors."""
    info: SampleInfo = sample[1]
    # The keys were drawn at random, so they can seed this draw, and there is no state to save.
    keys = tf.bitcast(info.key, tf.int64)
    mixed = tf.reduce_sum(keys * tf.range(1, 2 * keys.shape[0], 2, dtype=tf.int64))
    rows, weights = draw(errors, size, tf.stack([tf.cast(step, tf.int64), mixed]))
    experience, info = tf.nest.map_structure(lambda x: tf.gather(x, rows), sample)
    return experience, info._replace(weight=info.weight * weights)
