"""The action values that a refit leaves behind, which both policies and the targets read."""

from __future__ import annotations

import tensorflow as tf
from tf_agents.networks import network
from tf_agents.typing import types

from per_tfagents.agents.bdqn import q_function
from per_tfagents.agents.bdqn.scaled import backups

_BIAS_SHARE = 0.1  # Of the prior variance.


class UnitQFunction(q_function.QFunction):
    """A Q-function whose features have length 1, so that the prior is a statement about values."""

    def finish_features(self, features: tf.Tensor) -> tf.Tensor:
        """Scales the network's output to length 1, with the bias if there is one."""
        features = tf.math.l2_normalize(features, -1, 1e-30)
        if not self._use_bias:
            return features
        bias = (_BIAS_SHARE / (1 - _BIAS_SHARE)) ** 0.5
        return tf.math.l2_normalize(tf.pad(features, [[0, 0], [0, 1]], constant_values=bias), -1)


class FittedQFunction(UnitQFunction):
    """The features as they were at the last refit, with the heads that were fitted to them.

    Where the noise is small, the slightest change of the features would make a known state look
    new. So nothing here changes between refits.
    """

    def __init__(
        self,
        feature_network: network.Network,
        splitter: types.Splitter | None,
        use_bias: bool,
        shape: tuple[int, int],
        prior_variance: float,
        value_scale: float,
    ) -> None:
        super().__init__(feature_network, splitter, use_bias, tf.zeros(shape), prior_variance)
        self.scale = value_scale
        self.optimistic_mean = tf.Variable(tf.zeros(shape), trainable=False, name="optimistic_mean")
        widest = [-backups.LARGEST_VALUE, backups.LARGEST_VALUE]
        self.bounds = tf.Variable(widest, trainable=False, name="value_bounds")

    def exploring_values(self, features: tf.Tensor) -> tf.Tensor:
        """Returns the values that include the bonuses of all later states, [B, A]."""
        return tf.matmul(features, self.optimistic_mean, transpose_b=True)

    def bounded(self, values: tf.Tensor) -> tf.Tensor:
        """Clips values to those that were possible at the last refit."""
        return tf.clip_by_value(values, self.bounds[0], self.bounds[1])
