"""What a buffer's saves hold: the settings that they depend on, and the variables of its parts.

A checkpoint finds a variable by the attribute names on the path to it, so released names must stay
whatever the classes are called. The names of the parts are here. Within a part, the attributes that
hold variables are marked as checkpoint keys, and the saves in tests/fixtures hold them.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import tensorflow as tf

from per_tfagents._util import archive, paths
from per_tfagents.prioritization import schedules
from per_tfagents.prioritization.schemes import Scheme
from per_tfagents.prioritization.state import PriorityState
from per_tfagents.replay.items.item_format import ItemFormat

SIZES = ("capacity", "step_capacity")
_STORED_NAMES = {
    "priority_state": "ledger",
    "in_graph": "core",
    "storage": "storage",
    "sampler": "sampler",
    "windower": "lanes",
    "ranks": "ranks",
    "stamp": "stamp",
}
_FILE_PREFIX = "variables"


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


def group(**parts: object) -> tf.Module:
    """Returns a module that holds each part under its stored name."""
    module = tf.Module(name="buffer")
    for name, part in parts.items():
        setattr(module, _STORED_NAMES[name], part)
    return module


def attach(buffer: tf.Module, **parts: object) -> None:
    """Makes the parts members of any `tf.train.Checkpoint` that contains `buffer`."""
    for name, part in parts.items():
        setattr(buffer, f"_{_STORED_NAMES[name]}", part)


def _checkpoint(parts: dict[str, tf.Module]) -> tf.train.Checkpoint:
    return tf.train.Checkpoint(**{_STORED_NAMES[name]: part for name, part in parts.items()})


def write(folder: Path, **parts: tf.Module) -> None:
    """Saves the variables of `parts` in `folder`, or raises `OSError`."""
    with paths.plain_alias(folder) as alias:
        try:
            _checkpoint(parts).write(str(alias / _FILE_PREFIX))
        except tf.errors.OpError as error:
            raise OSError(f"Cannot save the replay buffer in {folder}: {error.message}") from error


def check_scheme_variables(folder: Path, version: int, state: PriorityState) -> None:
    """Raises `ValueError` if the save in `folder` has other scheme variables than `state`."""
    with paths.plain_alias(folder) as alias:
        stored = tf.train.list_variables(str(alias / _FILE_PREFIX))
    found = ((re.search("/scheme_variables/([^/]+)/", key), shape) for key, shape in stored)
    saved = {match[1]: shape for match, shape in found if match}
    ours = {name: list(variable.shape) for name, variable in (state.scheme_variables or {}).items()}
    if saved != ours and version > 1:  # Version 1 stored none, so ours keep their values.
        raise ValueError(
            f"{folder} was saved with the scheme variables {saved}, and this buffer's scheme has "
            f"{ours}."
        )


def read(folder: Path, version: int, **parts: tf.Module) -> None:
    """Loads the variables that `write` saved, all of which must find their place."""
    with paths.plain_alias(folder) as alias:
        status = _checkpoint(parts).read(str(alias / _FILE_PREFIX))
        has_scheme_variables = any(
            isinstance(module, PriorityState) and module.scheme_variables
            for part in parts.values()
            for module in (part, *part.submodules)
        )
        if version == 1 and has_scheme_variables:
            status.expect_partial()
        else:
            status.assert_consumed()
