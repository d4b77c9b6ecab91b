"""Draws runs, grouped by config, and sums them up in a table."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from per_tfagents._util import extras
from per_tfagents.experiments import folder, metrics_file

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Metrics = list[metrics_file.Record]

_FORMATS = (".png", ".svg", ".pdf")
_CURVES = {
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


def load(roots: Sequence[Path]) -> dict[str, list[Metrics]]:
    """Returns the metrics of each run, under its config's name.

    Raises:
        ValueError: If a folder is no run, or is a server's.
    """
    stamps = [folder.read_stamp(root) for root in roots]
    if servers := [
        root for root, stamp in zip(roots, stamps, strict=True) if stamp["role"] == "serve"
    ]:
        raise ValueError(f"{servers[0]} is a server's folder. The metrics are in the learner's.")
    several_envs = len({stamp["env"] for stamp in stamps}) > 1
    groups = collections.defaultdict(list)
    for root, stamp in zip(roots, stamps, strict=True):
        name = f"{stamp['name']} ({stamp['env']})" if several_envs else stamp["name"]
        groups[name].append(metrics_file.read(root))
    return dict(groups)


def _series(run: Metrics, name: str) -> np.ndarray:
    """Returns the steps and the values of one metric, `[2, N]`, wherever it is a number."""
    pairs = [(r["env_steps"], r.get(name, r.get("replay", {}).get(name))) for r in run]
    pairs = [pair for pair in pairs if isinstance(pair[1], int | float)]
    return np.array(pairs, float).reshape(-1, 2).T


def _draw_band(axes: Axes, runs: list[Metrics], name: str, color: str, label: str) -> None:
    """Draws the mean and the range over seeds. A run that ended early holds its last value."""
    series = [s for run in runs if (s := _series(run, name)).size]
    if series:
        steps = max(series, key=lambda s: s[0, -1])[0]
        values = np.array([np.interp(steps, *s) for s in series])
        axes.plot(steps, values.mean(0), color=color, label=label, marker="o" * (len(steps) == 1))
        axes.fill_between(steps, values.min(0), values.max(0), color=color, alpha=0.18, linewidth=0)


def _draw_priorities(axes: Axes, run: Metrics, color: str) -> None:
    if run and (histogram := run[-1].get("replay", {}).get("priority_histogram")):
        axes.stairs(histogram["stored"], histogram["edges"], color=color)
        axes.stairs(histogram["drawn"], histogram["edges"], color=color, linestyle=":")
        axes.set_xscale("log")


def draw(groups: dict[str, list[Metrics]], output: Path) -> None:
    """Draws each group's curves into `output`, a .png, .svg or .pdf."""
    if output.suffix.lower() not in _FORMATS:
        raise ValueError(f"The report must end in one of {', '.join(_FORMATS)}, got {output}.")
    figures = extras.require("matplotlib.figure", "plot", "report")
    ticker = extras.require("matplotlib.ticker", "plot", "report")
    figure = figures.Figure((14, 11), layout="constrained")
    top, bottom = figure.subfigures(2, height_ratios=(2, 3))
    panels: list[Axes] = [*top.subplots(1, 2), *bottom.subplots(2, 5).flat]
    priorities = panels.pop()
    for index, (name, runs) in enumerate(groups.items()):
        # Matplotlib reads text between dollar signs as a formula.
        text = name.encode(errors="replace").decode().replace("$", r"\$")
        label = f"{text} ({len(runs)} {'run' if len(runs) == 1 else 'runs'})"
        for axes, curve in zip(panels, _CURVES, strict=True):
            _draw_band(axes, runs, curve, f"C{index % 10}", label)
        _draw_priorities(priorities, runs[0], f"C{index % 10}")
    for axes, title in zip(panels, _CURVES.values(), strict=True):
        axes.set_title(title, fontsize=10, loc="left")
        axes.set_xlabel("Environment steps", fontsize=9)
        axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    priorities.set_title("Final priorities", fontsize=10, loc="left")
    priorities.set_xlabel("First run; dotted: as drawn", fontsize=9)
    for axes in (*panels, priorities):
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    if panels[0].lines:
        panels[0].legend(title="Mean and range over seeds", frameon=False)
    output.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(output, dpi=90)


def table(groups: dict[str, list[Metrics]]) -> str:
    """Returns a row for each config: means over its runs, and the returns' standard deviation."""
    rows = [("config", "runs", "steps", "final return", "best return", "seconds")]
    for name, all_runs in groups.items():
        runs = [run for run in all_runs if run]
        if not runs:
            rows.append((name, str(len(all_runs)), "0", "no evaluation yet", "", ""))
            continue
        final = [run[-1]["eval_return"] for run in runs]
        best = [max(record["eval_return"] for record in run) for run in runs]
        rows.append(
            (
                name,
                str(len(runs)),
                f"{np.mean([run[-1]['env_steps'] for run in runs]):,.0f}",
                f"{np.mean(final):.1f} +- {np.std(final):.1f}",
                f"{np.mean(best):.1f} +- {np.std(best):.1f}",
                f"{np.mean([run[-1]['seconds'] for run in runs]):.0f}",
            )
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    )
