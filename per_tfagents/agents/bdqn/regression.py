"""Bayesian linear regression with one head for each action."""

import gin
import tensorflow as tf
from tf_agents.typing import types

from per_tfagents._compat import graphs
from per_tfagents._util import checks, gin_names
from per_tfagents.agents.bdqn import evidence, randomness


@gin.configurable(module=gin_names.BDQN_REGRESSION)
class BayesianLinearRegression(tf.Module):
    """Independent regressions y = w_a . phi + noise, each with the prior w_a ~ N(0, prior I).

    The state is float64 variables: the sufficient statistics, the Cholesky factor of the precision
    and the mean. Every method works eagerly and inside `tf.function`.

    Args:
        num_features: D, the length of a feature vector.
        num_heads: A, the number of regressions.
        prior_variance: The variance of each weight before any evidence.
        noise_variance: The variance of a target around the regression.
        use_bias: Appends a constant 1 to the features, so that a head has D + 1 weights.
        forgetting_factor: The share of all earlier evidence that each `update` keeps. The prior
            is never forgotten.
        seed: Seeds `sample_weights`. None follows `tf.random.set_seed`.
        name: The module's name.
    """

    def __init__(
        self,
        num_features: int,
        num_heads: int,
        prior_variance: float = 1.0,
        noise_variance: float = 1.0,
        *,
        use_bias: bool = False,
        forgetting_factor: float = 1.0,
        seed: int | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self._num_features = checks.integer("num_features", num_features)
        self._num_heads = checks.integer("num_heads", num_heads)
        self._prior_variance = checks.positive("prior_variance", prior_variance)
        self._noise_variance = checks.positive("noise_variance", noise_variance)
        self._forgetting_factor = checks.fraction("forgetting_factor", forgetting_factor)
        self._use_bias = use_bias
        self._seeds = randomness.SeedStream(seed)

        def zeros(name: str, *shape: int) -> tf.Variable:
            initial = tf.zeros([num_heads, *shape], tf.float64)
            return tf.Variable(initial, trainable=False, name=name)

        size = num_features + bool(use_bias)
        self._gram = zeros("gram", size, size)
        self._moment = zeros("moment", size)
        self._factor = zeros("precision_factor", size, size)
        self._mean = zeros("mean", size)
        self.reset()

    @property
    def mean(self) -> tf.Tensor:
        """The posterior mean of the weights, float64 [A, D]. A bias is the last column."""
        return tf.convert_to_tensor(self._mean)

    def reset(self) -> None:
        """Returns to the prior."""
        identity = tf.eye(self._mean.shape[1], batch_shape=[self._num_heads], dtype=tf.float64)
        self._factor.assign(identity * self._prior_variance**-0.5)
        for variable in (self._gram, self._moment, self._mean):
            variable.assign(tf.zeros_like(variable))

    def update(self, features: types.Tensor, heads: types.Tensor, targets: types.Tensor) -> None:
        """Adds rows of evidence: features [B, D], the head [B] of each, and targets [B].

        Raises:
            ValueError: For wrong shapes, unknown heads or non-finite rows; the posterior is then
                unchanged. Inside `tf.function` the last two are an `InvalidArgumentError`, and XLA,
                which cannot raise, skips the update.
        """
        features = self._as_features(features)
        heads, targets = tf.convert_to_tensor(heads), _as_float64(targets)
        for name, tensor in (("heads", heads), ("targets", targets)):
            if not tensor.shape.is_compatible_with(features.shape[:1]):
                raise ValueError(
                    f"{name} must have shape [B] = {features.shape[:1]}, but has {tensor.shape}."
                )
        if not heads.dtype.is_integer:
            raise ValueError(f"heads must be integers, but are {heads.dtype.name}.")
        heads = tf.cast(heads, tf.int64)

        total = self._kept_evidence().plus(
            evidence.gather(features, heads, targets, self._num_heads)
        )
        known = tf.reduce_all((heads >= 0) & (heads < self._num_heads))
        finite = total.is_finite()
        assertions = graphs.require(known, f"heads must be in [0, {self._num_heads - 1}].")
        assertions += graphs.require(finite, "features and targets must be finite: saw NaN or inf.")
        with tf.control_dependencies(assertions):
            tf.cond(
                known & finite,
                lambda: self._assign(total, self._factorize(total.gram)),
                lambda: None,
            )

    def predict(
        self, features: types.Tensor, *, include_noise: bool = False
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns every head's mean and variance at features [B, D], each [B, A].

        The variance is that of w . phi, which vanishes with evidence. `include_noise` adds
        `noise_variance`, for the variance of a new target. Float64 features give float64 results,
        and all others float32.
        """
        dtype = tf.float64 if getattr(features, "dtype", None) == tf.float64 else tf.float32
        features = self._as_features(features)
        mean = tf.matmul(features, self._mean, transpose_b=True)
        whitened = tf.linalg.triangular_solve(self._factor, tf.transpose(features)[None])
        variance = tf.transpose(tf.reduce_sum(tf.square(whitened), axis=1))
        if include_noise:
            variance += self._noise_variance
        return tf.cast(mean, dtype), tf.cast(variance, dtype)

    def sample_weights(self) -> tf.Tensor:
        """Draws every head's weights from the posterior, float32 [A, D]."""
        noise = tf.random.stateless_normal([*self._mean.shape, 1], self._seeds(), dtype=tf.float64)
        deviation = tf.linalg.triangular_solve(self._factor, noise, adjoint=True)[..., 0]
        return tf.cast(self._mean + deviation, tf.float32)

    def _as_features(self, features: types.Tensor) -> tf.Tensor:
        features = _as_float64(features)
        shape = [None, self._num_features]
        if not features.shape.is_compatible_with(shape):
            raise ValueError(
                f"features must have shape [B, {self._num_features}], but have {features.shape}."
            )
        features = tf.ensure_shape(features, shape)
        return evidence.with_bias(features) if self._use_bias else features

    # The steps of an update. `refit.Refit` takes them one by one, to gather evidence in chunks and
    # to solve for several sets of targets with one factor.

    def _kept_evidence(self) -> evidence.Evidence:
        return evidence.Evidence(self._gram, self._moment).times(self._forgetting_factor)

    def _factorize(self, gram: tf.Tensor) -> tf.Tensor:
        return evidence.precision_factor(gram, self._prior_variance, self._noise_variance)

    def _solve(self, factor: tf.Tensor, moment: tf.Tensor) -> tf.Tensor:
        return evidence.posterior_mean(factor, moment, self._noise_variance)

    def _assign(self, total: evidence.Evidence, factor: tf.Tensor) -> None:
        self._gram.assign(total.gram)
        self._moment.assign(total.moment)
        self._factor.assign(factor)
        self._mean.assign(self._solve(factor, total.moment))


def _as_float64(value: types.Tensor) -> tf.Tensor:
    return tf.cast(tf.convert_to_tensor(value, dtype_hint=tf.float64), tf.float64)
