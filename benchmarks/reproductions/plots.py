"""Plots of the stored results."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks import results

_RULE_LABELS = {
    "thompson": "Thompson, optimism",
    "ucb": "UCB, optimism",
    "ids": "IDS, optimism",
    "published": "Thompson, optimism 0",
    "ddqn": "Epsilon-greedy DDQN",
}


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


def deep_sea() -> None:
    title = "Deep Sea: each seed, and the median. A cross is unsolved at the cap"
    axes = _axes(title, "Size", "Episodes to solve")
    rows = results.load("deep_sea")
    for index, (rule, label) in enumerate(_RULE_LABELS.items()):
        own, color, shift = [r for r in rows if r["rule"] == rule], f"C{index}", 0.35 * (index - 2)
        for row in own:
            marker = "." if row["episodes"] else "x"
            axes.plot(
                row["size"] + shift, row["episodes"] or row["cap"], marker, color=color, alpha=0.7
            )
        sizes = np.unique([row["size"] for row in own])
        medians = [
            np.median([r["episodes"] or np.inf for r in own if r["size"] == n]) for n in sizes
        ]
        axes.plot(sizes + shift, medians, "_-", color=color, label=label)
    axes.set_xticks(np.unique([row["size"] for row in rows]))
    axes.legend(frameon=False, loc="lower right")
    axes.figure.savefig(results.path("deep_sea.png"), dpi=100)
