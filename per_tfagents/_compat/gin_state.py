"""Gives a thread a gin config of its own, where gin has one for the whole process.

While any thread has one, the containers of `gin.config` are replaced by stand-ins that pass each
access on to the calling thread's. Every other thread still reaches the process's own.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import threading
from collections.abc import Iterator
from typing import Any

import gin
from gin import config


@dataclasses.dataclass
class State:
    """One gin config.

    Attributes:
        bindings: The values of the parameters, by scope and selector.
        calls: The arguments that the calls so far have left to gin, likewise.
        singletons: What `gin.singleton` has made, by scope.
        imports: The `import` statements that were parsed.
    """

    bindings: dict[tuple[str, str], dict[str, Any]] = dataclasses.field(default_factory=dict)
    calls: dict[tuple[str, str], dict[str, Any]] = dataclasses.field(default_factory=dict)
    singletons: dict[str, Any] = dataclasses.field(default_factory=dict)
    imports: set[Any] = dataclasses.field(default_factory=set)


_CONTAINERS = {
    "_CONFIG": "bindings",
    "_OPERATIVE_CONFIG": "calls",
    "_SINGLETONS": "singletons",
    "_IMPORTS": "imports",
}
_active: contextvars.ContextVar[State | None] = contextvars.ContextVar("gin_state", default=None)
_lock = threading.Lock()
_users = 0
_originals: dict[str, Any] = {}


class _StandIn:
    """Behaves as the active config's container, or else as the process's."""

    def __init__(self, field: str, shared: Any) -> None:
        self._field = field
        self._shared = shared

    def _target(self) -> Any:
        state = _active.get()
        return self._shared if state is None else getattr(state, self._field)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target(), name)

    def __getitem__(self, key: object) -> Any:
        return self._target()[key]

    def __setitem__(self, key: object, value: object) -> None:
        self._target()[key] = value

    def __delitem__(self, key: object) -> None:
        del self._target()[key]

    def __contains__(self, key: object) -> bool:
        return key in self._target()

    def __iter__(self) -> Iterator[Any]:
        return iter(self._target())

    def __len__(self) -> int:
        return len(self._target())


def _count_user(change: int) -> None:
    """Puts the stand-ins in for the first user, and takes them out after the last."""
    global _users
    with _lock:
        if not _users:
            _originals.update({n: getattr(config, n) for n in (*_CONTAINERS, "config_is_locked")})
            for name, field in _CONTAINERS.items():
                setattr(config, name, _StandIn(field, _originals[name]))
            config.config_is_locked = lambda: _active.get() is None and config._CONFIG_IS_LOCKED
        _users += change
        if not _users:
            vars(config).update(_originals)


@contextlib.contextmanager
def using(state: State | None) -> Iterator[None]:
    """Makes `state` this thread's config inside the block. None stands for the process's own."""
    _count_user(+1)
    token = _active.set(state)
    try:
        with gin.config_scope(None):
            yield
    finally:
        _active.reset(token)
        _count_user(-1)


def empty() -> contextlib.AbstractContextManager[None]:
    """Returns a block in which this thread has an empty config."""
    return using(State())
