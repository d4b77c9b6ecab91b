"""Describes a buffer's settings for its saves."""

from __future__ import annotations

from typing import Any

from per_tfagents._util import archive
from per_tfagents.prioritization import schedules
from per_tfagents.prioritization.schemes import Scheme
from per_tfagents.replay.items.item_format import ItemFormat

SIZES = ("capacity", "step_capacity")


def describe(item_format: ItemFormat, capacity: int, scheme: Scheme) -> dict[str, Any]:
    """Returns the settings that the saves of every store depend on."""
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
