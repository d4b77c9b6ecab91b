"""Draws the groups' curves: one metric at the size of a paper's column, or an overview of many."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from per_tfagents._util import extras
from per_tfagents.experiments.report import aggregate, statistics
from per_tfagents.experiments.report.results import Results, printable
from per_tfagents.experiments.report.runs import RETURN

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Style = dict[str, Any]

# The metadata leaves the date out, so that the same runs give the same file.
FORMATS: dict[str, dict[str, None]] = {
    ".png": {},
    ".svg": {"Date": None},
    ".pdf": {"CreationDate": None},
}
_OVERVIEW = {
    RETURN: "Evaluation return",
    "train_return": "Training return",
    "effective_sample_size": "Effective sample share",
    "insert_priority": "Insert priority",
    "beta": "Beta",
    "sample_age": "Age of sampled items (inserts)",
    "first_draw_share": "Share of first-time draws",
    "replays_per_insert": "Replays per insert",
    "top_share": "Draws by the top items",
    "skipped_updates": "Skipped updates",
    "loss": "Loss",
}
_BDQN = {  # A further row of the overview, if any run has these.
    "std_replayed": "Posterior deviation, replayed",
    "std_new": "Posterior deviation, new",
    "noise_std": "Noise deviation",
    "q_size": "Size of Q",
    "bonus_share": "Share of the bonus",
}
_STYLE = {
    "font.size": 9,
    "legend.fontsize": 8,
    "legend.title_fontsize": 7,
    "legend.frameon": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.alpha": 0.25,
    "text.usetex": False,
    "text.parse_math": False,  # A name may have dollar signs.
    "pdf.fonttype": 42,  # TrueType. Publishers refuse the default, Type 3.
    "svg.hashsalt": "per_tfagents",
}
# Okabe and Ito's colours, which readers with a colour vision deficiency can tell apart.
_COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "--", "-.", ":")
_BAR = {"linewidth": 6, "solid_capstyle": "butt"}
_CHARACTERS_PER_INCH = 14
_INCHES_PER_LINE = 0.17


def draw(
    results: Results, output: Path, panel: str | None = None, statistic: str = "mean"
) -> Figure:
    """Draws each group's curves into a file, and returns the figure.

    Args:
        results: What `load` returns.
        output: A .png, .svg or .pdf.
        panel: The one metric to draw. By default the figure is an overview of many.
        statistic: What the curves show, "mean" or "iqm".
    """
    styles = _styles(results.groups)
    name = statistics.NAMES[statistic]
    notes = [f"Lines: {name} over seeds. Bands: its {statistics.INTERVAL}, unless all are equal."]
    with saved(output, *((5.5, 3), 300) if panel else ((14, 10), 100)) as figure:
        from matplotlib import ticker

        panels = {panel: figure.subplots()} if panel else _overview(figure, results, styles)
        for metric, axes in panels.items():
            for label, style in styles.items():
                notes += _draw_curve(axes, results.of(label, metric), statistic, style)
            title = (_OVERVIEW | _BDQN).get(metric, printable(metric))
            axes.set(xlabel="Environment steps", ylabel=title, xlim=(0, None))
            axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
        counts = {label: results.of(label, panel or RETURN).run.nunique() for label in styles}
        labels = [f"{label} ({n} seed{'s' * (n != 1)})" for label, n in counts.items()]
        _add_legend(figure, styles.values(), labels, " ".join(dict.fromkeys(notes)))
    return figure


def draw_arms(normalized: aggregate.Normalized, output: Path) -> Figure:
    """Draws each arm's IQM, its chance of beating the last arm, and its performance profile."""
    scores = normalized.arms
    styles, levels = _styles(scores), np.linspace(0, 1, 101)
    *_, (last, baseline) = scores.items()
    with saved(output, (9, 2.8), 200) as figure:
        means, chances, profiles = figure.subplots(1, 3)
        for row, (own, style) in enumerate(zip(scores.values(), styles.values(), strict=True)):
            marks = [(means, aggregate.with_interval(aggregate.interquartile_mean, own))]
            if own is not baseline:
                chance = aggregate.with_interval(aggregate.chance_of_improvement, own, baseline)
                marks.append((chances, chance))
            for axes, (value, low, high) in marks:
                axes.plot([low, high], [-row, -row], color=style["color"], alpha=0.4, **_BAR)
                axes.plot(value, -row, "o", color=style["color"], clip_on=False)
            above = functools.partial(aggregate.profile, levels=levels)
            value, low, high = aggregate.with_interval(above, own)
            profiles.plot(levels, value, **style)
            profiles.fill_between(levels, low, high, color=style["color"], alpha=0.18, lw=0)
        rows, span = -np.arange(len(scores)), (0.5 - len(scores), 0.5)
        means.set(xlabel="Interquartile mean of the score", ylim=span)
        means.set_yticks(rows, [textwrap.fill(arm, 24) for arm in scores])
        beating = textwrap.fill(f"Probability of beating {last}", 40)
        chances.set(xlabel=beating, xlim=(0, 1), ylim=span, yticks=[])
        chances.axvline(0.5, color="grey", lw=0.8)
        profiles.set(xlabel="Score", ylabel="Share of runs above it")
        _add_legend(figure, styles.values(), [*scores], normalized.caption)
    return figure


