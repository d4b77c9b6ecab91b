"""Compares groups of runs in a figure and a table. docs/studies.md is the manual."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from per_tfagents._util import checks
from per_tfagents.experiments.report import aggregate
from per_tfagents.experiments.report.figure import FORMATS, draw, draw_arms
from per_tfagents.experiments.report.results import Results, load
from per_tfagents.experiments.report.runs import RETURN
from per_tfagents.experiments.report.summary import WRITERS, as_csv, as_markdown, summarize, table

__all__ = ["Results", "draw", "load", "make", "summarize", "table"]


def make(
    roots: Sequence[Path],
    output: Path | None = None,
    table_file: Path | None = None,
    panel: str | None = None,
    statistic: str = "mean",
    over_tasks: bool = False,
) -> str:
    """Writes a figure and a table of the runs in `roots`, and returns the table for a terminal.

    Args:
        roots: Run folders, or any folders above them.
        output: The .png, .svg or .pdf to draw into, if any.
        table_file: The .csv or .md to write, if any.
        panel: The one metric to draw, and to score the runs by. By default the figure has many,
            and the score is `eval_return`.
        statistic: What the curves show, "mean" or "iqm".
        over_tasks: Whether the table and the figure combine each arm's scores on all tasks.

    Raises:
        ValueError: If a file has another suffix, a folder has no runs, or no run has the metric.
            Nothing is written then.
    """
    for path, suffixes in ((output, tuple(FORMATS)), (table_file, tuple(WRITERS))):
        if path:
            checks.one_of(f"The suffix of {path}", path.suffix.lower(), suffixes)
    results, metric = load(roots), panel or RETURN
    if metric not in (known := {RETURN, *results.values.metric}):
        raise ValueError(f"No run has a number for {metric!r}. {checks.suggestion(metric, known)}")
    scores = aggregate.normalized(results, metric) if over_tasks else None
    if table_file:
        if scores is None:
            text = WRITERS[table_file.suffix.lower()](results, metric)
        elif table_file.suffix.lower() == ".csv":
            text = as_csv(aggregate.summarize(scores.arms).replace(float("nan"), None))
        else:
            rows = aggregate.rounded(aggregate.summarize(scores.arms))
            text = as_markdown(rows, scores.caption)
        table_file.parent.mkdir(parents=True, exist_ok=True)
        table_file.write_bytes(text.encode(errors="backslashreplace"))
    if output:
        draw(results, output, panel, statistic) if scores is None else draw_arms(scores, output)
    return table(results, metric) if scores is None else aggregate.table(scores)
