"""Traces an agent's training in ways that need control over its variables."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf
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
