"""Feature networks that join learned features with fixed random ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import gin
import numpy as np
import tensorflow as tf
from tf_agents.networks import network
from tf_agents.typing import types

from per_tfagents._util import checks, limits
from per_tfagents.agents.bdqn import randomness
from per_tfagents.agents.bdqn.networks import MlpFeatures, as_rows, with_one_batch_axis

_SHORTEST_SCALE, _LONGEST_SCALE = 0.2, 2.0  # Length scales, in units of each input's range.
_LEAST_RANDOM_FEATURES = 128
_MOST_FOR_INPUTS = 1024
_STDS_IN_RANGE = 4.0
_MOST_FOR_A_TABLE = 1408
_FOR_IMAGES = 384
_MOST_PIXELS = 2048


class _RangeScaling(tf.keras.layers.Layer):
    """Centres and scales each input, by the mean and the range of all training batches.

    A standard deviation would not do, since that of a rare one-hot entry is almost 0. Nor would a
    mean of recent batches: it would keep moving all values, however low the learning rate, and in
    whatever direction the replay scheme's choice of items pulled it.
    """

    def build(self, input_shape: tf.TensorShape) -> None:
        """Makes the statistics, which are those of no data."""

        def statistic(name: str, value: float) -> tf.Variable:
            return self.add_weight(
                name=name,
                shape=input_shape[-1:],
                initializer=tf.keras.initializers.Constant(value),
                trainable=False,
                synchronization=tf.VariableSynchronization.ON_READ,
                aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA,
            )

        self._batches, self._mean = statistic("batches", 0.0), statistic("mean", 0.0)
        self._low, self._high = statistic("low", 0.0), statistic("high", 0.0)

    def call(self, inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
        """Returns [B, N], after taking in the batch if this is training."""
        if training:
            is_first, batches = tf.equal(self._batches, 0), self._batches + 1
            low, high = tf.reduce_min(inputs, 0), tf.reduce_max(inputs, 0)
            self._batches.assign(batches)
            self._mean.assign(self._mean + (tf.reduce_mean(inputs, 0) - self._mean) / batches)
            self._low.assign(tf.where(is_first, low, tf.minimum(self._low, low)))
            self._high.assign(tf.where(is_first, high, tf.maximum(self._high, high)))
        return (inputs - self._mean) / tf.where(self._high > self._low, self._high - self._low, 1.0)


@gin.configurable
class MlpFourierFeatures(network.Network):
    """Dense layers beside random Fourier features (Rahimi and Recht 2007), with equal weight.

    Training makes states of equal value look alike, and so hides that a state is new. The random
    features are never trained, and keep such states apart. Each input is scaled by its range.

    Args:
        input_tensor_spec: The observation spec, which may be a nest and have any dtypes.
        fc_layer_params: The dense layers' sizes.
        random_features: Their number. The default is 128, and one more for each of up to 1,024
            inputs, which is enough to tell one-hot states apart.
        seed: Seeds the weights. None follows `tf.random.set_seed`.
        name: The network's name.
    """

    def __init__(
        self,
        input_tensor_spec: types.NestedTensorSpec,
        fc_layer_params: Sequence[int] = (64, 128),
        random_features: int | None = None,
        seed: int | None = None,
        name: str = "MlpFourierFeatures",
    ) -> None:
        super().__init__(input_tensor_spec=input_tensor_spec, state_spec=(), name=name)
        inputs = sum(math.prod(spec.shape) for spec in tf.nest.flatten(self.input_tensor_spec))
        if random_features is None:
            random_features = _LEAST_RANDOM_FEATURES + min(inputs, _MOST_FOR_INPUTS)
        count = checks.integer("random_features", random_features, 1, limits.LAYER_UNITS)
        seed = randomness.resolve_seed(seed)
        self._scaling = _RangeScaling()
        self._learned = MlpFeatures(tf.TensorSpec([inputs]), fc_layer_params, "relu", seed)
        self._fourier = _random_layer(inputs, count, seed)

    def call(
        self,
        observation: types.NestedTensor,
        step_type: tf.Tensor | None = None,
        network_state: types.NestedTensor = (),
        training: bool = False,
    ) -> tuple[tf.Tensor, types.NestedTensor]:
        """Returns features of length 1, with the observation's outer axes, and the empty state."""
        squash, batch = with_one_batch_axis(observation, self.input_tensor_spec)
        inputs = self._scaling(as_rows(batch), training=training)
        parts = self._learned(inputs * _STDS_IN_RANGE)[0], self._fourier(inputs)
        return squash.unflatten(_joined(parts)), network_state


