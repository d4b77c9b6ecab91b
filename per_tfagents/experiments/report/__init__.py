"""Compares groups of runs in a figure and a table. docs/studies.md is the manual."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from per_tfagents.experiments.report import figure, tables
from per_tfagents.experiments.report.figure import draw
from per_tfagents.experiments.report.groups import Group, load
from per_tfagents.experiments.report.runs import DEFAULT_METRIC, Run
from per_tfagents.experiments.report.tables import table, write_table

__all__ = ["Group", "Run", "draw", "load", "make", "table", "write_table"]


def make(
    roots: Sequence[Path],
    output: Path | None = None,
    table_file: Path | None = None,
    panel: str | None = None,
    statistic: str = "mean",
) -> str:
    """Writes a figure and a table of the runs in `roots`, and returns the table for a terminal.

    Args:
        roots: Run folders, or any folders above them.
        output: The .png, .svg or .pdf to draw into, if any.
        table_file: The .csv or .md to write, if any.
        panel: The one metric to draw, and to score the runs by. By default the figure has many,
            and the score is `eval_return`.
        statistic: What the curves show, "mean" or "iqm".

    Raises:
        ValueError: If a file has another suffix, a folder has no runs, or no run has the metric.
            Nothing is written then.
    """
    if output:
        figure.check_options(output, statistic)
    if table_file:
        tables.check_suffix(table_file)
    groups = load(roots)
    metric = panel or DEFAULT_METRIC
    text = table(groups, metric)
    if table_file:
        write_table(groups, table_file, metric)
    if output:
        draw(groups, output, panel, statistic)
    return text
