"""What a network's outputs for one action mean, and their loss against a target distribution.

A distribution is N atoms with their masses. B is the batch, and M the target's number of atoms.
"""

from __future__ import annotations

import abc

import tensorflow as tf

from per_tfagents.agents import categorical

Pair = tuple[tf.Tensor, tf.Tensor]


def quantile_loss(quantiles: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """Returns mean_j sum_i |tau_i - [u_ij < 0]| huber(u_ij), `[B]` (Dabney et al. 2018).

    Args:
        quantiles: `[B, N]` values at the levels tau_i = (i + 1/2) / N.
        targets: `[B, M]` equally likely returns. u_ij is target j less quantile i.
    """
    count = quantiles.shape[1]
    levels = (tf.range(count, dtype=tf.float32)[:, None] + 0.5) / count
    errors = targets[:, None, :] - quantiles[:, :, None]
    inner = tf.minimum(tf.abs(errors), 1.0)
    huber = inner * (tf.abs(errors) - inner / 2)
    return tf.reduce_sum(tf.reduce_mean(tf.where(errors < 0, 1 - levels, levels) * huber, 2), 1)


def projected(returns: tf.Tensor, masses: tf.Tensor, atoms: tf.Tensor) -> tf.Tensor:
    """Shares each return's mass between its two nearest atoms, `[B, N]` (Bellemare et al. 2017).

    Args:
        returns: `[B, M]` values, which are clipped to the atoms' range.
        masses: `[B, M]` probabilities of those values.
        atoms: `[N]` evenly spaced values.
    """
    count = atoms.shape[0]
    places = tf.clip_by_value((returns - atoms[0]) / (atoms[-1] - atoms[0]), 0, 1) * (count - 1)
    distances = tf.abs(places[:, None, :] - tf.range(count, dtype=tf.float32)[:, None])
    return tf.reduce_sum(tf.nn.relu(1 - distances) * masses[:, None, :], 2)


class Head(tf.Module, abc.ABC):
    """One meaning of the outputs. By default they are equally likely returns.

    Attributes:
        size: The number of outputs for each action.
    """

    def __init__(self, size: int) -> None:
        super().__init__(name="head")
        self.size = size

    def distribution(self, outputs: tf.Tensor) -> Pair:
        """Returns the atoms and their masses, each shaped like `outputs`, `[..., N]`."""
        return outputs, tf.ones_like(outputs) / self.size

    def values(self, outputs: tf.Tensor) -> tf.Tensor:
        """Returns the distributions' means."""
        return tf.reduce_mean(outputs, -1)

    @abc.abstractmethod
    def loss(self, outputs: tf.Tensor, returns: tf.Tensor, masses: tf.Tensor) -> Pair:
        """Returns each item's loss, and the error for its priority. The arguments are `[B, N]`."""

    def adapt(self, returns: tf.Tensor, masses: tf.Tensor) -> None:
        """Takes note of a gradient step's targets."""


class Scalar(Head):
    """The expected return, under half the squared error."""

    def loss(self, outputs: tf.Tensor, returns: tf.Tensor, masses: tf.Tensor) -> Pair:
        """The error is the TD error."""
        errors = (returns - outputs)[:, 0]
        return errors * errors / 2, errors


class Quantile(Head):
    """Evenly spaced quantiles of the return."""

    def loss(self, outputs: tf.Tensor, returns: tf.Tensor, masses: tf.Tensor) -> Pair:
        """The error is the TD error of the means."""
        return quantile_loss(outputs, returns), tf.reduce_mean(returns - outputs, 1)


class Categorical(Head):
    """The logits of evenly spaced returns, whose range may widen to hold the targets."""

    def __init__(self, size: int, low: float, high: float, widens: bool) -> None:
        super().__init__(size)
        atoms, mean = tf.linspace(float(low), float(high), size), tf.VariableAggregation.MEAN
        self._atoms = tf.Variable(atoms, trainable=False, name="support", aggregation=mean)
        self._widens = widens

    def distribution(self, outputs: tf.Tensor) -> Pair:
        """Returns the support and the softmax."""
        return tf.zeros_like(outputs) + self._atoms, tf.nn.softmax(outputs)

    def values(self, outputs: tf.Tensor) -> tf.Tensor:
        """Returns the distributions' means."""
        return tf.reduce_sum(tf.nn.softmax(outputs) * self._atoms, -1)

    def loss(self, outputs: tf.Tensor, returns: tf.Tensor, masses: tf.Tensor) -> Pair:
        """Both are the divergence KL(target || prediction), as in Rainbow."""
        target = projected(returns, masses, tf.convert_to_tensor(self._atoms))
        terms = tf.math.xlogy(target, target) - target * tf.nn.log_softmax(outputs)
        divergence = tf.reduce_sum(terms, 1)
        return divergence, divergence

    def adapt(self, returns: tf.Tensor, masses: tf.Tensor) -> None:
        """Widens the support."""
        if self._widens:
            self._atoms.assign(categorical.widened(self._atoms, returns, masses))
