"""Checks and reshapes the arguments of the two priority updates, eagerly or in a graph."""

from __future__ import annotations

import numpy as np
import tensorflow as tf
from tf_agents.typing import types

from per_tfagents.prioritization import schemes


def as_tensors(
    keys: types.Tensor, name: str, values: types.Tensor, mask: types.Tensor | None = None
) -> list[tf.Tensor]:
    """Converts the arguments of an update, and checks that they have the same length."""
    keys = keys if tf.is_tensor(keys) else np.asarray(keys)
    if keys.dtype != np.uint64:
        raise TypeError(
            f"keys must be uint64, got {keys.dtype.name}. Pass info.key as it is: a cast can "
            "change a key."
        )
    # An array is copied, since a tensor may share its memory, and an update may be applied later.
    tensors = {
        label: tf.convert_to_tensor(value if tf.is_tensor(value) else np.array(value))
        for label, value in (("keys", keys), (name, values), ("mask", mask))
        if value is not None
    }
    for label, tensor in tensors.items():
        if tensor.shape.rank not in (1, 2):
            raise ValueError(f"{label} must have shape [B] or [B, T], got {tensor.shape}.")
        if None not in (tensor.shape[0], keys.shape[0]) and tensor.shape[0] != keys.shape[0]:
            raise ValueError(
                f"{label} has shape {tensor.shape} and keys has shape {keys.shape}: their lengths "
                "must match."
            )
    return list(tensors.values())


def as_float64(values: types.Tensor) -> tf.Tensor:
    """Converts values without the detour through float32 that Python floats would take."""
    return tf.cast(values if tf.is_tensor(values) else np.asarray(values, np.float64), tf.float64)


def flat_keys(keys: tf.Tensor) -> tf.Tensor:
    """Returns `[B]` or `[B, T]` keys as `[B]`."""
    return keys if keys.shape.rank == 1 else keys[:, 0]


def _one_for_each_key(
    name: str, values: types.Tensor, keys: tf.Tensor, ranks: tuple[int, ...]
) -> tf.Tensor:
    values = as_float64(values)
    if values.shape.rank not in ranks or not values.shape[:1].is_compatible_with(keys.shape):
        shapes = " or ".join(["[B]", "[B, steps]"][: len(ranks)])
        raise ValueError(f"{name} must have shape {shapes}, one for each item, got {values.shape}.")
    if None in (values.shape[0], keys.shape[0]):
        same = tf.debugging.assert_equal(
            tf.shape(values)[0], tf.shape(keys)[0], f"{name} and keys differ in length."
        )
        with tf.control_dependencies([same]):
            return tf.identity(values)
    return values


def item_errors(
    keys: tf.Tensor, td_errors: types.Tensor, mask: types.Tensor | None, eta: float
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns an absolute error for each key, and whether the key has one."""
    errors = _one_for_each_key("td_errors", td_errors, keys, (1, 2))
    everything = tf.ones_like(errors, tf.bool)
    mask = everything if mask is None else tf.cast(mask, tf.bool)
    if errors.shape.rank == 1 and mask.shape.rank == 2:
        mask = tf.reduce_any(mask, 1)
    elif mask.shape.rank == 2 and errors.shape[1] == (mask.shape[1] or 0) - 1:
        mask = mask[:, 1:]  # `info.mask` is by step; a transition is real if its end is.
    if not mask.shape.is_compatible_with(errors.shape):
        raise ValueError(f"mask has shape {mask.shape}, but td_errors has shape {errors.shape}.")
    if errors.shape.rank == 1:
        return tf.abs(errors), mask
    return schemes.sequence_error(errors, mask, eta), tf.reduce_any(mask, 1)


def raw_priorities(keys: tf.Tensor, priorities: types.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the priorities, and for each key whether to apply it.

    One bad value is an error. XLA drops that assertion, so there it turns every value into NaN,
    and the update is skipped and counted.
    """
    priorities = _one_for_each_key("priorities", priorities, keys, (1,))
    sound = tf.reduce_all(tf.math.is_finite(priorities) & (priorities >= 0))
    message = "priorities must be finite and not negative; none was applied:"
    with tf.control_dependencies([tf.Assert(sound, [message, priorities])]):
        priorities = tf.where(sound, priorities, tf.constant(np.nan, tf.float64))
    return priorities, tf.ones_like(priorities, tf.bool)


def check_priorities(priorities: np.ndarray) -> None:
    """Raises `ValueError` at the first priority that is NaN, infinite or negative."""
    bad = np.flatnonzero(~(np.isfinite(priorities) & (priorities >= 0)))
    if bad.size:
        raise ValueError(
            f"priorities must be finite and not negative, but priorities[{bad[0]}] is "
            f"{priorities[bad[0]]}. None was applied."
        )
