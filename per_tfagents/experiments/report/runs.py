"""Finds run folders, and reads each one's settings and metrics."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from absl import logging

from per_tfagents import __version__
from per_tfagents.experiments import folder
from per_tfagents.experiments.config import text as gin_text
from per_tfagents.experiments.folder import metrics_file

RETURN = "eval_return"
NAME = "Experiment.name"
ENV = "Experiment.env"
_SEED = "Experiment.seed"
_STEPS = "Experiment.steps"


@dataclasses.dataclass(frozen=True)
class Run:
    """A run, as its folder describes it.

    Attributes:
        root: Its folder.
        seed: Its seed, if the folder gives one.
        settings: The text of each other setting that can change its results, and its role.
        records: Its metrics, one record for each evaluation.
    """

    root: Path
    seed: int | None
    settings: dict[str, str]
    records: list[metrics_file.Record]

    @property
    def steps(self) -> int:
        """The environment steps at its last evaluation."""
        return self.records[-1]["env_steps"] if self.records else 0

    @property
    def shortfall(self) -> str | None:
        """Why it has fewer steps than it was to have, if it does."""
        if not self.steps < self._number(_STEPS):
            return None
        if self.records and self.records[-1].get("ended_by_callback"):
            return "ended early by a callback"
        if self.records and self.records[-1][RETURN] >= self._number("Experiment.target_return"):
            return "ended early at the target return"
        return "unfinished"

    def _number(self, setting: str) -> float:
        try:
            return float(self.settings[setting])
        except (KeyError, ValueError):
            return float("nan")


def distinctive(settings: dict[str, str]) -> frozenset[tuple[str, str]]:
    """Leaves out the settings at their defaults, which another release may not have written."""
    return frozenset(gin_text.distinctive(settings).items())


def _settings(config: Path, stamp: dict[str, Any]) -> dict[str, str]:
    settings = gin_text.flat(gin_text.read(config), stamp)
    return {name: settings[name] for name in settings if name not in gin_text.OPERATIONAL_SETTINGS}


def find(roots: Sequence[Path]) -> list[Run]:
    """Reads each run in or below `roots`, once.

    Files among `roots` are ignored, because a shell's pattern also matches logs and figures.

    Raises:
        ValueError: If a folder has no runs, or is a server's.
    """
    if not roots:
        raise ValueError("report needs at least one run folder.")
    found: dict[Path, tuple[Path, dict[str, Any]]] = {}
    for root in [root for root in roots if not root.is_file()] or roots:
        stamps = {path: folder.read_stamp(path) for path in _run_folders(root)}
        if not stamps:
            raise ValueError(f"{root} is not a run folder, and there is none below it.")
        if all(stamp["role"] == "serve" for stamp in stamps.values()):
            raise ValueError(f"{root} is a server's folder. The metrics are in the learner's.")
        for path, stamp in stamps.items():
            if stamp["role"] != "serve" and path.resolve() not in found:
                found[path.resolve()] = path, stamp
    if _needs_defaults(found.values()):
        for module in ("experiments.api", "prioritization.losses"):  # They register with gin.
            importlib.import_module(f"per_tfagents.{module}")
    return [_read(*each) for each in found.values()]


def _needs_defaults(found: Iterable[tuple[Path, dict[str, Any]]]) -> bool:
    """Returns whether runs that are alike may have written different settings.

    Only the library's defaults can then compare them, and those take TensorFlow's import. It is so
    for another release's runs, and for a resumed one, which also lists its loss's defaults.
    """
    written: dict[object, set[str]] = {}  # For each `Experiment`, the names of all its settings.
    for root, stamp in found:
        has_a_past = stamp["defaults"] or any(root.glob(f"{folder.SUPERSEDED}/*/{folder.CONFIG}"))
        if has_a_past or stamp.get("release") != __version__:
            return True
        with contextlib.suppress(OSError, ValueError):  # `_read` warns of that.
            settings = _settings(root / folder.CONFIG, stamp)
            has_short_names = settings.pop(_SEED, None) is not None
            own = frozenset(x for x in settings.items() if x[0].startswith("Experiment."))
            if not has_short_names or written.setdefault(own, {*settings}) != {*settings}:
                return True
    return False


def _run_folders(root: Path) -> Iterator[Path]:
    visited = set()  # Links can form a loop.
    for path, children, files in os.walk(root, onerror=logging.warning, followlinks=True):
        is_new = (real := os.path.realpath(path)) not in visited
        visited.add(real)
        children[:] = sorted(set(children) - {folder.SUPERSEDED}) if is_new else []
        if is_new and "run.json" in files:
            yield Path(path)


def _read(root: Path, stamp: dict[str, Any]) -> Run:
    try:
        settings = _settings(root / folder.CONFIG, stamp)
    except (OSError, ValueError) as error:
        logging.warning("The settings of %s cannot be read, so it is set apart: %s", root, error)
        settings = {"unreadable": str(root)}
    else:
        _warn_of_changes(root, stamp, settings)
    text = settings.pop(_SEED, "")
    seed = int(text) if text.isdigit() else stamp.get("seed")
    settings = {ENV: repr(stamp["env"]), **settings, NAME: stamp["name"], "role": stamp["role"]}
    return Run(root, seed, settings, metrics_file.read(root))


def _warn_of_changes(root: Path, stamp: dict[str, Any], settings: dict[str, str]) -> None:
    """Warns if a part of the run was trained with other settings than its last ones."""
    restarts = [path for path in (root / folder.SUPERSEDED).glob("*") if path.name.isdecimal()]
    changed = set()
    for restart in sorted(restarts, key=lambda path: int(path.name), reverse=True):
        if (restart / folder.TENSORBOARD).exists():
            break  # The run began again from nothing, so no earlier config has a part in it.
        with contextlib.suppress(OSError, ValueError):  # Most restarts keep only metrics.
            before = _settings(restart / folder.CONFIG, stamp)
            changed |= {name for name, _ in distinctive(before) ^ distinctive(settings)}
    if names := ", ".join(sorted(changed - {_STEPS, NAME})):
        logging.warning("%s changed %s midway. It is grouped by its last settings.", root, names)
