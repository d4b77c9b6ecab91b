"""What agents make of a window's rewards: an n-step return, in units that suit learning."""

from __future__ import annotations

import tensorflow as tf
from tf_agents.agents import TFAgent
from tf_agents.trajectories import Trajectory


def n_step_return(windows: Trajectory, gamma: float) -> tuple[tf.Tensor, tf.Tensor]:
    """Sums the rewards of `[B, n + 1]` windows.

    Returns:
        The return sum_t r_t prod_{k<t} (gamma d_k), and the factor prod_{t<n} (gamma d_t) of the
        last state's value, each `[B]`.
    """
    total, factor = tf.zeros_like(windows.reward[:, 0]), tf.ones_like(windows.discount[:, 0])
    for step in reversed(range(windows.reward.shape[1] - 1)):
        discount = gamma * windows.discount[:, step]
        total, factor = windows.reward[:, step] + discount * total, discount * factor
    return total, factor


def n_step_returns(items: Trajectory, gamma: float, n_step: int) -> tuple[tf.Tensor, ...]:
    """Does the same from each step of `[B, T]` sequences but the last.

    A return has `n_step` rewards, or fewer where its episode or its sequence ends.

    Returns:
        The step whose value each is to add, the return, and that value's factor, each `[B, T - 1]`.
    """
    length = items.reward.shape[1]
    acts = ~items.is_boundary() & (tf.range(length) < length - 1)
    ends = tf.zeros_like(items.step_type[:, :-1]) + tf.range(length - 1)
    total, factor = tf.zeros_like(items.reward[:, :-1]), tf.ones_like(items.discount[:, :-1])
    for _ in range(n_step):
        goes_on, reward, discount = (
            tf.gather(each, ends, batch_dims=1) for each in (acts, items.reward, items.discount)
        )
        total += tf.where(goes_on, factor * reward, 0.0)
        factor *= tf.where(goes_on, gamma * discount, 1.0)
        ends += tf.cast(goes_on, tf.int32)
    return ends, total, factor


def as_one_step(windows: Trajectory, gamma: float) -> Trajectory:
    """Returns `[B, 2]` windows whose one-step targets are the n-step targets of `windows`."""
    total, factor = n_step_return(windows, gamma)
    ends = tf.nest.map_structure(lambda x: tf.stack([x[:, 0], x[:, -1]], 1), windows)
    return ends._replace(
        reward=tf.stack([total, total], 1), discount=tf.stack([factor, factor], 1) / gamma
    )


class RewardUnit(tf.Module):
    """The typical size of a reward: sum r^2 / sum |r|, over all that was trained on.

    That is the mean of |r|, weighted by |r|. Steps that pay nothing do not lower it, and a small
    cost at each step hardly does, so it suits rare and dense rewards alike. It is proportional to
    the rewards, so an agent that divides by it learns the same in any units.
    """

    def __init__(self) -> None:
        super().__init__(name="reward_unit")
        zeros, total = tf.zeros([2], tf.float64), tf.VariableAggregation.SUM
        self._sums = tf.Variable(zeros, trainable=False, name="sums", aggregation=total)

    def update(self, windows: Trajectory) -> None:
        """Takes in the rewards of a batch."""
        self._sums.assign_add(_sums(windows))

    def is_known(self) -> bool:
        """Returns, eagerly, whether any reward has been taken in."""
        return bool(self._sums[0] > 0)

    def __call__(self, windows: Trajectory | None = None) -> tf.Tensor:
        """Returns the unit, as it will be with `windows` taken in. Without any reward it is 1."""
        sums = self._sums + (0 if windows is None else _sums(windows))
        return tf.cast(tf.where(sums[0] > 0, sums[1] / sums[0], 1), tf.float32)


def _sums(windows: Trajectory) -> tf.Tensor:
    sizes = tf.abs(tf.cast(windows.reward[:, :-1], tf.float64))
    return tf.stack([tf.reduce_sum(sizes), tf.reduce_sum(sizes * sizes)])


def unit_of(agent: TFAgent) -> RewardUnit | None:
    """Returns what an agent divides its rewards by, if it does."""
    unit = getattr(agent, "reward_unit", None)
    return unit if isinstance(unit, RewardUnit) else None
