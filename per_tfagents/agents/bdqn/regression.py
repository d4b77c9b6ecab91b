"""Bayesian linear regression with one head for each action."""

import gin
import tensorflow as tf
from tf_agents.typing import types

from per_tfagents._compat import graphs
from per_tfagents._util import checks, gin_names
from per_tfagents.agents.bdqn import evidence, posterior


@gin.configurable(module=gin_names.BDQN_REGRESSION)
class BayesianLinearRegression(posterior.Posterior):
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

    Raises:
        ValueError: If a size, a variance or the forgetting factor is out of range.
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
        self._num_features = checks.integer("num_features", num_features)
        self._use_bias = use_bias
        num_weights = self._num_features + bool(use_bias)
        super().__init__(
            num_weights, num_heads, prior_variance, noise_variance, forgetting_factor, seed, name
        )

    def update(self, features: types.Tensor, heads: types.Tensor, targets: types.Tensor) -> None:
        """Adds rows of evidence to the posterior.

        Args:
            features: The rows, [B, D].
            heads: The head that each row belongs to, integers [B].
            targets: Each row's target, [B].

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

        total = self.kept_evidence().plus(
            evidence.gather(features, heads, targets, self._num_heads)
        )
        known = tf.reduce_all((heads >= 0) & (heads < self._num_heads))
        finite = total.is_finite()
        assertions = graphs.require(known, f"heads must be in [0, {self._num_heads - 1}].")
        assertions += graphs.require(finite, "features and targets must be finite: saw NaN or inf.")
        with tf.control_dependencies(assertions):
            tf.cond(
                known & finite,
                lambda: self.assign(total, self.factorize(total.gram)),
                lambda: None,
            )

    def predict(
        self, features: types.Tensor, *, include_noise: bool = False
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Computes every head's prediction, and how uncertain it is.

        Args:
            features: The rows to predict at, [B, D].
            include_noise: Adds `noise_variance`, for the variance of a new target. Without it the
                variance is that of w . phi, which vanishes with evidence.

        Returns:
            The means and the variances, each [B, A]. Float64 features give float64 results, and all
            others float32.

        Raises:
            ValueError: If `features` has another shape.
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


def _as_float64(value: types.Tensor) -> tf.Tensor:
    return tf.cast(tf.convert_to_tensor(value, dtype_hint=tf.float64), tf.float64)
