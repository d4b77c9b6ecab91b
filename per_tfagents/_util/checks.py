"""Argument checks whose errors name the argument and the value."""

from __future__ import annotations

import difflib
import math
import numbers
from collections.abc import Iterable
from typing import Any

from per_tfagents._util import limits


def integer(name: str, value: Any, minimum: int = 1, maximum: float = math.inf) -> int:
    """Returns `value` as an int in [minimum, maximum]. Whole floats such as 1e6 pass."""
    whole = isinstance(value, numbers.Real) and math.isfinite(value) and value % 1 == 0
    if isinstance(value, bool) or not whole or value < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, got {value!r}.")
    if value > maximum:
        raise ValueError(f"{name} must be at most {maximum:,}, got {int(value):,}.")
    return int(value)


def number(
    name: str, value: Any, low: float = 0.0, high: float = math.inf, *, above: bool = False
) -> float:
    """Returns `value` as a finite float in [low, high], or in (low, high] if `above`."""
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (real and math.isfinite(value) and low <= value <= high) or (above and value == low):
        wanted = f"{'above' if above else 'of at least'} {low:g}"
        if high < math.inf:
            wanted += f" and at most {high:g}"
        raise ValueError(f"{name} must be a finite number {wanted}, got {value!r}.")
    return float(value)


def positive(name: str, value: Any) -> float:
    """Returns `value` as a finite float above 0."""
    return number(name, value, above=True)


def fraction(name: str, value: Any) -> float:
    """Returns `value` as a float in [0, 1]."""
    return number(name, value, 0, 1)


def boolean(name: str, value: Any) -> bool:
    """Returns `value` as a bool. 0 and 1 pass, and text such as "False" does not."""
    if isinstance(value, str) or value not in (False, True):
        raise ValueError(f"{name} must be True or False, got {value!r}.")
    return bool(value)


def one_of(name: str, value: Any, options: tuple[Any, ...]) -> Any:
    """Returns `value`, which must be one of `options`."""
    if value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, got {value!r}.")
    return value


def layer_sizes(sizes: Any) -> tuple[int, ...]:
    """Returns `fc_layer_params` as a tuple, which for None is empty."""
    if not isinstance(sizes, list | tuple | None):
        raise ValueError(f"fc_layer_params must be a tuple, like (128,), got {sizes!r}.")
    return tuple(integer("fc_layer_params", n, 1, limits.LAYER_UNITS) for n in sizes or ())


def suggestion(name: str, valid: Iterable[str], most: int = 12) -> str:
    """Returns a sentence with the valid names nearest to `name`, or with a list if none is near."""
    names = sorted(set(valid))
    if nearest := [repr(each) for each in difflib.get_close_matches(name, names)]:
        *others, last = nearest
        return f"Did you mean {', '.join(others)} or {last}?" if others else f"Did you mean {last}?"
    if not names:
        return "There are no valid names."
    listed = ", ".join(map(repr, names[:most]))
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return f"The valid names are {listed}{more}."
