"""Makes the part of a network that turns any observation into a vector of features."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from tf_agents.networks import network
from tf_agents.typing import types

from per_tfagents._util import checks
from per_tfagents.agents.bdqn import networks
from per_tfagents.agents.bdqn.fourier import Beside, MlpFourierFeatures, RandomFeatures
from per_tfagents.agents.bdqn.networks import MinAtarFeatures, MlpFeatures, NatureDqnFeatures
from per_tfagents.agents.factories.networks import Chain, Features
from per_tfagents.agents.factories.normalizer import Normalizer
from per_tfagents.agents.factories.options import Shared
from per_tfagents.environments import spaces

_FOR_IMAGES = (MinAtarFeatures, NatureDqnFeatures)
_LEAST_IMAGE_SIDE = 5
_LEAST_NATURE_SIDE = 36
_MOST_LEADING_CHANNELS = 4

_normalizing: contextvars.ContextVar[bool | None] = contextvars.ContextVar(
    "normalizing", default=False
)


@contextlib.contextmanager
def normalizing(choice: bool | None) -> Iterator[None]:
    """Gives the factories a run's `normalize_observations`, also if a user's own calls them.

    Outside a run nothing would update the statistics, so there the default is False.
    """
    token = _normalizing.set(choice)
    try:
        yield
    finally:
        _normalizing.reset(token)


def image_shape(spec: types.TensorSpec) -> tuple[int, ...] | None:
    """Returns the height, width and channels of an image, or None for anything else."""
    shape = tuple(spec.shape)
    if len(shape) == 2 and spec.dtype == tf.uint8:
        shape = (*shape, 1)
    elif _has_channels_first(spec):
        shape = (*shape[1:], shape[0])
    is_image = len(shape) == 3 and min(shape[:2]) >= _LEAST_IMAGE_SIDE
    return shape if is_image and not spaces.is_categorical(spec) else None


def is_large_image(spec: types.TensorSpec) -> bool:
    """Returns whether `spec` is that of an image that gets `NatureDqnFeatures`."""
    return min((image_shape(spec) or (0,))[:2]) >= _LEAST_NATURE_SIDE


def _has_channels_first(spec: types.TensorSpec) -> bool:
    return spec.shape.rank == 3 and spec.shape[0] <= _MOST_LEADING_CHANNELS < spec.shape[2]


def channels_last(spec: types.TensorSpec, images: tf.Tensor) -> tf.Tensor:
    """Returns a batch of images as `[B, height, width, channels]`."""
    images = tf.transpose(images, [0, 2, 3, 1]) if _has_channels_first(spec) else images
    return tf.reshape(images, [-1, *(image_shape(spec) or ())])


def _is_one_of(features: Features | None, classes: tuple[type, ...]) -> bool:
    while isinstance(features, functools.partial):
        features = features.func
    return isinstance(features, type) and issubclass(features, classes)


def _with_layer_norm(features: Features, is_wanted: bool) -> Features:
    """Switches the normalization on in a network of ours. A user's own stays as it is."""
    if is_wanted and _is_one_of(features, (MlpFeatures, *_FOR_IMAGES)):
        ours: Callable[..., network.Network] = features
        return functools.partial(ours, layer_norm=True)
    return features


class _ImageFeatures(network.Network):
    """Puts the channels last, and applies `features`, or else a network that suits the size."""

    def __init__(
        self,
        input_tensor_spec: types.TensorSpec,
        features: Features | None,
        is_normalized: bool,
        layer_norm: bool,
    ) -> None:
        super().__init__(tf.TensorSpec(input_tensor_spec.shape), name="ImageFeatures")
        shape = image_shape(input_tensor_spec) or ()
        self._arrange = functools.partial(channels_last, input_tensor_spec)
        self._scale = 1.0
        if features is None:
            features = NatureDqnFeatures if is_large_image(input_tensor_spec) else MinAtarFeatures
            brightest = 1.0 if is_normalized else _brightest(input_tensor_spec)
            self._scale = _expected_brightest(features) / brightest
        self._network = _with_layer_norm(features, layer_norm)(tf.TensorSpec(shape))

    def call(self, images: tf.Tensor, **kwargs: Any) -> tuple[tf.Tensor, tuple[()]]:
        """Returns the features of a batch of images."""
        return self._network(self._arrange(images * self._scale))[0], ()


def _expected_brightest(features: Features | None) -> float:
    return 255.0 if _is_one_of(features, (NatureDqnFeatures,)) else 1.0


