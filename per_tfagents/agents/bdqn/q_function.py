"""The action values Q(s, a) = w_a . phi(s), from a feature network and Gaussian weights."""

import tensorflow as tf
from tf_agents.networks import network
from tf_agents.typing import types
from tf_agents.utils import common

from per_tfagents.agents.bdqn import evidence


def best_action(scores: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    """Returns the allowed action with the highest score, int32 [B]. Both arguments are [B, A]."""
    if mask is not None:
        # NaN and -inf scores are lifted, so that every allowed action beats every masked one.
        scores = tf.where(scores > scores.dtype.min, scores, scores.dtype.min)
        scores = tf.where(mask, scores, float("-inf"))
    return tf.argmax(scores, axis=-1, output_type=tf.int32)


def select(values: tf.Tensor, actions: tf.Tensor) -> tf.Tensor:
    """Returns each row's value for its action: [B, A] and [B] to [B]."""
    chosen = tf.one_hot(tf.cast(actions, tf.int32), values.shape[-1], True, False)
    return tf.reduce_sum(tf.where(chosen, values, 0.0), axis=-1)


def whiten(features: tf.Tensor, whitening: tf.Tensor) -> tf.Tensor:
    """Returns W_a phi, [B, A, D], from features [B, D] and `evidence.whitening` [A, D, D].

    Its squared length is Q's posterior variance, and its product with standard normal noise is the
    deviation of Q under one draw of the weights.
    """
    num_actions, size, _ = whitening.shape
    flat = tf.matmul(features, tf.reshape(whitening, [-1, size]), transpose_b=True)
    return tf.reshape(flat, [-1, num_actions, size])


def variance(features: tf.Tensor, whitening: tf.Tensor) -> tf.Tensor:
    """Returns the posterior variance of every action's value, [B, A]."""
    return tf.reduce_sum(tf.square(whiten(features, whitening)), axis=-1)


class QFunction(tf.Module):
    """A feature network and a float32 copy of the posterior: all that acting and training read.

    The copy holds `evidence.whitening` instead of the precision's factor. That turns each query
    into one matrix product; XLA would invert the factor's blocks anew in every triangular solve.

    Attributes:
        scale: The unit of its values, in scaled rewards.
    """

    scale = 1.0

    def __init__(
        self,
        feature_network: network.Network,
        splitter: types.Splitter | None,
        use_bias: bool,
        initial_mean: tf.Tensor,
        prior_variance: float,
        trainable: bool = False,
    ) -> None:
        super().__init__(name="q_function")
        self.network = feature_network
        self.splitter = splitter
        self._use_bias = use_bias
        self.num_actions, self.num_weights = initial_mean.shape
        prior = tf.eye(self.num_weights, batch_shape=[self.num_actions]) * prior_variance**0.5
        self.mean = tf.Variable(initial_mean, trainable=trainable, name="posterior_mean")
        self.whitening = tf.Variable(prior, trainable=False, name="posterior_whitening")

    def encode(
        self,
        observation: types.NestedTensor,
        step_type: tf.Tensor | None = None,
        training: bool = False,
    ) -> tuple[tf.Tensor, tf.Tensor | None]:
        """Returns the features [B, D] of a batch and, with a splitter, its bool mask [B, A]."""
        mask = None
        if self.splitter is not None:
            observation, mask = self.splitter(observation)
            mask = tf.cast(mask, tf.bool)
        features, _ = self.network(observation, step_type=step_type, training=training)
        return self.finish_features(tf.cast(features, tf.float32)), mask

    def finish_features(self, features: tf.Tensor) -> tf.Tensor:
        """Appends the bias to the network's output, if there is one."""
        return evidence.with_bias(features) if self._use_bias else features

    def values(self, features: tf.Tensor) -> tf.Tensor:
        """Returns the posterior mean of every action's value, [B, A]."""
        return tf.matmul(features, self.mean, transpose_b=True)

    def exploring_values(self, features: tf.Tensor) -> tf.Tensor:
        """Returns the values that an exploration rule starts from. Here they are the same."""
        return self.values(features)

    def bounded(self, values: tf.Tensor) -> tf.Tensor:
        """Returns the values that a target may bootstrap from. Here all may be."""
        return values

    def update_towards(
        self, source: "QFunction", tau: float = 1.0, uncertainty: bool = True
    ) -> None:
        """Moves the share `tau` of the way to `source`, the features and the heads together."""
        common.soft_variables_update(
            source.network.variables, self.network.variables, tau, tau_non_trainable=1.0
        )
        common.soft_variables_update([source.mean], [self.mean], tau)
        if uncertainty:
            common.soft_variables_update([source.whitening], [self.whitening], tau)
