"""Writes the groups' results for a terminal, as CSV, or as Markdown."""

from __future__ import annotations

import csv
import dataclasses
import io
import math
import re
import textwrap
from collections.abc import Sequence
from pathlib import Path

from per_tfagents.experiments.report import runs, statistics, summary
from per_tfagents.experiments.report.groups import Group

_FORMATS = (".csv", ".md")
_COLUMNS = [field.name for field in dataclasses.fields(summary.Row)]
_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_MONTH = (
    "jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?"
    "|oct(ober)?|nov(ember)?|dec(ember)?"
)
# What a spreadsheet takes for a number, a date, a time, a truth value or an error.
_NOT_TEXT = re.compile(
    rf"(?=.*\d)([\d\s.,:/%$\u20ac\u00a3()+-]|(?<=[\d.])[etz]|[ap]m$|{_MONTH})+"
    r"|\s*(true|false|#n/a|#[a-z/0]+[!?])\s*",
    re.IGNORECASE,
)


def table(groups: Sequence[Group], metric: str = runs.DEFAULT_METRIC) -> str:
    """Returns a row for each group, in aligned columns, and then what the numbers are.

    Raises:
        ValueError: If no run has the metric.
    """
    rows = summary.rows(groups, metric)
    decimals = _decimals(rows)
    final, best = (
        ("final return", "best return")
        if metric == runs.DEFAULT_METRIC
        else (f"final {metric}", "highest")
    )

    def fill(pattern: str, *values: float | None) -> str:
        return "-" if None in values else pattern.format(*(f"{v:.{decimals}f}" for v in values))

    lines = [["group", "runs", "steps", final, "95% CI", "IQM", "95% CI", best, "seconds"]]
    for row in rows:
        steps = dict.fromkeys(f"{each or 0:,}" for each in (row.steps_min, row.steps_max))
        lines.append(
            [
                row.group,
                str(row.runs),
                " to ".join(steps),
                fill("{} +- {}", row.mean, row.std),
                fill("[{}, {}]", row.ci_low, row.ci_high),
                fill("{}", row.iqm),
                fill("[{}, {}]", row.iqm_ci_low, row.iqm_ci_high),
                fill("{} +- {}", row.best, row.best_std),
                "-" if row.seconds is None else f"{row.seconds:.0f}",
            ]
        )
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    aligned = [
        "  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])])
        for line in lines
    ]
    caption = textwrap.fill(f"{_caption(metric)} +- is the standard deviation.", 100)
    notes = [f"{row.group}: {row.note}." for row in rows if row.note]
    return "\n".join([*aligned, "", caption, *notes])


def check_suffix(path: Path) -> None:
    """Raises a `ValueError` unless `write_table` can write that kind of file."""
    if path.suffix.lower() not in _FORMATS:
        raise ValueError(f"The table must end in one of {', '.join(_FORMATS)}, got {path}.")


def write_table(groups: Sequence[Group], path: Path, metric: str = runs.DEFAULT_METRIC) -> None:
    """Writes a row for each group into `path`, a .csv with every digit or a rounded .md.

    Raises:
        ValueError: If the file has another suffix, or no run has the metric.
    """
    check_suffix(path)
    rows = summary.rows(groups, metric)
    text = _csv(rows) if path.suffix.lower() == ".csv" else _markdown(rows, metric)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(errors="backslashreplace"))


def _caption(metric: str) -> str:
    return (
        f"Mean and interquartile mean (IQM) over seeds of each run's last {metric}, each with its "
        f"{statistics.INTERVAL} (CI)."
    )


def _decimals(rows: list[summary.Row]) -> int:
    """Returns one decimal for scores like CartPole's, and enough for three digits of small ones."""
    sizes = [abs(row.mean) for row in rows if row.mean and math.isfinite(row.mean)] or [5]
    size = max(min(sizes), max(sizes) / 100)  # A mean that is near zero by chance needs no more.
    return 1 if size >= 5 else 2 - math.floor(math.log10(size))


def _csv(rows: list[summary.Row]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(_COLUMNS)
    for row in map(dataclasses.astuple, rows):
        writer.writerow(_as_text(cell) if isinstance(cell, str) else cell for cell in row)
    return text.getvalue()


def _as_text(cell: str) -> str:
    """Puts an apostrophe before text that a spreadsheet would run, or would convert."""
    return f"'{cell}" if _FORMULA.match(cell) or _NOT_TEXT.fullmatch(cell) else cell


def _markdown(rows: list[summary.Row], metric: str) -> str:
    decimals = _decimals(rows)
    columns = [name for name in _COLUMNS if name != "metric"]

    def cell(row: summary.Row, column: str) -> str:
        value = getattr(row, column)
        if isinstance(value, float):
            return f"{value:.{0 if column == 'seconds' else decimals}f}"
        return "" if value is None else _escape_markdown(str(value))

    lines = [
        columns,
        ["---" if column in ("group", "note") else "---:" for column in columns],
        *([cell(row, column) for column in columns] for row in rows),
    ]
    body = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    return f"{body}\n{_escape_markdown(_caption(metric))}\n"


def _escape_markdown(text: str) -> str:
    """Escapes what would end a cell or start markup. An underscore inside a word does neither."""
    return re.sub(r"[\\|*`<\[$~&]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
