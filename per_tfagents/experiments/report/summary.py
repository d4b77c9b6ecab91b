"""Sums up the final scores of each group, as the rows of a table."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from per_tfagents.experiments.report import runs, statistics
from per_tfagents.experiments.report.groups import Group


@dataclasses.dataclass(frozen=True)
class Row:
    """One group's results. The fields are the table's columns, which docs/studies.md explains.

    A number that does not exist is None, and one that a non-finite score has spoilt is NaN.
    """

    group: str
    runs: int
    metric: str
    mean: float | None = None
    ci_low: float | None = None
    ci_high: float | None = None
    iqm: float | None = None
    iqm_ci_low: float | None = None
    iqm_ci_high: float | None = None
    std: float | None = None
    best: float | None = None
    best_std: float | None = None
    steps_min: int | None = None
    steps_max: int | None = None
    seconds: float | None = None
    note: str = ""


def rows(groups: Sequence[Group], metric: str) -> list[Row]:
    """Returns a row for each group, in which a run's score is its last value of `metric`.

    Raises:
        ValueError: If no run has the metric.
    """
    runs.require_metric((run for group in groups for run in group.runs), metric)
    return [_row(group, metric) for group in groups]


def _row(group: Group, metric: str) -> Row:
    scored = [run for run in group.runs if run.series(metric).size]
    if not scored:
        return Row(group.label, 0, metric, note="; ".join(_left_out(group, metric)))
    series = [run.series(metric) for run in scored]
    steps, scores = np.array([each[:, -1] for each in series]).T
    best = np.array([each[1].max() for each in series])
    with np.errstate(invalid="ignore"):  # Infinite scores have no deviation.
        spreads = float(scores.std()), float(best.mean()), float(best.std())
    return Row(
        group.label,
        len(scored),
        metric,
        *_with_interval(scores, "mean"),
        *_with_interval(scores, "iqm"),
        *spreads,
        int(steps.min()),
        int(steps.max()),
        float(np.mean([run.records[-1]["seconds"] for run in scored])),
        "; ".join([*_caveats(scored, scores), *_left_out(group, metric)]),
    )


def _with_interval(scores: np.ndarray, statistic: str) -> tuple[float, float | None, float | None]:
    value, low, high = map(float, statistics.estimate(scores, statistic))
    return (value, None, None) if np.isnan(low) else (value, low, high)


def _caveats(scored: list[runs.Run], scores: np.ndarray) -> list[str]:
    short = [run for run in scored if run.is_cut_short()]
    at_target = sum(run.reached_target() for run in short)
    counts = {
        "ended early at the target return": at_target,
        "unfinished": len(short) - at_target,
        "with a score that is not finite": int(np.sum(~np.isfinite(scores))),
    }
    too_few = ["too few runs for an interval"] if len(scored) < statistics.LEAST_RUNS else []
    return [*too_few, *(f"{_runs(count)} {what}" for what, count in counts.items() if count)]


def _left_out(group: Group, metric: str) -> list[str]:
    counts = {
        "no evaluation yet": sum(not run.records for run in group.runs),
        f"no {metric}": sum(
            bool(run.records and not run.series(metric).size) for run in group.runs
        ),
    }
    return [f"{_runs(count)} left out with {what}" for what, count in counts.items() if count]


def _runs(count: int) -> str:
    return f"{count} run{'s' * (count > 1)}"
