"""Suggests valid names for a misspelt one."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

_MOST_LISTED = 12


def suggestion(name: str, valid: Iterable[str]) -> str:
    """Returns a sentence with the valid names nearest to `name`, or with a list if none is near."""
    names = sorted(set(valid))
    if nearest := [repr(each) for each in difflib.get_close_matches(name, names)]:
        *others, last = nearest
        return f"Did you mean {', '.join(others)} or {last}?" if others else f"Did you mean {last}?"
    if not names:
        return "There are no valid names."
    listed = ", ".join(map(repr, names[:_MOST_LISTED]))
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return f"The valid names are {listed}{more}."
