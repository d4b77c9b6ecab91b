"""Settles what an experiment means for one folder, before anything is built."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from absl import logging

from per_tfagents.experiments import folder
from per_tfagents.experiments.config import bindings, objects, recipe, text
from per_tfagents.experiments.config.bindings import Binding, Config, Source
from per_tfagents.experiments.config.experiment import Experiment, config_of, from_config

_OF_ONE_RUN = (
    *(f"Experiment.{name}" for name in ("env", "seed", "name", "target_return", "warm_start")),
    *(f"Experiment.{name}" for name in ("buffer", "dataset", "log_info", "eval_", "checkpoint_")),
    *("load.", "PrioritizedReverbReplayBuffer."),
)


@dataclasses.dataclass(frozen=True)
class Resolved:
    """An experiment as it will run.

    Attributes:
        experiment: Its final settings, with a buffer other than "auto".
        facts: What its folder's stamp must say, so that it resolves alike when it is resumed.
    """

    experiment: Experiment
    facts: dict[str, Any]

    @property
    def config(self) -> Config:
        """Its bindings, which now include each setting that gin can write down."""
        return config_of(self.experiment)

    def active(self) -> contextlib.AbstractContextManager[None]:
        """Returns a block in which the experiment's gin config is this thread's."""
        return self.config.active()


def resolve(
    experiment: Experiment,
    root: Path | None = None,
    *,
    remote: bool = False,
    defaults: Sequence[str] = (),
) -> Resolved:
    """Combines an experiment with what its folder has saved. The experiment stays as it is.

    From weakest to strongest, a run takes the default recipe, the defaults of the release that
    began it, the bundled configs, what it saved without the user's having chosen it, and what the
    user chooses now.

    Args:
        experiment: The settings as the user gave them.
        root: The folder of a run that will be resumed or loaded, or None for a new one.
        remote: Whether the buffer is served over the network, which only Reverb can do.
        defaults: Statements of an earlier release's defaults, for a process without a folder.

    Raises:
        ValueError: If a setting is wrong, or the run was made from objects that are now missing.
    """
    if not isinstance(experiment, Experiment):
        raise TypeError(f"Expected an Experiment, such as load_config returns, got {experiment!r}.")
    config = config_of(dataclasses.replace(experiment))  # This takes in what was assigned since.
    config = sum(map(_written_down, config.bindings), Config((), config.imports))
    stamp = folder.stamp_if_any(root) if root else {}
    choices = {"configs": config.bundled(), "chosen": sorted(config.chosen())}
    if root and stamp:
        folder.require_objects(root / folder.CONFIG, config.chosen())
        config, choices = _resumed(config, choices, root, stamp, experiment.name)
        defaults = stamp["defaults"]
    elif experiment.warm_start and experiment.agent is None:
        defaults = _inherited(folder.path_of(experiment.warm_start), config.chosen())
    config = bindings.statements(defaults, Source.RUN) + config
    config, filled = recipe.completed(config)
    if config.value("Experiment.buffer", "auto") == "auto":
        buffer = "reverb" if remote else _buffer(config, root, stamp)
        config += bindings.statements([f"Experiment.buffer = {buffer!r}"], Source.RUN)
    described = {f"Experiment.{n}": objects.describe(v) for n, v in config.objects().items()}
    facts = {"bundled": choices, "python_settings": described, "defaults": list(defaults)}
    return Resolved(from_config(config), facts | {"recipe": filled})


def _inherited(source: Path, chosen: set[str]) -> list[str]:
    """Returns the statements that a run takes from the one whose networks it starts with."""
    stamp, path = folder.read_stamp(source), source / folder.CONFIG
    left_out = (*_OF_ONE_RUN, *stamp.get("recipe", ()))
    return stamp["defaults"] + [
        f"{binding.key} = {text.source(binding.value)}"
        for binding in bindings.read([str(path)]).bindings
        if not binding.key.name.startswith(left_out)
        and binding.key.name not in {*chosen, "Experiment.steps"}
    ]


def _written_down(binding: Binding) -> Config:
    """Replaces an argument by gin statements, if there are any that make it."""
    # The bindings of a function that loads an environment would be shared with other callers.
    is_loader = binding.key.parameter == "env" and not isinstance(binding.value, str)
    is_writable = binding.source is Source.OBJECT and not is_loader
    if is_writable and (texts := objects.statements(str(binding.key), binding.value)):
        return bindings.statements(texts, Source.WRITTEN_DOWN)
    return Config((binding,))


def _resumed(
    config: Config, now: dict[str, Any], root: Path, stamp: dict[str, Any], name: str | None
) -> tuple[Config, dict[str, Any]]:
    """Returns the config with the run's own settings in it, and the new record of the choices.

    A setting that the user chose before, and now leaves out, goes back to its default. Other
    bundled configs than the run began with are left as they are.
    """
    before = stamp.get("bundled") or {}
    if not now["configs"] and any(binding.source is Source.RUN for binding in config.bindings):
        return config, before and before | {"chosen": sorted({*before["chosen"], *now["chosen"]})}
    # Without a record, only its name shows whether a run began with this bundled config.
    is_named_alike = now["configs"] and name == stamp.get("name")
    if not (now["configs"] == before["configs"] if before else is_named_alike):
        return config, now
    try:
        saved = bindings.read([str(root / folder.CONFIG)])
    except (ValueError, ImportError):
        return config, now  # The comparison of the two configs will say so.
    own = config.keeping(saved, before.get("chosen", ()))
    if kept := [
        f"{key} = {own.in_force[key].value!r}"
        for key, binding in config.in_force.items()
        if binding.source is Source.BUNDLED
        and repr(binding.value) != repr(own.in_force.get(key, binding).value)
        and (key.parameter, binding.value) != ("buffer", "auto")
    ]:
        logging.warning("The run keeps its own settings over the config's: %s.", "; ".join(kept))
    return own, now


def _buffer(config: Config, root: Path | None, stamp: dict[str, Any]) -> str:
    """Returns the buffer that the run already has, or else the one that its settings need."""
    if root and stamp:  # A stamp of version 1 does not name it.
        return stamp.get("buffer") or text.read(root / folder.CONFIG)["Experiment.buffer"]
    names = (key.name for key in config.in_force)
    return "reverb" if any("PrioritizedReverbReplayBuffer." in n for n in names) else "in_graph"
