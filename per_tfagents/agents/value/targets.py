"""The target rules, as the policy that a target follows and the bonus that it adds.

Values are `[B, A]`. A mask is boolean and of that shape, or None if all actions are legal.
"""

from __future__ import annotations

import math

import tensorflow as tf

_TEMPERATURE, _SHARE = 0.03, 0.9  # Tau and alpha of Vieillard et al. 2020, for rewards of about 1.
_MOST_FOR_ENTROPY, _COLDEST = 0.3, 1e-6
_ILLEGAL = -1e30  # Finite, so that a last observation with no legal action gives no NaN.


def temperature(actions: int, discount: float) -> float:
    """Returns tau, which is the published one unless entropy could then outweigh a reward.

    Each backup pays up to (1 - alpha) tau ln(actions) for not ending the episode. With a `discount`
    near 1 that would add up to more than a goal pays. As tau falls, the rule becomes advantage
    learning (Bellemare et al. 2016), whose best policy is that of the rewards alone.
    """
    most = _MOST_FOR_ENTROPY * (1 - discount) / ((1 - _SHARE) * math.log(max(actions, 2)))
    return max(min(_TEMPERATURE, most), _COLDEST)


def follow(
    sources: list[tf.Variable], lagged: list[tf.Variable], share: tf.Tensor, is_soft: bool
) -> None:
    """Moves a target network's variables by `share`, which is 0 or 1 unless `is_soft`."""
    for source, target in zip(sources, lagged, strict=True):
        if source is target:  # The two share a normalizer.
            continue
        if is_soft and source.dtype.is_floating:
            weight = tf.cast(share, source.dtype)
            target.assign(weight * source + (1 - weight) * target)
        else:
            target.assign(tf.where(share > 0, source, target))


def legal(values: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    """Returns the values, with those of illegal actions below all others."""
    return values if mask is None else tf.where(mask, values, _ILLEGAL)


def greedy(values: tf.Tensor, mask: tf.Tensor | None) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the policy that takes the best legal action, `[B, A]`, and its bonus of 0, `[B]`."""
    policy = tf.one_hot(tf.argmax(legal(values, mask), 1), values.shape[1])
    return policy, tf.zeros_like(values[:, 0])


def soft(values: tf.Tensor, mask: tf.Tensor | None, tau: float) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns pi = softmax(Q / tau), and tau times its entropy.

    The mean of Q under pi, plus that bonus, is tau logsumexp(Q / tau).
    """
    logs = _log_policy(values, mask, tau)
    policy = tf.exp(logs)
    return policy, -tau * tf.reduce_sum(policy * logs, 1)


def munchausen_bonus(
    values: tf.Tensor, mask: tf.Tensor | None, tau: float, taken: tf.Tensor
) -> tf.Tensor:
    """Returns alpha clip(tau log pi(a), -1, 0), `[B]`, for the one-hot actions `taken`."""
    log_chance = tf.reduce_sum(taken * _log_policy(values, mask, tau), 1)
    return _SHARE * tf.maximum(tau * log_chance, -1.0)


def _log_policy(values: tf.Tensor, mask: tf.Tensor | None, tau: float) -> tf.Tensor:
    values = legal(values, mask)
    return tf.nn.log_softmax((values - tf.reduce_max(values, 1, keepdims=True)) / tau)
