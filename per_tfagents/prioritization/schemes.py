"""How an error becomes a priority p. Item i is drawn with chance p_i^alpha / sum_k p_k^alpha."""

from __future__ import annotations

import dataclasses
from typing import ClassVar

import gin
import tensorflow as tf

from per_tfagents._util import checks

# Reverb's sum tree is updated by differences, so it stays exact only while the masses p^alpha
# span a bounded range. Twelve decades leave four digits of float64 for the smallest.
_MASS_DECADES = 6.0
_MAX_PRIORITY_DECADES = 30.0  # Keeps priorities finite in float32 when alpha is near 0.


class Scheme:
    """Base of the schemes."""

    alpha: float
    weighted: ClassVar[bool] = True

    def priorities(self, errors: tf.Tensor) -> tf.Tensor:
        """Maps absolute errors to priorities, element by element."""
        raise NotImplementedError


@gin.configurable
@dataclasses.dataclass(frozen=True)
class Proportional(Scheme):
    """p = |td| + epsilon (Schaul et al. 2015)."""

    alpha: float = 0.6
    epsilon: float = 0.01

    def __post_init__(self) -> None:
        checks.number("alpha", self.alpha)
        checks.number("epsilon", self.epsilon)

    def priorities(self, errors: tf.Tensor) -> tf.Tensor:
        return errors + self.epsilon


@gin.configurable
@dataclasses.dataclass(frozen=True)
class RankBased(Scheme):
    """p = 1 / rank of |td|, rank 1 the largest (Schaul et al. 2015).

    An updated item takes the rank that its error has in the last sorted snapshot. Every
    `rerank_period` update calls, all items are sorted again.
    """

    alpha: float = 0.7
    rerank_period: int = 1000

    def __post_init__(self) -> None:
        checks.number("alpha", self.alpha)
        object.__setattr__(
            self, "rerank_period", checks.integer("rerank_period", self.rerank_period)
        )


@gin.configurable
@dataclasses.dataclass(frozen=True)
class LossAdjusted(Scheme):
    """p = max(|td|, threshold), and all weights are 1 (LAP, Fujimoto et al. 2020).

    Pair it with a Huber loss whose kink is at `threshold`.
    """

    alpha: float = 0.4
    threshold: float = 1.0
    weighted: ClassVar[bool] = False

    def __post_init__(self) -> None:
        checks.number("alpha", self.alpha)
        checks.positive("threshold", self.threshold)

    def priorities(self, errors: tf.Tensor) -> tf.Tensor:
        return tf.maximum(errors, self.threshold)


@gin.configurable
@dataclasses.dataclass(frozen=True)
class Uniform(Scheme):
    """p = 1: ordinary uniform replay through the same code."""

    alpha: float = dataclasses.field(default=0.0, init=False, repr=False)
    weighted: ClassVar[bool] = False

    def priorities(self, errors: tf.Tensor) -> tf.Tensor:
        return tf.ones_like(errors)


def priority_bounds(alpha: float) -> tuple[float, float]:
    """The floor and the cap on stored priorities, which keep p^alpha within [1e-6, 1e6]."""
    decades = _MASS_DECADES / max(alpha, _MASS_DECADES / _MAX_PRIORITY_DECADES)
    return 10.0**-decades, 10.0**decades


def sequence_error(errors: tf.Tensor, mask: tf.Tensor, eta: float) -> tf.Tensor:
    """eta * max + (1 - eta) * mean of |errors| over real steps (R2D2, Kapturowski et al. 2019).

    Args:
      errors: `[B, steps]`, signed.
      mask: `[B, steps]`, true on real steps.
      eta: The share of the maximum.

    Returns:
      `[B]`; non-finite where a real step's error is, and 0 where there is no real step.
    """
    sizes = tf.where(mask, tf.abs(errors), tf.zeros_like(errors))
    count = tf.maximum(tf.reduce_sum(tf.cast(mask, errors.dtype), 1), 1)
    return eta * tf.reduce_max(sizes, 1) + (1 - eta) * tf.reduce_sum(sizes, 1) / count
