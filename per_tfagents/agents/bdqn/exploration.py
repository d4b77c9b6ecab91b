"""Rules that turn the posterior over action values into an action to try."""

import abc
import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import gin
import tensorflow as tf
from tf_agents.typing import types

from per_tfagents._util import checks
from per_tfagents.prioritization.schedules import LinearSchedule

# Keeps the information ratio finite for an action whose value is certain.
_MIN_INFORMATION_GAIN = 1e-5


class Belief(NamedTuple):
    """The posterior at a batch of states.

    Attributes:
        mean: Each action's value, [B, A].
        variance: Its variance, [B, A].
        whitened: The features in coordinates where the posterior is standard normal, [B, A, D].
            Its product with such noise is each value's deviation under one draw of the weights.
        mask: True for the allowed actions, [B, A], or None if all are.
        noise_std: With `value_scale="auto"`, the estimated deviation of a target. Otherwise 1.
    """

    mean: tf.Tensor
    variance: tf.Tensor
    whitened: tf.Tensor
    mask: tf.Tensor | None
    noise_std: types.Float = 1.0


class ActionStatistics(NamedTuple):
    """Each action's posterior, and the terms of `InformationDirected`. All are [B, A]."""

    mean: tf.Tensor
    std: tf.Tensor
    regret: tf.Tensor
    information_gain: tf.Tensor
    ids_score: tf.Tensor


class Exploration(tf.Module, abc.ABC):
    """The base class of a `BdqnAgent`'s exploration rules.

    A rule scores the actions, and the collect policy takes the allowed one with the highest score.
    Override `scores`, and `state_spec` if the rule remembers something during an episode. A
    constructor must call `super().__init__()`. A rule's `tf.Variable`s are saved with the agent.
    """

    def state_spec(self, num_actions: int, num_weights: int) -> types.NestedTensorSpec:
        """Describes what the rule remembers for each environment. By default that is nothing.

        Args:
            num_actions: A, the number of actions.
            num_weights: D, the number of weights in each action's head.

        Returns:
            A nest of specs without a batch axis. The state is zeroed when an episode starts.
        """
        return ()

    def follow(self, train_step_counter: tf.Variable) -> None:
        """Is given the agent's counter once, for a rule that changes over training.

        Args:
            train_step_counter: The number of gradient steps so far.
        """

    @abc.abstractmethod
    def scores(
        self, belief: Belief, state: types.NestedTensor, next_seed: Callable[[], tf.Tensor]
    ) -> tuple[tf.Tensor, types.NestedTensor]:
        """Scores every action at a batch of states. It is traced, so use TensorFlow's ops.

        Args:
            belief: The posterior over the action values.
            state: What the last call returned, as `state_spec` describes it, with a batch axis.
            next_seed: Each call returns the seed for one `tf.random.stateless_*` op.

        Returns:
            The scores, [B, A], and the next state.
        """


@gin.configurable
class ThompsonSampling(Exploration):
    """Acts greedily under weights drawn from the posterior, a draw for each environment.

    The policy state holds the draw as standard normal noise, and the weights are formed from it at
    each step. So after a refit an episode goes on under the new posterior, not with weights that
    were fitted to older features.

    Args:
        resample_period: Draws again after this many steps, as well as at each episode's start.
            None keeps one draw for a whole episode.
        resample_in_loops: Also draws again when the episode returns to a state under the same draw,
            which would repeat the same actions until the time limit. A loop is noticed within three
            times the steps that it took to close it.
    """

    def __init__(self, resample_period: int | None = None, resample_in_loops: bool = False) -> None:
        super().__init__()
        self._resample_in_loops = checks.boolean("resample_in_loops", resample_in_loops)
        if resample_period is not None:
            resample_period = checks.integer("resample_period", resample_period)
        self._resample_period = resample_period

    def state_spec(self, num_actions: int, num_weights: int) -> types.NestedTensorSpec:
        """Describes the draw, the steps since it, and for loops, an earlier step's scores."""
        earlier = tf.TensorSpec([num_actions], tf.float32, name="earlier_scores")
        return (
            tf.TensorSpec([num_actions, num_weights], tf.float32, name="noise"),
            tf.TensorSpec([], tf.int32, name="steps"),
            *([earlier] if self._resample_in_loops else []),
        )

    def scores(
        self, belief: Belief, state: types.NestedTensor, next_seed: Callable[[], tf.Tensor]
    ) -> tuple[tf.Tensor, types.NestedTensor]:
        """Returns the action values under each environment's draw."""

        def values(noise: tf.Tensor) -> tf.Tensor:
            return belief.mean + tf.reduce_sum(belief.whitened * noise, axis=-1)

        noise, steps = state[:2]
        if self._resample_in_loops:
            steps = tf.where(tf.reduce_all(values(noise) == state[2], axis=-1), 0, steps)
        age = steps if self._resample_period is None else steps % self._resample_period
        fresh = tf.random.stateless_normal(tf.shape(noise), next_seed())
        noise = tf.where(tf.equal(age, 0)[:, None, None], fresh, noise)
        scores = values(noise)
        if not self._resample_in_loops:
            return scores, (noise, steps + 1)
        # Brent's cycle detection keeps the scores from the steps 0, 1, 2, 4, 8 and so on.
        keeps = tf.equal(tf.bitwise.bitwise_and(age, age - 1), 0)
        return scores, (noise, steps + 1, tf.where(keeps[:, None], scores, state[2]))


