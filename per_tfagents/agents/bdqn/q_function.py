"""The action values Q(s, a) = w_a . phi(s), from a feature network and Gaussian weights."""

import tensorflow as tf
from tf_agents.networks import network
from tf_agents.typing import types
from tf_agents.utils import common

from per_tfagents.agents.bdqn.settings import Settings

LARGEST_VALUE = 4.0  # In units of the value scale.
BIAS = 0.1**0.5  # The last of the features of length 1, with a tenth of the prior variance.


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


class QFunction(tf.Module):
    """A feature network and a float32 copy of the posterior: all that acting and training read.

    The copy holds the inverse of the precision's factor, as `whitening`. That turns each query into
    one matrix product; XLA would invert the factor's blocks anew in every triangular solve.

    Attributes:
        scale: The unit of its values, in scaled rewards.
        noise_std: The unit of `InformationDirected`'s `rho`.
        reward_rate: With "auto", the positive rewards in a horizon that end no episode, up to 1.
        added_variance: What exploration rules and the statistics see beside the posterior's
            variance. Both policies hold it, so that either can be exported with the statistics.
    """

    scale: types.Float = 1.0
    noise_std: types.Float = 1.0
    reward_rate: tf.Variable | None = None
    added_variance: float | tf.Variable = 0.0

    def __init__(
        self,
        feature_network: network.Network,
        settings: Settings,
        initial_mean: tf.Tensor,
        has_covariance: bool = True,
        trainable: bool = False,
    ) -> None:
        super().__init__(name="q_function")
        self.network = feature_network
        self.splitter, self._use_bias = settings.splitter, settings.use_bias
        self.num_actions, self.num_weights = initial_mean.shape
        self.mean = tf.Variable(initial_mean, trainable=trainable, name="posterior_mean")
        if has_covariance:
            identity = tf.eye(self.num_weights, batch_shape=[self.num_actions])
            prior = identity * settings.prior_variance**0.5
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
        return tf.pad(features, [[0, 0], [0, 1]], constant_values=1) if self._use_bias else features

    def values(self, features: tf.Tensor) -> tf.Tensor:
        """Returns the posterior mean of every action's value, [B, A]."""
        return tf.matmul(features, self.mean, transpose_b=True)

    def whiten(self, features: tf.Tensor) -> tf.Tensor:
        """Returns W_a phi, [B, A, D].

        Its squared length is Q's posterior variance, and its product with standard normal noise is
        the deviation of Q under one draw of the weights.
        """
        stacked = tf.reshape(self.whitening, [-1, self.num_weights])
        # For a few rows, the product the other way round takes three times as long.
        flat = tf.transpose(tf.matmul(stacked, features, transpose_b=True))
        return tf.reshape(flat, [-1, self.num_actions, self.num_weights])

    def std(self, features: tf.Tensor) -> tf.Tensor:
        """Returns the posterior standard deviation of every action's value, [B, A]."""
        return tf.sqrt(tf.reduce_sum(tf.square(self.whiten(features)), axis=-1))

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


class UnitQFunction(QFunction):
    """A Q-function whose features have length 1, so that the prior is a statement about values."""

    def finish_features(self, features: tf.Tensor) -> tf.Tensor:
        """Scales the network's output to length 1, with the bias if there is one."""
        features = tf.math.l2_normalize(features, -1, 1e-30)
        if not self._use_bias:
            return features
        bias = BIAS / (1 - BIAS**2) ** 0.5
        return tf.math.l2_normalize(tf.pad(features, [[0, 0], [0, 1]], constant_values=bias), -1)


class FittedQFunction(UnitQFunction):
    """The features as they were at the last refit, with the heads that were fitted to them.

    Where the noise is small, the slightest change of the features would make a known state look
    new. So nothing here changes between refits.
    """

    def __init__(self, settings: Settings) -> None:
        zeros = tf.zeros(settings.shape)
        super().__init__(settings.target_features, settings, zeros)
        self.scale = settings.value_scale or 1.0
        self.optimistic_mean = tf.Variable(zeros, trainable=False, name="optimistic_mean")
        widest = [-LARGEST_VALUE, LARGEST_VALUE]
        self.bounds = tf.Variable(widest, trainable=False, name="value_bounds")

    def exploring_values(self, features: tf.Tensor) -> tf.Tensor:
        """Returns the values that include the bonuses of all later states, [B, A]."""
        return tf.matmul(features, self.optimistic_mean, transpose_b=True)

    def bounded(self, values: tf.Tensor) -> tf.Tensor:
        """Clips values to those that were possible at the last refit."""
        return tf.clip_by_value(values, self.bounds[0], self.bounds[1])
