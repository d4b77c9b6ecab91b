"""How much memory is left, and handing freed memory back to the system."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import sys
from pathlib import Path

import psutil

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def available_bytes() -> int:
    """Returns the memory that this process can still take, within its container's limit."""
    available: int = psutil.virtual_memory().available
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # There is no such file, or it says "max".
            available = min(available, int(Path(path).read_text()))
    return available


def trim() -> None:
    """Returns freed blocks to the system, which glibc would keep for each thread."""
    if sys.platform == "linux" and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        malloc_trim(0)


def release() -> None:
    """Collects garbage and trims. A save briefly copies much of a buffer, and leaves cycles."""
    gc.collect()
    trim()
