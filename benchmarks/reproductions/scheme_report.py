"""Prints the tables and draws the figures of the study of schemes, from its recorded curves."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np
from absl import app
from matplotlib.figure import Figure

from benchmarks import results
from benchmarks.reproductions import scheme_scores
from benchmarks.reproductions.scheme_cases import (
    CLASSIC,
    MINATAR,
    SCHEMES,
    TASKS,
    TUNED_UNIFORM,
    UNIFORM,
)

_SCORES = ("Whole run", "Last fifth", "Equal time: whole", "Equal time: last fifth")
_PALETTE = ("#999999", "#000000", "#0072B2", "#009E73", "#D55E00", "#CC79A7")
_COLORS = dict(zip(SCHEMES, _PALETTE, strict=True))


@dataclasses.dataclass(frozen=True)
class Curves:
    """One scheme's runs on one task. Each array is `[seeds, evaluations]`."""

    by_steps: np.ndarray
    by_time: np.ndarray
    run_seconds: float
    budget_seconds: float

    def scores(self) -> list[np.ndarray]:
        """Returns each seed's score, for each of `_SCORES`."""
        kinds = (scheme_scores.whole_run, scheme_scores.last_fifth)
        return [kind(curves) for curves in (self.by_steps, self.by_time) for kind in kinds]


def load(task: str) -> dict[str, Curves]:
    """Returns the curves of each scheme that ran. The time budget is the fastest one's run."""
    runs = [run for run in results.load("schemes") if run["task"] == task]
    returns, seconds = (
        {
            scheme: np.array(own)
            for scheme in SCHEMES
            if (own := [run[column] for run in runs if run["scheme"] == scheme])
        }
        for column in ("returns", "seconds")
    )
    lengths = {scheme: float(np.median(each[:, -1])) for scheme, each in seconds.items()}
    budget, floor = min(lengths.values(), default=0), TASKS[task].floor
    return {
        scheme: Curves(
            each,
            scheme_scores.by_time(each, seconds[scheme], budget, floor),
            lengths[scheme],
            budget,
        )
        for scheme, each in returns.items()
    }


def _print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for cells in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(cells), "|")
    print()


def _cell(scores: np.ndarray, baseline: np.ndarray, digits: int) -> str:
    """Returns the mean and its interval, in bold if it differs from the baseline's."""
    mean, low, high = (f"{each:.{digits}f}" for each in scheme_scores.bootstrap(scores))
    _, least_gain, most_gain = scheme_scores.mean_gain([scores], [baseline])
    mark = "" if least_gain <= 0 <= most_gain else "**"
    return f"{mark}{mean}{mark} ({low} to {high})"


def print_tasks(tasks: dict[str, dict[str, Curves]], digits: int) -> None:
    rows = []
    for task, schemes in tasks.items():
        for scheme, curves in schemes.items():
            pairs = zip(curves.scores(), schemes[UNIFORM].scores(), strict=True)
            cells = [_cell(*pair, digits) for pair in pairs]
            rows.append([task * (scheme == UNIFORM), scheme, *cells, f"{curves.run_seconds:.0f}"])
    _print_table(["Task", "Scheme", *_SCORES, "Seconds"], rows)


def print_gains(tasks: dict[str, dict[str, Curves]], baseline: str) -> None:
    """Prints each scheme's gain over the baseline, in percent of a task's range of returns."""

    def percent(scheme: str, score: int) -> list[np.ndarray]:
        return [
            100 * schemes[scheme].scores()[score] / (TASKS[task].solved - TASKS[task].floor)
            for task, schemes in tasks.items()
        ]

    rows = []
    for scheme in SCHEMES:
        if scheme != baseline and all({scheme, baseline} <= set(each) for each in tasks.values()):
            gains = [
                scheme_scores.mean_gain(percent(scheme, score), percent(baseline, score))
                for score in range(len(_SCORES))
            ]
            rows.append([scheme, *("{:+.1f} ({:+.1f} to {:+.1f})".format(*g) for g in gains)])
    _print_table([f"Gain over {baseline}", *_SCORES], rows)


def draw(tasks: dict[str, dict[str, Curves]], name: str) -> None:
    """Draws each task's mean curves and their intervals, against steps and against time."""
    figure = Figure((10, 0.6 + 2.5 * len(tasks)), layout="constrained")
    grid = figure.subplots(len(tasks), 2, sharey="row", squeeze=False)
    shares = np.linspace(0, 1, scheme_scores.EVALUATIONS + 1)[1:]
    for (task, schemes), (left, right) in zip(tasks.items(), grid, strict=True):
        for scheme, curves in schemes.items():
            for axes, end, returns in (
                (left, TASKS[task].steps / 1000, curves.by_steps),
                (right, curves.budget_seconds, curves.by_time),
            ):
                mean, low, high = scheme_scores.bootstrap(returns.T, 2000)
                axes.plot(end * shares, mean, color=_COLORS[scheme], label=scheme)
                axes.fill_between(end * shares, low, high, color=_COLORS[scheme], alpha=0.12, lw=0)
        left.set(ylabel=f"{task} return", xlabel="Thousands of environment steps")
        right.set(xlabel="Seconds of training")
        # A few crashes on LunarLander would otherwise flatten all its curves.
        bottom, top = left.get_ylim()
        left.set_ylim(max(bottom, TASKS[task].floor - 0.2 * (top - TASKS[task].floor)), top)
    for axes in grid.flat:
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    handles, labels = grid[0, 0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside upper center", ncols=len(labels), frameon=False)
    figure.savefig(results.path(name), dpi=100)


def main(_: list[str]) -> None:
    for names, plot, digits in ((CLASSIC, "schemes.png", 0), (MINATAR, "schemes_minatar.png", 1)):
        tasks = {name: schemes for name in names if UNIFORM in (schemes := load(name))}
        if tasks:
            print_tasks(tasks, digits)
            draw(tasks, plot)
        if tasks and names is CLASSIC:
            print_gains(tasks, UNIFORM)
            print_gains(tasks, TUNED_UNIFORM)


if __name__ == "__main__":
    app.run(main)
