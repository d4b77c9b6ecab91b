"""Writes a setting's Python value down as gin statements, or else describes it in words."""

from __future__ import annotations

import ast
import dataclasses
import functools
import inspect
import re
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np

from per_tfagents._compat import gin_config
from per_tfagents.prioritization.schedules import LinearSchedule

# A later process knows these packages' configurables without being told to import anything.
_ALWAYS_REGISTERED = ("per_tfagents.", "tf_agents.")
_DEEPEST = 4
_LONGEST_TEXT = 200


class _NotWritableError(Exception):
    """Gin has no way to spell a value."""


def statements(name: str, value: Any) -> list[str] | None:
    """Returns the statements that give the setting `name` this value, or None if there are none.

    Gin can spell plain data, our configurables, a `functools.partial` of one with keywords, and
    instances of those that are dataclasses, such as schemes and schedules.
    """
    found: list[str] = []
    try:
        _write(name, value, found)
    except _NotWritableError:
        return None
    return found


def _literal(value: Any) -> str | None:
    text = repr(value.item() if isinstance(value, np.generic) else value)
    try:
        ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return None
    return None if isinstance(value, set) else text


def _write(name: str, value: Any, found: list[str]) -> None:
    if (text := _literal(value)) is not None:
        found.append(f"{name} = {text}")
        return
    target, arguments, call = value, {}, ""
    if isinstance(value, functools.partial) and not value.args:
        target, arguments = value.func, value.keywords
    elif dataclasses.is_dataclass(value) and not inspect.isclass(value):
        fields = (field.name for field in dataclasses.fields(value) if field.init)
        target, arguments, call = type(value), {key: getattr(value, key) for key in fields}, "()"
    selector = gin_config.name_of(target)
    if not (selector and selector.startswith(_ALWAYS_REGISTERED)):
        raise _NotWritableError
    if target is LinearSchedule:  # A run has several, so each gets the scope of its parameter.
        selector = f"{name.rpartition('.')[2]}/{selector}"
    found.append(f"{name} = @{selector}{call}")
    for key, argument in arguments.items():
        _write(f"{selector}.{key}", argument, found)


def short_name(value: Any) -> str:
    """Returns the name of a function, a class or an object's class, or the text of an id."""
    while isinstance(value, functools.partial):
        value = value.func
    if isinstance(value, gymnasium.Env):
        return value.spec.id if value.spec else type(value.unwrapped).__name__
    return value if isinstance(value, str) else getattr(value, "__name__", type(value).__name__)


def describe(value: Any, *, in_full: bool = True, depth: int = 0) -> str:
    """Returns a text that is the same in every process that makes the same value.

    Args:
        value: Any object.
        in_full: Whether to include what may change while a program runs: the plain variables that
            a function reads from outside, and the plain attributes of an object.
        depth: How far inside another value this one is.
    """
    inner = functools.partial(describe, in_full=in_full, depth=depth + 1)
    if isinstance(value, np.ndarray):
        return np.array2string(value, separator=", ", threshold=_LONGEST_TEXT)
    if (text := _literal(value)) is not None:
        return text
    if depth == _DEEPEST or inspect.isclass(value):
        return short_name(value)
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(inner, value))}]"
    positional = value.args if isinstance(value, functools.partial) else ()
    named = sorted(_parts(value, in_full).items(), key=str)
    arguments = [*map(inner, positional), *(f"{key}={inner(part)}" for key, part in named)]
    return f"{short_name(value)}({', '.join(arguments)})" if arguments else short_name(value)


def _parts(value: Any, in_full: bool) -> Mapping[str, Any]:
    """Returns the values that tell `value` from others of its name."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, functools.partial):
        return {**_parts(value.func, in_full), **value.keywords}
    if isinstance(value, gymnasium.Env) and value.spec is not None:
        return value.spec.kwargs
    if inspect.isfunction(value):
        parameters = inspect.signature(value).parameters.values()
        is_ours = str(gin_config.name_of(value)).startswith(_ALWAYS_REGISTERED)
        defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        return {} if is_ours else {**(_surroundings(value) if in_full else {}), **defaults}
    if inspect.isclass(value) or not in_full:
        return {}
    attributes = {**vars(type(value)), **getattr(value, "__dict__", {})}
    return {key: part for key, part in _plain(attributes).items() if not key.startswith("__")}


def _surroundings(function: Any) -> dict[str, Any]:
    """Returns the plain values that a function reads from outside, and a lambda's constants."""
    try:
        outside = inspect.getclosurevars(function)
    except ValueError:  # One of its variables has no value yet.
        return {}
    found = _plain({**outside.globals, **outside.nonlocals})
    if function.__name__ == "<lambda>":  # All lambdas have one name.
        code = function.__code__
        constants = (re.sub(r"<.*>", "", repr(each)) for each in code.co_consts if each is not None)
        found["code"] = " ".join((*code.co_names, *constants))
    return found


def _plain(values: Mapping[str, Any]) -> dict[str, Any]:
    texts = {
        key: _literal(value)
        for key, value in values.items()
        if isinstance(value, int | float | str | tuple | dict)
    }
    return {key: values[key] for key, text in texts.items() if text and len(text) < _LONGEST_TEXT}
