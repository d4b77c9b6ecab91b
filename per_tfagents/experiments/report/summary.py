"""Sums up each group's final scores in a row, for a terminal, as CSV, or as Markdown."""

from __future__ import annotations

import collections
import math
import re
import textwrap
from typing import Any

import numpy as np
import pandas as pd
from tabulate import tabulate

from per_tfagents.experiments.report import statistics
from per_tfagents.experiments.report.results import Results, printable
from per_tfagents.experiments.report.runs import RETURN

_INTERVALS = {"mean": ("ci_low", "ci_high"), "iqm": ("iqm_ci_low", "iqm_ci_high")}
_SCORES = ["mean", *_INTERVALS["mean"], "iqm", *_INTERVALS["iqm"], "std", "best", "best_std"]
_COLUMNS = ["group", "runs", "metric", *_SCORES, "steps_min", "steps_max", "seconds", "note"]


def summarize(results: Results, metric: str = RETURN) -> pd.DataFrame:
    """Returns a row for each group, in which a run's score is its last value of `metric`.

    docs/studies.md explains the columns. A number that does not exist is None, and one that a
    score which is not finite has spoilt is NaN.
    """
    rows = [dict.fromkeys(_COLUMNS) | _row(results, label, metric) for label in results.groups]
    return pd.DataFrame(rows, dtype=object)


def _row(results: Results, label: str, metric: str) -> dict[str, Any]:
    by_run = results.of(label, metric).groupby("run")
    last = by_run.tail(1).set_index("run")
    scores = last.value.to_numpy()
    row = {"group": label, "runs": len(last), "metric": printable(metric)}
    remarks = [
        run.shortfall if str(run.root) in last.index else f"left out with no {row['metric']}"
        for run in results.groups[label]
    ]
    remarks += ["with a score that is not finite"] * int(np.sum(~np.isfinite(scores)))
    counts = collections.Counter(filter(None, remarks))
    notes = [f"{count} run{'s' * (count > 1)} {what}" for what, count in sorted(counts.items())]
    if len(set(scores)) == 1 and np.isfinite(scores[0]):
        notes.append(
            f"no interval, as {'all seeds are equal' if scores[1:].size else 'it has one seed'}"
        )
    if scores.size:
        for statistic, ends in _INTERVALS.items():
            row[statistic], *interval = map(float, statistics.estimate(scores, statistic))
            row |= {} if math.isnan(interval[0]) else dict(zip(ends, interval, strict=True))
        best = by_run.value.max().to_numpy()
        with np.errstate(invalid="ignore"):  # Infinite scores have no deviation.
            row |= {"std": scores.std(), "best": best.mean(), "best_std": best.std()}
        seconds = results.of(label, "seconds").groupby("run").value.last()[last.index].mean()
        row |= {"steps_min": last.step.min(), "steps_max": last.step.max(), "seconds": seconds}
    return row | {"note": "; ".join(notes)}


def _rounded(results: Results, metric: str) -> pd.DataFrame:
    """Returns the summary as text: one decimal for large scores, and three digits of small ones."""
    rows = summarize(results, metric)
    sizes = [abs(mean) for mean in rows["mean"] if mean and math.isfinite(mean)] or [5]
    size = max(min(sizes), max(sizes) / 100)  # A mean that is near zero by chance needs no more.
    decimals = 1 if size >= 5 else 2 - math.floor(math.log10(size))
    formats = dict.fromkeys(_SCORES, f".{decimals}f") | {"seconds": ".0f"}
    formats |= {"steps_min": ",", "steps_max": ","}
    return rows.apply(
        lambda cells: ["" if c is None else format(c, formats.get(cells.name, "")) for c in cells]
    )


def _caption(metric: str) -> str:
    return (
        f"Mean and interquartile mean (IQM) over seeds of each run's last {printable(metric)}, "
        f"each with its {statistics.INTERVAL} (CI)."
    )


def table(results: Results, metric: str = RETURN) -> str:
    """Returns the summary in aligned columns, and then what the numbers are."""
    rows = _rounded(results, metric)

    def joined(pattern: str, *columns: str) -> list[str]:
        return [pattern.format(*row) if all(row) else "-" for row in rows[[*columns]].to_numpy()]

    steps = [" to ".join(dict.fromkeys(row)) for row in rows[["steps_min", "steps_max"]].to_numpy()]
    columns = [
        ("group", rows.group),
        ("runs", rows.runs),
        ("steps", steps),
        ("final", joined("{} +- {}", "mean", "std")),
        ("95% CI", joined("[{}, {}]", *_INTERVALS["mean"])),
        ("IQM", rows.iqm),
        ("95% CI", joined("[{}, {}]", *_INTERVALS["iqm"])),
        ("highest", joined("{} +- {}", "best", "best_std")),
        ("seconds", rows.seconds),
    ]
    headers, cells = zip(*columns, strict=True)
    sides = ["left"] + ["right"] * (len(columns) - 1)
    lines = zip(*cells, strict=True)
    text = tabulate(lines, headers, "plain", disable_numparse=True, colalign=sides)
    caption = textwrap.fill(f"{_caption(metric)} +- is the deviation, dividing by the runs.", 100)
    notes = [f"{row.group}: {row.note}." for row in rows.itertuples() if row.note]
    return "\n".join([text, "", caption, *notes])


def as_csv(rows: pd.DataFrame) -> str:
    """Returns every digit. A spreadsheet would run a text such as "=x", and convert "1-2"."""

    def cell(value: Any) -> str:
        is_risky = isinstance(value, str) and value and not value[0].isalpha()
        return "" if value is None else f"'{value}" if is_risky else str(value)

    cells = [
        [str(x) if name == "note" else cell(x) for name, x in zip(rows.columns, row, strict=True)]
        for row in rows.to_numpy()
    ]
    return pd.DataFrame(cells, columns=rows.columns).to_csv(index=False)


def as_markdown(texts: pd.DataFrame, caption: str) -> str:
    """Returns a table of texts, and then its caption."""

    def escape(text: str) -> str:  # An underscore inside a word starts no markup.
        return re.sub(r"[\\|*`<\[$~&]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)

    table = texts.map(escape).to_markdown(index=False, disable_numparse=True)
    return f"{table}\n\n{escape(caption)}\n"


WRITERS = {
    ".csv": lambda results, metric: as_csv(summarize(results, metric)),
    ".md": lambda results, metric: as_markdown(
        _rounded(results, metric).drop(columns="metric"), _caption(metric)
    ),
}
