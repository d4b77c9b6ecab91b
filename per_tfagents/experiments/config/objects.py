"""Writes a setting's Python value down as gin statements, or else describes it in words."""

from __future__ import annotations

import ast
import dataclasses
import dis
import enum
import functools
import hashlib
import inspect
import os
import re
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from absl import flags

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
    if isinstance(value, str):
        return value
    return getattr(value, "__name__", type(value).__name__).strip("<>")


def describe(value: Any, *, in_full: bool = True, depth: int = 0) -> str:
    """Returns a text that is the same in every process that makes the same value.

    Args:
        value: Any object.
        in_full: Whether to include what may well change while a program runs: the dicts, lists
            and arrays that a function reads, and an object's attributes other than its
            constructor's arguments.
        depth: How far inside another value this one is.
    """
    inner = functools.partial(describe, in_full=in_full, depth=depth + 1)
    if isinstance(value, np.ndarray):
        return _shortened(repr(value.tolist()))
    if isinstance(value, os.PathLike | enum.Enum):
        return str(value)
    if (text := _literal(value)) is not None:
        return _shortened(text)
    if depth == _DEEPEST or inspect.isclass(value):
        return short_name(value)
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(inner, value))}]"
    positional = value.args if isinstance(value, functools.partial) else ()
    named = sorted(_parts(value, in_full).items(), key=str)
    arguments = [*map(inner, positional), *(f"{key}={inner(part)}" for key, part in named)]
    return f"{short_name(value)}({', '.join(arguments)})" if arguments else short_name(value)


def _shortened(text: str) -> str:
    if len(text) <= _LONGEST_TEXT:
        return text
    return f"{text[:40]}... {hashlib.sha256(text.encode(errors='replace')).hexdigest()[:12]}"


def _parts(value: Any, in_full: bool) -> Mapping[str, Any]:
    """Returns the values that tell `value` from others of its name."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, functools.partial):
        return {**_parts(value.func, in_full), **value.keywords}
    if isinstance(value, gymnasium.Env):
        made = (
            _parts_of_object(value.unwrapped, in_full) if value.spec is None else value.spec.kwargs
        )
        return {**made, "wrappers": _wrapper_names(value)} if value is not value.unwrapped else made
    if inspect.ismethod(value):
        return _parts(value.__self__, in_full)
    if inspect.isfunction(value):
        parameters = inspect.signature(value).parameters.values()
        is_ours = str(gin_config.name_of(value)).startswith(_ALWAYS_REGISTERED)
        defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        return {} if is_ours else {**_surroundings(value, in_full), **defaults}
    return {} if inspect.isclass(value) else _parts_of_object(value, in_full)


def _wrapper_names(env: gymnasium.Env[Any, Any]) -> list[str]:
    if not isinstance(env, gymnasium.Wrapper):
        return []
    return [*_wrapper_names(env.env), type(env).__name__]


def _parts_of_object(value: Any, in_full: bool) -> dict[str, Any]:
    """Returns the attributes that are named as the constructor's arguments, or all plain ones."""
    attributes = {**vars(type(value)), **getattr(value, "__dict__", {})}
    attributes = {key.removeprefix("_"): part for key, part in attributes.items()}
    try:
        arguments = inspect.signature(type(value)).parameters.keys()
    except ValueError:  # A built-in type may have no signature.
        return {}
    plain = _plain(attributes, with_mutable=True) if in_full else {}
    kept = (arguments & attributes.keys()) | {key for key in plain if not key.startswith("_")}
    return {key: attributes[key] for key in kept}


def _surroundings(function: Any, in_full: bool) -> dict[str, Any]:
    """Returns the plain values that a function reads from outside, and a lambda's code."""
    try:
        outside = inspect.getclosurevars(function)
    except ValueError:  # One of its variables has no value yet.
        return {}
    read = {**outside.globals, **outside.nonlocals}
    for name, holder in list(read.items()):  # Such as `args` in `args.size`.
        if not (inspect.ismodule(holder) or inspect.isclass(holder)):
            held = getattr(holder, "__dict__", {})
            if isinstance(holder, flags.FlagValues):
                held = holder.flag_values_dict()
            read |= {f"{name}.{k}": held[k] for k in function.__code__.co_names if k in held}
    found = _plain(read, with_mutable=in_full)
    for instruction in dis.get_instructions(function):
        if instruction.opname in ("STORE_DEREF", "STORE_GLOBAL"):  # Such as a count of its calls.
            found.pop(instruction.argval, None)
    if function.__name__ == "<lambda>":  # All lambdas have one name.
        code = function.__code__
        constants = (re.sub(r"<.*>", "", repr(each)) for each in code.co_consts if each is not None)
        found["code"] = " ".join((*code.co_names, *constants))
    return found


def _plain(values: Mapping[str, Any], with_mutable: bool) -> dict[str, Any]:
    kinds = (int, float, str, tuple, *[dict, list, np.ndarray] * with_mutable)
    return {
        key: value
        for key, value in values.items()
        if isinstance(value, kinds) and (isinstance(value, np.ndarray) or _literal(value))
    }
