"""How many step rows a buffer needs, and whether they fit in memory."""

from __future__ import annotations

import contextlib
import math
from pathlib import Path

import psutil

from per_tfagents.replay.items.item_format import ItemFormat

_SPARE_BYTES_PER_STEP = 280
_LEAST_SPARE_SHARE = 0.04
_BYTES_PER_ITEM = 29  # Key, priority, draw count and the tree.
_BYTES_PER_ROW = 8  # The item that the row holds up.
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def step_capacity(item_format: ItemFormat, capacity: int, lanes: int) -> int:
    """The default length of the ring of steps.

    Beyond its actions, an episode takes a row for its boundary step and one for each earlier
    frame of its first stack. Small steps get room for the worst case, one-action episodes.
    Large ones get 4%, which is enough if episodes have 25 actions for each frame of the stack.
    """
    if not item_format.episodic:
        return capacity * item_format.length
    actions = capacity * item_format.stride
    worst = capacity * (item_format.history + 1)
    share = max(_LEAST_SPARE_SHARE, _SPARE_BYTES_PER_STEP / item_format.packer.width)
    spare = min(worst, max(math.ceil(share * actions), 32))
    small = item_format.packer.width <= _SPARE_BYTES_PER_STEP
    return actions + (worst if small else spare) + (lanes + 64 * small) * item_format.rows


def _available_bytes() -> int:
    available = psutil.virtual_memory().available
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # No such file, or "max".
            available = min(available, int(Path(path).read_text()))
    return available


def require_fit(item_format: ItemFormat, capacity: int, rows: int) -> None:
    needed = capacity * (_BYTES_PER_ITEM + 4 * item_format.rows)
    needed += rows * (item_format.packer.width + _BYTES_PER_ROW)
    available = _available_bytes()
    if needed > available:
        raise ValueError(
            f"capacity={capacity:,} needs {needed / 1e9:,.1f} GB of memory, and "
            f"{available / 1e9:,.1f} GB is available. Lower the capacity, store images as uint8, "
            "or set frame_stack if observations are stacked frames."
        )
    if rows >= 2**31:
        raise ValueError(f"capacity={capacity:,} needs {rows:,} steps; the limit is 2^31 - 1.")
