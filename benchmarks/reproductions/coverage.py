"""Prints how often the intervals of `report` hold the true value, for simulated scores."""

from __future__ import annotations

import numpy as np
from tabulate import tabulate

from per_tfagents.experiments.report import statistics

_STUDIES = 40_000
_SEEDS = (3, 5, 10, 30)


def _scores(kind: str, shape: tuple[int, ...]) -> np.ndarray:
    random = np.random.default_rng(0)
    if kind == "Exponential":
        return random.exponential(size=shape)
    failures = random.random(shape) < (0 if kind == "Normal" else 0.2)
    return random.normal(size=shape) - 10 * failures


def _coverage(kind: str, statistic: str, seeds: int) -> float:
    truth = statistics.estimate(_scores(kind, (4_000_000,)), statistic).value
    _, low, high = statistics.estimate(_scores(kind, (_STUDIES, seeds)), statistic)
    return 100 * float(np.mean((low <= truth) & (truth <= high)))


def main() -> None:
    rows = [
        [kind, statistic, *(_coverage(kind, statistic, seeds) for seeds in _SEEDS)]
        for kind in ("Normal", "Exponential", "One in five is 10 deviations lower")
        for statistic in statistics.NAMES
    ]
    headers = ["Scores", "Statistic", *(f"{seeds} seeds" for seeds in _SEEDS)]
    print(tabulate(rows, headers, "github", floatfmt=".0f"))


if __name__ == "__main__":
    main()
