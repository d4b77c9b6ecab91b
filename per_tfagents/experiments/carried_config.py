"""The gin config that an experiment carries with it, through copies and into other processes."""

from __future__ import annotations

import dataclasses
from typing import Any

import gin
from typing_extensions import Self

from per_tfagents._compat import gin_config, gin_state
from per_tfagents.experiments import gin_files, provenance

_Pickled = tuple[str, tuple[provenance.Statement, ...]]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class CarriedConfig:
    """An experiment's gin config.

    Attributes:
        base: The config that it was made in.
        statements: The experiment's `bindings`.
        state: `base` with those added, which its runs start from.
        values: The experiment's settings that were not passed to it, as they then stood.
    """

    base: gin_state.State
    statements: tuple[str, ...]
    state: gin_state.State
    values: dict[str, Any]

    def gave(self, name: str, value: Any) -> bool:
        """Returns whether a setting still has the value that it got from here."""
        own = self.values.get(name, self)
        return value is own or (isinstance(value, int | float | str | tuple) and value == own)

    def __deepcopy__(self, memo: object) -> Self:
        return self  # Copying a gin reference would call it.

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (_as_text(self.base), self.statements, _as_text(self.state), self.values)


def _as_text(state: gin_state.State) -> _Pickled:
    with gin_state.using(state):
        return gin.config_str(), provenance.without_values()


def _from_text(text: str, history: tuple[provenance.Statement, ...]) -> gin_state.State:
    with gin_config.empty_config():
        gin_files.parse([], [text])
        provenance.set_history(history)
        return gin_state.snapshot()


def _unpickle(
    base: _Pickled, statements: tuple[str, ...], state: _Pickled, values: dict[str, Any]
) -> CarriedConfig:
    return CarriedConfig(_from_text(*base), statements, _from_text(*state), values)
