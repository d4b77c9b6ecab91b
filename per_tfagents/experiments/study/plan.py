"""Checks a study's settings, and lists its runs."""

from __future__ import annotations

import dataclasses
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from per_tfagents._compat import gin_config
from per_tfagents._util import checks, names
from per_tfagents.experiments import folder, gin_files, gin_text
from per_tfagents.experiments.settings import Experiment
from per_tfagents.experiments.study import variations

# The flags that are short for the `Experiment` settings of the same names, and win over bindings.
_FLAGS = ("env", "steps", "checkpoint_every")


@dataclasses.dataclass(frozen=True)
class Study:
    """The settings of a study.

    Attributes:
        root_dir: The folder that holds all of its runs.
        gin_files: Paths, or names of bundled configs, which all runs share.
        bindings: Gin statements, which all runs share.
        vary: Text such as "Experiment.n_step=[1, 3]". Every combination is trained.
        seeds: How many seeds each combination gets.
        first_seed: The first of those seeds.
        env: The environment's id, in place of the config's.
        steps: The environment steps of each run, in place of the config's.
        checkpoint_every: The environment steps between checkpoints, in place of the config's.
    """

    root_dir: str | os.PathLike[str]
    gin_files: Sequence[str]
    bindings: Sequence[str] = ()
    vary: Sequence[str] = ()
    seeds: int = 5
    first_seed: int = 0
    env: str | None = None
    steps: int | None = None
    checkpoint_every: int | None = None


@dataclasses.dataclass(frozen=True)
class PlannedRun:
    """One run of a study.

    Attributes:
        name: Its folder's path within the study's, such as "n_step=3/seed_0".
        root: Its folder.
        flags: The flags of its `train` command.
        steps: The environment steps that it is to take, or 0 if that setting is not a number.
    """

    name: str
    root: Path
    flags: tuple[str, ...]
    steps: int

    @property
    def log(self) -> Path:
        """The file for its output. It is beside the run's folder, which `train` alone fills."""
        return self.root.with_name(f"{self.root.name}.log")


@dataclasses.dataclass(frozen=True)
class Plan:
    """A study whose names have been checked.

    Attributes:
        root: Its folder.
        shared: The text of each setting that all runs in that folder must have in common.
        runs: Its runs, seed by seed, so that a study that is cut short has covered every setting.
    """

    root: Path
    shared: dict[str, str]
    runs: list[PlannedRun]


def make(study: Study) -> Plan:
    """Returns a study's plan. Nothing is written, and values are left for each run to check.

    Raises:
        ValueError: If the shared config does not parse, or a setting cannot be varied as asked.
    """
    seeds = checks.integer("seeds", study.seeds)
    first_seed = checks.integer("first_seed", study.first_seed, 0)
    flagged = {name: value for name in _FLAGS if (value := getattr(study, name)) is not None}
    overrides = {f"Experiment.{name}": value for name, value in flagged.items()}
    bound = _bound(study.gin_files, study.bindings)
    varied = _varied(study.vary, overrides)
    _require_used_macros(varied, {**bound, **overrides})
    root = folder.path_of(study.root_dir)
    shared_flags = (
        *(f"--gin_file={file}" for file in study.gin_files),
        *(f"--gin_param={binding}" for binding in study.bindings),
        *(f"--{name}={value}" for name, value in flagged.items()),
    )
    runs = []
    for seed, combination in itertools.product(
        range(first_seed, first_seed + seeds), _combinations(varied)
    ):
        name = f"{variations.folder_name(combination)}/seed_{seed}"
        own = [f"--gin_param={key}={gin_text.source(value)}" for key, value in combination.items()]
        flags = (*shared_flags, *own, f"--seed={seed}", f"--root_dir={root / name}")
        steps = _steps({**bound, **combination, **overrides})
        runs.append(PlannedRun(name, root / name, flags, steps))
    return Plan(root, _shared(study, {**bound, **overrides}, varied), runs)


def _bound(files: Sequence[str], bindings: Sequence[str]) -> dict[str, Any]:
    """Returns what the files and bindings set, under each setting's shortest name."""
    with gin_config.empty_config():
        gin_files.parse(files, bindings)
        return {str(key): value for key, value in gin_config.bindings().items()}


def _varied(texts: Sequence[str], overrides: dict[str, Any]) -> dict[str, list[Any]]:
    varied = {}
    for written, values in map(variations.parse, texts):
        (name,) = _bound([], [f"{written} = None"])
        if name == gin_text.SEED:
            raise ValueError(f"{name} cannot be varied. Use --seeds, and --seed for the first.")
        if name in varied:
            raise ValueError(f"{name} is varied twice. Give all of its values in one --vary.")
        if name in overrides:
            flag = name.removeprefix("Experiment.")
            raise ValueError(f"--{flag} would override each value of {name}. Leave one out.")
        varied[name] = values
    return varied


def _require_used_macros(varied: dict[str, list[Any]], bound: dict[str, Any]) -> None:
    """Refuses a name such as "n_step", which gin would accept as a new macro that nothing uses."""
    macros = re.findall(r"%([\w/]+)", gin_text.spell([*{**bound, **varied}.values()]))
    for name in filter(gin_text.is_macro, varied):
        if name not in macros:
            fields = (f"Experiment.{field.name}" for field in dataclasses.fields(Experiment))
            valid = {*macros, *fields, *(each for each in bound if not gin_text.is_macro(each))}
            # A bare parameter is too far from its full name for that to count as near.
            full_names = sorted(each for each in valid if each.endswith(f".{name}"))
            raise ValueError(
                f"Cannot vary {name!r}: it is not a setting, nor a macro that the config uses. "
                + names.suggestion(next(iter(full_names), name), full_names or valid)
            )


def _combinations(varied: dict[str, list[Any]]) -> Iterator[dict[str, Any]]:
    for values in itertools.product(*varied.values()):
        yield dict(zip(varied, values, strict=True))


def _steps(bound: dict[str, Any]) -> int:
    steps = gin_text.expand(bound.get(gin_text.STEPS, Experiment.steps), bound)
    try:
        return checks.integer(gin_text.STEPS, steps)
    except ValueError:
        return 0


def _shared(study: Study, bound: dict[str, Any], varied: dict[str, list[Any]]) -> dict[str, str]:
    """Returns the settings in effect, and not the flags, so that an edited file is noticed."""
    free = {*varied, gin_text.STEPS, gin_text.SEED, *gin_text.OPERATIONAL_SETTINGS}
    named = {"Experiment.name": "+".join(Path(file).stem for file in study.gin_files), **bound}
    texts = {name: gin_text.spell(value) for name, value in named.items() if name not in free}
    shared = {name: text for name, text in texts.items() if text != gin_text.look_up(name)[1]}
    return {**shared, "--vary": ", ".join(sorted(varied)) or "nothing"}
