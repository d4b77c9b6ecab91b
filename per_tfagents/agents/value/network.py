"""The network of a `ValueAgent`: a torso, any memory, and layers that may be noisy or dueling."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from tf_agents.networks import network
from tf_agents.typing import types

from per_tfagents.agents.bdqn import networks

_FIRST_NOISE = 0.5  # Fortunato et al. 2018.
_LONGEST_FIRST_MEMORY = 64


class Noise(NamedTuple):
    """A stateless seed, int64 `[2]`, and whether each row of a batch gets a draw of its own."""

    seed: tf.Tensor
    for_each_row: bool = False


class Linear(tf.Module):
    """x W + b. If noisy, W and b get factorized Gaussian noise of a learned size.

    That adds (x e_in) S e_out + s e_out, where each e is sign(z) sqrt|z| of a standard normal z.
    """

    def __init__(
        self, inputs: int, units: int, noisy: bool, use_bias: bool, random: np.random.Generator
    ) -> None:
        super().__init__(name="linear")
        bound, shapes = inputs**-0.5, [(inputs, units), *[(units,)] * use_bias]
        self.means = [tf.Variable(np.float32(random.uniform(-bound, bound, x))) for x in shapes]
        self.scales = [tf.Variable(tf.fill(x, _FIRST_NOISE * bound)) for x in shapes if noisy]
        self._key = int(random.integers(2**31))

    def __call__(self, inputs: tf.Tensor, noise: Noise | None) -> tf.Tensor:
        """Maps `[B, inputs]` to `[B, units]`."""
        outputs = _affine(inputs, *self.means)
        if noise is None or not self.scales:
            return outputs
        sizes, rows = list(self.means[0].shape), tf.shape(inputs)[0] if noise.for_each_row else 1
        seed = noise.seed + np.array([self._key, 0])
        normal = tf.random.stateless_normal([rows, sum(sizes)], seed)
        before, after = tf.split(tf.sign(normal) * tf.sqrt(tf.abs(normal)), sizes, 1)
        return outputs + _affine(inputs * before, *self.scales) * after


def _affine(rows: tf.Tensor, kernel: tf.Variable, *bias: tf.Variable) -> tf.Tensor:
    return sum(bias, tf.matmul(rows, kernel))


class Memory(tf.Module):
    """An LSTM, whose state is its output and its cell in one vector.

    Its units start with memories of all lengths up to 64 steps, after Tallec and Ollivier (2018).
    With the usual biases, all would forget a cue before a late reward's gradient had reached it.
    """

    def __init__(self, inputs: int, units: int, random: np.random.Generator) -> None:
        super().__init__(name="memory")
        forget = random.uniform(-1, np.log(_LONGEST_FIRST_MEMORY), units)
        values = [
            *(random.normal(0, size**-0.5, (size, 4 * units)) for size in (inputs, units)),
            np.concatenate([-forget, forget, np.zeros(2 * units)]),
        ]
        self.weights = [tf.Variable(np.float32(value)) for value in values]
        self.state_spec = tf.TensorSpec([2 * units], tf.float32, "memory")

    def step(self, features: tf.Tensor, state: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the `[B, units]` outputs for `[B, inputs]` features, and the next state."""
        state = self._next(state, tf.matmul(features, self.weights[0]) + self.weights[2])
        return tf.split(state, 2, -1)[0], state

    def unroll(
        self, features: tf.Tensor, state: tf.Tensor, is_first: tf.Tensor, is_warming: tf.Tensor
    ) -> tf.Tensor:
        """Returns the `[B, T, units]` outputs for `[B, T, inputs]` features.

        Args:
            features: The inputs.
            state: What the first step starts from.
            is_first: `[B, T]`. Such a step starts from zero.
            is_warming: `[B, T]`. No gradient passes back through such a step.
        """

        def advance(state: tf.Tensor, step: list[tf.Tensor]) -> tf.Tensor:
            gates, first, warming = step
            state = self._next(tf.where(first, 0.0, state), gates)
            return tf.where(warming, tf.stop_gradient(state), state)

        gates = tf.tensordot(features, self.weights[0], 1) + self.weights[2]
        steps = [
            tf.transpose(x, [1, 0, 2]) for x in (gates, is_first[..., None], is_warming[..., None])
        ]
        states = tf.scan(advance, steps, state, parallel_iterations=1)
        return tf.transpose(tf.split(states, 2, -1)[0], [1, 0, 2])

    def _next(self, state: tf.Tensor, gates: tf.Tensor) -> tf.Tensor:
        output, cell = tf.split(state, 2, -1)
        admit, keep, new, show = tf.split(gates + tf.matmul(output, self.weights[1]), 4, -1)
        cell = tf.sigmoid(keep) * cell + tf.sigmoid(admit) * tf.tanh(new)
        return tf.concat([tf.sigmoid(show) * tf.tanh(cell), cell], -1)


class QNetwork(tf.Module):
    """Maps observations to features, and those to outputs. `ValueAgent` describes the arguments.

    Attributes:
        torso: The feature network.
        memory: The LSTM after it, or None.
    """

    def __init__(
        self,
        torso: network.Network,
        input_spec: types.NestedTensorSpec,
        shape: tuple[int, int],
        *,
        fc_layer_params: Sequence[int],
        dueling: bool,
        noisy: bool,
        layer_norm: bool,
        use_bias: bool,
        memory_units: int,
        seed: int,
    ) -> None:
        super().__init__(name="q_network")
        if tf.nest.flatten(torso.state_spec):
            raise ValueError("ValueAgent's torso must have no state. Set recurrent=True instead.")
        self.torso, self._size, self._layer_norm = torso, shape[1], layer_norm
        self._features = torso.create_variables(input_spec).shape.num_elements()
        random = np.random.default_rng(seed)
        self.memory = Memory(self._features, memory_units, random) if memory_units else None
        hidden = self._features + memory_units, *fc_layer_params
        self._streams = [
            [
                Linear(*sizes, noisy, use_bias, random)
                for sizes in itertools.pairwise((*hidden, rows * shape[1]))
            ]
            for rows in (shape[0], *[1] * dueling)
        ]

    def weights(self) -> list[tf.Variable]:
        """Returns all variables, in an order that is the same for equal networks."""
        layers = itertools.chain(*self._streams)
        own = [v for x in layers for v in (*x.means, *x.scales)]
        return [*self.torso.variables, *(self.memory.weights if self.memory else ()), *own]

    def features(self, observations: types.NestedTensor, training: bool = False) -> tf.Tensor:
        """Returns the torso's `[B, D]` features."""
        return tf.reshape(self.torso(observations, training=training)[0], [-1, self._features])

    def joined(self, features: tf.Tensor, remembered: tf.Tensor) -> tf.Tensor:
        """Returns a recurrent network's features: the torso's, and its memory's outputs."""
        return tf.concat([features, networks.layer_norm(remembered)], -1)

    def __call__(self, features: tf.Tensor, noise: Noise | None = None) -> tf.Tensor:
        """Returns the `[B, actions, size]` outputs."""
        advantages, *values = (self._stream(layers, features, noise) for layers in self._streams)
        return networks.dueling(values[0], advantages, 1) if values else advantages

    def _stream(self, layers: Sequence[Linear], rows: tf.Tensor, noise: Noise | None) -> tf.Tensor:
        *hidden, last = layers
        for layer in hidden:
            rows = layer(rows, noise)
            rows = tf.nn.relu(networks.layer_norm(rows) if self._layer_norm else rows)
        return tf.reshape(last(rows, noise), [-1, last.means[0].shape[1] // self._size, self._size])
