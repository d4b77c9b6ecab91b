"""What we need from gin beyond its public API.

Gin cannot list its bindings or its configurables, say which bindings a call received, pickle a
reference, or parse a file without binding it. Each of these reads members of `gin.config`.
"""

from __future__ import annotations

import copyreg
import inspect
import threading
from collections.abc import Callable, Collection, Iterable
from typing import IO, Any, NamedTuple

import gin
from gin import config, config_parser, utils

Reference = config.ConfigurableReference
_LIBRARIES = ("per_tfagents", "tf_agents", "gin", "tensorflow", "keras", "tf_keras")
_parsing = threading.RLock()  # Gin's parser keeps its context in the process.

copyreg.pickle(Reference, lambda r: (Reference, ("/".join(r.config_key).lstrip("/"), r.evaluate)))


class Key(NamedTuple):
    """The left side of a binding. `selector` is the configurable's full name."""

    scope: str
    selector: str
    parameter: str

    @classmethod
    def parse(cls, key: str | tuple[str, str, str]) -> Key:
        """Completes the selector, and raises a `ValueError` if there is no such setting."""
        parsed = config.ParsedBindingKey.parse(key)
        return cls(parsed.scope, parsed.complete_selector, parsed.arg_name)

    @property
    def name(self) -> str:
        """A name such as "beta/LinearSchedule.end", which stays the same when the code moves."""
        return f"{self.scope}/{self.selector.rpartition('.')[2]}.{self.parameter}".lstrip("/")

    @property
    def configurable(self) -> Callable[..., Any]:
        """The function or class that the binding is for."""
        return config._REGISTRY[self.selector].wrapped

    @property
    def is_from_library(self) -> bool:
        """Whether the configurable is not the user's own."""
        return str(self.configurable.__module__).partition(".")[0] in _LIBRARIES

    @property
    def declared(self) -> inspect.Parameter | None:
        """The parameter as it is declared, or None if only `**kwargs` takes it."""
        return _parameters(self.configurable).get(self.parameter)

    def has_default(self, value: Any) -> bool:
        """Returns whether the parameter has that value anyway."""
        is_plain = isinstance(value, bool | int | float | str | tuple | None)
        return bool(is_plain and (declared := self.declared) and declared.default == value)

    def __str__(self) -> str:
        if self.selector == "gin.macro":
            return self.scope
        name = config._REGISTRY.minimal_selector(self.selector)
        return f"{self.scope}/{name}.{self.parameter}".lstrip("/")


def _parameters(target: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    function = config._find_class_construction_fn(target) if inspect.isclass(target) else target
    try:
        return dict(inspect.signature(function).parameters)
    except ValueError:  # A built-in function may have no signature.
        return {}


def bindings() -> dict[Key, Any]:
    """Returns every binding, with its references unevaluated."""
    return {
        Key(scope, selector, parameter): value
        for (scope, selector), values in config._CONFIG.items()
        for parameter, value in values.items()
    }


def imports() -> frozenset[Any]:
    """Returns the `import` statements that were parsed."""
    return frozenset(config._IMPORTS)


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


def parse(
    stream: IO[str], bind: Callable[[Key, Any], None], include: Callable[[str], None]
) -> frozenset[Any]:
    """Does what `gin.parse_config` does, but leaves bindings and includes to the caller.

    A stored config can name our modules as they were in its release. So our configurables are
    found by their own names, under any path that starts with the package.

    Args:
        stream: The statements.
        bind: Is given each binding.
        include: Is given the name of each included file.

    Returns:
        The `import` statements, which have been carried out.
    """
    with _parsing, config._parse_scope() as context:
        for each in config_parser.ConfigParser(stream, _Delegate()):
            with utils.try_with_location(each.location):
                if isinstance(each, config_parser.IncludeStatement):
                    include(each.filename)
                elif isinstance(each, config_parser.BindingStatement):
                    key = each.scope, _as_it_is_now(each.selector), each.arg_name
                    macro = f"{each.scope}/{each.selector}".lstrip("/"), "gin.macro", "value"
                    bind(Key.parse(key if each.arg_name else macro), each.value)
                elif isinstance(each, config_parser.ImportStatement):
                    try:
                        context.process_import(each)
                    except ModuleNotFoundError as error:
                        if not str(error.name).startswith("per_tfagents."):
                            raise
                        context._symbol_table[each.bound_name()] = _MovedModule()
        return frozenset(context.imports)


def _ours(name: str) -> config.Configurable | None:
    entries = config._REGISTRY.items()
    return next((e for n, e in entries if n.startswith("per_tfagents.") and e.name == name), None)


def _as_it_is_now(selector: str) -> str:
    is_full = selector.startswith("per_tfagents.")
    is_dynamic = config._parse_context()._dynamic_registration
    entry = _ours(selector.rpartition(".")[2]) if is_full and not is_dynamic else None
    return selector if entry is None else entry.selector


class _Delegate(config.ParserDelegate):
    def configurable_reference(self, scoped_selector: str, evaluate: bool) -> Any:
        scope, slash, selector = scoped_selector.rpartition("/")
        return super().configurable_reference(scope + slash + _as_it_is_now(selector), evaluate)


class _MovedModule:
    def __getattr__(self, name: str) -> Any:
        return self if (entry := _ours(name)) is None else entry.wrapper


def configurable_names() -> list[str]:
    """Returns the shortest name of each configurable."""
    return [config._REGISTRY.minimal_selector(name) for name, _ in config._REGISTRY.items()]


def parameter_names(name: str) -> list[str]:
    """Returns the parameters that can be bound on the configurable that `name` selects."""
    if (entry := config._REGISTRY.get_match(name)) is None:
        return []
    return sorted(_parameters(entry.wrapped).keys() - {"self", *(entry.denylist or ())})


def name_of(configurable: object) -> str | None:
    """Returns the full name that gin knows a function or a class by, if it knows it."""
    entries = config._REGISTRY.items()
    return next(
        (n for n, e in entries if configurable is e.wrapper or configurable is e.wrapped), None
    )
