"""Cheap ways into TensorFlow for calls that happen on every step.

These reach below TensorFlow's public API, which is why the package pins TensorFlow to 2.15.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context, execute
from tensorflow.python.ops import resource_variable_ops

# An executor that runs every op on the thread that made the call. It has the least overhead, and
# an op that blocks holds up none of TensorFlow's shared threads.
CALLING_THREAD = "SINGLE_THREADED_EXECUTOR"


def variable(value: Any, dtype: tf.DType, name: str) -> tf.Variable:
    """Makes a non-trainable variable that no distribution strategy in scope will mirror."""
    with tf.init_scope():
        return resource_variable_ops.ResourceVariable(
            value, dtype=dtype, name=name, trainable=False
        )


def read(source: tf.Variable) -> np.ndarray:
    """`source.numpy()` at a third of the cost."""
    return tf.raw_ops.ReadVariableOp(resource=source.handle, dtype=source.dtype).numpy()


class Direct:
    """Calls a concrete function eagerly, without `tf.function`'s argument binding.

    Binding costs more than a small network does. The call takes flat tensors, which must have
    the traced dtypes and shapes, and returns the traced structure.
    """

    def __init__(self, concrete: Any, executor: str = "") -> None:
        self._concrete = concrete  # Keeps the function registered.
        self._name = concrete.name.decode()
        self._captured = list(concrete.captured_inputs)
        self._num_outputs = len(concrete.outputs)
        self._pack = concrete.function_type.pack_output
        config = context.context().function_call_options.config_proto_serialized
        self._attrs = ("executor_type", executor, "config_proto", config)

    def flat(self, *tensors: tf.Tensor, cancellation: Any = None) -> list[tf.Tensor]:
        """Runs it. TensorFlow's own `get_cancelable_function` would cancel other threads too."""
        call = (self._name, self._num_outputs, [*tensors, *self._captured], self._attrs)
        if cancellation is None:
            return execute.execute(*call, context.context()) or []
        return execute.execute_with_cancellation(*call, context.context(), cancellation) or []

    def __call__(self, *tensors: tf.Tensor, cancellation: Any = None) -> Any:
        return self._pack(self.flat(*tensors, cancellation=cancellation))
