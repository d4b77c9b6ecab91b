"""Averages the values that an environment reports in `info` at the ends of episodes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from absl import logging

from per_tfagents._util import names

Info = Mapping[str, Any]

# With "train_" or "eval_" before them, these are the names of other metrics.
_TAKEN = ("return", "return_std", "steps")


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
    """Returns each key's mean over the episodes that reported it, or None if none did."""
    found = [numbers(info, keys) for info in infos]
    values = {key: [each[key] for each in found if key in each] for key in keys}
    return {f"{prefix}_{key}": float(np.mean(v)) if v else None for key, v in values.items()}


def require_keys(infos: Sequence[Info], keys: Sequence[str]) -> None:
    """Refuses keys that cannot be logged, given the last `info` of some finished episodes."""
    reported = {str(key) for info in infos for key in info}
    for key in keys:
        if key in _TAKEN:
            raise ValueError(f"Experiment.log_info cannot log {key!r}: a metric has that name.")
        if infos and key not in reported:
            raise ValueError(
                f"Experiment.log_info has {key!r}, which is not in the environment's info at the "
                f"end of an episode. {names.suggestion(key, reported)}"
            )
    if not infos:
        logging.warning("No evaluation episode has ended, so Experiment.log_info is not checked.")
    means("", infos, keys)
