"""Datasets that draw only when asked, so that priorities are as fresh as they can be."""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf
from tf_agents.typing import types

from per_tfagents._compat.datasets import WithEagerIterator
from per_tfagents.replay.backend import Axes, Draws
from per_tfagents.replay.sample_info import Sample, SampleInfo

# Marks a function that tf.data or a user traces. Autograph would spend seconds rewriting it.
as_written = tf.autograph.experimental.do_not_convert

Preprocess = Callable[[types.NestedTensor], types.NestedTensor]


def plain(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Turns off tf.data's rewrites, one of which adds a prefetch of its own."""
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    options.experimental_optimization.inject_prefetch = False
    return dataset.with_options(options)


def endless(draws: Draws, axes: Axes, preprocess: Preprocess | None = None) -> tf.data.Dataset:
    """Returns a dataset of draws. If one raises, the next can still succeed.

    Its own iterator, used eagerly, skips the pipeline. That is faster, hears Ctrl-C, and keeps the
    types of our exceptions.
    """
    shape = shaper(axes, preprocess)
    ticks = tf.data.Dataset.from_tensors(0).repeat()
    pipeline = plain(ticks.map(as_written(lambda _: shape(*draws.in_graph()))))

    def next_eagerly() -> Sample:
        return shape(*draws.eagerly(Axes())) if preprocess else draws.eagerly(axes)

    return WithEagerIterator(pipeline, next_eagerly, draws.announce_graph)


def wanted_axes(length: int, batch_size: int | None, num_steps: int | None) -> Axes:
    """Returns the axes that the stock buffers' arguments ask for."""
    if num_steps not in (None, length):
        raise ValueError(
            f"num_steps={num_steps} differs from the buffer's sequence_length="
            f"{length}. An item has one priority, so it is drawn whole."
        )
    return Axes(batch_size is not None, num_steps is not None or length > 1)


def shaper(axes: Axes, preprocess: Preprocess | None) -> Callable[..., Sample]:
    """Returns a function that preprocesses each item of a `[B, T, ...]` batch, and shapes it."""
    each = preprocess and tf.function(lambda x: tf.vectorized_map(preprocess, x, warn=False))

    def shape(experience: types.NestedTensor, info: SampleInfo) -> Sample:
        return axes.shape(each(experience) if each else experience, info)

    return shape
