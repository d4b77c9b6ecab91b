"""Finds run folders, and reads each one's settings and metrics."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from absl import logging

from per_tfagents._util import names
from per_tfagents.experiments import best_policy, folder, gin_text, metrics_file

# Gin must know `Experiment` and the factories, for their defaults.
from per_tfagents.experiments import settings as _registers_with_gin  # noqa: F401
from per_tfagents.experiments.factories import observations

DEFAULT_METRIC = "eval_return"
NAME = "Experiment.name"
ENV = "Experiment.env"
ROLE = "role"

_STAMP = "run.json"
_AGENT = "Experiment.agent"
# What a run uses when these are None.
_FALLBACKS = {_AGENT: "@dqn_agent", "Experiment.prioritization": "@Proportional()"}
_look_up = functools.cache(gin_text.look_up)


@dataclasses.dataclass(frozen=True)
class Run:
    """A run, as its folder describes it.

    Attributes:
        root: Its folder.
        seed: Its seed, if the folder gives one.
        settings: The text of each setting that can change its results, with its name and role.
        records: Its metrics, one record for each evaluation.
    """

    root: Path
    seed: int | None
    settings: dict[str, str]
    records: list[metrics_file.Record]

    def series(self, metric: str) -> np.ndarray:
        """Returns the steps and the values of a metric, `[2, N]`, wherever it is not null."""
        values = {
            record["env_steps"]: numbers[metric]
            for record in self.records
            if metric in (numbers := _numbers(record))
        }
        return np.array(sorted(values.items()), float).reshape(-1, 2).T

    def reached_target(self) -> bool:
        """Returns whether its last evaluation reached `Experiment.target_return`."""
        target = self._number("Experiment.target_return")
        return bool(
            self.records and target is not None and self.records[-1][DEFAULT_METRIC] >= target
        )

    def is_cut_short(self) -> bool:
        """Returns whether its last evaluation came before `Experiment.steps`."""
        steps = self.records[-1]["env_steps"] if self.records else 0
        return steps < (self._number(gin_text.STEPS) or 0)

    def _number(self, setting: str) -> float | None:
        try:
            return float(self.settings[setting])
        except (KeyError, ValueError):
            return None


def _numbers(record: metrics_file.Record) -> dict[str, float]:
    entries = (*record.get("replay", {}).items(), *record.items())
    return {name: value for name, value in entries if isinstance(value, int | float)}


def require_metric(runs: Iterable[Run], metric: str) -> None:
    """Raises a `ValueError`, with the nearest names, unless some run has a number for `metric`."""
    known = {name for run in runs for record in run.records for name in _numbers(record)}
    if metric != DEFAULT_METRIC and metric not in known:
        advice = names.suggestion(metric, known) if known else "None has an evaluation yet."
        raise ValueError(f"No run has a number for {metric!r}. {advice}")


def default_of(setting: str) -> str | None:
    """Returns the text of a setting's default, or None if that is not known."""
    return _FALLBACKS.get(setting) or _look_up(setting)[1]


def without_defaults(settings: dict[str, str]) -> dict[str, str]:
    """Leaves out the settings at their defaults, which another release may not have written."""
    return {name: text for name, text in settings.items() if text != default_of(name)}


def find(roots: Sequence[Path]) -> list[Run]:
    """Reads each run in or below `roots`, once.

    Files among `roots` are ignored, because a shell's pattern also matches logs and figures.

    Raises:
        ValueError: If a folder has no runs, or is a server's.
    """
    if not roots:
        raise ValueError("report needs at least one run folder.")
    found: dict[Path, Run] = {}
    for root in [root for root in roots if not root.is_file()] or roots:
        stamps = {path: folder.read_stamp(path) for path in _run_folders(root, set())}
        with_metrics = {path: stamp for path, stamp in stamps.items() if stamp["role"] != "serve"}
        if not stamps:
            raise ValueError(f"{root} is not a run folder, and there is none below it.")
        if not with_metrics:
            server = next(iter(stamps))
            raise ValueError(f"{server} is a server's folder. The metrics are in the learner's.")
        for path, stamp in with_metrics.items():
            if path.resolve() not in found:
                found[path.resolve()] = _read(path, stamp)
    return list(found.values())


def _run_folders(path: Path, visited: set[Path]) -> Iterator[Path]:
    if not os.path.isdir(path) or path.resolve() in visited:  # Links can form a loop.
        return
    visited.add(path.resolve())
    if os.path.exists(path / _STAMP):
        yield path
    try:
        entries = sorted(path.iterdir())
    except OSError as error:
        logging.warning("%s is not searched for runs: %s", path, error)
        return
    for entry in entries:
        if entry.name != folder.SUPERSEDED:
            yield from _run_folders(entry, visited)


def _read(root: Path, stamp: dict[str, Any]) -> Run:
    is_raw = "raw_observations" in stamp and _would_be_encoded(root)
    try:
        settings = _read_config(root / folder.CONFIG, is_raw)
    except (OSError, ValueError) as error:
        logging.warning("The settings of %s cannot be read, so it is set apart: %s", root, error)
        settings = {folder.CONFIG: "unreadable"}
    else:
        _warn_of_changes(root, settings, is_raw)
    seed = settings.pop(gin_text.SEED, "")
    settings.update({NAME: stamp["name"], ENV: gin_text.spell(stamp["env"]), ROLE: stamp["role"]})
    settings.update({name: str(text) for name, text in stamp.get("python_settings", {}).items()})
    return Run(
        root, int(seed) if seed.isdigit() else stamp.get("seed"), settings, metrics_file.read(root)
    )


def _would_be_encoded(root: Path) -> bool:
    """Returns whether a new run would encode the observations that this old one took as numbers."""
    try:
        return observations.needs_encoding(best_policy.observation_spec(root))
    except (OSError, ValueError):
        return False


def _read_config(path: Path, is_raw: bool) -> dict[str, str]:
    settings = {}
    for written, value in gin_text.read(path).items():
        name = _look_up(written)[0]
        if name not in (NAME, *gin_text.OPERATIONAL_SETTINGS):
            settings[name] = (
                _FALLBACKS.get(name, "None") if value is None else gin_text.spell(value)
            )
    if is_raw:  # Its config says so only once it has been resumed.
        factory = settings.get(_AGENT, _FALLBACKS[_AGENT]).removeprefix("@")
        settings.setdefault(f"{factory}.encode_observations", "False")
    return settings


def _warn_of_changes(root: Path, settings: dict[str, str], is_raw: bool) -> None:
    """Warns if a part of the run was trained with other settings than its last ones."""
    restarts = [path for path in (root / folder.SUPERSEDED).glob("*") if path.name.isdecimal()]
    now, changed = without_defaults(settings), set()
    for restart in sorted(restarts, key=lambda path: int(path.name), reverse=True):
        if (restart / folder.TENSORBOARD).exists():
            break  # The run began again from nothing, so no earlier config has a part in it.
        try:
            before = without_defaults(_read_config(restart / folder.CONFIG, is_raw))
        except (OSError, ValueError):
            continue  # Most restarts keep only metrics.
        changed |= {name for name, _ in before.items() ^ now.items()} - {gin_text.STEPS}
    if changed:
        logging.warning(
            "%s changed %s midway. It is grouped by its last settings.",
            root,
            ", ".join(sorted(changed)),
        )
