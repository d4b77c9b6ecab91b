"""Running normalization of the numbers in an observation."""

from __future__ import annotations

import functools

import numpy as np
import tensorflow as tf
from tf_agents.agents import TFAgent
from tf_agents.typing import types
from tf_agents.utils.tensor_normalizer import StreamingTensorNormalizer
from typing_extensions import Self

from per_tfagents._compat import graphs

_CLIP = 10.0
_VARIANCE_FLOOR = 1e-8


class Normalizer(tf.Module):
    """The running mean and variance of some leaves. All of an agent's networks share one.

    It is part of those networks, so checkpoints, remote actors and the exported policy have it.

    Args:
        observation_spec: The spec of a whole observation.
        splitter: Takes the networks' input from an observation, or is None.
        indices: The positions of the leaves to normalize, among those of that input.
    """

    def __init__(
        self,
        observation_spec: types.NestedTensorSpec,
        splitter: types.Splitter | None,
        indices: list[int],
    ) -> None:
        super().__init__(name="normalizer")
        self.indices = tuple(indices)
        specs = tf.nest.flatten(splitter(observation_spec)[0] if splitter else observation_spec)
        # In float32, a count would stop growing after 17 million steps.
        self._moments = [
            StreamingTensorNormalizer(tf.TensorSpec(specs[index].shape, tf.float64))
            for index in indices
        ]

        def update(observations: types.NestedTensor) -> None:
            leaves = tf.nest.flatten(splitter(observations)[0] if splitter else observations)
            for index, moments in zip(indices, self._moments, strict=True):
                moments.update(tf.cast(leaves[index], tf.float64))

        batches = tf.nest.map_structure(
            lambda spec: tf.TensorSpec([None, *spec.shape], spec.dtype), observation_spec
        )
        self._dtypes = tuple(
            np.dtype(x.dtype.as_numpy_dtype).name for x in tf.nest.flatten(batches)
        )
        self._traced_update = functools.cache(lambda: graphs.direct(update, batches))

    def __deepcopy__(self, memo: object) -> Self:
        return self  # A target network is a deep copy.

    def update(self, observations: types.NestedArray) -> None:
        """Takes in a batch of whole observations."""
        pairs = zip(tf.nest.flatten(observations), self._dtypes, strict=True)
        leaves = [np.asarray(leaf, dtype) for leaf, dtype in pairs]
        self._traced_update().flat(*map(graphs.tensor, leaves))

    def normalize(self, index: int, values: tf.Tensor) -> tf.Tensor:
        """Returns a batch of the leaf `index` in standard deviations from its mean, as float32."""
        moments = self._moments[self.indices.index(index)]
        values = tf.cast(values, tf.float64)
        return tf.cast(moments.normalize(values, _CLIP, True, _VARIANCE_FLOOR), tf.float32)


def find(agent: TFAgent) -> Normalizer | None:
    """Returns the normalizer in an agent's networks, if there is one."""
    return next((module for module in agent.submodules if isinstance(module, Normalizer)), None)