@gin.configurable(allowlist=["count"])
class RandomFeatures(network.Network):
    """Features that are never trained, and so keep new states apart from known ones.

    Those of a vector are Fourier features. Those of an image are linear as far as its pixels go, so
    that noise in some pixels takes up as many directions, and the others tell what is new.

    Args:
        input_tensor_spec: The observation spec, with discrete values already one-hot.
        images: For each leaf that is an image, a function that puts its channels last. A large
            image is averaged over squares.
        count: Their number. The default is 384 with an image, and otherwise 128 and one more for
            each of up to 1,408 inputs, which tells that many one-hot states apart.
    """

    def __init__(
        self,
        input_tensor_spec: types.NestedTensorSpec,
        images: Sequence[Callable[[tf.Tensor], tf.Tensor] | None],
        count: int | None = None,
    ) -> None:
        super().__init__(input_tensor_spec, name="RandomFeatures")
        self._images = tuple(images)
        zeros = [tf.zeros([1, *spec.shape]) for spec in tf.nest.flatten(input_tensor_spec)]
        inputs = self._inputs(zeros).shape[1]
        if count is None:
            for_vectors = _LEAST_RANDOM_FEATURES + min(inputs, _MOST_FOR_A_TABLE)
            count = _FOR_IMAGES if any(images) else for_vectors
        count = checks.integer("RandomFeatures.count", count, 1, limits.LAYER_UNITS)
        floors = np.where(np.arange(count) < inputs, -np.inf, 0).astype(np.float32)
        activation = (lambda x: tf.maximum(x, floors)) if any(images) else None
        self._scaling = _RangeScaling()
        self._random = _random_layer(inputs, count, randomness.resolve_seed(None), activation)

    def _inputs(self, leaves: list[tf.Tensor]) -> tf.Tensor:
        pairs = zip(self._images, leaves, strict=True)
        return as_rows([_pooled(f(tf.cast(x, tf.float32))) if f else x for f, x in pairs])

    def call(
        self, observation: types.NestedTensor, training: bool = False, **kwargs: Any
    ) -> tuple[tf.Tensor, tuple[()]]:
        """Returns the features of a batch, and the empty state."""
        inputs = self._inputs(tf.nest.flatten(observation))
        return self._random(self._scaling(inputs, training=training)), ()


class Beside(network.Network):
    """Joins the features of a `learned` and a `fixed` network, with equal weight."""

    def __init__(
        self,
        input_tensor_spec: types.NestedTensorSpec,
        make_learned: Callable[[], network.Network],
        make_fixed: Callable[[], network.Network],
        name: str = "Beside",
    ) -> None:
        learned = make_learned()
        super().__init__(input_tensor_spec, learned.state_spec, name=name)
        self.learned, self.fixed = learned, make_fixed()

    def call(
        self, observation: types.NestedTensor, training: bool = False, **kwargs: Any
    ) -> tuple[tf.Tensor, tuple[()]]:
        """Returns features of length 1 for a batch, and the empty state."""
        parts = [each(observation, training=training)[0] for each in (self.learned, self.fixed)]
        return _joined([as_rows(part) for part in parts]), ()


def _random_layer(
    inputs: int, count: int, seed: int, activation: Callable[[tf.Tensor], tf.Tensor] | None = None
) -> tf.keras.layers.Layer:
    """Returns Fourier features, or with an `activation`, a projection followed by that."""
    random = np.random.default_rng(seed)
    scales = np.exp(random.uniform(math.log(_SHORTEST_SCALE), math.log(_LONGEST_SCALE), count))
    kernel = random.normal(size=(inputs, count)) / (1 if activation else scales)
    phases = random.uniform(0, 2 * np.pi, count) * (not activation)
    return tf.keras.layers.Dense(
        count,
        activation=activation or tf.cos,
        kernel_initializer=tf.constant_initializer(kernel),
        bias_initializer=tf.constant_initializer(phases),
        trainable=False,
    )


def _pooled(images: tf.Tensor) -> tf.Tensor:
    side = math.ceil(math.sqrt(math.prod(images.shape[1:]) / _MOST_PIXELS))
    return tf.nn.avg_pool2d(images, side, side, "SAME") if side > 1 else images


def _joined(parts: Sequence[tf.Tensor]) -> tf.Tensor:
    return tf.concat([tf.math.l2_normalize(part, 1, 1e-6) for part in parts], 1) * 0.5**0.5
