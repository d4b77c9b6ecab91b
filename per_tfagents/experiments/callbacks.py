"""Calls the user's functions after an evaluation, and keeps their additions fit for JSON."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from per_tfagents._compat import gin_state
from per_tfagents.experiments.metrics_file import Record
from per_tfagents.experiments.run import Run

Callback = Callable[[Run, Record], object]

# Resuming, the best policy and reports rely on these.
_FIXED = ("env_steps", "train_steps", "seconds", "eval_return", "replay")


def checked(callbacks: Callback | Iterable[Callback]) -> list[Callback]:
    """Returns the callbacks as a list, or raises `TypeError`."""
    listed = [callbacks] if callable(callbacks) else list(callbacks)
    if not all(map(callable, listed)):
        raise TypeError(f"callbacks must be functions of (run, record), got {callbacks!r}.")
    return listed


def call(callbacks: list[Callback], run: Run, record: Record) -> bool:
    """Calls each in turn, under the program's own gin config. Returns whether any returned True.

    What a callback adds or changes reaches `record` only if the callback succeeds.

    Raises:
        ValueError: If a callback adds a value that JSON cannot hold, or spoils a fixed one.
    """
    should_end = False
    for callback in callbacks:
        edited = json.loads(json.dumps(record))
        with gin_state.using(None):
            result = callback(run, edited)
        edited = {str(key): _as_json(key, value) for key, value in edited.items()}
        spoiled = [k for k in _FIXED if json.dumps(edited.get(k)) != json.dumps(record[k])]
        if spoiled:
            raise ValueError(f"A callback must leave record[{spoiled[0]!r}] as it is.")
        record.clear()
        record.update(edited)
        # Only a truth value counts, since a lambda may return anything by accident.
        should_end |= (np.asarray(result).tolist() if hasattr(result, "dtype") else result) is True
    return should_end


def _as_json(key: str, value: Any) -> Any:
    def convert(part: Any) -> Any:
        if not hasattr(part, "dtype"):
            raise ValueError(f"record[{key!r}] holds {part!r}, which metrics.jsonl cannot store.")
        return np.asarray(part).tolist()

    return json.loads(json.dumps(value, default=convert))
