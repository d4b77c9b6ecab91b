"""Running normalization of the numbers and the images in an observation."""

from __future__ import annotations

import functools

import numpy as np
import tensorflow as tf
from tf_agents.agents import TFAgent
from tf_agents.typing import types
from tf_agents.utils.tensor_normalizer import StreamingTensorNormalizer
from typing_extensions import Self

from per_tfagents._compat import graphs
from per_tfagents.agents.bdqn.agent import BdqnAgent

_CLIP = 10.0
_UNVARIED = 2e-8  # The moments start from a count of 1e-8 at 0, which a constant differs from.
_LEAST_SPAN = 0.25
_LARGEST = 1e38  # Infinity would look like divergence.


class _Range(tf.Module):
    """The least and the greatest value so far in each channel of an image."""

    def __init__(self, spec: types.TensorSpec, channel_axis: int | None) -> None:
        super().__init__(name="range")
        shape = [size if axis == channel_axis else 1 for axis, size in enumerate(spec.shape)]
        self._shape = tf.TensorShape(spec.shape)
        self._axes = (0, *(axis + 1 for axis in range(len(shape)) if axis != channel_axis))
        self._low = tf.Variable(tf.fill(shape, _LARGEST), trainable=False, name="low")
        self._high = tf.Variable(tf.fill(shape, -_LARGEST), trainable=False, name="high")

    def update(self, images: tf.Tensor) -> None:
        low, high = (
            tf.cast(f(images, self._axes, True)[0], tf.float32)
            for f in (tf.reduce_min, tf.reduce_max)
        )
        self._low.assign(tf.minimum(self._low, low))
        self._high.assign(tf.maximum(self._high, high))

    def normalize(self, images: tf.Tensor) -> tf.Tensor:
        low = tf.where(self._low <= self._high, self._low, 0.0)
        spans = tf.maximum(self._high - low, 0.0)
        # A scale for each channel would raise its noise to the others' signal. So they share one,
        # unless that leaves a channel, which may be in other units, with too little of [0, 1].
        width = tf.where(spans > 0, tf.minimum(tf.reduce_max(spans), spans / _LEAST_SPAN), 1.0)
        # Outside XLA, broadcasting along a short last axis is much slower than along the batch.
        low, width = (tf.broadcast_to(each, self._shape) for each in (low, width))
        return tf.clip_by_value((tf.cast(images, tf.float32) - low) / width, -_CLIP, _CLIP)


class Normalizer(tf.Module):
    """Running statistics of some leaves. All of an agent's networks share one.

    It is part of those networks, so checkpoints, remote actors and the exported policy have it.

    Args:
        observation_spec: The spec of a whole observation.
        splitter: Takes the networks' input from an observation, or is None.
        numbers: The positions, among the leaves of that input, of those that are measured in
            standard deviations from their mean.
        images: The positions of those that are scaled to [0, 1], each with its channels' axis.
        rescale: Whether even the smallest variance counts. Otherwise 1e-8 is added to each.
    """

    def __init__(
        self,
        observation_spec: types.NestedTensorSpec,
        splitter: types.Splitter | None,
        numbers: list[int],
        images: dict[int, int | None],
        rescale: bool,
    ) -> None:
        super().__init__(name="normalizer")
        self._numbers, self._images = tuple(numbers), tuple(images)
        self._rescale = rescale
        specs = tf.nest.flatten(splitter(observation_spec)[0] if splitter else observation_spec)
        # In float32, a count would stop growing after 17 million steps.
        self._moments = [
            StreamingTensorNormalizer(tf.TensorSpec(specs[index].shape, tf.float64))
            for index in numbers
        ]
        self._ranges = [_Range(specs[index], axis) for index, axis in images.items()]

        self._inputs = (lambda seen: splitter(seen)[0]) if splitter else (lambda seen: seen)
        batches = tf.nest.map_structure(
            lambda spec: tf.TensorSpec([None, *spec.shape], spec.dtype), observation_spec
        )
        self._dtypes = tuple(
            np.dtype(x.dtype.as_numpy_dtype).name for x in tf.nest.flatten(batches)
        )
        self._traced_update = functools.cache(lambda: graphs.direct(self.add, batches, inline=True))

    def __deepcopy__(self, memo: object) -> Self:
        return self  # A target network is a deep copy.

    def add(self, observations: types.NestedTensor) -> None:
        """Traces an update from a batch of whole observations."""
        leaves = tf.nest.flatten(self._inputs(observations))
        for index, moments in zip(self._numbers, self._moments, strict=True):
            moments.update(tf.cast(leaves[index], tf.float64))
        for index, extent in zip(self._images, self._ranges, strict=True):
            extent.update(leaves[index])

    def update(self, observations: types.NestedArray, relabelled: bool = False) -> None:
        """Takes in a batch of whole observations.

        Args:
            observations: The batch.
            relabelled: Whether hindsight makes goals of the states that were reached. A fixed goal
                has no variance of its own, so those would otherwise all be clipped to one value.
        """
        if relabelled:
            self.update({**observations, "desired_goal": observations["achieved_goal"]})
        pairs = zip(tf.nest.flatten(observations), self._dtypes, strict=True)
        leaves = [np.asarray(leaf, dtype) for leaf, dtype in pairs]
        self._traced_update().flat(*map(graphs.tensor, leaves))

    def normalize(self, index: int, values: tf.Tensor) -> tf.Tensor:
        """Returns a batch of the leaf `index`, scaled if this has statistics for it."""
        if index in self._images:
            return self._ranges[self._images.index(index)].normalize(values)
        if index not in self._numbers:
            return values
        count, mean, squares, _ = self._moments[self._numbers.index(index)].variables
        scale = tf.math.rsqrt(squares / count + (1e-60 if self._rescale else 1e-8))
        if self._rescale:  # No weight has learned anything from an entry that never varied.
            scale *= tf.cast(squares > _UNVARIED * mean * mean, tf.float64)
        # In float32, all that depends on the statistics folds into constants for TFLite.
        values, mean, scale = (tf.cast(each, tf.float32) for each in (values, mean, scale))
        scaled = (values - mean) * scale
        return tf.maximum(tf.minimum(scaled, _CLIP), -_CLIP)


def find(agent: TFAgent) -> Normalizer | None:
    """Returns the normalizer in an agent's networks. A BDQN's policies hold a copy of it."""
    modules = (agent.feature_network if isinstance(agent, BdqnAgent) else agent).submodules
    return next((module for module in modules if isinstance(module, Normalizer)), None)
