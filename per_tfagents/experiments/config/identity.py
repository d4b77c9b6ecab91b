"""Compares a run's settings with those that it began with, or with its server's."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

import gin
from absl import logging

from per_tfagents._compat import gin_config
from per_tfagents._util import archive
from per_tfagents.experiments import folder
from per_tfagents.experiments.config import objects, text
from per_tfagents.experiments.config.experiment import Experiment, config_of, env_name, load_config
from per_tfagents.experiments.config.resolving import Resolved
from per_tfagents.experiments.folder import RunFolder

_LOAD = "per_tfagents.environments.suite_gymnasium.load"
_NOT_PART_OF_THE_TASK = ("seed", "batch_size", "render_mode", "worker")


def task(experiment: Experiment) -> dict[str, Any]:
    """Returns what all experience in one replay must share: the environment, and gamma."""
    options = {
        f"suite_gymnasium.load.{name}": value
        for name, value in _settings_of("", _LOAD).items()
        if not name.startswith(_NOT_PART_OF_THE_TASK)
    }
    env = experiment.env
    if not isinstance(env, str):
        bound = gin.get_bindings(Experiment, resolve_references=False).get("env")
        env = objects.describe(env, in_full=False) if bound is None else _text(bound)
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
        and not key.has_default(value)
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
        with contextlib.suppress(ValueError, ImportError):
            saved = load_config(root / folder.CONFIG)
            with config_of(saved).active():
                before = _identity(saved, role, is_built=False)
    if before is not None:
        archive.require_same(before, _identity(experiment, role), root)


def record_settings(run_folder: RunFolder, resolved: Resolved, config: str) -> None:
    """Writes a folder's stamp and config. If they change a setting, the old config is kept."""
    experiment, path = resolved.experiment, run_folder.root / folder.CONFIG
    identity = _identity(experiment, run_folder.role)
    facts = {"identity": identity, "buffer": experiment.buffer} | resolved.facts
    if run_folder.role != "serve":
        env = env_name(experiment)
        facts.update(name=experiment.name or env, env=env, seed=experiment.seed)
    unwritten = sorted(resolved.facts["python_settings"].items())
    notes = (f"# Not written here: {name} = {' '.join(how.split())}\n" for name, how in unwritten)
    config = "".join(notes) + config
    if path.exists():
        try:
            old = text.distinctive(text.flat(text.read(path), run_folder.stamp))
        except ValueError:
            old = {}
        new = text.distinctive(text.flat(text.parse(config), facts))
        if changes := [
            f"{name} = {now or 'its default'} (was {before or 'its default'})"
            for name, before, now in archive.differences(old, new)
        ]:
            logging.warning("Going on with changed settings: %s", "; ".join(changes))
            run_folder.keep_copy(folder.CONFIG)
    run_folder.describe(config, facts)


def _settings_of(scope: str, selector: str, parents: tuple[str, ...] = ()) -> dict[str, str]:
    """Returns the text of each argument that gin gives a configurable, unless it is the default."""
    bound = gin.get_bindings(f"{scope}/{selector}".lstrip("/"), resolve_references=False)
    found = {}
    for name, value in sorted(bound.items()):
        while isinstance(value, gin_config.Reference) and value.config_key[1] == "gin.macro":
            value = gin.query_parameter(repr(value))
        is_empty = isinstance(value, list | dict) and not value
        if not (is_empty or gin_config.Key(scope, selector, name).has_default(value)):
            found[name] = _text(value, parents=(*parents, selector))
    return found


def _text(value: Any, parents: tuple[str, ...] = ()) -> str:
    """Spells equal values alike, and a reference with its own settings. Stamps hold this text."""
    if isinstance(value, gin_config.Reference):
        scope, selector = value.config_key
        if selector in parents or selector == "gin.constant":
            is_function = not selector.startswith("gin.")
            return f"@{value.configurable.name}" if is_function else repr(value)
        if selector == "gin.macro":
            return _text(gin.query_parameter(repr(value)), parents)
        own = _settings_of(scope, selector, parents)
        arguments = ", ".join(f"{name}={spelt}" for name, spelt in own.items())
        return f"@{value.configurable.name}({arguments})"
    if isinstance(value, dict):
        pairs = (f"{key!r}: {_text(item, parents)}" for key, item in value.items())
        return f"{{{', '.join(sorted(pairs))}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(_text(item, parents) for item in value)}]"
    if isinstance(value, int | float | str | None):
        return text.spell(value)
    return getattr(value, "__qualname__", type(value).__qualname__)  # Its repr has an address.
