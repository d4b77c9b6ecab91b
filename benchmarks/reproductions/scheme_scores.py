"""The scores by which the study of schemes judges a learning curve."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy import stats

EVALUATIONS = 20


def whole_run(returns: np.ndarray) -> np.ndarray:
    """Returns the mean of each run's evaluations, which is high if it learned early."""
    return returns.mean(axis=-1)


def last_fifth(returns: np.ndarray) -> np.ndarray:
    """Returns the mean of each run's last evaluations, which is high if it ended well."""
    return returns[..., -EVALUATIONS // 5 :].mean(axis=-1)


def by_time(returns: np.ndarray, seconds: np.ndarray, budget: float, floor: float) -> np.ndarray:
    """Returns each run's latest evaluation at evenly spaced moments, up to `budget` seconds.

    Args:
        returns: The evaluations, `[runs, EVALUATIONS]`.
        seconds: The training time at each.
        budget: The last moment.
        floor: What counts before a run's first evaluation.
    """
    moments = np.linspace(0, budget, EVALUATIONS + 1)[1:]
    evaluations_done = (seconds[:, None, :] <= moments[:, None]).sum(axis=-1)
    padded = np.pad(returns, [(0, 0), (1, 0)], constant_values=floor)
    return np.take_along_axis(padded, evaluations_done, axis=-1)


def bootstrap(scores: np.ndarray, resamples: int = 10_000) -> tuple[np.ndarray, ...]:
    """Returns the mean over the last axis, and the ends of its 95% percentile bootstrap interval.

    The study's published tables and figures use it. With few seeds it is too narrow.
    """
    seeds = scores.shape[-1]
    draws = np.random.default_rng(0).integers(0, seeds, (resamples, seeds))
    means = np.sort(scores)[..., draws].mean(axis=-1)
    return scores.mean(axis=-1), *np.percentile(means, [2.5, 97.5], axis=-1)


def mean_gain(
    scores: Sequence[np.ndarray], baselines: Sequence[np.ndarray]
) -> tuple[float, float, float]:
    """Returns the mean over tasks of the gain over a baseline, and the ends of its 95% interval.

    The interval is Welch's, for a sum of independent means. The tasks count as fixed.

    Args:
        scores: For each task, the score of each seed.
        baselines: The same for the baseline.
    """
    samples = [*scores, *baselines]
    gain = sum(a.mean() - b.mean() for a, b in zip(scores, baselines, strict=True)) / len(scores)
    variances = np.array([sample.var(ddof=1) / len(sample) for sample in samples])
    if not variances.any():
        return gain, gain, gain
    freedom = variances.sum() ** 2 / np.sum(variances**2 / [len(s) - 1 for s in samples])
    radius = stats.t.ppf(0.975, freedom) * np.sqrt(variances.sum()) / len(scores)
    return gain, gain - radius, gain + radius
