"""Importance weights for the datasets of a stock `ReverbReplayBuffer`."""

from __future__ import annotations

from typing import Any

import tensorflow as tf
from tf_agents.trajectories import Trajectory
from tf_agents.typing import types

from per_tfagents._compat import graphs
from per_tfagents._util import checks
from per_tfagents.prioritization import schedules, weights
from per_tfagents.replay import datasets, sample_info
from per_tfagents.replay.items.item_format import LAST


def real_steps(experience: types.NestedTensor, shape: tf.Tensor) -> tf.Tensor:
    """Returns the `[B, T]` mask of stock-layout windows, whose padding is more boundary steps."""
    if not isinstance(experience, Trajectory):
        return tf.ones(shape, tf.bool)
    boundary = tf.equal(experience.step_type, LAST)
    return ~(boundary & tf.pad(boundary[:, :-1], [[0, 0], [1, 0]]))


def with_importance_weights(
    dataset: tf.data.Dataset,
    beta: schedules.Beta = schedules.DEFAULT_BETA,
    *,
    normalize: str | None = "batch",
) -> tf.data.Dataset:
    """Adds importance weights to the dataset of a stock `ReverbReplayBuffer`.

    Args:
        dataset: What its `as_dataset(sample_batch_size)` returned.
        beta: The exponent of the weights, a float or a `LinearSchedule`. By default it
            rises from 0.4 to 1 over 100,000 batches.
        normalize: "batch" divides the weights by the batch's largest; None leaves them.

    Returns:
        A dataset of `(experience, info)`. The stock info repeats over time; this is a `SampleInfo`.

    Raises:
        TypeError: If the dataset is not of that kind.
        ValueError: If it is not batched, or an argument is out of range.
    """
    beta = schedules.checked("beta", beta, 1)
    checks.one_of("normalize", normalize, ("batch", None))
    spec = dataset.element_spec
    info_spec = spec[1] if isinstance(spec, tuple) and len(spec) == 2 else None
    if not all(hasattr(info_spec, name) for name in sample_info.Draw._fields):
        raise TypeError(
            "with_importance_weights needs the (experience, info) dataset of a ReverbReplayBuffer, "
            f"but the elements are {spec}."
        )
    if spec[1].key.shape.rank != 2:
        raise ValueError(
            f"with_importance_weights needs keys shaped [B, T], got {spec[1].key.shape}. Pass it "
            "the dataset of a stock buffer, made with a sample_batch_size."
        )
    batches = graphs.variable(0, tf.int64, "batches")

    def weigh(experience: types.NestedTensor, info: Any) -> sample_info.Sample:
        draw = sample_info.Draw(*(getattr(info, name)[:, 0] for name in sample_info.Draw._fields))
        exponent = schedules.value_at(beta, batches.assign_add(1) - 1)
        weight = weights.importance_weights(draw.probability, draw.table_size, exponent, normalize)
        mask = real_steps(experience, tf.shape(info.key))
        return experience, sample_info.SampleInfo(*draw, weight, mask)

    return dataset.map(datasets.as_written(weigh))
