"""Applies a TD loss function to each sample, whatever reduction the function has built in.

An importance weight must scale one sample's loss. Given a loss that is already averaged over the
batch, TF-Agents broadcasts it, and every sample is then weighted alike.
"""

from __future__ import annotations

import copy

import numpy as np
import tensorflow as tf
from tf_agents.typing import types

# Errors on both sides of 0 and of 1, where the usual losses change their form.
_PROBE_TARGETS = (0.9, 0.2, 3.0, 0.5)
_PROBE_PREDICTIONS = (0.3, 0.6, 0.4, 7.0)


def per_sample(loss_fn: types.LossFn, targets: tf.Tensor, predictions: tf.Tensor) -> tf.Tensor:
    """Returns the loss of each prediction, in the shape of `predictions`: `[B]` or `[B, T]`.

    A function that is element-wise already sees the whole batch, so one that uses a statistic of
    the batch, as `pal_loss` does, keeps its meaning. Any other is given one sample at a time.

    Raises:
        ValueError: If the function's result is neither the mean nor the sum of such losses.
    """
    if isinstance(loss_fn, tf.keras.losses.Loss):
        loss_fn = copy.copy(loss_fn)
        loss_fn.reduction = tf.keras.losses.Reduction.NONE
    losses = tf.convert_to_tensor(loss_fn(targets, predictions))
    if losses.shape.rank is not None and not any(
        _fits(losses, shaped) for shaped in (predictions, predictions[..., None])
    ):
        _require_separable(loss_fn)
        losses = _one_at_a_time(loss_fn, tf.reshape(targets, [-1]), tf.reshape(predictions, [-1]))
    return tf.ensure_shape(tf.reshape(losses, tf.shape(predictions)), predictions.shape)


def require_element_wise(loss_fn: types.LossFn) -> None:
    """Raises `ValueError` unless a function that we cannot wrap gives a loss for each sample."""
    with tf.init_scope():
        targets = tf.constant(_PROBE_TARGETS)
        if loss_fn(targets, tf.constant(_PROBE_PREDICTIONS)).shape != targets.shape:
            raise ValueError(
                f"{_name(loss_fn)}, which the agent passes to its own _loss, reduces over the "
                "batch, so importance weights cannot be applied to it. Give it to the agent's "
                "constructor as td_errors_loss_fn instead."
            )


def _name(loss_fn: types.LossFn) -> str:
    return getattr(loss_fn, "__name__", type(loss_fn).__name__)


def _fits(losses: tf.Tensor, predictions: tf.Tensor) -> bool:
    """Whether the shapes agree. An axis that `keepdims` left at 1 does not fit an unknown size."""
    return losses.shape.is_compatible_with(predictions.shape) and not any(
        size == 1 and wanted is None
        for size, wanted in zip(losses.shape, predictions.shape, strict=True)
    )


def _one_at_a_time(loss_fn: types.LossFn, targets: tf.Tensor, predictions: tf.Tensor) -> tf.Tensor:
    """Returns the loss of each of N samples, `[N]` or `[N, 1]`, as if it were the whole batch."""
    rows = targets[:, None], predictions[:, None]
    try:
        losses = tf.convert_to_tensor(loss_fn(*rows))
    except (ValueError, tf.errors.InvalidArgumentError):  # It takes nothing but vectors.
        losses = None
    if losses is not None and losses.shape.rank and _fits(tf.reshape(losses, [-1]), predictions):
        return losses  # It reduces only the last axis, as Keras' losses do.
    return tf.vectorized_map(lambda row: loss_fn(*row), rows, warn=False)


def _require_separable(loss_fn: types.LossFn) -> None:
    """Checks on a few numbers that splitting the function by sample keeps its meaning."""
    name = _name(loss_fn)
    problem = ValueError(
        f"td_errors_loss_fn={name} reduces over the batch, and not by a mean or a sum of each "
        "sample's own loss, so importance weights cannot be applied to it. Use a function that "
        "returns a loss for each sample, such as common.element_wise_huber_loss."
    )
    with tf.init_scope():
        targets, predictions = tf.constant(_PROBE_TARGETS), tf.constant(_PROBE_PREDICTIONS)
        try:
            whole = np.asarray(loss_fn(targets, predictions))
            parts = [loss_fn(t[None], p[None]) for t, p in zip(targets, predictions, strict=True)]
        except (ValueError, tf.errors.InvalidArgumentError) as error:
            raise problem from error
    if whole.size != 1 or not np.isclose(whole.item(), [np.mean(parts), np.sum(parts)], 1e-4).any():
        raise problem
