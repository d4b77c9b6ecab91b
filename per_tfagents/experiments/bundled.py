"""Treats the bundled configs as defaults, which give way to another task and to a run's own."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from absl import logging

from per_tfagents._compat import gin_config, gin_state
from per_tfagents._compat.gin_config import Key
from per_tfagents.experiments import folder, gin_files, provenance
from per_tfagents.experiments.provenance import Statement

_ABOUT_THE_ENVIRONMENT = ("suite_gymnasium.load.", "Experiment.frame_stack")


def _family(env: object) -> object:
    """Returns what is the same for environments that take the same options, such as Atari games."""
    if not isinstance(env, str):
        return env
    return "ALE" if "NoFrameskip" in env else env.rpartition(":")[2].rpartition("/")[0] or env


def leave_task_behind(env: object) -> str:
    """Drops a bundled config's target and environment options, if `env` is not its environment.

    Returns:
        The names of the dropped settings.
    """
    own = [
        statement.value
        for statement in provenance.history()
        if statement.source.is_bundled and str(statement.key) == "Experiment.env"
    ]
    if not own or env == own[-1]:
        return ""
    dropped = ["Experiment.target_return"]
    if _family(env) != _family(own[-1]):
        dropped += _ABOUT_THE_ENVIRONMENT
    keys = [
        key
        for key in provenance.bundled_keys()
        if any(f".{name}" in f".{key.selector}.{key.parameter}" for name in dropped)
    ]
    for key in keys:
        gin_config.unbind(key)
    return ", ".join(map(str, keys))


def _full_name(key: Key) -> str:
    return f"{key.scope}/{key.selector}.{key.parameter}"


def record(stamp: dict[str, Any]) -> dict[str, Any]:
    """Returns, for a folder's stamp, which bundled configs are in use and what the user has set."""
    statements = provenance.history()
    # What those configs include is left out, since a release may change that too.
    configs = sorted({s.source.config for s in statements if s.source.is_bundled})
    chosen = {
        _full_name(s.key)
        for s in statements
        if not (s.source.is_bundled or s.source.is_saved or s.source == provenance.DERIVED)
    }
    if configs:
        return {"configs": configs, "chosen": sorted(chosen)}
    before = stamp.get("bundled") or {}  # It goes on from its folder's config alone.
    return before and {**before, "chosen": sorted(chosen.union(before.get("chosen", ())))}


def prefer_folder(root: Path, stamp: dict[str, Any], name: str | None) -> None:
    """Puts a run's own settings in place of the bundled ones, which a release may have retuned.

    What the user sets still wins. So does leaving out what the user set before, where the stamp
    says what that was. Another bundled config than the run began with is left as it is.
    """
    now, before = record({}), stamp.get("bundled") or {}
    # A folder of version 1 has only its name to show which config it began with.
    is_same = now.get("configs") == before.get("configs") if before else name == stamp.get("name")
    if not (now and is_same):
        return
    state = gin_state.State()
    try:
        with gin_state.using(state):
            gin_files.parse([str(root / folder.CONFIG)])
            saved = provenance.history()
    except (ValueError, ImportError):
        return  # The comparison of the two configs will say so.
    gin_config.add_imports(state)
    chosen = {*now["chosen"], *before.get("chosen", ())}
    _replace_bundled([s for s in saved if _full_name(s.key) not in chosen], chosen)


def _replace_bundled(saved: list[Statement], chosen: set[str]) -> None:
    """Makes the saved statements, and drops other bundled ones for the same configurables."""
    bound, in_use = gin_config.bindings(), {(s.key.scope, s.key.selector) for s in saved}
    replaced = {
        key: bound[key]
        for key in provenance.bundled_keys()
        if (key.scope, key.selector) in in_use and _full_name(key) not in chosen
    }
    for key in replaced:
        gin_config.unbind(key)
    for statement in saved:
        gin_config.bind(statement.key, statement.value)
    earlier = [s for s in provenance.history() if s.source.is_bundled]
    later = [s for s in provenance.history() if not s.source.is_bundled]
    provenance.set_history((*earlier, *saved, *later))
    kept = [
        f"{s.key} = {s.value!r}"
        for s in saved
        if repr(replaced.get(s.key, s.value)) not in (repr(s.value), "'auto'")
    ]
    if kept:
        logging.warning("The run keeps its own settings over the config's: %s.", "; ".join(kept))
