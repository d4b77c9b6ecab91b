"""Compares arms over several tasks, in the way of Agarwal et al. (2021)."""

from __future__ import annotations

import dataclasses
import itertools
import textwrap
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
from absl import logging
from scipy import stats
from tabulate import tabulate

from per_tfagents.experiments.report.results import Results, printable
from per_tfagents.experiments.report.runs import ENV, NAME, Run

Scores = Sequence[np.ndarray]  # For each task, those of an arm's seeds, `[..., seeds]`.

_RESAMPLES = 2000


@dataclasses.dataclass(frozen=True)
class Normalized:
    """Each arm's scores, and for each task the two values that count as 0 and 1."""

    arms: dict[str, Scores]
    ranges: dict[str, tuple[float, float]]

    @property
    def caption(self) -> str:
        """What the numbers are."""
        return (
            f"Normalized scores on {len(self.ranges)} task{'s' * (len(self.ranges) > 1)}. On each, "
            "0 is the lowest evaluation of any run and 1 is the highest final score. Tasks count "
            "equally. Intervals are Student's t at 95%, from a stratified bootstrap over seeds."
        )


def normalized(results: Results, metric: str) -> Normalized:
    """Returns each arm's last values of `metric`, scaled, on the tasks that have all the arms.

    Raises:
        ValueError: If no task has them all, or a score is not finite.
    """
    firsts = {k: runs[0] for k, runs in results.groups.items() if not results.of(k, metric).empty}
    tasks: dict[str, dict[str, pd.DataFrame]] = {}
    for label, arm in zip(firsts, _arms([*firsts.values()]), strict=True):
        if arm in (arms := tasks.setdefault(_task(firsts[label]), {})):
            raise ValueError(f"Two groups on one task are both {arm!r}. Set their Experiment.name.")
        arms[arm] = results.of(label, metric)
    scores: dict[str, list[np.ndarray]] = {arm: [] for arms in tasks.values() for arm in arms}
    ranges = {}
    for task, arms in tasks.items():
        if missing := scores.keys() - arms.keys():
            logging.warning("%s is left out, as it has no run of %s.", task, min(missing))
            continue
        last = {arm: x.groupby("run").tail(1).value.to_numpy() for arm, x in arms.items()}
        low, high = min(x.value.min() for x in arms.values()), np.max(np.hstack([*last.values()]))
        if not np.isfinite(high - low):
            raise ValueError(f"A run on {task} has a {metric} that is not finite.")
        ranges[task] = low, high
        for arm, values in last.items():
            scores[arm].append((values - low) / (high - low or 1))
    if not ranges:
        raise ValueError(f"No task has runs of all the arms: {'; '.join(scores)}.")
    for run in itertools.chain(*results.groups.values()):
        if run.shortfall:
            logging.warning("%s counts with its last score, but is %s.", run.root, run.shortfall)
    return Normalized(dict(scores), ranges)


def _arms(runs: Sequence[Run]) -> list[str]:
    """Labels runs by their names, and by the settings in which namesakes on one task differ."""
    table = pd.DataFrame([run.settings for run in runs])
    counts = table.groupby([table[NAME].to_numpy(), np.array([*map(_task, runs)])]).nunique()
    shown = table[[name for name in counts if counts[name].max() > 1]]
    has_name = table[NAME].nunique() > 1 or shown.empty
    labels = []
    for name, (_, row) in zip(table[NAME], shown.iterrows(), strict=True):
        parts = [f"{k.removeprefix('Experiment.')}={text}" for k, text in row.dropna().items()]
        labels.append(printable(", ".join([name] * has_name + parts)))
    return labels


def _task(run: Run) -> str:
    options = (f"{k}={v}" for k, v in sorted(run.settings.items()) if k.endswith("load.gym_kwargs"))
    kept = (text for text in options if not text.endswith("=None"))
    return printable(" ".join([run.settings[ENV], *kept]))


def interquartile_mean(scores: Scores) -> np.ndarray:
    """Returns the mean of the middle half of all scores, among which each task weighs the same."""
    weights = np.hstack([np.full(x.shape[-1], 1 / x.shape[-1] / len(scores)) for x in scores])
    pooled = np.concatenate(scores, -1)
    order = np.argsort(pooled, -1)
    shares = np.diff(np.cumsum(weights[order], -1).clip(0.25, 0.75), prepend=0.25)
    return 2 * np.sum(shares * np.take_along_axis(pooled, order, -1), -1)


def chance_of_improvement(first: Scores, second: Scores) -> np.ndarray:
    """Returns how likely a run of `first` beats one of `second` on a task. A tie counts half."""
    signs = [np.sign(x[..., None] - y[..., None, :]) for x, y in zip(first, second, strict=True)]
    return np.mean([(each.mean((-1, -2)) + 1) / 2 for each in signs], 0)


def profile(scores: Scores, levels: np.ndarray) -> np.ndarray:
    """Returns the share of runs above each level, `[..., levels]`."""
    return np.mean([(x[..., None] > levels).mean(-2) for x in scores], 0)


def with_interval(statistic: Callable[..., np.ndarray], *arms: Scores) -> list[np.ndarray]:
    """Returns `statistic(*arms)` and the ends of its interval: within [0, 1], or else NaN.

    A percentile bootstrap is too narrow with few seeds. So a task's n seeds are drawn n - 1 times,
    which gives the right variance, and the interval is Student's t on the resamples' deviation.
    """
    value, random = statistic(*arms), np.random.default_rng(0)
    if min(len(x) for scores in arms for x in scores) < 2:
        return [value, value * np.nan, value * np.nan]
    drawn = [[random.choice(x, (_RESAMPLES, len(x) - 1)) for x in scores] for scores in arms]
    freedom = sum(len(x) - 1 for scores in arms for x in scores)
    radius = stats.t.ppf(0.975, freedom) * statistic(*drawn).std(0)
    radius = np.where(radius > 1e-9, radius, np.nan)
    return [value, *np.clip([value - radius, value + radius], 0, 1)]


def summarize(scores: dict[str, Scores]) -> pd.DataFrame:
    """Returns a row for each arm's IQM, and for each pair's probability of improvement."""
    rows = [("IQM", arm, "", *with_interval(interquartile_mean, x)) for arm, x in scores.items()]
    for (first, x), (second, y) in itertools.combinations(scores.items(), 2):
        rows.append(("P(better)", first, second, *with_interval(chance_of_improvement, x, y)))
    table = pd.DataFrame(rows, columns=["measure", "arm", "than", "value", "ci_low", "ci_high"])
    return table.astype(dict.fromkeys(table.columns[3:], float))


def rounded(table: pd.DataFrame) -> pd.DataFrame:
    """Returns the summary as text."""
    return table.map(lambda x: x if isinstance(x, str) else "" if np.isnan(x) else f"{x:.2f}")


def table(scores: Normalized) -> str:
    """Returns the summary in aligned columns, and then what the numbers are."""
    rows = rounded(summarize(scores.arms))
    text = tabulate(rows.to_numpy(), [*rows.columns], "plain", disable_numparse=True)
    ranges = [f"{task}: from {x[0]:.4g} to {x[1]:.4g}." for task, x in scores.ranges.items()]
    return "\n".join([text, "", textwrap.fill(scores.caption, 100), *ranges])