def _styles(labels: Iterable[str]) -> dict[str, Style]:
    looks = zip(labels, itertools.cycle(itertools.product(_DASHES, _COLORS)))
    return {label: {"linestyle": dashes, "color": color} for label, (dashes, color) in looks}


@contextlib.contextmanager
def saved(output: Path, inches: tuple[float, float], dpi: int) -> Iterator[Figure]:
    """Yields a new figure, and then saves it."""
    matplotlib = extras.require("matplotlib", "plot", "report")
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_STYLE):
        yield (figure := Figure(inches, dpi, layout="constrained"))
        output.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(output, dpi="figure", metadata=FORMATS[output.suffix.lower()])


def _overview(figure: Figure, results: Results, styles: dict[str, Style]) -> dict[str, Axes]:
    """Lays out a panel for each metric, and draws the one that shows priorities."""
    has_bdqn = (results.values.metric == "q_size").any()
    names = [*_OVERVIEW, "priorities", *(_BDQN if has_bdqn else ())]
    rows = np.repeat(names, [5, 5] + [2] * (len(names) - 2)).reshape(-1, 10).tolist()
    panels: dict[str, Axes] = figure.subplot_mosaic(rows, height_ratios=[4] + [3] * (len(rows) - 1))
    axes = panels.pop("priorities")
    for label, (run, *_) in results.groups.items():
        replay = run.records[-1].get("replay", {}) if run.records else {}
        if histogram := replay.get("priority_histogram"):
            edges, color = histogram["edges"], styles[label]["color"]
            axes.stairs(histogram["stored"], np.log10(edges), color=color)
            axes.stairs(histogram["drawn"], np.log10(edges), color=color, linestyle=":")
    axes.set(xlabel="log10 of final priority, first run", ylabel="Share stored; dotted: drawn")
    return panels


def _draw_curve(axes: Axes, rows: pd.DataFrame, statistic: str, style: Style) -> list[str]:
    """Draws a group's curve where all its runs have data, and returns what needs explaining.

    Those that remain after others have ended are no random sample of seeds, so they get no mean.
    """
    if rows.empty:
        return []
    notes, color, runs = [], style["color"], [run for _, run in rows.groupby("run")]
    start, end = max(run.step.min() for run in runs), min(run.step.max() for run in runs)
    if end - start < 0.95 * (rows.step.max() - rows.step.min()):
        notes.append("Thin lines: single runs, where their lengths differ.")
        for run in runs:
            axes.plot(run.step, run.value, ".-", color=color, lw=0.5, ms=2, alpha=0.6)
    if start <= end:
        # Runs make the same evaluation a few steps apart.
        steps = np.union1d(runs[0].step.clip(start, end), [start, end])
        scores = np.stack([np.interp(steps, run.step, run.value) for run in runs], axis=-1)
        value, low, high = statistics.estimate(scores, statistic)
        axes.plot(steps, value, **style, marker="o" if start == end else "", markersize=4)
        axes.fill_between(steps, low, high, color=color, alpha=0.18, linewidth=4 * (start == end))
        if np.isnan(value).any():
            notes.append("A curve is missing where a run's value is not finite.")
    return notes


def _add_legend(figure: Figure, styles: Iterable[Style], labels: list[str], note: str) -> None:
    """Puts a legend below the panels. The figure grows by about its height, and keeps its width."""
    from matplotlib.lines import Line2D

    handles = [Line2D([], [], **style) for style in styles]
    width = int(figure.get_figwidth() * _CHARACTERS_PER_INCH)
    labels, note = [textwrap.fill(each, width - 6) for each in labels], textwrap.fill(note, width)
    columns = max(width // (max(map(len, labels)) + 6), 1)
    figure.legend(handles, labels, loc="outside lower center", ncols=columns, title=note)
    lines = math.ceil(len("\n".join(labels).splitlines()) / columns) + len(note.splitlines())
    figure.set_figheight(figure.get_figheight() + _INCHES_PER_LINE * lines)
