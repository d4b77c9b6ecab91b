"""All that a study knows of configuration: how to resolve settings, and to hand them to `train`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gin

from per_tfagents._compat import gin_config
from per_tfagents.experiments import bundled, gin_files, gin_text, provenance
from per_tfagents.experiments.settings import Experiment

DEFAULTS_FILE = gin_files.STUDY_DEFAULTS
OPERATIONAL_SETTINGS = gin_text.OPERATIONAL_SETTINGS
_ENV = "Experiment.env"
_TARGET = "Experiment.target_return"
_ABOUT_THE_TASK = (_ENV, _TARGET, "Experiment.frame_stack", "suite_gymnasium.load.")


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
        defaults: The text of a `DEFAULTS_FILE`. Like a bundled config's, its bindings may be idle.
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


def _env() -> Any:
    bound = gin.get_bindings(Experiment, resolve_references=False)
    return gin_config.expand_macros(bound.get("env"))


def parse_list(text: str) -> tuple[str, list[Value]]:
    """Returns the name and the values in "n = [1, 3]", or raises a `ValueError`."""
    (name, values), *others = gin_text.parse(text.strip()).items() or [("", None)]
    if others or not isinstance(values, list):
        raise ValueError("it is not one name and a list")
    return name, [_value(value) for value in values]


def resolve(files: Sequence[str], bindings: Sequence[str] = (), like: Path | None = None) -> Config:
    """Reads files and bindings. Only a target return that the user wrote ends a run early.

    Args:
        files: Paths, or names of bundled configs.
        bindings: Gin statements, which win over the files.
        like: The config of an earlier run. Its settings take the place of the bundled ones and of
            the defaults, both of which a release may have retuned since.

    Raises:
        ValueError: If a file is missing, or a statement is wrong.
    """
    with gin_config.empty_config():
        gin_files.parse([str(like)] if like else [])
        earlier, earlier_env = gin_config.bindings(), _env()
        for key in earlier:  # Its imports stay.
            gin_config.unbind(key)
        gin_files.parse(files, bindings)
        bundled.leave_task_behind(_env())
        sources = {key: provenance.of(key)[0] for key in gin_config.bindings()}
        written = {key for key, source in sources.items() if not source.is_bundled}
        own = [key for key in sources if key in written and not sources[key].is_saved]
        is_other_task = _ENV in map(str, written) and _env() != earlier_env
        apart = _ABOUT_THE_TASK if is_other_task else ()
        in_use = {(key.scope, key.selector) for key in earlier}
        for key in sources.keys() - own:
            is_replaced = key not in written and (key.scope, key.selector) in in_use
            if str(key) == _TARGET or (is_replaced and not str(key).startswith(apart)):
                gin_config.unbind(key)
        for key, value in earlier.items():
            if key not in written and not str(key).startswith(apart):
                gin_config.bind(key, value)
        values = {str(key): _value(value) for key, value in gin_config.bindings().items()}
        statements = {key: f"{key} = {values[str(key)].source}" for key in own}
        history = provenance.history()
        last = {s.key for s in history if s.is_choice or s.source == provenance.COMMAND_LINE}
        return Config(
            values,
            set(map(str, written)),
            sorted({s.source.config for s in history if s.source.is_bundled}),
            gin.config_str(),
            list(statements.values()),
            [f"--gin_param={text}" for key, text in statements.items() if key in last],
        )
