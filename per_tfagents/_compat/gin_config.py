"""What we need from gin beyond its public API.

Gin cannot list its bindings, say which of them a call received, let a caller open included files,
or set its one global config aside. Each of these reads or replaces a member of `gin.config`.
"""

from __future__ import annotations

import contextlib
import importlib
import inspect
import sys
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import gin
from gin import config

Reference = config.ConfigurableReference


class Key(NamedTuple):
    """The left side of a binding. `selector` is the configurable's full name."""

    scope: str
    selector: str
    parameter: str

    @property
    def configurable(self) -> Callable[..., Any]:
        """The function or class that the binding is for."""
        return config._REGISTRY[self.selector].wrapped

    @property
    def signature_parameter(self) -> inspect.Parameter | None:
        """The parameter as it is declared, or None if only `**kwargs` takes it."""
        target = self.configurable
        function = config._find_class_construction_fn(target) if inspect.isclass(target) else target
        try:
            return inspect.signature(function).parameters.get(self.parameter)
        except ValueError:  # A built-in function may have no signature.
            return None

    def __str__(self) -> str:
        if self.selector == "gin.macro":
            return self.scope
        name = config._REGISTRY.minimal_selector(self.selector)
        return f"{self.scope}/{name}.{self.parameter}".lstrip("/")


def bindings() -> dict[Key, Any]:
    """Returns every binding, with its references unevaluated."""
    return {
        Key(scope, selector, parameter): value
        for (scope, selector), values in config._CONFIG.items()
        for parameter, value in values.items()
    }


def calls() -> dict[tuple[str, str], dict[str, Any]]:
    """Returns, by scope and selector, the arguments that the callers so far have left to gin."""
    with config._OPERATIVE_CONFIG_LOCK:
        return {call: dict(values) for call, values in config._OPERATIVE_CONFIG.items()}


def borrow_bindings(configurable: Callable[..., Any], leave: Collection[str]) -> dict[str, Any]:
    """Evaluates the bindings of `configurable`, less `leave`, and has gin count them as used."""
    scope, selector = config._as_scope_and_selector(configurable)
    bound = gin.get_bindings(configurable, resolve_references=False)
    names = bound.keys() - set(leave)
    with config._OPERATIVE_CONFIG_LOCK:
        used = config._OPERATIVE_CONFIG.setdefault(("/".join(scope), selector), {})
        used.update({name: bound[name] for name in names})
    return {name: value for name, value in gin.get_bindings(configurable).items() if name in names}


def operative_text(also: Iterable[Key]) -> str:
    """Returns gin's operative config, with further bindings that no call has received yet."""
    values, bound = calls(), bindings()
    for key in also:
        values.setdefault((key.scope, key.selector), {})[key.parameter] = bound[key]
    return config._config_str(values)


@contextlib.contextmanager
def parser_hooks(
    include: Callable[[str], bool], before_binding: Callable[[Key, Any], None]
) -> Iterator[None]:
    """Lets the caller follow `gin.parse_config` statement by statement.

    Args:
        include: Parses the file that an `include` names, or returns False to leave it to gin.
        before_binding: Is given each binding before it is made.
    """
    parse_file, bind = config.parse_config_file, config.bind_parameter

    def parse_included(name: str, skip_unknown: bool = False) -> object:
        return include(name) or parse_file(name, skip_unknown)

    def bind_observed(key: Any, value: Any) -> None:
        before_binding(Key(*config.ParsedBindingKey.parse(key).scope_selector_arg), value)
        bind(key, value)

    with mock.patch.multiple(
        config, parse_config_file=parse_included, bind_parameter=bind_observed
    ):
        yield


@contextlib.contextmanager
def empty_config() -> Iterator[None]:
    """Sets gin's config aside inside the block, and brings it back afterwards."""
    with mock.patch.multiple(
        config,
        _CONFIG={},
        _OPERATIVE_CONFIG={},
        _SINGLETONS={},
        _IMPORTS=set(),
        _CONFIG_IS_LOCKED=False,
    ):
        yield


def make_gin_names_importable(package: str) -> None:
    """Makes each of a package's configurables importable by the module path that gin knows it by.

    A gin file may import that path, and with dynamic registration it has to. Where the code has
    moved, the path becomes a module that holds only the configurables.
    """
    for selector, entry in list(config._REGISTRY.items()):
        if selector.startswith(f"{package}."):
            vars(_module(entry.module)).setdefault(entry.name, entry.wrapper)


def _module(name: str) -> types.ModuleType:
    parent_name, _, child = name.rpartition(".")
    parent = _module(parent_name) if parent_name else None
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        module = sys.modules[name] = types.ModuleType(name)
        setattr(parent, child, module)
        return module
