"""Datasets and iterators whose reads can be interrupted.

A public iterator blocks in C++, where it hears neither Ctrl-C nor a time-out, and turns our
exceptions into `OpError`s. There is no public way to give a dataset an iterator of one's own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import tensorflow as tf
from tensorflow.python.data.ops import iterator_ops, map_op
from tensorflow.python.eager import context, execute
from tf_agents.typing import types

from per_tfagents._compat.graphs import CancellationManager, without_leak

_SET_AT_START = ("_iterator_resource", "_flat_output_types", "_flat_output_shapes")


class _Iterator(iterator_ops.OwnedIterator):
    """Calls Python for each element when used eagerly, and reads the pipeline in a graph."""

    def __init__(
        self, dataset: tf.data.Dataset, next_eagerly: Callable[[], types.NestedTensor]
    ) -> None:
        self._next_eagerly = next_eagerly
        super().__init__(dataset)

    def _create_iterator(self, dataset: tf.data.Dataset) -> None:
        """Puts off starting the pipeline, which is slow, until a graph needs it."""
        if tf.executing_eagerly():
            self._unstarted, self._element_spec = dataset, dataset.element_spec
        else:
            super()._create_iterator(dataset)

    def __getattr__(self, name: str) -> object:
        if name not in _SET_AT_START or "_unstarted" not in vars(self):
            raise AttributeError(name)
        with tf.init_scope():
            super()._create_iterator(self.__dict__.pop("_unstarted"))
        return getattr(self, name)

    def _next_internal(self) -> types.NestedTensor:
        return self._next_eagerly() if tf.executing_eagerly() else super()._next_internal()


class WithEagerIterator(tf.data.Dataset):
    """The dataset `pipeline`, except that its own iterator, used eagerly, calls `next_eagerly`.

    `on_pipeline_use` is called whenever something is built on the pipeline, or starts to read it.
    """

    def __init__(
        self,
        pipeline: tf.data.Dataset,
        next_eagerly: Callable[[], types.NestedTensor],
        on_pipeline_use: Callable[[], object],
    ) -> None:
        self._pipeline = pipeline
        self._on_pipeline_use = on_pipeline_use
        self._next_eagerly = next_eagerly
        super().__init__(pipeline._variant_tensor)

    @property
    def _variant_tensor(self) -> tf.Tensor:
        self._on_pipeline_use()
        return self._variant_tensor_attr

    def _inputs(self) -> list[tf.data.Dataset]:
        return [self._pipeline]

    @property
    def element_spec(self) -> types.NestedTensorSpec:
        """The spec of an element."""
        return self._pipeline.element_spec

    def __iter__(self) -> _Iterator:
        return _Iterator(self, self._next_eagerly)


class _PassIterator(_Iterator):
    """Reads `elements` until a graph needs the pipeline, which then goes on from the same place."""

    def __init__(self, dataset: tf.data.Dataset, elements: Iterator[types.NestedTensor]) -> None:
        self._taken = 0
        super().__init__(dataset, elements.__next__)

    def __getattr__(self, name: str) -> object:
        if name in _SET_AT_START and "_unstarted" in vars(self):
            with tf.init_scope():
                self._unstarted: tf.data.Dataset = self._unstarted.skip(self._taken)
        return super().__getattr__(name)

    def _next_internal(self) -> types.NestedTensor:
        if "_unstarted" not in vars(self) or not tf.executing_eagerly():
            return iterator_ops.OwnedIterator._next_internal(self)
        try:
            element = self._next_eagerly()
        except StopIteration:
            raise tf.errors.OutOfRangeError(None, None, "End of sequence") from None
        self._taken += 1
        return element


class WithEagerPass(WithEagerIterator):
    """The finite dataset `pipeline`, whose own iterator, used eagerly, reads `elements()` instead.

    Starting a pipeline takes about a tenth of a second, which is more than a short one then takes.
    """

    def __init__(
        self, pipeline: tf.data.Dataset, elements: Callable[[], Iterator[types.NestedTensor]]
    ) -> None:
        self._elements = elements
        super().__init__(pipeline, elements, lambda: None)

    def __iter__(self) -> _Iterator:
        return _PassIterator(self, self._elements())


def map_inline(dataset: tf.data.Dataset, function: Callable[..., object]) -> tf.data.Dataset:
    """Returns `dataset.map(function)`, whose ops run on the reading thread and so wake no other."""
    return map_op._MapDataset(dataset, function, use_inter_op_parallelism=False)


def next_element(iterator: tf.data.Iterator, cancellation: CancellationManager) -> list[tf.Tensor]:
    """Returns the flat tensors of the next element, unless `cancellation` ends the wait.

    It is a single op, so it runs on the calling thread and needs none of TensorFlow's own.
    """
    dtypes = [dtype.as_datatype_enum for dtype in iterator._flat_output_types]
    shapes = [shape.as_list() for shape in iterator._flat_output_shapes]
    element = execute.execute_with_cancellation(
        "IteratorGetNextSync",
        len(dtypes),
        [iterator._iterator_resource],
        ("output_types", dtypes, "output_shapes", shapes),
        context.context(),
        cancellation,
    )
    return [*map(without_leak, element)]
