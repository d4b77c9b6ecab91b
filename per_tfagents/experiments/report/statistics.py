"""The mean and the interquartile mean over seeds, with bootstrap confidence intervals."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy  # It imports scipy.stats on first use, which spares the other commands.

# Resampling two runs only gives their range back.
LEAST_RUNS = 3
INTERVAL = "95% percentile bootstrap confidence interval"

_RESAMPLES = 10_000
_VALUES_AT_ONCE = 4_000_000


class Estimate(NamedTuple):
    """A statistic and the ends of its interval, which are NaN where there is none."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


def interquartile_mean(scores: np.ndarray, axis: int = -1) -> np.ndarray:
    """Returns the mean of the scores without their lowest and highest quarters, rounded down."""
    return scipy.stats.trim_mean(scores, 0.25, axis=axis)


STATISTICS: dict[str, Callable[..., np.ndarray]] = {"mean": np.mean, "iqm": interquartile_mean}


def estimate(scores: np.ndarray, statistic: str, resamples: int = _RESAMPLES) -> Estimate:
    """Estimates a statistic over runs, with its 95% percentile bootstrap interval.

    The same scores always give the same interval, in whatever order they come.

    Args:
        scores: The runs' scores, `[..., runs]`. There must be at least one run.
        statistic: "mean" or "iqm".
        resamples: How many times the runs are drawn again, with replacement. 0 gives no interval.

    Returns:
        Arrays of shape `[...]`. All are NaN where a score is not finite, so that a run that
        diverged is not trimmed away. The interval is also NaN with fewer than `LEAST_RUNS` runs.
    """
    function = STATISTICS[statistic]
    rows = np.sort(np.asarray(scores, float), axis=-1).reshape(-1, np.shape(scores)[-1])
    value, low, high = np.full((3, len(rows)), np.nan)
    finite = np.isfinite(rows).all(axis=-1)
    if finite.any():
        value[finite] = function(rows[finite], axis=-1)
    if resamples and rows.shape[-1] >= LEAST_RUNS:
        varies = finite & (rows[:, 0] < rows[:, -1])
        low[~varies] = high[~varies] = value[~varies]
        if varies.any():
            low[varies], high[varies] = _interval(rows[varies], function, resamples)
    return Estimate(*(each.reshape(np.shape(scores)[:-1]) for each in (value, low, high)))


def _interval(
    rows: np.ndarray, function: Callable[..., np.ndarray], resamples: int
) -> tuple[np.ndarray, np.ndarray]:
    has_rng = "rng" in inspect.signature(scipy.stats.bootstrap).parameters  # From SciPy 1.15.
    result = scipy.stats.bootstrap(
        (rows,),
        function,
        n_resamples=resamples,
        batch=max(_VALUES_AT_ONCE // rows.size, 1),
        vectorized=True,
        axis=-1,
        confidence_level=0.95,
        method="percentile",
        **{"rng" if has_rng else "random_state": np.random.default_rng(0)},
    )
    return result.confidence_interval.low, result.confidence_interval.high
