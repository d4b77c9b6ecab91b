"""The mean and the interquartile mean over seeds, with Student's t intervals."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import stats

INTERVAL = "95% Student's t confidence interval"
NAMES = {"mean": "mean", "iqm": "interquartile mean"}
_TRIMMED_SHARES = {"mean": 0, "iqm": 0.25}


class Estimate(NamedTuple):
    """A statistic and the ends of its interval, which are NaN where there is none."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


def estimate(scores: np.ndarray, statistic: str) -> Estimate:
    """Estimates a trimmed mean over runs, with its 95% interval.

    Of n scores, the h in the middle are kept. The interval is their mean, plus or minus
    t(h - 1) sqrt(S / (h (h - 1))), where S is the sum of squared deviations of all n scores once
    they are clipped to the range of those h. For h = n that is Student's interval, and otherwise it
    is Yuen's form of it for a trimmed mean.

    Args:
        scores: The runs' scores, `[..., runs]`. There must be at least one run.
        statistic: "mean", or "iqm", which trims a quarter from each end, rounded down.

    Returns:
        Arrays of shape `[...]`. All are NaN where a score is not finite, so that a run that
        diverged is not trimmed away. The interval is also NaN where the kept scores are all equal,
        since they then say nothing of the spread.
    """
    is_finite = np.isfinite(scores).all(axis=-1, keepdims=True)
    scores = np.sort(np.where(is_finite, scores, np.nan), axis=-1)
    runs = scores.shape[-1]
    trimmed = int(runs * _TRIMMED_SHARES[statistic])
    kept, h = scores[..., trimmed : runs - trimmed], runs - 2 * trimmed
    squares = runs * np.clip(scores, kept[..., :1], kept[..., -1:]).var(axis=-1)
    squares = np.where(kept[..., 0] < kept[..., -1], squares, np.nan)
    radius = stats.t.ppf(0.975, h - 1) * np.sqrt(squares / (h * (h - 1)))
    value = kept.mean(axis=-1)
    return Estimate(value, value - radius, value + radius)
