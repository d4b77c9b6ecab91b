"""Cheap ways into TensorFlow, for calls that happen on every step."""

from __future__ import annotations

import itertools
import math
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import cancellation as cancelling
from tensorflow.python.eager import context, execute
from tensorflow.python.framework import ops
from tensorflow.python.ops import resource_variable_ops
from tensorflow.python.util import nest

# Ends one blocked call. TensorFlow has no public way to do that.
CancellationManager: TypeAlias = cancelling.CancellationManager

_TENSORS_LEAK = sys.version_info[:2] == (3, 11)


def without_leak(new: tf.Tensor) -> tf.Tensor:
    """Frees a new eager tensor's empty attribute table, which TensorFlow leaks on Python 3.11."""
    if _TENSORS_LEAK:
        del new.__dict__
    return new


def variable(value: Any, dtype: tf.DType, name: str) -> tf.Variable:
    """Makes a non-trainable variable that no distribution strategy in scope will mirror."""
    with tf.init_scope():
        return resource_variable_ops.ResourceVariable(
            value, dtype=dtype, name=name, trainable=False
        )


def destroy_resource(handle: tf.Tensor) -> None:
    """Frees a named resource, which TensorFlow would keep for ever. It is safe in a finalizer."""
    with context.eager_mode():
        tf.raw_ops.DestroyResourceOp(resource=handle)


def read(source: tf.Variable) -> np.ndarray:
    """Returns `source.numpy()`, at a third of the cost."""
    if isinstance(source, tf.distribute.DistributedValues):
        return tf.convert_to_tensor(source).numpy()
    value = tf.raw_ops.ReadVariableOp(resource=source.handle, dtype=source.dtype)
    return without_leak(value).numpy()


def is_finite(value: tf.Tensor) -> bool:
    """Returns whether all entries of an eager tensor are finite."""
    array = value._numpy()
    return bool(np.isfinite(array).all()) if array.ndim else math.isfinite(array)


def tensor(value: Any) -> tf.Tensor:
    """Converts an array as `tf.convert_to_tensor` does, without its slow dispatch."""
    if isinstance(value, ops.EagerTensor):
        return value
    if isinstance(value, np.float64):  # TensorFlow caches the tensor of each Python float for ever.
        value = np.asarray(value)
    return without_leak(ops.EagerTensor(value, context.context().device_name))


def require(condition: tf.Tensor, message: str) -> list[tf.Operation]:
    """Raises `ValueError` at once in eager mode; in a graph, returns the assertion to wait for."""
    if not tf.executing_eagerly():
        return [tf.debugging.Assert(condition, [message])]
    if not condition:
        raise ValueError(message)
    return []


def packer(structure: Any) -> Callable[[Sequence[Any]], Any]:
    """Returns a fast `tf.nest.pack_sequence_as` for `structure`, in which None takes no value."""
    positions = itertools.count()

    def builder(part: Any) -> Callable[[Sequence[Any]], Any]:
        if part is None:
            return lambda _: None
        if not tf.nest.is_nested(part):
            return operator.itemgetter(next(positions))
        children = [builder(child) for child in nest._yield_value(part)]
        if isinstance(part, tuple) and hasattr(part, "_make"):
            return lambda values: part._make([child(values) for child in children])
        if type(part) in (tuple, list):
            return lambda values: type(part)([child(values) for child in children])
        if type(part) is dict:
            by_key = part | dict(zip(sorted(part), children, strict=True))
            return lambda values: {key: child(values) for key, child in by_key.items()}
        return lambda values: nest._sequence_like(part, [child(values) for child in children])

    return builder(structure)


def _calls_python(graph: tf.compat.v1.GraphDef) -> bool:
    nodes = itertools.chain(graph.node, *(each.node_def for each in graph.library.function))
    return any("PyFunc" in node.op for node in nodes)


def _can_run_inline(concrete: Any) -> bool:
    """Returns false if an inline call would wait for further ones, which can take for ever.

    One level of branches, loops or plain calls is safe. Python and XLA calls are not.
    """
    graph = concrete.graph.as_graph_def()
    inner = [node for function in graph.library.function for node in function.node_def]
    is_nested = any(x.HasField("func") or x.list.func for n in inner for x in n.attr.values())
    calls_xla = any("_XlaMustCompile" in node.attr for node in (*graph.node, *inner))
    return not (is_nested or calls_xla or _calls_python(graph))


