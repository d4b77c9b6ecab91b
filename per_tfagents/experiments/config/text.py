"""Reads gin settings as text, without importing or calling anything that they name."""

from __future__ import annotations

import dataclasses
import functools
import math
import re
import sys
import tokenize
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gin import config_parser

from per_tfagents._compat.gin_config import Key

# These say when a run is saved and where its environments are stepped, not what it learns.
OPERATIONAL_SETTINGS = (
    "Experiment.env_workers",
    "Experiment.checkpoint_every",
    "Experiment.keep_checkpoints",
    "Experiment.server_checkpoint_seconds",
)
_OUR_MODULE = re.compile(r"(?<=[@/])(per_tfagents\.(\w+\.)*|(factories|discrete)\.(?=dqn_agent$))")
# What a run uses when these are None.
_FALLBACKS = {"Experiment.agent": "@dqn_agent", "Experiment.prioritization": "@Proportional()"}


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
    """Returns the values in a run's `config.gin`. It raises as `parse` does, or `OSError`."""
    return parse(path.read_text("utf-8-sig"))


def flat(values: Mapping[str, Any], stamp: Mapping[str, Any]) -> dict[str, str]:
    """Returns all of a run's settings by their shortest names. Equal values have equal text.

    Args:
        values: Those of its config.
        stamp: Its folder's stamp, which has what that config could not, or did not yet, say.
    """

    def spelt(values: Mapping[str, Any]) -> dict[str, str]:
        named = {_look_up(n)[0]: _expand(v, values) for n, v in values.items() if not _is_macro(n)}
        return {
            name: _FALLBACKS.get(name, "None") if v is None else _OUR_MODULE.sub("", spell(v))
            for name, v in named.items()
        }

    settings, earlier = spelt(values), spelt(parse("\n".join(stamp["defaults"])))
    built = {name.rpartition(".")[0] for name in settings}
    earlier = {name: text for name, text in earlier.items() if name.rpartition(".")[0] in built}
    return earlier | settings | {n: str(t) for n, t in stamp.get("python_settings", {}).items()}


def default(name: str) -> str | None:
    """Returns the text of a setting's default, or None if it has none or gin does not know it."""
    return _FALLBACKS.get(name) or _look_up(name)[1]


def distinctive(settings: Mapping[str, str]) -> dict[str, str]:
    """Leaves out the settings at their defaults, which another release may not have written."""
    return {name: text for name, text in settings.items() if text != default(name)}


def _is_macro(name: str) -> bool:
    """Returns whether the left side of a binding names a macro, and not a parameter."""
    return "." not in name.rpartition("/")[2]


def _expand(value: Any, macros: Mapping[str, Any]) -> Any:
    """Returns `value` with each of the given macros replaced. Any other stays as it is."""
    if isinstance(value, dict):
        return {_expand(key, macros): _expand(item, macros) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_expand(item, macros) for item in value)
    text = repr(value)
    if text.startswith("%") and text[1:] in macros:
        others = dict(macros)  # A macro that refers to itself is expanded only once.
        return _expand(others.pop(text[1:]), others)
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


def _look_up(name: str) -> tuple[str, str | None]:
    """Returns a setting's shortest name and its default. One that gin does not know stays as is."""
    has_library = "per_tfagents.experiments.config.experiment" in sys.modules  # `report` may not.
    return _ask_gin(name) if has_library else (name, None)


@functools.cache
def _ask_gin(name: str) -> tuple[str, str | None]:
    try:
        key = Key.parse(name)
    except (ValueError, KeyError):
        shorter = re.sub(r"\w+\.(?=\w+\.\w+$)", "", name)  # Its module may have moved.
        return (name, None) if shorter == name else _ask_gin(shorter)
    if (parameter := key.declared) is None or parameter.default is parameter.empty:
        return str(key), None
    if callable(parameter.default) and hasattr(parameter.default, "__name__"):
        return str(key), f"@{parameter.default.__name__}"
    return str(key), spell(parameter.default)
