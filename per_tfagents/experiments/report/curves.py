"""Combines runs into a curve, in which each run counts only between its own ends."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from per_tfagents.experiments.report import statistics

_RESAMPLES = 2000
_MOST_POINTS = 1000
# Runs make the same evaluation a few steps apart. Within this share of a period, ends count as one.
_NEGLIGIBLE_SHARE = 0.1


@dataclasses.dataclass(frozen=True)
class Segment:
    """A stretch of a curve, throughout which the same runs have data.

    Attributes:
        steps: Its environment steps, `[N]`.
        estimate: The statistic over those runs at each step. It has an interval only if the
            segment is complete, because the runs that remain are not a random sample of seeds.
        is_complete: Whether those are all of the runs.
        ends_a_run: Whether a run ends at its last step, while others go on.
    """

    steps: np.ndarray
    estimate: statistics.Estimate
    is_complete: bool
    ends_a_run: bool


def segments(series: Sequence[np.ndarray], statistic: str) -> list[Segment]:
    """Returns the curve of some runs. Between its own evaluations, a run is interpolated.

    Args:
        series: The steps and the values of each run, `[2, N]`, where N is at least 1.
        statistic: "mean" or "iqm".
    """
    if not series:
        return []
    firsts, lasts = _ends(series)
    grid = np.unique(np.concatenate([run[0] for run in series]))
    grid = grid[:: -(-len(grid) // _MOST_POINTS)]
    spans = _spans(firsts, lasts)
    result = []
    for start, end in spans:
        steps = np.union1d(grid[(start < grid) & (grid < end)], [start, end])
        present = list(itertools.compress(series, (firsts <= start) & (end <= lasts)))
        values = np.stack([np.interp(steps, *run) for run in present], axis=-1)
        is_complete = len(present) == len(series)
        estimate = statistics.estimate(values, statistic, _RESAMPLES if is_complete else 0)
        goes_on = any(later_end > end for _, later_end in spans)
        result.append(Segment(steps, estimate, is_complete, bool(goes_on and end in lasts)))
    return result


def _ends(series: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Returns each run's first and last step. Those that nearly coincide are moved inwards."""
    firsts, lasts = (np.array([run[0, end] for run in series]) for end in (0, -1))
    periods = np.concatenate([np.diff(run[0]) for run in series])
    near = _NEGLIGIBLE_SHARE * np.median(periods) if periods.size else 0
    firsts = np.minimum([firsts[firsts <= first + near].max() for first in firsts], lasts)
    lasts = np.maximum([lasts[lasts >= last - near].min() for last in lasts], firsts)
    return firsts, lasts


def _spans(firsts: np.ndarray, lasts: np.ndarray) -> list[tuple[float, float]]:
    """Returns the first and the last step of each stretch over which the same runs have data."""
    ends = np.union1d(firsts, lasts)
    spans = [span for span in itertools.pairwise(ends) if _count(firsts, lasts, *span)]
    # A single step is a stretch of its own if more runs have it than have its two sides.
    for step in ends:
        beside = [_count(firsts, lasts, *span) for span in spans if step in span]
        if _count(firsts, lasts, step, step) > max(beside, default=0):
            spans.append((step, step))
    return sorted(spans)


def _count(firsts: np.ndarray, lasts: np.ndarray, start: float, end: float) -> int:
    return int(np.sum((firsts <= start) & (end <= lasts)))