class Direct:
    """Calls a concrete function eagerly, without `tf.function`'s argument binding.

    Binding costs more than a small network does. The call takes flat tensors, which must have
    the traced dtypes and shapes, and returns the traced structure. An XLA program has to be
    given the `device` of its variables. `captures` take the place of the function's own. Where
    there is only a CPU, an `inline` function runs op after op on the calling thread, since waking
    another thread also costs more than a small network does.
    """

    def __init__(
        self,
        concrete: Any,
        device: str | None = None,
        captures: Sequence[tf.Tensor] = (),
        inline: bool = False,
    ) -> None:
        on_one_cpu = len(tf.config.list_logical_devices()) == 1
        self._device = None if on_one_cpu else device
        self.structure = concrete.structured_outputs
        self._concrete = concrete  # Keeps the function registered.
        self._name = concrete.name.decode()
        self._captured = list(captures or concrete.captured_inputs)
        self._num_outputs = len(concrete.outputs)
        self._pack = packer(concrete.structured_outputs)
        config, executor = context.context().function_call_options.config_proto_serialized, ""
        if inline and on_one_cpu and _can_run_inline(concrete):
            options = tf.compat.v1.ConfigProto.FromString(config)
            executor = options.experimental.executor_type = "SINGLE_THREADED_EXECUTOR"
            config = options.SerializeToString()
        self._attrs = ("executor_type", executor, "config_proto", config)

    def uses_input(self, index: int) -> bool:
        """Returns whether any op reads the flat input `index`."""
        return bool(self._concrete.inputs[index].consumers())

    def calls_python(self) -> bool:
        """Returns whether an op runs Python code, at any depth."""
        return _calls_python(self._concrete.graph.as_graph_def())

    def flat(
        self, *tensors: tf.Tensor, cancellation: CancellationManager | None = None
    ) -> list[tf.Tensor]:
        """Runs the function, and returns its outputs as a flat list.

        TensorFlow's own `get_cancelable_function` would cancel the calls of other threads too.
        """
        if self._device is None:
            return self._execute(tensors, cancellation)
        with tf.device(self._device):
            return self._execute(tensors, cancellation)

    def _execute(
        self, tensors: Sequence[tf.Tensor], cancellation: CancellationManager | None
    ) -> list[tf.Tensor]:
        call = (self._name, self._num_outputs, [*tensors, *self._captured], self._attrs)
        if cancellation is None:
            outputs = execute.execute(*call, context.context())
        else:
            outputs = execute.execute_with_cancellation(*call, context.context(), cancellation)
        return [*map(without_leak, outputs or ())]

    def __call__(self, *tensors: tf.Tensor, cancellation: CancellationManager | None = None) -> Any:
        """Runs the function, and returns its outputs in their traced structure."""
        return self._pack(self.flat(*tensors, cancellation=cancellation))


def traced(function: Callable[..., Any], *example: Any, jit_compile: bool = False) -> Any:
    """Traces `function` on example tensors or specs, without autograph, which adds seconds."""
    traceable = tf.function(
        lambda *x: function(*x), jit_compile=jit_compile or None, autograph=False
    )
    return traceable.get_concrete_function(*example)


def direct(function: Callable[..., Any], *example: Any, inline: bool = False) -> Direct:
    """Does what `traced` does, for eager calls."""
    return Direct(traced(function, *example), inline=inline)


def shape(value: tf.Tensor) -> tuple[int | None, ...] | None:
    """Returns a tensor's static shape, cheaply, or None if even its rank is unknown."""
    return value._shape_tuple()


def signature(values: Sequence[tf.Tensor]) -> tuple[Any, ...]:
    """Returns the dtypes and shapes of eager tensors, cheaply."""
    return tuple([(value._datatype_enum(), value._shape_tuple()) for value in values])


def in_xla() -> bool:
    """Returns whether the code being traced will be compiled by XLA. No public API tells."""
    return tf.__internal__.get_enclosing_xla_context() is not None


def as_one_op(function: Callable[[], Any]) -> Any:
    """Traces a call of `function` that starts only when all the tensors that it uses are ready.

    TensorFlow would otherwise inline the call, and start each of its ops as early as it can. The
    attribute that prevents this is undocumented.
    """
    return tf.function(function, autograph=False, experimental_attributes={"_noinline": True})()