def _brightest(spec: types.TensorSpec) -> float:
    largest = float(np.max(getattr(spec, "maximum", 255 if spec.dtype == tf.uint8 else 1)))
    return largest if 1 <= largest <= 2**16 else 1.0


class Encoder(network.Network):
    """Prepares each leaf of an observation for a network.

    Args:
        input_tensor_spec: The observation's spec, without any mask.
        one_hot: Whether discrete leaves become one-hot vectors.
        image_network: Makes the network for an image leaf. With None, images stay as they are.
        normalizer: Scales the leaves that it is for, or is None.
        brightest: What a normalized image is multiplied by.
        flatten: Whether all leaves are joined into one vector. Otherwise the nest stays.
        name: The network's name.
    """

    def __init__(
        self,
        input_tensor_spec: types.NestedTensorSpec,
        one_hot: bool = True,
        image_network: Features | None = None,
        normalizer: Normalizer | None = None,
        brightest: float = 1.0,
        flatten: bool = False,
        name: str = "Encoder",
    ) -> None:
        super().__init__(input_tensor_spec, name=name)
        self._one_hot = one_hot
        self._normalizer = normalizer
        self._brightest = brightest
        self._joins = flatten
        self._image_networks = {
            str(index): image_network(spec)
            for index, spec in enumerate(tf.nest.flatten(input_tensor_spec))
            if image_network and image_shape(spec)
        }

    def _encode(self, index: int, spec: types.TensorSpec, values: tf.Tensor) -> tf.Tensor:
        if self._one_hot and spaces.is_categorical(spec):
            least = int(spec.minimum)
            entries = tf.reshape(tf.cast(values, tf.int64) - least, [-1, np.size(spec.maximum)])
            sizes = [int(greatest) - least + 1 for greatest in np.ravel(spec.maximum)]
            return tf.concat([tf.one_hot(entries[:, i], n) for i, n in enumerate(sizes)], 1)
        if self._normalizer is not None:
            values = self._normalizer.normalize(index, values)
        if self._brightest != 1 and image_shape(spec):
            values = tf.cast(values, tf.float32) * self._brightest
        if str(index) in self._image_networks:
            return self._image_networks[str(index)](tf.cast(values, tf.float32))[0]
        return values

    def call(self, observation: types.NestedTensor, **kwargs: Any) -> tuple[Any, tuple[()]]:
        """Returns the encoded observation, with its outer axes, and the empty state."""
        spec = self.input_tensor_spec
        squash, batch = networks.with_one_batch_axis(observation, spec)
        leaves = zip(tf.nest.flatten(spec), tf.nest.flatten(batch), strict=True)
        parts = [self._encode(index, *leaf) for index, leaf in enumerate(leaves)]
        if not self._joins:
            return tf.nest.pack_sequence_as(spec, [squash.unflatten(part) for part in parts]), ()
        return squash.unflatten(networks.as_rows(parts)), ()