@gin.configurable
class UpperConfidenceBound(Exploration):
    """Takes argmax m + n_stds * s, with m and s the posterior mean and standard deviation.

    Args:
        n_stds: The number of standard deviations that are added to the mean.
    """

    def __init__(self, n_stds: float = 1.0) -> None:
        super().__init__()
        self._n_stds = checks.number("n_stds", n_stds)

    def scores(
        self, belief: Belief, state: types.NestedTensor, next_seed: Callable[[], tf.Tensor]
    ) -> tuple[tf.Tensor, types.NestedTensor]:
        """Returns the upper bounds."""
        return belief.mean + self._n_stds * tf.sqrt(belief.variance), state


@gin.configurable
class InformationDirected(Exploration):
    """Deterministic information-directed sampling: takes argmin regret^2 / gain.

        regret_a = max_b(m_b + n_stds * s_b) - (m_a - n_stds * s_a), over the allowed actions b
        gain_a   = log(1 + s_a^2 / rho^2) + 1e-5

    Args:
        n_stds: The half-width of the confidence intervals, in standard deviations.
        rho: The standard deviation of the noise in an observed return. With `value_scale="auto"` it
            is a multiple of the estimated one.
    """

    def __init__(self, n_stds: float = 1.0, rho: float = 1.0) -> None:
        super().__init__()
        self._n_stds = checks.number("n_stds", n_stds)
        self._rho = checks.positive("rho", rho)

    def statistics(self, belief: Belief) -> ActionStatistics:
        """Returns the terms of the rule at a batch of states."""
        std = tf.sqrt(belief.variance)
        upper = belief.mean + self._n_stds * std
        if belief.mask is not None:
            lowest = tf.reduce_min(upper, axis=-1, keepdims=True)
            upper = tf.where(belief.mask, upper, lowest)
        regret = tf.reduce_max(upper, axis=-1, keepdims=True) - (belief.mean - self._n_stds * std)
        gain = (
            tf.math.log1p(tf.square(std / (self._rho * belief.noise_std))) + _MIN_INFORMATION_GAIN
        )
        return ActionStatistics(belief.mean, std, regret, gain, tf.square(regret) / gain)

    def scores(
        self, belief: Belief, state: types.NestedTensor, next_seed: Callable[[], tf.Tensor]
    ) -> tuple[tf.Tensor, types.NestedTensor]:
        """Returns the negated information ratios."""
        return -self.statistics(belief).ids_score, state


@gin.configurable
class EpsilonGreedy(Exploration):
    """Takes a uniformly random allowed action with probability epsilon, else the best mean.

    Args:
        epsilon: A probability, a `LinearSchedule` over gradient steps, or a function that gives
            one.
    """

    def __init__(self, epsilon: types.FloatOrReturningFloat = 0.1) -> None:
        super().__init__()
        self._epsilon = epsilon if callable(epsilon) else checks.fraction("epsilon", epsilon)

    def follow(self, train_step_counter: tf.Variable) -> None:
        """Has a schedule without a counter of its own count the gradient steps."""
        if isinstance(self._epsilon, LinearSchedule) and self._epsilon.step_counter is None:
            self._epsilon = dataclasses.replace(self._epsilon, step_counter=train_step_counter)

    def scores(
        self, belief: Belief, state: types.NestedTensor, next_seed: Callable[[], tf.Tensor]
    ) -> tuple[tf.Tensor, types.NestedTensor]:
        """Returns the means, or in the share epsilon of rows, random scores."""
        epsilon = self._epsilon() if callable(self._epsilon) else self._epsilon
        rows, num_actions = tf.unstack(tf.shape(belief.mean))
        uniform = tf.random.stateless_uniform([rows, 1 + num_actions], next_seed())
        explore = uniform[:, :1] < tf.cast(epsilon, tf.float32)
        return tf.where(explore, uniform[:, 1:], belief.mean), state
