"""Datasets that draw only when asked, so that priorities are as fresh as they can be."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf


def plain(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Turns off tf.data's rewrites, one of which adds a prefetch of its own."""
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    options.experimental_optimization.inject_prefetch = False
    return dataset.with_options(options)


def on_demand(draw: Callable[[], Any]) -> tf.data.Dataset:
    """An endless dataset of `draw()`. If one draw raises, the next can still succeed."""
    return plain(tf.data.Dataset.from_tensors(0).repeat().map(lambda _: draw()))
