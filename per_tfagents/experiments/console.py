"""Tells the user how a run is going."""

from __future__ import annotations

import contextlib
import sys

from tqdm import tqdm


def say(line: str) -> None:
    """Prints a line above any progress bar. Output to a full disk is lost, and the run goes on."""
    with contextlib.suppress(OSError):
        tqdm.write(line)
        sys.stdout.flush()
