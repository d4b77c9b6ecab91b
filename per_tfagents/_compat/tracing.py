"""Traces functions in ways that need control over their variables."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.ops import resource_variable_ops
from tf_agents.typing import types

from per_tfagents._compat import graphs


def without_retracing() -> contextlib.AbstractContextManager[None]:
    """Hides the variables that optimizers make from `tf.function`, which would trace twice."""

    def create_variable(create: Callable[..., tf.Variable], **arguments: Any) -> tf.Variable:
        if tf.executing_eagerly():
            return resource_variable_ops.default_variable_creator_v2(**arguments)
        return create(**arguments)

    return tf.variable_creator_scope(create_variable)


class Unbound:
    """An XLA program, traced on `variables`, that runs on any list of variables of those shapes.

    A public function would take the whole list as arguments, and each variable that it does not use
    would add to the cost of a call. It would also keep the first list alive.
    """

    def __init__(
        self, function: Callable[..., Any], specs: list[tf.TensorSpec], variables: list[tf.Variable]
    ) -> None:
        traceable = tf.function(lambda *x: function(*x), jit_compile=True, autograph=False)
        self._concrete = concrete = traceable.get_concrete_function(*specs)
        positions = {id(variable.handle): index for index, variable in enumerate(variables)}
        # For each capture, its place in the list. One that is not in the list stays as it is.
        self._captures = [
            positions.get(id(capture), capture) for capture in concrete.captured_inputs
        ]
        concrete.set_external_captures([])
        concrete.graph._function_captures = type(concrete.graph.function_captures)()
        concrete.graph.variables = []

    def _inputs(self, variables: list[tf.Variable]) -> list[tf.Tensor]:
        return [variables[x].handle if isinstance(x, int) else x for x in self._captures]

    def add_to_graph(self, tensors: Sequence[tf.Tensor], variables: list[tf.Variable]) -> Any:
        """Traces a call."""
        with record.stop_recording():
            return self._concrete._call_flat([*tensors], self._inputs(variables))

    def direct(self, variables: list[tf.Variable], device: str) -> graphs.Direct:
        """Returns the program for eager calls."""
        return graphs.Direct(self._concrete, device, self._inputs(variables))


def call_on_copies(
    function: Callable[[types.NestedTensor], tf.Tensor], argument: types.NestedTensor
) -> tf.Tensor:
    """Returns `function(argument)`, computed on fresh copies of every variable that it uses.

    Whatever the function assigns goes to the copies, also from nested functions and branches. Each
    call traces the function, so it belongs inside a `tf.function`.
    """
    argument = tf.nest.map_structure(tf.convert_to_tensor, argument)
    spec = tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), argument)
    concrete = tf.function(function, autograph=False).get_concrete_function(spec)
    captures = [_copy_if_variable(capture) for capture in concrete.captured_inputs]
    return concrete._call_flat(tf.nest.flatten(argument), captures)


def variable_dtype(capture: tf.Tensor) -> tf.DType | None:
    """Returns the dtype of the variable that a function has captured, or None if it is none."""
    if capture.dtype != tf.resource:
        return None
    # Of all resources, only variables record what they hold.
    data = resource_variable_ops.get_eager_safe_handle_data(capture)
    if data is None or len(data.shape_and_type) != 1:
        return None
    return tf.as_dtype(data.shape_and_type[0].dtype)


def copy_of(handle: tf.Tensor) -> tf.Variable:
    """Returns a new variable with the present value of a captured one, on the same device."""
    dtype = variable_dtype(handle)
    with tf.init_scope(), tf.device(handle.device):
        value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
        return graphs.variable(value, dtype, "copy")


def _copy_if_variable(capture: tf.Tensor) -> tf.Tensor:
    """Returns the handle of an up-to-date copy of a variable, and any other capture as it is."""
    if variable_dtype(capture) is None:
        return capture
    copy = copy_of(capture)
    copy.assign(tf.raw_ops.ReadVariableOp(resource=capture, dtype=copy.dtype))
    return copy.handle


def variable_of_any_shape(dtype: tf.DType) -> tf.Variable:
    """Makes a variable of no fixed shape that neither a strategy nor `tf.function` notices."""
    with tf.init_scope():
        return resource_variable_ops.ResourceVariable(
            tf.zeros([], dtype), shape=tf.TensorShape(None), trainable=False
        )