class Observations:
    """Decides once how an agent's networks read their observations.

    Args:
        shared: The factory's arguments.
        splitter: Separates the networks' input from the action mask, or is None.
        is_fixed: Whether the features must not change between a BDQN's refits, as they would under
            a running normalizer. `MlpFourierFeatures`, which scales itself, then takes its place.
        layer_norm: Whether our own networks normalize their dense layers.

    Attributes:
        input_spec: The spec of the networks' input.
    """

    def __init__(
        self,
        shared: Shared,
        splitter: types.Splitter | None = None,
        is_fixed: bool = False,
        layer_norm: bool = False,
    ) -> None:
        spec, features = shared.time_step_spec.observation, shared.features
        encode, normalize = shared.encode_observations, shared.normalize_observations
        rescale = checks.boolean("rescale", shared.rescale)
        if not (features is None or callable(features)) or isinstance(features, network.Network):
            raise ValueError(
                f"features must name a network without calling it, like @MlpFeatures, got "
                f"{features!r}."
            )
        self.input_spec = splitter(spec)[0] if splitter else spec
        leaves = tf.nest.flatten(self.input_spec)
        has_images = any(map(image_shape, leaves))
        needs_scaling = features is None or _is_one_of(features, (MlpFeatures, *_FOR_IMAGES))
        if encode is None:  # A network of the user's own may embed discrete values itself.
            encode = needs_scaling or _is_one_of(features, (MlpFourierFeatures,))
        encode = checks.boolean("encode_observations", encode)
        normalize = _normalizing.get() if normalize is None else normalize
        if is_fixed and normalize:
            raise ValueError(
                "With a number as value_scale, the features must not change between refits, as "
                "they would under normalize_observations. Set value_scale='auto'."
            )
        if is_fixed and rescale and features is None and not has_images:
            features = MlpFourierFeatures
        if normalize is None:
            normalize = needs_scaling and not is_fixed
        self._normalizer = None
        if checks.boolean("normalize_observations", normalize):
            self._normalizer = _normalizer(spec, splitter, leaves, rescale)
        scales_images = self._normalizer is not None and rescale
        self._one_hot = encode and any(map(spaces.is_categorical, leaves))
        self._brightest = _expected_brightest(features) if scales_images else 1.0
        self._features, self._layer_norm = features, checks.boolean("layer_norm", layer_norm)
        self._image_network: Features | None = None
        # Each image of a nest goes through the network for images, before the rest joins it.
        is_nest = tf.nest.is_nested(self.input_spec)
        if (
            encode
            and has_images
            and (features is None or (is_nest and _is_one_of(features, _FOR_IMAGES)))
        ):
            self._features = None
            self._image_network = functools.partial(
                _ImageFeatures,
                features=features,
                is_normalized=scales_images,
                layer_norm=layer_norm,
            )

    def _is_encoded(self) -> bool:
        return bool(self._one_hot or self._image_network or self._normalizer is not None)

    def _encoder(self, spec: types.NestedTensorSpec, flatten: bool) -> Encoder:
        return Encoder(
            spec, self._one_hot, self._image_network, self._normalizer, self._brightest, flatten
        )

    def feature_network(self, spec: types.NestedTensorSpec | None = None) -> network.Network:
        """Returns a new network from the input to features, which are `MlpFeatures` by default."""
        features = _with_layer_norm(self._features or MlpFeatures, self._layer_norm)
        if not self._is_encoded():
            return features(self.input_spec)
        return Chain(self.input_spec, functools.partial(self._encoder, flatten=False), features)

    def torso(self) -> network.Network:
        """Does what `feature_network` does, but adds no layers to the network of a lone image."""
        if self._image_network and not tf.nest.is_nested(self.input_spec):
            return self._encoder(self.input_spec, flatten=True)
        return self.feature_network()

    def torso_beside_random_features(self) -> network.Network:
        """Returns a BDQN's features. `MlpFourierFeatures` has random ones already."""
        if _is_one_of(self._features, (MlpFourierFeatures,)):
            return self.torso()
        leaves = tf.nest.flatten(self.input_spec)
        images = [image_shape(x) and functools.partial(channels_last, x) for x in leaves]
        random = functools.partial(RandomFeatures, images=images)
        return Beside(self.input_spec, self.torso, lambda: Chain(self.input_spec, Encoder, random))

    def before(self, head: Features, *, with_action: types.NestedTensorSpec = None) -> Any:
        """Returns a new network that feeds one vector to `head`, which has layers of its own.

        Args:
            head: Makes a stock network from the spec of that vector.
            with_action: For a critic, the spec of the action that comes with the observation.
        """
        spec = self.input_spec if with_action is None else (self.input_spec, with_action)
        if self._features is not None:
            return Chain(spec, self.feature_network, head, with_action is not None)
        if self._is_encoded() or tf.nest.is_nested(self.input_spec):
            encoder = functools.partial(self._encoder, flatten=True)
            return Chain(spec, encoder, head, with_action is not None)
        return head(spec)


def _normalizer(
    spec: types.NestedTensorSpec,
    splitter: types.Splitter | None,
    leaves: list[types.TensorSpec],
    rescale: bool,
) -> Normalizer | None:
    """Returns a normalizer for the leaves that have units, unlike flags and categories."""
    numbers: list[int] = []
    images: dict[int, int | None] = {}
    for index, leaf in enumerate(leaves):
        is_flag = leaf.dtype.is_bool or (
            leaf.dtype.is_integer and np.max(getattr(leaf, "maximum", 2)) == 1
        )
        if is_flag or spaces.is_categorical(leaf):
            continue
        if not image_shape(leaf):
            numbers.append(index)
        elif rescale:
            images[index] = None if leaf.shape.rank == 2 else 0 if _has_channels_first(leaf) else 2
    return Normalizer(spec, splitter, numbers, images, rescale) if numbers or images else None
