"""Networks that map observations to features [B, D]."""

from collections.abc import Callable, Sequence

import gin
import numpy as np
import tensorflow as tf
from tf_agents.networks import network
from tf_agents.networks import utils as network_utils
from tf_agents.typing import types
from tf_agents.utils import nest_utils

from per_tfagents._compat import graphs
from per_tfagents._util import checks
from per_tfagents.agents.bdqn import randomness


def with_one_batch_axis(
    values: types.NestedTensor, spec: types.NestedTensorSpec
) -> tuple[network_utils.BatchSquash, types.NestedTensor]:
    """Returns what restores the outer axes of a nest, and the nest with one such axis."""
    values = tf.nest.map_structure(tf.convert_to_tensor, values)
    squash = network_utils.BatchSquash(nest_utils.get_outer_rank(values, spec))
    return squash, tf.nest.map_structure(squash.flatten, values)


def as_rows(nest: types.NestedTensor) -> tf.Tensor:
    """Joins the leaves of a batch into float32 `[B, N]`."""
    leaves = [tf.cast(leaf, tf.float32) for leaf in tf.nest.flatten(nest)]
    return tf.concat([tf.reshape(x, [-1, x.shape[1:].num_elements()]) for x in leaves], 1)


def layer_norm(rows: tf.Tensor) -> tf.Tensor:
    """Gives each row a mean of 0 and a variance of 1 (Ba et al. 2016), with no learned gain."""
    centred = rows - tf.reduce_mean(rows, -1, keepdims=True)
    return centred * tf.math.rsqrt(tf.reduce_mean(centred * centred, -1, keepdims=True) + 1e-6)


def dueling(values: tf.Tensor, advantages: tf.Tensor, action_axis: int) -> tf.Tensor:
    """Returns Q(s, a) = V(s) + A(s, a) - mean_b A(s, b) (Wang et al. 2016)."""
    return values + advantages - tf.reduce_mean(advantages, action_axis, keepdims=True)


class _NormalizedDense(tf.keras.layers.Dense):
    """A `Dense` layer that is normalized before its activation.

    Its bias starts as the weights of one more input would. At 0, the normalization would hide how
    large the input is, and a larger one would drown a one-hot input.
    """

    def build(self, input_shape: tf.TensorShape) -> None:
        """Makes the weights."""
        first = self.kernel_initializer([input_shape[-1] + 1, self.units])[-1]
        self.bias_initializer = tf.keras.initializers.Constant(first)
        super().build(input_shape)

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        """Maps `[B, inputs]` to `[B, units]`."""
        return self.activation(layer_norm(tf.matmul(inputs, self.kernel) + self.bias))


