"""Plots of the stored results."""

from __future__ import annotations

from typing import Any

from matplotlib.figure import Figure

from benchmarks import results


def _axes(title: str, x: str, y: str) -> Any:
    axes = Figure((7.5, 4.5), layout="constrained").subplots()
    axes.set(xlabel=x, ylabel=y, yscale="log")
    axes.set_title(title, loc="left", fontsize=11)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def cliffwalk() -> None:
    title = "Blind Cliffwalk: median and range over seeds"
    axes = _axes(title, "States (n)", "Gradient steps to learn Q")
    rows = results.load("cliffwalk")
    for index, scheme in enumerate(dict.fromkeys(row["scheme"] for row in rows)):
        own = sorted((row for row in rows if row["scheme"] == scheme), key=lambda row: row["n"])
        line, color = [row for row in own if row["buffer"] == "in_graph"], f"C{index}"
        sizes, counts = [row["n"] for row in line], [row["updates"] for row in line]
        axes.plot(sizes, [row["median"] for row in line], color=color, label=scheme)
        low, high = list(map(min, counts)), list(map(max, counts))
        axes.fill_between(sizes, low, high, color=color, alpha=0.18, linewidth=0)
        for row in own:
            if row["buffer"] == "reverb":
                axes.plot(row["n"], row["median"], "o", color=color, markeredgecolor="black")
    axes.plot([], [], "o", color="white", markeredgecolor="black", label="on Reverb")
    axes.legend(frameon=False)
    axes.figure.savefig(results.path("cliffwalk.png"), dpi=100)
