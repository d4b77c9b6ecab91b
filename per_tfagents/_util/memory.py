"""How much memory is left, and handing freed memory back to the system."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import sys
from pathlib import Path

import psutil

# For each version of cgroups: its folder, the files of the limit and of the use, and the line of
# memory.stat for the file cache, which counts as used and gives way.
_CGROUPS = (
    (Path("/sys/fs/cgroup"), "memory.max", "memory.current", "inactive_file"),
    (
        Path("/sys/fs/cgroup/memory"),
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_inactive_file",
    ),
)
_MOST_MAPPINGS = 0.97  # Of the limit. The rest is enough for the run that is starting.


def available_bytes() -> int:
    """Returns the memory that this process can still take, within its container's limit."""
    available: int = psutil.virtual_memory().available
    for group, *files, cache in _CGROUPS:
        with contextlib.suppress(OSError, ValueError):  # There is no such file, or it says "max".
            limit, used = (int((group / name).read_text()) for name in files)
            stats = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
            available = min(available, limit - used + int(stats.get(cache, 0)))
    return available


def require_mappings() -> None:
    """Raises `RuntimeError` just before Linux's limit on memory mappings, where XLA crashes."""
    try:
        limit = int(Path("/proc/sys/vm/max_map_count").read_text())
        used = Path("/proc/self/maps").read_bytes().count(b"\n")
    except (OSError, ValueError):
        return
    if used > _MOST_MAPPINGS * limit:
        raise RuntimeError(
            f"This process has {used:,} of the {limit:,} memory mappings that Linux allows. XLA "
            "never frees those of its compiled programs, and crashes when none are left. Go on in "
            "a new process, or raise vm.max_map_count."
        )


def trim() -> None:
    """Returns freed blocks to the system, which glibc would keep for each thread."""
    if sys.platform == "linux" and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        malloc_trim(0)


def release() -> None:
    """Collects garbage and trims. A save briefly copies much of a buffer, and leaves cycles."""
    gc.collect()
    trim()
