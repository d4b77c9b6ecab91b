"""A progress bar for work that is usually short."""

from __future__ import annotations

import sys

from tqdm import tqdm

_DELAY_SECONDS = 1.0
_LOG_SECONDS = 30.0


def bar(total: int, unit: str, shown: bool) -> tqdm:
    """Returns a bar that appears after a second. Into a log it writes twice a minute."""
    interval = 0.1 if sys.stderr.isatty() else _LOG_SECONDS
    return tqdm(
        total=total, unit=unit, disable=not shown, delay=_DELAY_SECONDS, mininterval=interval
    )
