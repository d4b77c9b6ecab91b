"""Runs the two priority updates on a backend, eagerly or in a graph."""

from __future__ import annotations

import functools
from collections.abc import Callable

import tensorflow as tf
from tf_agents.typing import types

from per_tfagents._compat import forks, graphs
from per_tfagents.replay import updates
from per_tfagents.replay.backend import Backend
from per_tfagents.replay.datasets import as_written

_HEALTH_CHECK_PERIOD = 500  # The number of eager updates or train calls between checks.


class Updater:
    """Checks an update's arguments, and traces it once for all lengths of a dtype and shape.

    The buffer's `update_from_td_errors` and `update_priorities` document the arguments.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._traced: dict[tuple[object, ...], graphs.Direct] = {}
        self._calls = 0

    @as_written
    def from_td_errors(
        self, keys: types.Tensor, td_errors: types.Tensor, mask: types.Tensor | None
    ) -> None:
        """Sets priorities from signed errors."""
        self._run(self._apply_errors, updates.as_tensors(keys, "td_errors", td_errors, mask))

    @as_written
    def from_priorities(self, keys: types.Tensor, priorities: types.Tensor) -> None:
        """Sets raw priorities."""
        arguments = updates.as_tensors(keys, "priorities", priorities)
        if tf.executing_eagerly():
            updates.check_priorities(arguments[1].numpy().ravel())
        self._run(self._apply_priorities, arguments)

    def _apply_errors(
        self, keys: tf.Tensor, td_errors: tf.Tensor, mask: tf.Tensor | None = None
    ) -> None:
        keys, eta = updates.flat_keys(keys), self._backend.priority_state.eta
        self._backend.update_from_errors(keys, *updates.item_errors(keys, td_errors, mask, eta))

    def _apply_priorities(self, keys: tf.Tensor, priorities: tf.Tensor) -> None:
        keys = updates.flat_keys(keys)
        self._backend.set_priorities(keys, *updates.raw_priorities(keys, priorities))

    def _run(self, update: Callable[..., None], arguments: list[tf.Tensor]) -> None:
        if not tf.executing_eagerly():
            self._backend.run_update(functools.partial(update, *arguments))
            return
        forks.refuse_forked_child()
        kinds = [(x.dtype, tuple(x.shape.as_list()[1:])) for x in arguments]
        key = (update.__name__, *kinds)
        if key not in self._traced:
            specs = [tf.TensorSpec([None, *shape], dtype) for dtype, shape in kinds]
            self._traced[key] = graphs.direct(update, *specs)
        self._backend.run_update(functools.partial(self._traced[key].flat, *arguments))
        self.check_health()

    def check_health(self) -> None:
        """Now and then, lets the diagnostics warn even if nobody calls `stats`."""
        self._calls += 1
        if self._calls % _HEALTH_CHECK_PERIOD == 0:
            self._backend.priority_state.diagnostics.summary(*self._backend.counts())
