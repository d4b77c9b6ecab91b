"""Runs the two priority updates on a backend, eagerly or in a graph."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any

import tensorflow as tf
from tf_agents.typing import types

from per_tfagents._compat import forks, graphs
from per_tfagents.replay import updates
from per_tfagents.replay.backend import Backend, Update
from per_tfagents.replay.datasets import as_written

_HEALTH_CHECK_PERIOD = 500  # The number of eager updates or train calls between checks.
_MOST_SHAPES = 1000

_Flat = tuple[tf.Tensor, tf.Tensor, tf.Tensor]  # Keys, values, and the mask of those that count.


class Updater:
    """Checks an update's arguments, and traces it once for all lengths of a dtype and shape.

    The buffer's `update_from_td_errors` and `update_priorities` document the arguments.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._traced: dict[Hashable, graphs.Direct] = {}
        self._checked: dict[Hashable, graphs.Direct] = {}  # The same, by exact shapes.
        self._calls = 0

    def from_td_errors(
        self, keys: types.Tensor, td_errors: types.Tensor, mask: types.Tensor | None
    ) -> None:
        """Sets priorities from signed errors."""
        if tf.executing_eagerly():
            arguments = [keys, td_errors] if mask is None else [keys, td_errors, mask]
            kind = (True, graphs.signature(arguments))
            if kind in self._checked:
                self._submit(kind, arguments)
                return
        self._from_unchecked_errors(keys, td_errors, mask)

    @as_written
    def _from_unchecked_errors(
        self, keys: types.Tensor, td_errors: types.Tensor, mask: types.Tensor | None
    ) -> None:
        self._run(True, updates.as_tensors(keys, "td_errors", td_errors, mask))

    @as_written
    def from_priorities(self, keys: types.Tensor, priorities: types.Tensor) -> None:
        """Sets raw priorities."""
        arguments = updates.as_tensors(keys, "priorities", priorities)
        if tf.executing_eagerly():
            updates.check_priorities(arguments[1].numpy().ravel())
        self._run(False, arguments)

    def _errors(
        self, keys: tf.Tensor, td_errors: tf.Tensor, mask: tf.Tensor | None = None
    ) -> _Flat:
        keys, eta = updates.flat_keys(keys), self._backend.priority_state.eta
        return keys, *updates.item_errors(keys, td_errors, mask, eta)

    def _priorities(self, keys: tf.Tensor, priorities: tf.Tensor) -> _Flat:
        keys = updates.flat_keys(keys)
        return keys, *updates.raw_priorities(keys, priorities)

    def _apply(self, from_errors: bool, *arguments: tf.Tensor) -> None:
        if from_errors:
            self._backend.update_from_errors(*self._errors(*arguments))
        else:
            self._backend.set_priorities(*self._priorities(*arguments))

    def _run(self, from_errors: bool, arguments: list[tf.Tensor]) -> None:
        if not tf.executing_eagerly():
            self._backend.trace_update(functools.partial(self._apply, from_errors, *arguments))
        else:
            self._submit((from_errors, graphs.signature(arguments)), arguments)

    def _submit(self, kind: tuple[bool, Hashable], arguments: list[tf.Tensor]) -> None:
        forks.refuse_forked_child()
        from_errors, is_first = kind[0], kind not in self._checked
        traced = self._checked.get(kind) or self._trace(from_errors, arguments)
        run = functools.partial(traced.flat, *arguments)
        prepare: Any = self._errors if from_errors else self._priorities
        self._backend.submit_update(Update(run, kind, is_first, from_errors, prepare, arguments))
        if is_first and len(self._checked) < _MOST_SHAPES:
            self._checked[kind] = traced
        self.check_health()

    def _trace(self, from_errors: bool, arguments: list[tf.Tensor]) -> graphs.Direct:
        specs = tuple(tf.TensorSpec([None, *x.shape[1:]], x.dtype) for x in arguments)
        if (from_errors, specs) not in self._traced:
            apply = functools.partial(self._apply, from_errors)
            self._traced[from_errors, specs] = graphs.direct(apply, *specs)
        return self._traced[from_errors, specs]

    def check_health(self) -> None:
        """Now and then, lets the diagnostics warn even if nobody calls `stats`."""
        self._calls += 1
        if self._calls % _HEALTH_CHECK_PERIOD == 0:
            self._backend.priority_state.diagnostics.summary(*self._backend.counts())
