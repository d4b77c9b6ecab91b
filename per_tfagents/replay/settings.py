"""Describes a buffer's settings for its saves, and checks the size of a batch."""

from __future__ import annotations

from typing import Any

from per_tfagents._util import archive, checks, limits, memory
from per_tfagents.prioritization import schedules
from per_tfagents.prioritization.schemes import Scheme
from per_tfagents.replay.items.item_format import ItemFormat

_SURELY_FITS_BYTES = 1 << 26
SIZES = ("capacity", "step_capacity")


def describe(item_format: ItemFormat, capacity: int, scheme: Scheme) -> dict[str, Any]:
    """Returns the settings that the saves of every backend depend on."""
    return {
        "capacity": capacity,
        "prioritization": type(scheme).__name__,
        "alpha": schedules.describe(scheme.alpha),
        **item_format.describe(),
    }


def needs_resizing(
    saved: dict[str, Any], current: dict[str, Any], source: object, resize: bool
) -> bool:
    """Returns whether a save has another size, which only `resize` allows.

    Raises:
        ValueError: If any setting differs that must not.
    """
    sizes = {name: current[name] for name in SIZES if name in current and name in saved}
    if not resize and saved != current and saved | sizes == current:
        try:
            archive.require_same(saved, current, source)
        except ValueError as error:
            raise ValueError(
                f"{error} restore(resize=True) keeps the newest items that fit."
            ) from None
    archive.require_same(saved | sizes if resize else saved, current, source)
    return saved != current


def checked_batch_size(
    item_format: ItemFormat, batch_size: int | None, name: str = "sample_batch_size"
) -> int:
    """Returns the number of items to draw, which is 1 for None. They must fit into memory."""
    size = 1 if batch_size is None else checks.integer(name, batch_size, 1, limits.BATCH_SIZE)
    needed = size * item_format.length * (item_format.history + 1) * item_format.packer.width
    if needed > _SURELY_FITS_BYTES and needed > (available := memory.available_bytes()):
        raise ValueError(
            f"{name}={size:,} needs {needed / 1e9:,.1f} GB for each batch, and "
            f"{available / 1e9:,.1f} GB is available."
        )
    return size
