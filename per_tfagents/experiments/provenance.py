"""Remembers where each gin binding was written, which decides whether it may be overruled."""

from __future__ import annotations

import dataclasses
from typing import Any

import gin

from per_tfagents._compat import gin_config
from per_tfagents._compat.gin_config import Key

_HISTORY = "per_tfagents.history"  # As a gin singleton, it is copied and cleared with the bindings.
# These choose between configurables, as a reference does.
_SWITCHES = ("Experiment.buffer", "dqn_agent.double")


@dataclasses.dataclass(frozen=True)
class Source:
    """Where a binding was written.

    Attributes:
        name: A file's path, or a description.
        is_bundled: Whether it is one of our configs, whose bindings are only defaults.
        is_saved: Whether it is a run folder's config, which also spells out every default.
        config: For a bundled config, the name that the user gave to reach it: its own, or that
            of a bundled config which includes it.
    """

    name: str
    is_bundled: bool = False
    is_saved: bool = False
    config: str = ""


COMMAND_LINE = Source("the command line")
PYTHON = Source("the experiment")
DERIVED = Source("the run itself")
PROGRAM = Source("the program's own gin config")


@dataclasses.dataclass(frozen=True)
class Statement:
    """One binding as it was made. A choice decides which configurables get called."""

    key: Key
    value: Any
    source: Source
    is_choice: bool


def history() -> tuple[Statement, ...]:
    """Returns the statements so far, in order."""
    return gin.config.singleton_value(_HISTORY, tuple)


def set_history(statements: tuple[Statement, ...]) -> None:
    """Replaces the statements so far. The bindings stay as they are."""
    gin_config.set_singleton(_HISTORY, statements)


def without_values() -> tuple[Statement, ...]:
    """Returns the statements with text for any value that has references, which do not pickle."""
    return tuple(
        dataclasses.replace(s, value=repr(s.value)) if s.is_choice else s for s in history()
    )


def note(key: Key, value: Any, source: Source) -> None:
    """Remembers a binding that is about to be made."""
    replaced = gin_config.bindings().get(key)
    is_choice = str(key) in _SWITCHES or any(gin.config.iterate_references([value, replaced]))
    set_history((*history(), Statement(key, value, source, is_choice)))


def of(key: Key) -> tuple[Source, list[Statement]]:
    """Returns a binding's source, and the statements that other sources made after it."""
    statements = history()
    for index, statement in reversed(list(enumerate(statements))):
        if statement.key == key:
            source = statement.source
            return source, [later for later in statements[index:] if later.source != source]
    return PROGRAM, []


def bundled_keys() -> list[Key]:
    """Returns the bindings that are in force because a bundled config made them."""
    return [key for key in gin_config.bindings() if of(key)[0].is_bundled]
