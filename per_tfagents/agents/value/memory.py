"""The LSTM of a recurrent `ValueAgent`."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

_LONGEST_FIRST_MEMORY = 64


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
