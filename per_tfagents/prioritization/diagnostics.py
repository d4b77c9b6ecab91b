"""What prioritization is doing, measured on the most recent draws."""

from __future__ import annotations

import math
import warnings
from typing import Any

import numpy as np
import tensorflow as tf

from per_tfagents._compat import graphs
from per_tfagents.prioritization import weights

WINDOW = 1024  # The number of draws that are kept.
_COLUMNS = ("priority", "relative_chance", "effective_share", "age", "times_sampled")
_BINS = 16


class Diagnostics(tf.Module):
    """Keeps a few numbers for each recent draw. The summing waits until someone asks.

    Args:
        may_warn: Whether skewed draws are worth a warning. Under ranks no outlier can cause them.
    """

    def __init__(self, may_warn: bool) -> None:
        super().__init__(name="diagnostics")
        # These two names are checkpoint keys. `_recent` is a ring, whose order does not matter.
        self._recent = graphs.variable(np.zeros([WINDOW, len(_COLUMNS)]), tf.float32, "recent")
        self._draws = graphs.variable(0, tf.int64, "draws")
        self._may_warn = may_warn

    def record(
        self,
        priority: tf.Tensor,
        relative_chance: tf.Tensor,
        weight: tf.Tensor,
        age: tf.Tensor,
        times_sampled: tf.Tensor,
    ) -> None:
        """Keeps a batch's numbers, each `[B]`. `relative_chance` is 1 for a uniform draw."""
        effective_share = weights.effective_sample_share(weight) * tf.ones_like(weight)
        columns = (priority, relative_chance, effective_share, age, times_sampled)
        rows = tf.stack([tf.cast(column, tf.float32) for column in columns], 1)
        count = rows.shape[0]
        if count > WINDOW:  # A stratified batch is ordered, so thin it evenly.
            rows = tf.gather(rows, np.linspace(0, count - 1, WINDOW).astype(np.int32))
        places = (self._draws + np.arange(rows.shape[0])) % WINDOW
        self._recent.scatter_nd_update(places[:, None], rows)
        self._draws.assign_add(count)

    def reset(self) -> None:
        """Forgets all draws."""
        self._draws.assign(0)

    def summary(self, size: int, inserts: int) -> dict[str, Any]:
        """Returns the diagnostics, with None where there is no data. Warns once of skewed draws."""
        draws = int(graphs.read(self._draws))
        recent = graphs.read(self._recent)[:draws].astype(np.float64)
        priority, chance, effective_share, age, times_sampled = recent.T
        # Items drawn at this multiple of the uniform rate are at most 1 / multiple of the buffer.
        multiple = np.clip(size / 4, 4, 50)
        top_share = _mean(chance >= multiple)
        if draws >= WINDOW and (top_share or 0) > 0.5 and self._may_warn:
            self._may_warn = False
            warnings.warn(
                f"At most {1 / multiple:.0%} of the replay items took {top_share:.0%} of the last "
                f"{WINDOW:,} draws. Lower alpha, raise epsilon, scale or clip the rewards, or use "
                "RankBased, which outliers do not move. If one outlier has raised the insert "
                "priority, set insert_priority_decay below 1.",
                RuntimeWarning,
                stacklevel=3,
            )
        return {
            "draws": draws,
            "replays_per_insert": draws / inserts if inserts else None,
            "effective_sample_size": _mean(effective_share),
            "sample_age": _mean(age[~np.isnan(age)]),
            "first_draw_share": _mean(times_sampled == 1),
            "top_share": top_share,
            "priority_histogram": _histogram(priority, chance) if draws else None,
        }


def _mean(values: np.ndarray) -> float | None:
    return float(values.mean()) if values.size else None


def _histogram(priority: np.ndarray, chance: np.ndarray) -> dict[str, list[float]]:
    """Returns each priority bin's share of the draws, and (by inverse chance) of the items."""
    # NumPy 1's logarithms and powers round by where their arrays lie in memory, so do not repeat.
    logs = [math.log10(each) for each in np.maximum(priority, np.finfo(np.float32).tiny).tolist()]
    drawn, edges = np.histogram(logs, _BINS)
    stored, _ = np.histogram(logs, edges, weights=1 / chance)
    return {
        "edges": [10**edge for edge in edges.tolist()],
        "drawn": (drawn / drawn.sum()).tolist(),
        "stored": (stored / stored.sum()).tolist(),
    }
