"""Compares a run's settings with those that it began with, or with its server's."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gin
from absl import logging

from per_tfagents._compat import gin_config
from per_tfagents._util import archive
from per_tfagents.experiments import bindings, bundled, folder, gin_files, python_values, settings
from per_tfagents.experiments.folder import RunFolder
from per_tfagents.experiments.resolution import Resolved
from per_tfagents.experiments.settings import Experiment

_LOAD = "per_tfagents.environments.suite_gymnasium.load"
_NOT_PART_OF_THE_TASK = ("seed", "batch_size", "render_mode", "worker")


def task(experiment: Experiment) -> dict[str, Any]:
    """Returns what all experience in one replay must share: the environment, and gamma."""
    options = {
        f"suite_gymnasium.load.{name}": text
        for name, text in _settings_of("", _LOAD).items()
        if not name.startswith(_NOT_PART_OF_THE_TASK)
    }
    env = experiment.env
    if not isinstance(env, str):
        bound = gin.get_bindings(Experiment, resolve_references=False).get("env")
        env = python_values.describe(env, in_full=False) if bound is None else _text(bound)
    if experiment.hindsight is not None:  # A learner counts steps by the items that they make.
        options["Hindsight.goals"] = str(experiment.hindsight.goals)
    return {"env": env, "gamma": experiment.gamma, **options}


def _identity(experiment: Experiment, role: str, *, is_built: bool = True) -> dict[str, Any]:
    """Returns the settings that cannot change without making a folder's run another run."""
    if role == "serve":
        return task(experiment)
    called = {selector for _, selector in gin_config.calls()}
    scales = {
        _text(value)
        for key, value in gin_config.bindings().items()
        if key.parameter == "reward_scale_factor"
        and not bindings.is_default(key, value)
        and (key.selector in called or not is_built)
    }
    scale = ", ".join(sorted(scales)) or "1"
    given = {"action_mask": experiment.action_mask} if experiment.action_mask else {}
    if experiment.dataset:
        given["dataset"] = experiment.dataset
    return {**task(experiment), "seed": experiment.seed, "reward_scale_factor": scale, **given}


def require_same_run(root: Path, stamp: dict[str, Any], experiment: Experiment) -> None:
    """Raises a `ValueError`, with the old and new values, if the folder holds another run."""
    before, role = stamp.get("identity"), stamp.get("role", "train")
    if before is None:  # The first release kept these settings only in the config.
        with contextlib.suppress(ValueError, ImportError), _only(root / folder.CONFIG):
            before = _identity(Experiment(), role, is_built=False)
    if before is not None:
        archive.require_same(before, _identity(experiment, role), root)


def record_settings(run_folder: RunFolder, resolved: Resolved, config: str) -> None:
    """Writes a folder's stamp and config. If they change a setting, the old config is kept."""
    experiment, objects, stamp = resolved.experiment, resolved.python_settings, run_folder.stamp
    lines = [f"# Not written here: {n} = {' '.join(objects[n].split())}\n" for n in sorted(objects)]
    config = "".join(lines) + config
    path = run_folder.root / folder.CONFIG
    if path.exists() and path.read_bytes() != config.encode():
        changes = _diff(path, config) + _changes(stamp.get("python_settings", {}), objects)
        if changes:
            logging.warning("Going on with changed settings: %s", "; ".join(changes))
            run_folder.keep_copy(folder.CONFIG)
    env = settings.env_name(experiment)
    facts: dict[str, Any] = {
        "identity": _identity(experiment, run_folder.role),
        "buffer": experiment.buffer,
        "bundled": bundled.record(stamp),
        "python_settings": objects,
    }
    if resolved.raw_observations:
        facts["raw_observations"] = True
    if run_folder.role != "serve":
        facts.update(name=experiment.name or env, env=env, seed=experiment.seed)
    run_folder.describe(config, facts)


def _diff(old_file: Path, new_text: str) -> list[str]:
    """Lists the settings on which two configs differ, however each is laid out."""
    try:
        with _only(old_file):
            old = _all_settings()
        with gin_config.empty_config():
            gin_files.parse([], [new_text])
            new = _all_settings()
    except (ValueError, ImportError):
        return [f"{old_file} no longer parses, so there is no telling which"]
    return _changes(old, new)


def _changes(old: dict[str, str], new: dict[str, str]) -> list[str]:
    return [
        f"{name} = {now or 'its default'} (was {before or 'its default'})"
        for name, before, now in archive.differences(old, new)
    ]


@contextlib.contextmanager
def _only(config: Path) -> Iterator[None]:
    with gin_config.empty_config():
        gin_files.parse([str(config)])
        yield


def _all_settings() -> dict[str, str]:
    return {
        str(key): _text(value, expand=False)
        for key, value in gin_config.bindings().items()
        if not bindings.is_default(key, value)
    }


def _settings_of(scope: str, selector: str, parents: tuple[str, ...] = ()) -> dict[str, str]:
    """Returns the text of each argument that gin gives a configurable, unless it is the default."""
    bound = gin.get_bindings(f"{scope}/{selector}".lstrip("/"), resolve_references=False)
    found = {}
    for name, value in sorted(bound.items()):
        value = gin_config.expand_macros(value)
        is_empty = isinstance(value, list | dict) and not value
        if not (is_empty or bindings.is_default(gin_config.Key(scope, selector, name), value)):
            found[name] = _text(value, parents=(*parents, selector))
    return found


def _text(value: Any, expand: bool = True, parents: tuple[str, ...] = ()) -> str:
    """Spells equal values alike. With `expand`, a reference includes its own settings."""
    if isinstance(value, gin_config.Reference):
        scope, selector = value.config_key
        if not expand or selector in parents or selector == "gin.constant":
            is_function = not selector.startswith("gin.")
            return f"@{value.configurable.name}" if is_function else repr(value)
        if selector == "gin.macro":
            return _text(gin.query_parameter(repr(value)), expand, parents)
        own = _settings_of(scope, selector, parents)
        arguments = ", ".join(f"{name}={text}" for name, text in own.items())
        return f"@{value.configurable.name}({arguments})"
    if isinstance(value, dict):
        pairs = (f"{key!r}: {_text(item, expand, parents)}" for key, item in value.items())
        return f"{{{', '.join(sorted(pairs))}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(_text(item, expand, parents) for item in value)}]"
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, int | float | str | None):
        return repr(value)
    return getattr(value, "__qualname__", type(value).__qualname__)  # Its repr has an address.
