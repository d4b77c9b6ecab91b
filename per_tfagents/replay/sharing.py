"""Runs XLA programs that take their state as an argument, so that equal buffers share them.

Tracing and compiling a program takes about a second, and XLA never frees the result.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import tensorflow as tf

from per_tfagents._compat import graphs, tracing, trackables

_State = TypeVar("_State")
_VALUES = (type(None), int, float, str, np.number, np.dtype, types.FunctionType)
_MOST_SHAPES = 64


class Runner(Generic[_State]):
    """Calls `program(state, *tensors, **options)` under XLA, now or in the graph being traced.

    A state is made of this package's objects. Two states have the same shape if they differ only in
    the values of their variables, and so a new setting can never be left out of the comparison.
    Nothing is known of a user's object, such as a scheme, so a state that has one shares nothing.

    Attributes:
        device: Where the variables live.
    """

    def __init__(self, state: _State, device: str) -> None:
        self.device = device
        self._state = state
        self._calls: dict[Hashable, graphs.Direct] = {}
        self._variables: list[tf.Variable] = []
        try:
            self._traced = _programs_of((device, _shape(state, self._variables)))
        except _ForeignObjectError:
            self._variables, self._traced = [], {}

    def __call__(self, program: Callable[..., Any], *tensors: tf.Tensor, **options: Any) -> Any:
        """Runs a module's or a class's function, which is traced once for each set of options."""
        if not tf.executing_eagerly():
            with tf.device(self.device):
                return self._trace(program, tensors, options).add_to_graph(tensors, self._variables)
        key = program, graphs.signature(tensors), *options.items()
        if (call := self._calls.get(key)) is None:
            traced = self._trace(program, tensors, options)
            call = self._calls[key] = traced.direct(self._variables, self.device)
        return call(*tensors)

    def _trace(
        self, program: Callable[..., Any], tensors: Sequence[tf.Tensor], options: dict[str, Any]
    ) -> tracing.Unbound:
        specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in tensors]
        key = program, *specs, *options.items()
        if key not in self._traced:
            bound = functools.partial(program, self._state, **options)
            with tf.init_scope(), tf.device(self.device):
                self._traced[key] = tracing.Unbound(bound, specs, self._variables)
        return self._traced[key]


class _ForeignObjectError(Exception):
    """A state holds an object whose behaviour cannot be told from its attributes."""


@functools.lru_cache(_MOST_SHAPES)
def _programs_of(shape: Hashable) -> dict[Hashable, tracing.Unbound]:
    return {}


def _shape(value: Any, variables: list[tf.Variable]) -> Hashable:
    """Describes all of `value` but the contents of its variables, which it adds to `variables`."""
    if isinstance(value, tf.Variable) and not isinstance(value, tf.distribute.DistributedValues):
        known = [*map(id, variables)]
        if id(value) in known:
            return known.index(id(value))
        variables.append(value)
        return tuple(value.shape.as_list()), value.dtype, value.trainable
    if isinstance(value, tf.TensorSpec):
        return tuple(value.shape.as_list()), value.dtype
    if isinstance(value, _VALUES):
        return type(value), value
    if isinstance(value, Mapping):
        parts = [*value.items()]
    elif isinstance(value, list | tuple):
        parts = [*enumerate(value)]
    elif type(value).__module__.startswith("per_tfagents.") and hasattr(value, "__dict__"):
        parts = [*trackables.own_attributes(value).items()]
    else:
        raise _ForeignObjectError
    return type(value), *((name, _shape(part, variables)) for name, part in parts)
