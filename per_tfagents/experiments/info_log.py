"""Averages the values that an environment reports in `info` at the ends of episodes."""

from __future__ import annotations

import difflib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from absl import logging

Info = Mapping[str, Any]

# With "train_" or "eval_" before them, these are the names of other metrics.
_TAKEN = ("return", "return_std", "steps", "cut_episodes")


def numbers(info: Info, keys: Sequence[str]) -> dict[str, float]:
    """Returns those of `keys` that `info` has.

    Raises:
        ValueError: If one is not a single number.
    """
    found = {}
    for key in keys:
        if key in info:
            value = np.asarray(info[key])
            if value.size != 1 or value.dtype.kind not in "biuf":
                raise ValueError(
                    f"Experiment.log_info needs a number, but info[{key!r}] is {info[key]!r}."
                )
            found[key] = float(value.item())
    return found


def means(prefix: str, infos: Sequence[Info], keys: Sequence[str]) -> dict[str, float | None]:
    """Returns each key's mean over all the episodes. One that lacks the key counts as 0."""
    found = [numbers(info, keys) for info in infos]
    return {
        f"{prefix}_{key}": float(np.mean([each.get(key, 0) for each in found])) if found else None
        for key in keys
    }


def check_keys(infos: Sequence[Info], keys: Sequence[str]) -> None:
    """Refuses keys that cannot be logged, given the last `info` of some episodes."""
    reported = {str(key) for info in infos for key in info}
    for key in keys:
        if key in _TAKEN:
            raise ValueError(f"Experiment.log_info cannot log {key!r}: a metric has that name.")
        if key not in reported:  # It may appear only on success, unless it looks misspelt.
            absent = f"Experiment.log_info has {key!r}, which no info had at the end of an episode."
            if near := difflib.get_close_matches(key, reported - set(keys), cutoff=0.85):
                raise ValueError(f"{absent} Did you mean {near[0]!r}?")
            logging.warning("%s It counts as 0 until one does.", absent)
    means("", infos, keys)
