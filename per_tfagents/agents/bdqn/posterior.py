"""The state of a Bayesian linear regression with several heads, and the steps that update it."""

import tensorflow as tf

from per_tfagents._util import checks
from per_tfagents.agents.bdqn import evidence, randomness


class Posterior(tf.Module):
    """A Gaussian over each head's weights, in float64 variables.

    An update is `kept_evidence`, plus new evidence, then `factorize` and `assign`. The steps are
    apart so that a refit can gather evidence in chunks, and `solve` for several sets of targets
    with one factor. `BayesianLinearRegression` documents the arguments.
    """

    def __init__(
        self,
        num_weights: int,
        num_heads: int,
        prior_variance: float,
        noise_variance: float | tf.Variable,
        forgetting_factor: float,
        seed: int | None,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self._num_heads = checks.integer("num_heads", num_heads)
        self._prior_variance = checks.positive("prior_variance", prior_variance)
        self._noise_variance = (
            noise_variance
            if isinstance(noise_variance, tf.Variable)
            else checks.positive("noise_variance", noise_variance)
        )
        self._forgetting_factor = checks.fraction("forgetting_factor", forgetting_factor)
        self._seeds = randomness.SeedStream(seed)

        def zeros(name: str, *shape: int) -> tf.Variable:
            initial = tf.zeros([self._num_heads, *shape], tf.float64)
            return tf.Variable(initial, trainable=False, name=name)

        self._gram = zeros("gram", num_weights, num_weights)
        self._moment = zeros("moment", num_weights)
        self._factor = zeros("precision_factor", num_weights, num_weights)
        self._mean = zeros("mean", num_weights)
        self.reset()

    @property
    def mean(self) -> tf.Tensor:
        """The posterior mean of the weights, float64 [A, D]. A bias is the last column."""
        return tf.convert_to_tensor(self._mean)

    @property
    def prior_variance(self) -> float:
        """The variance of each weight before any evidence."""
        return self._prior_variance

    @property
    def noise_variance(self) -> float | tf.Variable:
        """The variance of a target. It is a variable if the owner estimates it."""
        return self._noise_variance

    def reset(self) -> None:
        """Returns to the prior."""
        identity = tf.eye(self._mean.shape[1], batch_shape=[self._num_heads], dtype=tf.float64)
        self._factor.assign(identity * self._prior_variance**-0.5)
        for variable in (self._gram, self._moment, self._mean):
            variable.assign(tf.zeros_like(variable))

    def kept_evidence(self) -> evidence.Evidence:
        """Returns the share of the evidence so far that the next update keeps."""
        return evidence.Evidence(self._gram, self._moment).times(self._forgetting_factor)

    def factorize(self, gram: tf.Tensor) -> tf.Tensor:
        """Returns the Cholesky factor of the precision that a Gram matrix gives, [A, D, D]."""
        return evidence.precision_factor(gram, self._prior_variance, self._noise_variance)

    def solve(self, factor: tf.Tensor, moment: tf.Tensor) -> tf.Tensor:
        """Returns the mean [A, D] that a factor and a moment give, and changes nothing."""
        return evidence.posterior_mean(factor, moment, self._noise_variance)

    def assign(self, total: evidence.Evidence, factor: tf.Tensor) -> None:
        """Makes `total` the whole evidence. `factor` must be `factorize(total.gram)`."""
        self._gram.assign(total.gram)
        self._moment.assign(total.moment)
        self._factor.assign(factor)
        self._mean.assign(self.solve(factor, total.moment))
