"""Hands freed memory back to the system."""

from __future__ import annotations

import ctypes
import gc
import sys


def trim() -> None:
    """Glibc keeps each thread's freed blocks, so large passing needs would add up."""
    if sys.platform == "linux" and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        malloc_trim(0)


def release() -> None:
    """For after a save, which briefly copies much of a buffer and leaves cycles behind."""
    gc.collect()
    trim()
