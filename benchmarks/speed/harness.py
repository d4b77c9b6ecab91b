"""Times several sides against each other, in turns, within one process."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from absl import flags

from benchmarks import results

_TURNS = flags.DEFINE_integer("turns", 5, "Timed turns for each side.")
_SECONDS = flags.DEFINE_float("turn_seconds", 0.4, "The least length of a turn.")


class Side(NamedTuple):
    call: Callable[[], object]
    units: float = 1  # Steps or batches that one call does.
    finish: Callable[[], object] = bool  # Timed too: waits for work still in flight.


def _turn(side: Side, seconds: float) -> float:
    calls, started = 0, time.perf_counter()
    while not calls or time.perf_counter() - started < seconds:
        side.call()
        calls += 1
    side.finish()
    return (time.perf_counter() - started) / (calls * side.units)


def race(sides: dict[str, Side], stretch: float = 1.0) -> dict[str, np.ndarray]:
    """Returns each side's seconds for a unit, in each turn after warm-up."""
    for side in sides.values():
        side.call()
    turns = [
        [_turn(side, stretch * _SECONDS.value) for side in sides.values()]
        for _ in range(1 + _TURNS.value)
    ]
    return dict(zip(sides, np.array(turns[1:]).T, strict=True))


def compare(measure: str, times: dict[str, np.ndarray], top: str, bottom: str) -> None:
    """Records the ratio of `top`'s time to `bottom`'s, turn by turn."""
    ratios = times[top] / times[bottom]
    outcome = {
        "ratio": round(float(np.median(ratios)), 2),
        "low": round(float(ratios.min()), 2),
        "high": round(float(ratios.max()), 2),
        "top_us": round(1e6 * float(np.median(times[top])), 1),
        "bottom_us": round(1e6 * float(np.median(times[bottom])), 1),
    }
    results.record("speed", {"measure": measure, "top": top, "bottom": bottom}, outcome)


def table() -> str:
    lines = [
        "| Measure | Time of | Over time of | Ratio | Range | Microseconds |",
        "|---" * 6 + "|",
    ]
    lines += [
        f"| {r['measure']} | {r['top']} | {r['bottom']} | {r['ratio']:.2f} | {r['low']:.2f}-"
        f"{r['high']:.2f} | {r['top_us']:,.0f} / {r['bottom_us']:,.0f} |"
        for r in results.load("speed")
    ]
    return "\n".join(lines)
