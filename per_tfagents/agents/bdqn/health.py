"""What a refit says about exploration: the metrics, and the two warnings."""

from __future__ import annotations

import warnings
from typing import NamedTuple

import numpy as np
import tensorflow as tf

SAMPLE_SIZE = 256
NAMES = ("std_replayed", "std_new", "noise_std", "q_size", "bonus_share")
_OUTGROWN = 2.0
_NEGLIGIBLE = 0.02  # Of the value scale.
_REFITS_BEFORE_WARNING = 3


class Fit(NamedTuple):
    """A refit's posterior, and a sample of B of its rows.

    Attributes:
        features: [B, D].
        actions: [B].
        values: The actions' values, [B].
        bonuses: What optimism adds to them, [B].
        whitening: `evidence.whitening`, float64 [A, D, D].
        prior_variance: The variance of a weight before any evidence.
        noise_variance: The variance of a target.
        reward_range: The greatest less the least reward, of all rows.
    """

    features: np.ndarray
    actions: np.ndarray
    values: np.ndarray
    bonuses: np.ndarray
    whitening: np.ndarray
    prior_variance: float
    noise_variance: float
    reward_range: float


def deviations(fit: Fit) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns each row's standard deviation: under the posterior, without that row, and before.

    Leaving a row out turns its variance v into v / (1 - v / noise_variance). That is what the
    posterior would say of the next transition, which it has not been fitted to.
    """
    features, variance = fit.features.astype(np.float64), np.zeros(len(fit.actions))
    for action, matrix in enumerate(fit.whitening):
        took = fit.actions == action
        variance[took] = tf.reduce_sum(tf.matmul(features[took], matrix, transpose_b=True) ** 2, 1)
    prior = fit.prior_variance * np.sum(features**2, 1)
    left_out = variance / np.maximum(1 - variance / fit.noise_variance, 1e-15)
    return np.sqrt(variance), np.sqrt(np.minimum(left_out, prior)), np.sqrt(prior)


class Health:
    """Keeps the metrics of the last refit, and warns once of each thing that has gone wrong.

    Args:
        value_scale: The unit of the values in a `Fit`, or None if the agent has none.
    """

    def __init__(self, value_scale: float | None) -> None:
        self._value_scale = value_scale
        self.metrics: dict[str, float | None] = dict.fromkeys(NAMES)
        self._streaks: dict[str, int] = {}

    def update(self, fit: Fit) -> None:
        """Takes in a refit."""
        replayed, new, prior = (float(each.mean()) for each in deviations(fit))
        size, bonus = float(np.abs(fit.values).mean()), float(fit.bonuses.mean())
        unit = self._value_scale or 1.0
        sizes = [unit * x for x in (replayed, new, fit.noise_variance**0.5, size)]
        self.metrics = dict(zip(NAMES, [*sizes, bonus / (size + bonus or 1)], strict=True))

        negligible = _NEGLIGIBLE * (1.0 if self._value_scale else min(prior, 1.0))
        found = max(fit.reward_range, np.ptp(fit.values), fit.values.max())
        has_died = max(found, new, bonus) < negligible
        advice = (
            "Raise value_scale if a better return is possible, or else optimism or refit_items."
            if self._value_scale
            else "Give the agent a value_scale, as the config bdqn does."
        )
        self._warn_once(
            "died",
            has_died,
            "BDQN's exploration has died with no reward found: all states seem to have the same "
            f"value, and none seems new. {advice}",
        )
        large = float(np.quantile(np.abs(fit.values), 0.75))
        self._warn_once(
            "outgrown",
            self._value_scale is not None and large > _OUTGROWN,
            f"BDQN's values have outgrown value_scale={unit:g}: a quarter are beyond "
            f"{large * unit:.3g}. That ends optimism, and clips them. Set value_scale to about the "
            "size of the best discounted return.",
        )

    def _warn_once(self, name: str, holds: bool, message: str) -> None:
        """Warns when something has held for several refits in a row."""
        streak = self._streaks.get(name, 0)
        if streak < _REFITS_BEFORE_WARNING:
            self._streaks[name] = streak = streak + 1 if holds else 0
            if streak == _REFITS_BEFORE_WARNING:
                warnings.warn(message, RuntimeWarning, stacklevel=2)
