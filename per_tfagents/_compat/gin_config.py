"""What we need from gin beyond its public API.

Gin cannot list or remove its bindings, list its configurables, say which bindings a call received,
or let a caller open included files. Each of these reads or replaces a member of `gin.config`.
"""

from __future__ import annotations

import contextlib
import importlib
import inspect
import sys
import threading
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import gin
from gin import config

from per_tfagents._compat import gin_state

Reference = config.ConfigurableReference
_parsing = threading.RLock()  # Gin's parser keeps its context in the process.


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
    thread = threading.current_thread()

    def parse_included(name: str, skip_unknown: bool = False) -> object:
        is_ours = threading.current_thread() is thread
        return (is_ours and include(name)) or gin.parse_config_file(name, skip_unknown)

    def bind_observed(key: Any, value: Any) -> None:
        if threading.current_thread() is thread:
            before_binding(Key(*config.ParsedBindingKey.parse(key).scope_selector_arg), value)
        gin.bind_parameter(key, value)

    hooks: dict[str, Any] = {"parse_config_file": parse_included, "bind_parameter": bind_observed}
    with _parsing, mock.patch.multiple(config, **hooks):
        yield


def empty_config() -> contextlib.AbstractContextManager[None]:
    """Returns a block in which this thread has an empty config."""
    return gin_state.using(gin_state.State())


def expand_macros(value: Any) -> Any:
    """Returns the value that a macro stands for, with its references unevaluated."""
    while isinstance(value, Reference) and value.config_key[1] == "gin.macro":
        value = gin.query_parameter(repr(value))
    return value


def unbind(key: Key) -> None:
    """Removes a binding, if there is one."""
    values = config._CONFIG.get((key.scope, key.selector), {})
    values.pop(key.parameter, None)
    if not values:
        config._CONFIG.pop((key.scope, key.selector), None)


def bind(key: Key, value: Any) -> None:
    """Makes a binding that has already been checked."""
    config._CONFIG.setdefault((key.scope, key.selector), {})[key.parameter] = value


def add_imports(state: gin_state.State) -> None:
    """Has the config list another config's `import` statements too, when it is written out."""
    config._IMPORTS.update(state.imports)


def set_singleton(name: str, value: object) -> None:
    """Replaces what `gin.config.singleton_value(name)` returns."""
    config._SINGLETONS[name] = value


def configurable_names() -> list[str]:
    """Returns the shortest name of each configurable."""
    return [config._REGISTRY.minimal_selector(name) for name, _ in config._REGISTRY.items()]


def parameter_names(name: str) -> list[str]:
    """Returns the parameters that can be bound on the configurable that `name` selects."""
    entry = config._REGISTRY.get_match(name)
    if entry is None:
        return []
    target = entry.wrapped
    function = config._find_class_construction_fn(target) if inspect.isclass(target) else target
    return sorted(inspect.signature(function).parameters.keys() - {"self", *(entry.denylist or ())})


def name_of(configurable: object) -> str | None:
    """Returns the full name that gin knows a function or a class by, if it knows it."""
    entries = config._REGISTRY.items()
    return next(
        (n for n, e in entries if configurable is e.wrapper or configurable is e.wrapped), None
    )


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
