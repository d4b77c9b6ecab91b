"""Datasets that draw only when asked, so that priorities are as fresh as they can be."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops import iterator_ops

# For functions given to tf.data. Autograph would spend seconds on rewriting all that they call.
as_written = tf.autograph.experimental.do_not_convert


def plain(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Turns off tf.data's rewrites, one of which adds a prefetch of its own."""
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    options.experimental_optimization.inject_prefetch = False
    return dataset.with_options(options)


class _Iterator(iterator_ops.OwnedIterator):
    def __init__(self, dataset: OnDemand, draw_eagerly: Callable[[], Any]) -> None:
        super().__init__(dataset)
        self._draw_eagerly = draw_eagerly

    def _next_internal(self) -> Any:
        return self._draw_eagerly() if tf.executing_eagerly() else super()._next_internal()


class OnDemand(tf.data.Dataset):
    """An endless dataset of draws. If one raises, the next can still succeed.

    Its own iterator, used eagerly, skips the pipeline: that is faster, hears Ctrl-C, and keeps
    the types of our exceptions.
    """

    def __init__(self, draw_in_graph: Callable[[], Any], draw_eagerly: Callable[[], Any]) -> None:
        self._draw_eagerly = draw_eagerly
        ticks = tf.data.Dataset.from_tensors(0).repeat()
        self._pipeline = plain(ticks.map(as_written(lambda _: draw_in_graph())))
        super().__init__(self._pipeline._variant_tensor)

    def _inputs(self) -> list[tf.data.Dataset]:
        return [self._pipeline]

    @property
    def element_spec(self) -> Any:
        return self._pipeline.element_spec

    def __iter__(self) -> _Iterator:
        return _Iterator(self, self._draw_eagerly)
