"""Lets TF-Agents sample every integer spec, which it does to build any network on one.

It adds 1 to the spec's maximum in the spec's own dtype. Under NumPy 2 that turns uint8's 255 into
0, so no network can be built on images. It also fails on the other small or unsigned dtypes, and
on the spec of a `MultiDiscrete` space, which has one minimum and several maxima.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import tensorflow as tf
from tf_agents.specs import tensor_spec
from tf_agents.specs.tensor_spec import BoundedTensorSpec


@functools.cache
def mend() -> None:
    """Has `tensor_spec` sample such a spec in a form that works. Others are sampled as before."""
    original = tensor_spec.sample_bounded_spec

    @functools.wraps(original)
    def sample(spec: BoundedTensorSpec, *args: Any, **kwargs: Any) -> tf.Tensor:
        is_small = spec.dtype.size < tf.int32.size
        bounds, shape = [spec.minimum, spec.maximum], spec.shape
        is_uneven = any(np.ndim(bound) and np.ptp(bound) for bound in bounds)
        if not (spec.dtype.is_integer and (is_small or is_uneven or spec.dtype.is_unsigned)):
            return original(spec, *args, **kwargs)
        dtype = tf.int32 if is_small else tf.int64 if spec.dtype.is_unsigned else spec.dtype
        if spec.dtype == tf.uint64:
            bounds = [np.minimum(bound, np.uint64(dtype.max)) for bound in bounds]
        if is_uneven:
            bounds = [np.broadcast_to(bound, shape).ravel() for bound in bounds]
            shape = tf.TensorShape([shape.num_elements()])
        plain = BoundedTensorSpec(shape, dtype, *bounds)
        values = tf.cast(original(plain, *args, **kwargs), spec.dtype)
        if shape == spec.shape:
            return values
        return tf.reshape(values, tf.concat([tf.shape(values)[:-1], spec.shape], 0))

    tensor_spec.sample_bounded_spec = sample
