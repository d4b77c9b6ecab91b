"""Resolves a study's settings once, and writes a config for each of its runs."""

from __future__ import annotations

import dataclasses
import itertools
import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from per_tfagents._util import archive, checks, formats, limits
from per_tfagents.experiments import folder
from per_tfagents.experiments.config.bindings import STUDY_DEFAULTS
from per_tfagents.experiments.config.experiment import Experiment
from per_tfagents.experiments.config.text import OPERATIONAL_SETTINGS
from per_tfagents.experiments.folder import metrics_file
from per_tfagents.experiments.study import configs, variations
from per_tfagents.experiments.study.configs import Config

_STAMP = "study.json"
_STEPS = "Experiment.steps"
_SEED = "Experiment.seed"
_NAME = "Experiment.name"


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
        overrides: What flags such as `--steps` say, by the name of the field of `Experiment`.
        arms: Configs to compare. Each is read after `gin_files`, and is a study in its own folder.
    """

    root_dir: str | os.PathLike[str]
    gin_files: Sequence[str]
    bindings: Sequence[str] = ()
    vary: Sequence[str] = ()
    seeds: int = 5
    first_seed: int = 0
    overrides: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    arms: Sequence[str] = ()


@dataclasses.dataclass(frozen=True)
class PlannedRun:
    """One run of a study. Its config and its log are beside its folder, which `train` alone fills.

    Attributes:
        root: Its folder.
        config: The settings of its combination.
        seed: Its seed.
        arm: The name of its arm, if the study has arms.
    """

    root: Path
    config: Config
    seed: int
    arm: str = ""

    @property
    def name(self) -> str:
        """Its folder's path within the study's, such as "n_step=3/seed_0"."""
        return "/".join(self.root.parts[-3 if self.arm else -2 :])

    @property
    def log(self) -> Path:
        """The file for its output."""
        return self.root.with_suffix(".log")

    def write_config(self) -> list[str]:
        """Writes its config, and returns the flags with which `train` runs it."""
        path, lines = self.root.with_suffix(".gin"), self.config.statements
        lines = [f"include '{STUDY_DEFAULTS}'", *lines, f"{_SEED} = {self.seed}", ""]
        path.parent.mkdir(parents=True, exist_ok=True)
        archive.write_atomically(path.with_name(STUDY_DEFAULTS), self.config.defaults)
        archive.write_atomically(path, "\n".join(lines))
        places = f"--seed={self.seed}", f"--root_dir={self.root}"
        return [f"--gin_file={path}", *self.config.flags, *places]

    def is_finished(self) -> bool:
        """Returns whether it has reached its steps or its target, and has saved that moment.

        One that reached its target under fewer steps is not finished. It has no more to train, but
        `train` must record the new steps, or a report would set it apart from the other seeds.
        """
        steps = self.config.number(_STEPS) if _STEPS in self.config.values else Experiment.steps
        try:
            *_, last = metrics_file.read(self.root)
            saved = configs.resolve([str(self.root / folder.CONFIG)])
            newest = archive.Archive(self.root / "checkpoints", formats.CHECKPOINT).newest()
            at_target = last["eval_return"] >= self.config.number("Experiment.target_return")
            has_ended = last["env_steps"] >= steps or at_target
            is_saved = newest.meta["counters"]["env_steps"] >= last["env_steps"]
            return has_ended and is_saved and 0 < steps <= saved.number(_STEPS)
        except (OSError, ValueError, KeyError, TypeError, formats.NewerFormatError):
            return False  # `train` begins it, recovers from the damage, or says what that is.


def make(study: Study) -> list[PlannedRun]:
    """Claims a study's folder, and lists its runs. Values are left for each run to check.

    The runs come seed by seed, so that a study that is cut short has covered every combination.

    Raises:
        ValueError: If a setting cannot be varied as asked, or the folder holds another study.
        NewerFormatError: If a later release wrote the folder.
    """
    return _of_arms(study) if study.arms else _of_one_config(study)


def _of_arms(study: Study) -> list[PlannedRun]:
    root, names = folder.path_of(study.root_dir), [Path(arm).stem for arm in study.arms]
    if len({name.casefold() for name in names}) < len(names):
        raise ValueError(f"Each arm needs a file name of its own, but they are {names}.")
    if root.is_file() or (root / _STAMP).exists() or (root / folder.METRICS).exists():
        raise ValueError(f"{root} is a file, a run or a study without arms. Start in a new folder.")
    configs.resolve(study.arms)  # No arm is claimed if one cannot be read.
    runs = []
    for arm, name in zip(study.arms, names, strict=True):
        files, bindings = [*study.gin_files, arm], [*study.bindings, f"{_NAME} = {name!r}"]
        own = dataclasses.replace(study, root_dir=root / name, gin_files=files, bindings=bindings)
        runs += [dataclasses.replace(run, arm=name) for run in _of_one_config(own)]
    return sorted(runs, key=lambda run: run.seed)


def _of_one_config(study: Study) -> list[PlannedRun]:
    root, files = folder.path_of(study.root_dir), study.gin_files
    flagged = {f"Experiment.{name}": value for name, value in study.overrides.items()}
    bindings = [*study.bindings, *(f"{name} = {value!r}" for name, value in flagged.items())]
    if _NAME not in configs.resolve(files, bindings).values:  # Or a run takes its own file's name.
        bindings.append(f"{_NAME} = {'+'.join(Path(file).stem for file in files) or None!r}")
    shared = configs.resolve(files, bindings)
    varied = variations.parse(study.vary, shared.values, flagged)
    first_seed = checks.integer("first_seed", study.first_seed, 0)
    seeds = range(first_seed, first_seed + checks.integer("seeds", study.seeds))
    count = study.seeds * (len(study.arms) or 1) * math.prod(map(len, varied.values()))
    checks.integer("The number of a study's runs", count, 1, limits.STUDY_RUNS)

    begun = sorted(root.glob(f"*/seed_*/{folder.CONFIG}"))
    combinations = {}
    for values in itertools.product(*varied.values()):
        combination = dict(zip(varied, values, strict=True))
        parent = root / variations.folder_name(combination)
        own = [f"{name} = {value.source}" for name, value in combination.items()]
        like = min(begun, key=lambda config: config.parents[1] != parent, default=None)
        is_other = like is not None and like.parents[1] != parent
        combinations[parent] = configs.resolve(files, [*bindings, *own], like, is_other)
    _claim(root, shared, list(varied), begun)
    return [
        PlannedRun(parent / f"seed_{seed}", config, seed)
        for seed in seeds
        for parent, config in combinations.items()
    ]


def _claim(root: Path, shared: Config, varied: list[str], begun: list[Path]) -> None:
    """Records the shared settings. Once a run has begun, those that the user wrote must stay."""
    if root.exists() and not root.is_dir():
        raise ValueError(f"{root} is a file, not a folder.")
    if (root / folder.METRICS).exists():
        raise ValueError(f"{root} is a run's folder. Give the study its own.")
    free = {*varied, _STEPS, _SEED, *OPERATIONAL_SETTINGS}
    facts = {"--vary": ", ".join(sorted(varied)) or "nothing", "include": str(shared.bundled)}
    now = {name: value.plain for name, value in shared.values.items()} | facts
    written, path = {*shared.written, *facts} - free, root / _STAMP
    stored, written_before = _read_stamp(path) if path.exists() else ({}, set())
    if not (begun and stored):
        root.mkdir(parents=True, exist_ok=True)
        stamp = {"format": "per_tfagents.study", "version": formats.STUDY.version}
        text = json.dumps({**stamp, "shared": now, "written": sorted(written)}, indent=1)
        archive.write_atomically(path, text + "\n")
        return
    spelt_out = configs.resolve([], like=begun[0]).values
    before = facts | {name: value.plain for name, value in spelt_out.items()} | stored
    if changes := [
        f"{name} was {before.get(name, 'its default')} and is now {now.get(name, 'its default')}"
        for name in sorted(written | written_before - free)
        if before.get(name) != now.get(name)
    ]:
        raise ValueError(
            f"{root} holds a study with other settings: {'; '.join(changes)}. "
            "Go back to those settings, or start in a new folder."
        )


def _read_stamp(path: Path) -> tuple[dict[str, str], set[str]]:
    try:
        stamp = json.loads(path.read_bytes())
        stamp = formats.STUDY.migrate_settings(stamp, stamp["version"], str(path))
        return dict(stamp["shared"]), set(stamp["written"])
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged. Restore it, or start in a new folder.") from error
