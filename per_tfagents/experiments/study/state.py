"""What a study's folder says about the study, and about how far each run has come."""

from __future__ import annotations

import contextlib
import json
from pathlib import Path

from absl import logging

from per_tfagents._util import archive, formats
from per_tfagents.experiments import folder, gin_files, gin_text, metrics_file
from per_tfagents.experiments.study.plan import Plan, PlannedRun

STAMP = "study.json"
_CONFIGS = "bundled_configs"


def _has_begun(root: Path) -> bool:
    """Until a run has begun there is nothing to mix, and a mistake can still be corrected."""
    return any(root.glob(f"*/seed_*/{folder.CONFIG}"))


def own_configs(root: Path) -> contextlib.AbstractContextManager[None]:
    """Makes a study that has begun read the bundled configs as they were then.

    A release may retune them, and the study's later runs must be like its earlier ones.
    """
    copies = root / _CONFIGS
    if not (copies.is_dir() and _has_begun(root)):
        return contextlib.nullcontext()
    return gin_files.reading_copies(copies)


def claim_folder(plan: Plan) -> None:
    """Records the shared settings and the bundled configs in the study's folder, making it first.

    Raises:
        ValueError: If the folder is a run's, or holds the runs of a study with other settings.
        NewerFormatError: If a later release wrote the folder.
    """
    root, path = plan.root, plan.root / STAMP
    if root.exists() and not root.is_dir():
        raise ValueError(f"{root} is a file, not a folder.")
    if (root / folder.METRICS).exists():
        raise ValueError(f"{root} is a run's folder. Give the study its own.")
    if path.exists():
        before = _read_shared(path)
        if _has_begun(root):
            _require_same(before, plan.shared, root)
    _copy_configs(root)
    stamp = {"format": "per_tfagents.study", "version": formats.STUDY.version}
    archive.write_atomically(path, json.dumps({**stamp, "shared": plan.shared}, indent=1) + "\n")


def _copy_configs(root: Path) -> None:
    (root / _CONFIGS).mkdir(parents=True, exist_ok=True)
    has_begun, changed = _has_begun(root), []
    for config in sorted(gin_files.BUNDLED.glob("*.gin")):
        copy, text = root / _CONFIGS / config.name, config.read_text(encoding="utf-8")
        if not (has_begun and copy.exists()):
            archive.write_atomically(copy, text)
        elif copy.read_text(encoding="utf-8") != text:
            changed.append(config.stem)
    if changed:
        logging.warning(
            "Bundled configs have changed since the study began: %s. It keeps its own, in %s.",
            ", ".join(changed),
            root / _CONFIGS,
        )


def _read_shared(path: Path) -> dict[str, str]:
    try:
        stamp = json.loads(path.read_bytes())
        return dict(formats.STUDY.migrate_settings(stamp, stamp["version"], str(path))["shared"])
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged. Restore it, or start in a new folder.") from error


def _require_same(before: dict[str, str], now: dict[str, str], root: Path) -> None:
    changes = [
        f"{name} was {old or 'its default'} and is now {new or 'its default'}"
        for name, old, new in archive.differences(before, now)
    ]
    if changes:
        raise ValueError(
            f"{root} holds a study with other settings: {'; '.join(changes)}. "
            "Go back to those settings, or start in a new folder."
        )


def is_finished(run: PlannedRun) -> bool:
    """Returns whether a run has reached its steps or its target, and has saved that moment.

    A run that reached its target under fewer steps is not finished. It has no more to train, but
    `train` must record the new steps, or a report would set it apart from the other seeds.
    """
    records = metrics_file.read(run.root) if run.root.is_dir() else []
    if not records:
        return False
    last = records[-1]
    try:
        config = gin_text.read(run.root / folder.CONFIG)
        target = config.get("Experiment.target_return")
        at_target = isinstance(target, int | float) and last["eval_return"] >= target
        has_ended = at_target or last["env_steps"] >= run.steps
        if not (has_ended and 0 < run.steps <= config[gin_text.STEPS]):
            return False
        newest = archive.Archive(run.root / "checkpoints", formats.CHECKPOINT).newest()
        return newest.meta["counters"]["env_steps"] >= last["env_steps"]
    except (OSError, ValueError, KeyError, TypeError, formats.NewerFormatError):
        return False  # `train` recovers from the damage, or says what it is.
