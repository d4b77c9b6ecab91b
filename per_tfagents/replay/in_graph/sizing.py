"""How many step rows a buffer needs, and whether they fit in memory."""

from __future__ import annotations

import math

from per_tfagents._util import memory
from per_tfagents.replay.items.item_format import ItemFormat

_SPARE_BYTES_PER_STEP = 280
_LEAST_SPARE_SHARE = 0.04
_BYTES_PER_ITEM = 29  # Its key, priority, draw count and share of the tree.
_BYTES_PER_ROW = 8  # The key of the item that goes when the row is overwritten.


def step_capacity(item_format: ItemFormat, capacity: int, num_envs: int) -> int:
    """Returns the default length of the ring of steps.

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
    return actions + (worst if small else spare) + (num_envs + 64 * small) * item_format.rows


def require_fit(item_format: ItemFormat, capacity: int, rows: int) -> None:
    """Raises `ValueError` if the buffer needs more memory than is available."""
    needed = capacity * (_BYTES_PER_ITEM + 4 * item_format.rows)
    needed += rows * (item_format.packer.width + _BYTES_PER_ROW)
    available = memory.available_bytes()
    if needed > available:
        raise ValueError(
            f"capacity={capacity:,} needs {needed / 1e9:,.1f} GB of memory, and "
            f"{available / 1e9:,.1f} GB is available. Lower the capacity, store images as uint8, "
            "or set frame_stack if observations are stacked frames."
        )
    if rows >= 2**31:
        raise ValueError(f"capacity={capacity:,} needs {rows:,} steps; the limit is 2^31 - 1.")
