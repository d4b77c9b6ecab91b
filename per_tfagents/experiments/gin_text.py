"""Reads gin settings as text, without importing or calling anything that they name."""

from __future__ import annotations

import dataclasses
import math
import tokenize
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gin
from gin import config_parser

from per_tfagents._compat import gin_config

STEPS = "Experiment.steps"
SEED = "Experiment.seed"
# These say when a run is saved and where its environments are stepped, not what it learns.
OPERATIONAL_SETTINGS = (
    "Experiment.env_workers",
    "Experiment.checkpoint_every",
    "Experiment.keep_checkpoints",
    "Experiment.server_checkpoint_seconds",
)


@dataclasses.dataclass(frozen=True, repr=False)
class _Symbol:
    """A reference such as `@Uniform()`, or a macro such as `%RATE`, as it was written."""

    text: str

    def __repr__(self) -> str:
        return self.text


class _KeepSymbols(config_parser.ParserDelegate):
    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> _Symbol:
        return _Symbol(f"@{scoped_configurable_name}{'()' if evaluate else ''}")

    def macro(self, macro_name: str) -> _Symbol:
        return _Symbol(f"%{macro_name}")


def parse(text: str) -> dict[str, Any]:
    """Returns the value of each setting and macro in `text`. Imports and includes are ignored.

    Raises:
        ValueError: If it is not gin's syntax.
    """
    values = {}
    try:
        for statement in config_parser.ConfigParser(text + "\n", _KeepSymbols()):
            if isinstance(statement, config_parser.BindingStatement):
                name = f"{statement.scope}/{statement.selector}.{statement.arg_name}"
                values[name.strip("/.")] = statement.value
    except (SyntaxError, TypeError, tokenize.TokenError) as error:
        raise ValueError(" ".join(str(error).split())) from error
    return values


def read(path: Path) -> dict[str, Any]:
    """Returns the settings in a run's `config.gin`, with each macro replaced by its value.

    Raises:
        OSError: If the file cannot be read.
        ValueError: If it is not gin's syntax.
    """
    values = parse(path.read_text(encoding="utf-8-sig"))
    return {name: expand(value, values) for name, value in values.items() if not is_macro(name)}


def is_macro(name: str) -> bool:
    """Returns whether the left side of a binding names a macro, and not a parameter."""
    return "." not in name.rpartition("/")[2]


def expand(value: Any, macros: Mapping[str, Any]) -> Any:
    """Returns `value` with each of the given macros replaced. Any other stays as it is."""
    if isinstance(value, dict):
        return {expand(key, macros): expand(item, macros) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(expand(item, macros) for item in value)
    text = repr(value)
    if text.startswith("%") and text[1:] in macros:
        others = dict(macros)  # A macro that refers to itself is expanded only once.
        return expand(others.pop(text[1:]), others)
    return value


def spell(value: Any) -> str:
    """Returns text that is the same for equal values, such as 1e5 and 100000, or (1,) and [1]."""
    if isinstance(value, dict):
        pairs = sorted(f"{spell(key)}: {spell(item)}" for key, item in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(spell, value))}]"
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return repr(value)


def source(value: Any) -> str:
    """Returns text that gin parses back into a value from `parse`, with the same types."""
    if isinstance(value, dict):
        return f"{{{', '.join(f'{source(key)}: {source(item)}' for key, item in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(source, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(source, value))}{',' if len(value) == 1 else ''})"
    if isinstance(value, float) and math.isinf(value):
        return repr(value).replace("inf", "1e999")
    return repr(value)


def look_up(name: str) -> tuple[str, str | None]:
    """Returns a setting's shortest name, and its default as `spell` writes it.

    If gin does not know the setting, as for one in a module that is not imported, the name comes
    back unchanged. The default is None if it is not known, or if there is none.
    """
    with gin_config.empty_config():
        try:
            gin.bind_parameter(name, None)
        except (ValueError, KeyError):
            return name, None
        (key,) = gin_config.bindings()
    parameter = key.signature_parameter
    if parameter is None or parameter.default is parameter.empty:
        return str(key), None
    if callable(parameter.default) and hasattr(parameter.default, "__name__"):
        return str(key), f"@{parameter.default.__name__}"
    return str(key), spell(parameter.default)
