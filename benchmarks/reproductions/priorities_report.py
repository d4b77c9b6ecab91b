"""Prints the table of `priorities`, and draws its figure.

A run's score is the mean of all its evaluations, on its task's scale, so it rewards early learning.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from absl import app, flags
from matplotlib.figure import Figure
from scipy import stats

from benchmarks import results
from benchmarks.reproductions.priorities import EVALUATIONS, TASKS
from per_tfagents.experiments.report import aggregate

_SOLVED = 0.8

_BASELINE = flags.DEFINE_string("baseline", "uniform", "The arm that the others are set against.")
_STAGE = flags.DEFINE_enum("stage", "confirm", ["screen", "confirm"], "Seeds from 100 on screen.")


def scored(row: dict[str, Any]) -> dict[str, Any]:
    """Adds a run's scores. One that never solves its task counts as needing all its steps."""
    task = TASKS[row["task"]]
    curve = (np.maximum(row["curve"], task.floor) - task.floor) / (task.good - task.floor)
    solved = np.flatnonzero(curve >= _SOLVED)
    return row | {
        "group": task.group,
        "score": curve.mean(),
        "end": curve[-EVALUATIONS // 5 :].mean(),
        "steps": (solved[0] + 1) / EVALUATIONS if len(solved) else 1.0,
    }


def gain(arm: pd.DataFrame, baseline: pd.DataFrame) -> tuple[float, float]:
    """Returns the mean gain over the arm's tasks, and the radius of Welch's 95% interval."""
    own = arm.groupby("task").score.agg(["mean", "sem", "count"])
    other = baseline.groupby("task").score.agg(["mean", "sem", "count"]).loc[own.index]
    both = pd.concat([own, other])
    parts = (both["sem"].to_numpy() / len(own)) ** 2
    freedom = parts.sum() ** 2 / np.sum(parts**2 / (both["count"].to_numpy() - 1))
    radius = stats.t.ppf(0.975, freedom) * parts.sum() ** 0.5
    return float((own["mean"] - other["mean"]).mean()), float(radius)


def _ratio(arm: pd.DataFrame, baseline: pd.DataFrame, column: str) -> float:
    """Returns the geometric mean over tasks of the ratio of the two means."""
    own, other = (runs.groupby("task")[column].mean() for runs in (arm, baseline))
    return float(np.exp(np.log(own / other).mean()))


def _groups(runs: pd.DataFrame) -> list[tuple[str, pd.DataFrame]]:
    return [*runs.groupby("group", sort=False), ("all", runs)]


def _summary(arm: pd.DataFrame, baseline: pd.DataFrame) -> dict[str, str]:
    cells = {}
    for group, runs in _groups(arm):
        mean, radius = np.multiply(100, gain(runs, baseline))
        cells[group] = f"{mean:+.0f}" + (f" ± {radius:.0f}" if np.isfinite(radius) else "")
    for column in ("score", "end"):
        scores = [runs[column].to_numpy() for _, runs in arm.groupby("task")]
        cells[f"IQM of {column}"] = f"{aggregate.interquartile_mean(scores):.2f}"
    return cells | {
        "steps where rare": f"{_ratio(arm[arm.group == 'rare'], baseline, 'steps'):.2f}",
        "pull of noise": f"{arm.pull_of_noise.mean():.2f}",
        "time": f"{_ratio(arm, baseline, 'seconds'):.2f}",
    }


def _draw(runs: pd.DataFrame, baseline: pd.DataFrame) -> None:
    others = runs[runs.arm != _BASELINE.value]
    names, groups = [*others.arm.unique()], _groups(others)
    figure = Figure((10.5, 1.3 + 0.35 * len(names)), layout="constrained")
    row = figure.subplots(1, len(groups), sharex=True, sharey=True, squeeze=False)[0]
    for axes, (group, own) in zip(row, groups, strict=True):
        for name, arm in own.groupby("arm"):
            mean, radius = np.multiply(100, gain(arm, baseline))
            axes.errorbar(mean, names.index(name), xerr=radius, fmt="o", color="C0")
        axes.axvline(0, color="grey", linewidth=0.8)
        axes.set_title(f"{group}, {own.task.nunique()} tasks", fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    row[0].set(yticks=range(len(names)), yticklabels=names, ylim=(len(names) - 0.5, -0.5))
    label = f"Gain over {_BASELINE.value}, in percent of a task's range, with 95% intervals"
    figure.supxlabel(label, fontsize=10)
    figure.savefig(results.path("priorities.png"), dpi=100)


def main(_: list[str]) -> None:
    rows = [scored({"pull_of_noise": np.nan} | row) for row in results.load("priorities")]
    runs = pd.DataFrame(sorted(rows, key=lambda row: [*TASKS].index(row["task"])))
    runs = runs[(runs.seed >= 100) == (_STAGE.value == "screen")]
    baseline = runs[runs.arm == _BASELINE.value]
    table = {name: _summary(arm, baseline) for name, arm in runs.groupby("arm", sort=False)}
    print(pd.DataFrame(table).T.fillna("").to_markdown(disable_numparse=True))
    _draw(runs, baseline)


if __name__ == "__main__":
    app.run(main)
