"""Takes part in how a `tf.train.Checkpoint` saves objects, and looks inside a `tf.Module`.

The public `PythonState` would add a key, which earlier checkpoints lack, so that restoring one of
those would fail `assert_consumed`.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.checkpoint import tensor_callable
from tensorflow.python.ops import resource_variable_ops

_VALUE = "VARIABLE_VALUE"


class CheckpointsBytes:
    """A mixin for a `tf.Module`, to be listed before it. A checkpoint may lack the bytes."""

    def _to_bytes(self) -> bytes:
        raise NotImplementedError

    def _from_bytes(self, data: bytes) -> object:
        raise NotImplementedError

    def _serialize_to_tensors(self) -> dict[str, object]:
        def value() -> tf.Tensor:
            if tf.executing_eagerly():
                return tf.constant(self._to_bytes())
            return tf.numpy_function(self._to_bytes, [], tf.string)

        return {_VALUE: tensor_callable.Callable(value, tf.string, "CPU:0")}

    def _restore_from_tensors(self, restored_tensors: dict[str, tf.Tensor]) -> object:
        if tf.executing_eagerly():
            return self._from_bytes(restored_tensors[_VALUE].numpy())
        return tf.numpy_function(self._from_bytes, [restored_tensors[_VALUE]], [])


class NoticesTraversals:
    """A mixin for a `tf.Module`, to be listed before it."""

    def _on_traversal(self) -> None:
        """Runs before a checkpoint or a SavedModel reads any of this object's variables."""

    def _trackable_children(self, *args: Any, **kwargs: Any) -> dict[str, object]:
        self._on_traversal()
        return super()._trackable_children(*args, **kwargs)  # type: ignore[misc]


class Resizable(resource_variable_ops.ResourceVariable):
    """A variable whose first axis may change its length, also by a restore.

    A graph sees no length. A public variable of unknown length would not report its own eagerly.
    """

    def __init__(self, value: tf.Tensor, name: str) -> None:
        with tf.init_scope():
            super().__init__(value, shape=[None, *value.shape[1:]], name=name, trainable=False)

    @property
    def shape(self) -> tf.TensorShape:
        """The present shape."""
        if not tf.executing_eagerly():
            return self._shape
        return tf.TensorShape(tf.raw_ops.VariableShape(input=self.handle).numpy())

    def _restore_from_tensors(self, restored_tensors: dict[str, tf.Tensor]) -> object:
        with tf.device(self.device):
            return self.assign(tf.identity(restored_tensors[_VALUE]), read_value=False)


class SavedTogether(tf.train.experimental.PythonState):
    """A state that has every checkpoint read `variables` at one moment, and not one by one.

    It must be nearer to a checkpoint's root than they are.

    Args:
        variables: They stay where they are, under their own keys.
        read: A bound method that returns all their values, of one moment and in order.
    """

    def __init__(
        self, variables: Sequence[tf.Variable], read: Callable[[], Sequence[tf.Tensor]]
    ) -> None:
        self._reader = _Reader(read)
        for index, variable in enumerate(variables):
            if not isinstance(variable, tf.distribute.DistributedValues):
                self._reader.serve(variable, index)

    def _copy_trackable_to_cpu(self, object_map: dict[object, Any]) -> None:
        """An asynchronous checkpoint calls or traces this before it copies the variables."""
        self._reader.to_copy = dict(enumerate(self._reader.read_all()))


class _Reader:
    """Answers a checkpoint's requests for values. It does not keep the variables' owner alive."""

    def __init__(self, read: Callable[[], Sequence[tf.Tensor]]) -> None:
        self.to_copy: dict[int, tf.Tensor] = {}
        self._read = weakref.WeakMethod(read)
        # A checkpoint first asks each variable for a function, and only then calls any of those.
        self._asked: dict[int, tf.Tensor | None] = {}

    def read_all(self) -> Sequence[tf.Tensor]:
        read = self._read()
        return read() if read else ()

    def serve(self, variable: tf.Variable, index: int) -> None:
        own = weakref.ref(variable)
        variable._serialize_to_tensors = lambda: self._serialize(own(), index)
        variable._copy_trackable_to_cpu = lambda object_map: self._copy(own(), index, object_map)

    def _serialize(self, variable: Any, index: int) -> dict[str, object]:
        self._asked[index] = None
        value = functools.partial(self._value, variable, index, self._asked)
        return {_VALUE: tensor_callable.Callable(value, variable.dtype, variable.device)}

    def _value(self, variable: Any, index: int, asked: dict[int, tf.Tensor | None]) -> tf.Tensor:
        value = None
        if tf.executing_eagerly():
            if asked is self._asked:
                self._asked = {}
                asked |= {at: read for at, read in enumerate(self.read_all()) if at in asked}
            value = asked.pop(index, None)  # If it were kept, the next write would have to copy it.
        with tf.device("CPU:0"):
            return tf.identity(variable.read_value() if value is None else value)

    def _copy(self, variable: Any, index: int, object_map: dict[object, Any]) -> None:
        value = self.to_copy.pop(index) if index in self.to_copy else variable.read_value()
        with tf.device("CPU:0"):
            if variable not in object_map:
                object_map[variable] = resource_variable_ops.ResourceVariable(
                    value, shape=tf.TensorShape(None), trainable=False
                )
            object_map[variable].assign(value, read_value=False)


def own_attributes(value: object) -> dict[str, Any]:
    """Returns `vars(value)`, without what `tf.Module` keeps there for its own use."""
    theirs = ("_self_", "_name_scope", "_scope_name")
    return {name: part for name, part in vars(value).items() if not name.startswith(theirs)}
