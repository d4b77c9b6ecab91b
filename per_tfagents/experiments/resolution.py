"""Settles what an experiment means for one folder on this machine, before anything is built."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gin
from absl import logging

from per_tfagents._compat import gin_config, gin_state
from per_tfagents._util import gin_names
from per_tfagents.experiments import (
    bundled,
    folder,
    gin_files,
    gin_text,
    provenance,
    python_values,
    settings,
)
from per_tfagents.experiments.settings import Experiment
from per_tfagents.replay.reverb_backend.buffer import PrioritizedReverbReplayBuffer


@dataclasses.dataclass(frozen=True)
class Resolved:
    """An experiment as it will run.

    Attributes:
        experiment: Its final settings, with a buffer other than "auto".
        gin: Its own gin config, which now also binds each setting that gin can write down.
        python_settings: A description of each setting that gin cannot, by its gin name.
        raw_observations: Whether its networks are from before observations were encoded.
    """

    experiment: Experiment
    gin: gin_state.State
    python_settings: dict[str, str]
    raw_observations: bool

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Makes the experiment's gin config this thread's inside the block."""
        with gin_state.using(self.gin):
            yield


def resolve(experiment: Experiment, root: Path | None = None, *, remote: bool = False) -> Resolved:
    """Combines an experiment with what its folder has saved. The experiment stays as it is.

    Args:
        experiment: The settings as the user gave them.
        root: The folder of a run that will be resumed or loaded, or None for a new one.
        remote: Whether the buffer is served over the network, which only Reverb can do.

    Raises:
        ValueError: If a setting is wrong, or the run was made from objects that are now missing.
    """
    if not isinstance(experiment, Experiment):
        raise TypeError(f"Expected an Experiment, such as load_config returns, got {experiment!r}.")
    stamp = folder.stamp_if_any(root) if root else {}
    with gin_config.empty_config():
        experiment = dataclasses.replace(experiment)  # This takes in what was assigned since.
    state = settings.gin_state_of(experiment)
    with gin_state.using(state):
        objects = _write_down(settings.given_in_python(experiment))
        if dropped := bundled.leave_task_behind(experiment.env):
            logging.warning("For another environment, the config's %s is dropped.", dropped)
        if root and stamp:
            bundled.prefer_folder(root, stamp, experiment.name)
        bound = gin.get_bindings(Experiment, resolve_references=False)
        if root:
            given = {f"Experiment.{name}" for name in (*objects, *bound)}
            given -= set(map(str, provenance.bundled_keys()))
            missing = stamp.get("python_settings", {}).keys() - given
            folder.require_complete_config(root / folder.CONFIG, missing)
        if bound.get("buffer", "auto") == "auto":
            gin.bind_parameter("Experiment.buffer", _buffer(root, stamp, remote))
        descriptions = {f"Experiment.{n}": python_values.describe(v) for n, v in objects.items()}
        return Resolved(Experiment(**objects), state, descriptions, "raw_observations" in stamp)


def _write_down(values: dict[str, Any]) -> dict[str, Any]:
    """Binds each setting that gin can spell, and returns the others."""
    objects = {}
    for name, value in values.items():
        statements = python_values.statements(f"Experiment.{name}", value)
        # The bindings of a function that loads an environment would be shared with other callers.
        if statements is None or (name == "env" and not isinstance(value, str)):
            objects[name] = value
            key = gin_config.Key("", f"{gin_names.EXPERIMENT}.Experiment", name)
            provenance.note(key, value, provenance.PYTHON)
            gin_config.unbind(key)
        else:
            gin_files.parse([], statements, provenance.PYTHON)
    return objects


def _buffer(root: Path | None, stamp: dict[str, Any], remote: bool) -> str:
    """Returns the buffer that the run already has, or else the one that its settings need."""
    if remote:
        return "reverb"
    if root and stamp:  # A stamp of version 1 does not name it.
        return stamp.get("buffer") or gin_text.read(root / folder.CONFIG)["Experiment.buffer"]
    return "reverb" if gin.get_bindings(PrioritizedReverbReplayBuffer, False) else "in_graph"
