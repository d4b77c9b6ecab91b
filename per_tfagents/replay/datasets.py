"""Datasets that draw only when asked, so that priorities are as fresh as they can be."""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf
from tf_agents.typing import types

from per_tfagents._compat.datasets import WithEagerIterator
from per_tfagents.replay.backend import Draws
from per_tfagents.replay.items.item_format import ItemFormat
from per_tfagents.replay.sample_info import Sample, SampleInfo

# Marks a function that tf.data or a user traces. Autograph would spend seconds rewriting it.
as_written = tf.autograph.experimental.do_not_convert

Shaper = Callable[[types.NestedTensor, SampleInfo], Sample]


def plain(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Turns off tf.data's rewrites, one of which adds a prefetch of its own."""
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    options.experimental_optimization.inject_prefetch = False
    return dataset.with_options(options)


def endless(draws: Draws, shape: Shaper) -> tf.data.Dataset:
    """Returns a dataset of draws. If one raises, the next can still succeed.

    Its own iterator, used eagerly, skips the pipeline. That is faster, hears Ctrl-C, and keeps the
    types of our exceptions.
    """
    ticks = tf.data.Dataset.from_tensors(0).repeat()
    pipeline = plain(ticks.map(as_written(lambda _: shape(*draws.in_graph()))))
    return WithEagerIterator(pipeline, lambda: shape(*draws.eagerly()))


def shaper(
    item_format: ItemFormat,
    batch_size: int | None,
    num_steps: int | None,
    preprocess: Callable[[types.NestedTensor], types.NestedTensor] | None = None,
) -> Shaper:
    """Returns a function that gives a `[B, T, ...]` batch the axes that stock arguments ask for."""
    if num_steps not in (None, item_format.length):
        raise ValueError(
            f"num_steps={num_steps} differs from the buffer's sequence_length="
            f"{item_format.length}. An item has one priority, so it is drawn whole."
        )
    each = preprocess and tf.function(lambda x: tf.vectorized_map(preprocess, x, warn=False))

    def shape(experience: types.NestedTensor, info: SampleInfo) -> Sample:
        if each:
            experience = each(experience)
        if num_steps is None:
            experience = item_format.without_lone_time_axis(experience)
        if batch_size is None:
            return tf.nest.map_structure(lambda x: tf.squeeze(x, 0), (experience, info))
        return experience, info

    return shape
