"""All that a study knows of configuration: how to resolve settings, and to hand them to `train`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gin

from per_tfagents.experiments.config import bindings as binding_lists
from per_tfagents.experiments.config import text as gin_text
from per_tfagents.experiments.config.bindings import ABOUT_THE_TASK, Source

_ENV = "Experiment.env"
_TARGET = "Experiment.target_return"


class Value(NamedTuple):
    """A gin value, as gin reads it back, and in a `plain` form that is the same for equal ones."""

    source: str
    plain: str


@dataclasses.dataclass(frozen=True)
class Config:
    """Settings that depend on no file any more.

    Attributes:
        values: Each setting and macro that is bound, under its shortest name.
        written: The names of those that do not come from a bundled config.
        bundled: The bundled configs that were read.
        defaults: The text of its `defaults.gin`. Like a bundled config's, its bindings may be idle.
        statements: The user's own bindings, which `train` refuses if they have no effect.
        flags: Repeats those that may leave others idle, as the choice of an agent does.
    """

    values: dict[str, Value]
    written: set[str]
    bundled: list[str]
    defaults: str
    statements: list[str]
    flags: list[str]

    def number(self, name: str) -> float:
        """Returns the number that a setting is bound to, also through a macro, or else NaN."""
        try:
            text = self.values[name].plain
            return float(self.values[text[1:]].plain if text.startswith("%") else text)
        except (KeyError, ValueError):
            return float("nan")


def _value(value: Any) -> Value:
    return Value(gin_text.source(value), gin_text.spell(value))


def parse_list(text: str) -> tuple[str, list[Value]]:
    """Returns the name and the values in "n = [1, 3]", or raises a `ValueError`."""
    (name, values), *others = gin_text.parse(text.strip()).items() or [("", None)]
    if others or not isinstance(values, list):
        raise ValueError("it is not one name and a list")
    return name, [_value(value) for value in values]


def _has_recipe(config: binding_lists.Config) -> bool:
    agent = config.value("Experiment.agent")
    is_auto = "auto" in map(config.value, ("bdqn_agent.value_scale", "BdqnAgent.value_scale"))
    return agent is None or repr(agent).endswith("value_agent") or is_auto


def resolve(
    files: Sequence[str],
    bindings: Sequence[str] = (),
    like: Path | None = None,
    is_other: bool = False,
) -> Config:
    """Reads files and bindings. Only a target return that the user wrote ends a run early.

    Args:
        files: Paths, or names of bundled configs.
        bindings: Gin statements, which win over the files.
        like: The config of an earlier run. Its settings take the place of the bundled ones and of
            the defaults, both of which a release may have retuned since.
        is_other: Whether that run is of another combination. Then it counts only if neither of the
            two has the default recipe, which chooses for each anew.

    Raises:
        ValueError: If a file is missing, or a statement is wrong.
    """
    config = binding_lists.read(files, bindings)
    config = config.without(lambda b: b.key.name == _TARGET and not b.is_chosen)
    written = {str(key) for key, b in config.in_force.items() if b.source is not Source.BUNDLED}
    bundled = config.bundled()
    if like:
        earlier = binding_lists.read([str(like)])
        is_other_task = _ENV in written and config.value(_ENV) != earlier.value(_ENV)
        names = (binding.key.name for binding in (config + earlier).bindings if is_other_task)
        kept = config.keeping(earlier, [n for n in names if n.startswith(ABOUT_THE_TASK)])
        if not (is_other and (_has_recipe(earlier) or _has_recipe(kept))):
            config = kept
    values = {str(key): _value(binding.value) for key, binding in config.in_force.items()}
    own = [binding for binding in config.in_force.values() if binding.is_chosen]
    statements = [f"{binding.key} = {values[str(binding.key)].source}" for binding in own]
    flags = [
        f"--gin_param={statement}"
        for binding, statement in zip(own, statements, strict=True)
        if binding.source is Source.FLAG or config.is_switch(binding.key)
    ]
    with config.active():
        return Config(values, written, bundled, gin.config_str(), statements, flags)
