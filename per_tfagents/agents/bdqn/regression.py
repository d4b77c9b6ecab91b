"""Bayesian linear regression with several heads, for use inside a TensorFlow graph.

The agent's refit runs outside any graph, and uses the faster `evidence.py`, which has the formulas.
"""

import gin
import tensorflow as tf
from tf_agents.typing import types

from per_tfagents._compat import graphs
from per_tfagents._util import checks
from per_tfagents.agents.bdqn import evidence, randomness


@gin.configurable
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
        super().__init__(name=name)
        self._num_features = checks.integer("num_features", num_features)
        self._num_heads = checks.integer("num_heads", num_heads)
        self.prior_variance = checks.positive("prior_variance", prior_variance)
        self.noise_variance = checks.positive("noise_variance", noise_variance)
        self._forgetting_factor = checks.fraction("forgetting_factor", forgetting_factor)
        self._use_bias = use_bias
        self._seeds = randomness.SeedStream(seed)

        def zeros(name: str, *shape: int) -> tf.Variable:
            initial = tf.zeros([self._num_heads, *shape], tf.float64)
            return tf.Variable(initial, trainable=False, name=name)

        size = self._num_features + bool(use_bias)
        self._gram, self._moment = zeros("gram", size, size), zeros("moment", size)
        self._factor, self._mean = zeros("precision_factor", size, size), zeros("mean", size)
        self.reset()

    @property
    def mean(self) -> tf.Tensor:
        """The posterior mean of the weights, float64 [A, D]. A bias is the last column."""
        return tf.convert_to_tensor(self._mean)

    def reset(self) -> None:
        """Returns to the prior."""
        self._assign(tf.zeros_like(self._gram), tf.zeros_like(self._moment))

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

        # Splitting the rows costs B D^2 for all heads together; masking them would cost A B D^2.
        rows = [tf.boolean_mask(features, heads == head) for head in range(self._num_heads)]
        routed = tf.one_hot(heads, self._num_heads, dtype=tf.float64) * targets[:, None]
        kept = self._forgetting_factor
        gram = kept * self._gram + tf.stack([tf.matmul(x, x, transpose_a=True) for x in rows])
        moment = kept * self._moment + tf.matmul(routed, features, transpose_a=True)
        known = tf.reduce_all((heads >= 0) & (heads < self._num_heads))
        finite = tf.reduce_all(tf.math.is_finite(gram)) & tf.reduce_all(tf.math.is_finite(moment))
        assertions = graphs.require(known, f"heads must be in [0, {self._num_heads - 1}].")
        assertions += graphs.require(finite, "features and targets must be finite: saw NaN or inf.")
        with tf.control_dependencies(assertions):
            tf.cond(known & finite, lambda: self._assign(gram, moment), lambda: None)

    def _assign(self, gram: tf.Tensor, moment: tf.Tensor) -> None:
        identity = tf.eye(gram.shape[-1], dtype=tf.float64)
        factor = _cholesky(identity / self.prior_variance + gram / self.noise_variance)
        mean = tf.linalg.cholesky_solve(factor, moment[..., None] / self.noise_variance)
        self._gram.assign(gram)
        self._moment.assign(moment)
        self._factor.assign(factor)
        self._mean.assign(mean[..., 0])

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
            variance += self.noise_variance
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
        return tf.pad(features, [[0, 0], [0, 1]], constant_values=1) if self._use_bias else features


def _as_float64(value: types.Tensor) -> tf.Tensor:
    return tf.cast(tf.convert_to_tensor(value, dtype_hint=tf.float64), tf.float64)


def _cholesky(precision: tf.Tensor) -> tf.Tensor:
    """Returns each head's lower factor, [A, D, D]. Only a head that fails gets jitter."""
    size = tf.reduce_mean(tf.linalg.diag_part(precision), axis=-1)[:, None, None]
    diagonal = size * tf.eye(precision.shape[-1], dtype=tf.float64)

    def failed(factor: tf.Tensor) -> tf.Tensor:
        return ~tf.reduce_all(tf.linalg.diag_part(factor) > 0, axis=-1)

    def retry(factor: tf.Tensor, attempt: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        steadied = tf.linalg.cholesky(precision + tf.gather(evidence.JITTERS, attempt) * diagonal)
        return tf.where(failed(factor)[:, None, None], steadied, factor), attempt + 1

    factor, _ = tf.while_loop(
        lambda factor, _: tf.reduce_any(failed(factor)),
        retry,
        (tf.linalg.cholesky(precision), 0),
        maximum_iterations=len(evidence.JITTERS),
    )
    return factor
