"""Tells the user how a run or a long import is going."""

from __future__ import annotations

import contextlib
import contextvars
import sys
from collections.abc import Iterator

from tqdm import tqdm

_is_verbose = contextvars.ContextVar("is_verbose", default=True)


@contextlib.contextmanager
def speaking(verbose: bool) -> Iterator[None]:
    """Turns this thread's lines and progress bars on or off inside the block."""
    token = _is_verbose.set(verbose)
    try:
        yield
    finally:
        _is_verbose.reset(token)


def is_verbose() -> bool:
    """Returns whether this thread prints."""
    return _is_verbose.get()


def say(line: str) -> None:
    """Prints a line above any progress bar. Output to a full disk is lost, and the run goes on."""
    if _is_verbose.get():
        with contextlib.suppress(OSError):
            tqdm.write(line)
            sys.stdout.flush()


def progress_bar(total: int, initial: int) -> tqdm:
    """Returns a bar of environment steps, which shows only on a terminal."""
    hidden = None if _is_verbose.get() else True
    return tqdm(total=total, initial=initial, unit="step", disable=hidden)


def late_bar(total: int, unit: str, shown: bool) -> tqdm:
    """Returns a bar that appears after a second. Into a log it writes twice a minute."""
    interval = 0.1 if sys.stderr.isatty() else 30
    return tqdm(total=total, unit=unit, disable=not shown, delay=1, mininterval=interval)
