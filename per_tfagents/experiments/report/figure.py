"""Draws the groups' curves: one metric at the size of a paper's column, or an overview of many."""

from __future__ import annotations

import dataclasses
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from per_tfagents._util import checks, extras
from per_tfagents.experiments.report import curves, runs, statistics
from per_tfagents.experiments.report.groups import Group

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# The metadata leaves the date out, so that the same runs give the same file.
_FORMATS: dict[str, dict[str, None]] = {
    ".png": {},
    ".svg": {"Date": None},
    ".pdf": {"CreationDate": None},
}
_OVERVIEW = {
    "eval_return": "Evaluation return",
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
_STATISTIC_NAMES = {"mean": "mean", "iqm": "interquartile mean"}
_STYLE = {
    "font.size": 9,
    "legend.fontsize": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.alpha": 0.25,
    "text.usetex": False,
    "pdf.fonttype": 42,  # TrueType. Publishers refuse the default, Type 3.
    "svg.hashsalt": "per_tfagents",
}
# Okabe and Ito's colours, which readers with a colour vision deficiency can tell apart.
_COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MARKERS = "osD^v"
_PANEL_INCHES = (5.5, 3.0)
_OVERVIEW_INCHES = (14.0, 10.0)
_MARGIN_INCHES = 0.08
_NOTE_POINTS = 7
_CHARACTERS_PER_INCH = 15


@dataclasses.dataclass(frozen=True)
class _Drawn:
    """The curve of one group in one panel, and how many runs it is made of."""

    segments: list[curves.Segment]
    runs: int


def check_options(output: Path, statistic: str) -> None:
    """Raises a `ValueError` unless `draw` can write that kind of file, and knows the statistic."""
    if output.suffix.lower() not in _FORMATS:
        raise ValueError(f"The report must end in one of {', '.join(_FORMATS)}, got {output}.")
    checks.one_of("statistic", statistic, tuple(_STATISTIC_NAMES))


def draw(
    groups: Sequence[Group], output: Path, panel: str | None = None, statistic: str = "mean"
) -> Figure:
    """Draws each group's curves into a file, and returns the figure.

    Args:
        groups: What `load` returns.
        output: A .png, .svg or .pdf.
        panel: The one metric to draw. By default the figure is an overview of many.
        statistic: What the curves show, "mean" or "iqm".

    Raises:
        ValueError: If the file has another suffix, or no run has the metric.
    """
    check_options(output, statistic)
    if panel:
        runs.require_metric((run for group in groups for run in group.runs), panel)
    with _matplotlib().rc_context(_STYLE):
        inches = _PANEL_INCHES if panel else _OVERVIEW_INCHES
        figure = _matplotlib(".figure").Figure(inches, dpi=300 if panel else 100)
        _matplotlib(".backends.backend_agg").FigureCanvasAgg(figure)  # For measuring text.
        styles = _styles(len(groups))
        panels = {panel: figure.subplots()} if panel else _overview(figure, groups, styles)
        drawn = [
            _draw_panel(axes, groups, metric, statistic, styles) for metric, axes in panels.items()
        ]
        labels = [_label(*pair) for pair in zip(groups, drawn[0], strict=True)]
        note = _note([curve for each in drawn for curve in each], statistic)
        _add_legend_and_note(figure, labels, styles, note)
        output.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(output, dpi="figure", metadata=_FORMATS[output.suffix.lower()])
    return figure


def _matplotlib(submodule: str = "") -> Any:
    return extras.require(f"matplotlib{submodule}", "plot", "report")


def _styles(count: int) -> list[dict[str, Any]]:
    """Returns a line style for each group. Where colours are close, markers differ."""
    if count <= len(_COLORS):
        return [{"color": color} for color in _COLORS[:count]]
    colormaps = _matplotlib().colormaps
    if count <= 10:
        return [{"color": color} for color in colormaps["tab10"].colors[:count]]
    return [
        {"color": tuple(color), "marker": _MARKERS[index % len(_MARKERS)], "markersize": 3}
        for index, color in enumerate(colormaps["turbo"](np.linspace(0.03, 0.97, count)))
    ]


def _overview(
    figure: Figure, groups: Sequence[Group], styles: list[dict[str, Any]]
) -> dict[str, Axes]:
    """Lays out a panel for each metric, and draws the one that shows priorities."""
    has_bdqn = any(run.series("q_size").size for group in groups for run in group.runs)
    metrics, rows = [*_OVERVIEW, *(_BDQN if has_bdqn else ())], 2 + has_bdqn
    grid = figure.add_gridspec(2, 1, height_ratios=(2, 1.5 * rows))
    top, bottom = grid[0].subgridspec(1, 2), grid[1].subgridspec(rows, 5)
    cells = [top[0], top[1], *(bottom[index] for index in range(5 * rows))]
    panels = [figure.add_subplot(cell) for cell in cells]
    priorities = panels.pop(len(_OVERVIEW))
    for group, style in zip(groups, styles, strict=True):
        lasts = [run.records[-1] for run in group.runs if run.records]
        if lasts and (histogram := lasts[0].get("replay", {}).get("priority_histogram")):
            edges, color = histogram["edges"], style["color"]
            priorities.stairs(histogram["stored"], edges, color=color)
            priorities.stairs(histogram["drawn"], edges, color=color, linestyle=":")
            priorities.set_xscale("log")
            priorities.tick_params(which="minor", labelbottom=False)
    priorities.set(xlabel="Final priority, in the first run", ylabel="Share stored; dotted: drawn")
    return dict(zip(metrics, panels, strict=True))


def _draw_panel(
    axes: Axes, groups: Sequence[Group], metric: str, statistic: str, styles: list[dict[str, Any]]
) -> list[_Drawn]:
    drawn = []
    for group, style in zip(groups, styles, strict=True):
        series = [each for run in group.runs if (each := run.series(metric)).size]
        drawn.append(_Drawn(curves.segments(series, statistic), len(series)))
        for segment in drawn[-1].segments:
            _draw_segment(axes, segment, style)
    axes.set(xlabel="Environment steps", ylabel=_plain((_OVERVIEW | _BDQN).get(metric, metric)))
    axes.xaxis.set_major_formatter(_matplotlib(".ticker").EngFormatter(sep=""))
    axes.set_xlim(left=0)
    return drawn


def _draw_segment(axes: Axes, segment: curves.Segment, style: dict[str, Any]) -> None:
    steps, (value, low, high), color = segment.steps, segment.estimate, style["color"]
    if len(steps) == 1:
        face = color if segment.is_complete else "none"
        axes.plot(steps, value, **{"marker": "o", "markersize": 4, **style}, markerfacecolor=face)
        if np.isfinite(low).any():
            axes.vlines(steps, low, high, color=color, alpha=0.3, linewidth=4)
    elif segment.is_complete:
        axes.plot(steps, value, **style, linewidth=1.5, markevery=max(len(steps) // 8, 1))
        if np.isfinite(low).any():
            axes.fill_between(steps, low, high, color=color, alpha=0.18, linewidth=0)
    else:
        axes.plot(steps, value, color=color, linewidth=1.1, linestyle=(0, (1, 1.2)))
    if segment.ends_a_run:
        axes.plot(steps[-1:], value[-1:], color=color, marker="x", markersize=4, linestyle="")


def _label(group: Group, drawn: _Drawn) -> str:
    total = len(group.runs)
    count = f"{total} run{'s' * (total > 1)}"
    if drawn.runs < total:
        count = f"{drawn.runs} of {count}"
    too_few = ", too few for a band" if 0 < drawn.runs < statistics.LEAST_RUNS else ""
    return f"{group.label} ({count}{too_few})"


def _note(drawn: list[_Drawn], statistic: str) -> str:
    """Says what each kind of mark in the figure is."""
    segments = [segment for curve in drawn for segment in curve.segments]
    name = _STATISTIC_NAMES[statistic]
    note = f"Lines: {name} over seeds."
    if any(np.isfinite(segment.estimate.low).any() for segment in segments):
        note += f" Bands: {statistics.INTERVAL} of the {name}, at each step."
    if not all(segment.is_complete for segment in segments):
        note += " Dotted: only the runs that have data there, which are a biased sample."
    if any(segment.ends_a_run for segment in segments):
        note += " \N{MULTIPLICATION SIGN}: a run ends before others."
    if any(np.isnan(segment.estimate.value).any() for segment in segments):
        note += " A curve is missing where a run's value is not finite."
    return note


def _plain(text: str) -> str:
    """Keeps Matplotlib from reading text between dollar signs as a formula."""
    return text.encode(errors="replace").decode().replace("$", r"\$")


def _add_legend_and_note(
    figure: Figure, labels: list[str], styles: list[dict[str, Any]], note: str
) -> None:
    """Puts both below the panels. The figure grows by their height, and keeps its width."""
    width, height = figure.get_size_inches()
    line_length = int(width * _CHARACTERS_PER_INCH)
    text = figure.text(
        0.5,
        0,
        textwrap.fill(note, int(1.2 * line_length)),
        fontsize=_NOTE_POINTS,
        color="0.3",
        ha="center",
        va="bottom",
    )
    handles = [_matplotlib(".lines").Line2D([], [], **style) for style in styles]
    for columns in range(min(len(labels), 4), 0, -1):
        legend = figure.legend(
            handles, ["-"] * len(labels), loc="lower center", ncols=columns, frameon=False
        )
        # A label that starts with an underscore would be dropped if it were passed above.
        for entry, label in zip(legend.get_texts(), labels, strict=True):
            entry.set_text(_plain(textwrap.fill(label, int(0.9 * line_length))))
        if columns == 1 or legend.get_window_extent().width <= figure.bbox.width * 0.98:
            break
        legend.remove()
    note_top = _MARGIN_INCHES + text.get_window_extent().height / figure.dpi
    legend_top = note_top + legend.get_window_extent().height / figure.dpi + _MARGIN_INCHES
    total = height + legend_top
    figure.set_size_inches(width, total)
    text.set_y(_MARGIN_INCHES / total)
    legend.set_bbox_to_anchor((0.5, note_top / total))
    figure.set_layout_engine("constrained", rect=(0, legend_top / total, 1, height / total))