class PatchConv2D(tf.keras.layers.Conv2D):
    """A `Conv2D` for small kernels, with stride 1 and no padding.

    Under XLA on a CPU it multiplies the image's patches by the kernel. That gives the same values,
    and is faster than XLA's own convolution, above all inside a loop.
    """

    def convolution_op(self, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        """Maps `[B, height, width, channels]` images to their feature maps."""
        if not (graphs.in_xla() and "CPU" in self.kernel.device):
            return super().convolution_op(inputs, kernel)
        rows, columns, channels, filters = kernel.shape
        height, width = inputs.shape[1] - rows + 1, inputs.shape[2] - columns + 1
        shifted = [
            inputs[:, row : row + height, column : column + width]
            for row in range(rows)
            for column in range(columns)
        ]
        patches = tf.reshape(tf.concat(shifted, -1), [-1, rows * columns * channels])
        products = tf.matmul(patches, tf.reshape(kernel, [-1, filters]))
        return tf.reshape(products, [-1, height, width, filters])


class _Features(network.Network):
    """Casts to float32 and scales, then applies convolutions and dense layers."""

    def __init__(
        self,
        input_tensor_spec: types.NestedTensorSpec,
        conv_layer_params: Sequence[tuple[int, int, int]],
        fc_layer_params: Sequence[int],
        activation_fn: Callable[[tf.Tensor], tf.Tensor] | str,
        input_scale: float,
        seed: int | None,
        name: str,
        is_normalized: bool,
    ) -> None:
        super().__init__(input_tensor_spec=input_tensor_spec, state_spec=(), name=name)
        if conv_layer_params:
            _check_image(self.input_tensor_spec, conv_layer_params, name)
        self._input_scale = input_scale
        # Keras takes an unseeded initializer's seed from Python, not from `tf.random.set_seed`.
        first_seed = randomness.resolve_seed(seed)

        def options(index: int) -> dict[str, object]:
            initializer = tf.keras.initializers.HeNormal(first_seed * 100 + index)
            return {"activation": activation_fn, "kernel_initializer": initializer}

        are_small = all(size <= 3 and stride == 1 for _, size, stride in conv_layer_params)
        layer = PatchConv2D if are_small else tf.keras.layers.Conv2D
        self._convolutions = [
            layer(*params, **options(index)) for index, params in enumerate(conv_layer_params)
        ]
        is_normalized = checks.boolean("layer_norm", is_normalized)
        dense = _NormalizedDense if is_normalized else tf.keras.layers.Dense
        sizes = enumerate(checks.layer_sizes(fc_layer_params), len(conv_layer_params))
        self._dense_layers = [dense(units, **options(index)) for index, units in sizes]

    def call(
        self,
        observation: types.NestedTensor,
        step_type: tf.Tensor | None = None,
        network_state: types.NestedTensor = (),
        training: bool = False,
    ) -> tuple[tf.Tensor, types.NestedTensor]:
        """Returns the features, with the observation's outer axes, and the empty state."""
        squash, batch = with_one_batch_axis(observation, self.input_tensor_spec)
        parts = [tf.cast(leaf, tf.float32) * self._input_scale for leaf in tf.nest.flatten(batch)]
        for layer in self._convolutions:
            parts = [layer(part) for part in parts]
        features = as_rows(parts)
        for layer in self._dense_layers:
            features = layer(features)
        return squash.unflatten(features), network_state


@gin.configurable
class MlpFeatures(_Features):
    """Dense layers on the flattened observation, which may be a nest and have any dtypes.

    Args:
        input_tensor_spec: The observation spec.
        fc_layer_params: The layers' sizes. The last is the number of features.
        activation_fn: Follows every layer, the last one too.
        seed: Seeds the initial weights. None follows `tf.random.set_seed`.
        name: The network's name.
        layer_norm: Whether each dense layer is normalized before its activation.
    """

    def __init__(
        self,
        input_tensor_spec: types.NestedTensorSpec,
        fc_layer_params: Sequence[int] = (128, 128),
        activation_fn: Callable[[tf.Tensor], tf.Tensor] | str = "relu",
        seed: int | None = None,
        name: str = "MlpFeatures",
        layer_norm: bool = False,
    ) -> None:
        layers = (), fc_layer_params, activation_fn
        super().__init__(input_tensor_spec, *layers, 1.0, seed, name, layer_norm)


@gin.configurable
class MinAtarFeatures(_Features):
    """MinAtar's network for [10, 10, C] grids: 16 3x3 filters, then 128 features.

    Args:
        input_tensor_spec: The spec of one image, [height, width, channels].
        seed: Seeds the initial weights. None follows `tf.random.set_seed`.
        name: The network's name.
        fc_layer_params: The sizes of the dense layers after the convolutions.
        layer_norm: Whether each of those is normalized before its activation.

    Raises:
        ValueError: If the spec is not one image, or the image is too small for the convolutions.
    """

    def __init__(
        self,
        input_tensor_spec: types.TensorSpec,
        seed: int | None = None,
        name: str = "MinAtarFeatures",
        fc_layer_params: Sequence[int] = (128,),
        layer_norm: bool = False,
    ) -> None:
        layers = [(16, 3, 1)], fc_layer_params, "relu"
        super().__init__(input_tensor_spec, *layers, 1.0, seed, name, layer_norm)


@gin.configurable
class NatureDqnFeatures(_Features):
    """The Nature DQN network for [84, 84, 4] frames in 0-255: three convolutions, 512 features.

    Args:
        input_tensor_spec: The spec of one image, [height, width, channels].
        seed: Seeds the initial weights. None follows `tf.random.set_seed`.
        name: The network's name.
        fc_layer_params: The sizes of the dense layers after the convolutions.
        layer_norm: Whether each of those is normalized before its activation.
        conv_layer_params: Each convolution's filters, kernel size and stride.

    Raises:
        ValueError: If the spec is not one image, or the image is too small for the convolutions.
    """

    def __init__(
        self,
        input_tensor_spec: types.TensorSpec,
        seed: int | None = None,
        name: str = "NatureDqnFeatures",
        fc_layer_params: Sequence[int] = (512,),
        layer_norm: bool = False,
        conv_layer_params: Sequence[tuple[int, int, int]] = ((32, 8, 4), (64, 4, 2), (64, 3, 1)),
    ) -> None:
        if np.ndim(conv_layer_params) != 2 or np.shape(conv_layer_params)[1] != 3:
            raise ValueError("conv_layer_params must hold triples, like ((32, 8, 4),).")
        layers = conv_layer_params, fc_layer_params, "relu"
        super().__init__(input_tensor_spec, *layers, 1 / 255, seed, name, layer_norm)


def _check_image(
    spec: types.NestedTensorSpec, conv_layer_params: Sequence[tuple[int, int, int]], name: str
) -> None:
    smallest = 1
    for _, kernel_size, stride in reversed(conv_layer_params):
        smallest = (smallest - 1) * stride + kernel_size
    if tf.nest.is_nested(spec) or spec.shape.rank != 3 or min(spec.shape[:2]) < smallest:
        raise ValueError(
            f"{name} needs one image shaped [height, width, channels], at least {smallest} high "
            f"and wide, but the observation spec is {spec}."
        )
