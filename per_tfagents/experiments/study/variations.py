"""Reads `--vary`, and names the folder of each combination of values."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping
from typing import Any

from per_tfagents.experiments import gin_text

_LONGEST_VALUE = 30
_LONGEST_FOLDER = 100


def parse(text: str) -> tuple[str, list[Any]]:
    """Returns the name and the values in text such as "Experiment.n_step=[1, 3]".

    Raises:
        ValueError: If it is not one setting and a list, or the list is empty or repeats a value.
    """
    advice = (
        "Write a setting and a list, as in --vary=\"Experiment.buffer=['reverb', 'in_graph']\"."
    )
    try:
        bindings = gin_text.parse(text.strip())
    except ValueError as error:
        raise ValueError(f"Cannot parse --vary={text!r}. {advice} Gin says: {error}") from error
    name, values = next(iter(bindings.items()), ("", None))
    if len(bindings) != 1 or not isinstance(values, list):
        raise ValueError(f"Cannot use --vary={text!r}. {advice}")
    if not values:
        raise ValueError(f"--vary gives no values for {name}.")
    spelt = [gin_text.spell(value) for value in values]
    if repeated := [each for each in spelt if spelt.count(each) > 1]:
        raise ValueError(f"--vary gives {name} the value {repeated[0]} more than once.")
    return name, values


def folder_name(combination: Mapping[str, Any]) -> str:
    """Returns a name such as "n_step=3" that every file system takes.

    It depends on nothing but the combination, so it stays the same when a study grows.
    """
    name = ",".join(
        f"{_safe(setting.removeprefix('Experiment.'))}={_value_name(value)}"
        for setting, value in sorted(combination.items())
    )
    if len(name) > _LONGEST_FOLDER:
        return f"{name[: _LONGEST_FOLDER - 9]}-{_digest(name)}"
    return name or "base"


def _value_name(value: Any) -> str:
    """Names a value. Unless the name alone identifies it, even ignoring case, a digest is added."""
    text = gin_text.spell(value)
    if isinstance(value, int | float | None):
        return text
    if re.fullmatch(r"'(?!(true|false|none|inf)')[a-z][a-z0-9_]*'", text):
        return value
    return f"{_safe(text)[:_LONGEST_VALUE]}-{_digest(text)}"


def _safe(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", text).strip("_.")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]
