"""Lets TF-Agents sample specs of small integers, which it does to build any network on them.

It adds 1 to the spec's maximum in the spec's own dtype. Under NumPy 2 that turns uint8's 255 into
0, so no network can be built on images. And TensorFlow cannot sample the other small dtypes at all.
"""

from __future__ import annotations

import functools

import tensorflow as tf
from tf_agents.specs import tensor_spec


@functools.cache
def mend() -> None:
    """Has `tensor_spec` sample such a spec as int32. Every other spec is sampled as before."""
    original = tensor_spec.sample_bounded_spec

    @functools.wraps(original)
    def sample(spec: tensor_spec.BoundedTensorSpec, *args: object, **kwargs: object) -> tf.Tensor:
        if not (spec.dtype.is_integer and spec.dtype.size < tf.int32.size):
            return original(spec, *args, **kwargs)
        wide = tensor_spec.BoundedTensorSpec(spec.shape, tf.int32, spec.minimum, spec.maximum)
        return tf.cast(original(wide, *args, **kwargs), spec.dtype)

    tensor_spec.sample_bounded_spec = sample
