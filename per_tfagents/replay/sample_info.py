"""What comes with each drawn item."""

from __future__ import annotations

from typing import NamedTuple

import tensorflow as tf


class SampleInfo(NamedTuple):
    """Each field is `[B]`, except `mask`."""

    key: tf.Tensor  # uint64; hand it back with the errors.
    probability: tf.Tensor  # float64; the chance of this draw, alpha applied.
    table_size: tf.Tensor  # int64; items in the buffer at the draw.
    priority: tf.Tensor  # float64; raw, alpha not applied.
    times_sampled: tf.Tensor  # int32; counts this draw.
    weight: tf.Tensor  # float32; the importance weight.
    mask: tf.Tensor  # bool `[B, T]`; false on padding.


class Draw(NamedTuple):
    """The fields that a sampler itself reports, in Reverb's order."""

    key: tf.Tensor
    probability: tf.Tensor
    table_size: tf.Tensor
    priority: tf.Tensor
    times_sampled: tf.Tensor


def unweighted(draw: Draw, mask: tf.Tensor) -> SampleInfo:
    return SampleInfo(*draw, weight=tf.ones_like(draw.probability, tf.float32), mask=mask)
