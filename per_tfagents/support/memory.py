"""Hands freed memory back to the system."""

from __future__ import annotations

import ctypes
import gc
import sys


def release() -> None:
    """Saving briefly copies much of a buffer, on whichever thread serves the call.

    Glibc keeps each thread's freed blocks, so without this the process grows with every save.
    """
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
