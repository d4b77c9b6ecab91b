"""Checks and reshapes the errors and priorities that users give, eagerly or in a graph."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
import numpy.typing as npt
import tensorflow as tf
from tf_agents.typing import types

from per_tfagents._compat import graphs
from per_tfagents.prioritization import schemes
from per_tfagents.prioritization.state import Signals
from per_tfagents.replay.sample_info import SampleInfo

# The signals that a draw gives, and those that need no agent.
FROM_THE_DRAW = ("priority", "times_sampled", "age", "episode_step")
BUILT_IN = (*FROM_THE_DRAW, "signed_error", "experience")


def signals_for(
    needs: Iterable[str],
    td_errors: types.Tensor,
    mask: types.Tensor | None,
    info: SampleInfo | None,
    given: Signals,
) -> dict[str, Any]:
    """Collects the signals that a scheme needs. Those that are `given` win over the others.

    Raises:
        ValueError: If one is missing, or is not one number for each item.
    """
    found: dict[str, Any] = {}
    for name in needs:
        value = given.get(name, getattr(info, name, ()) if name in FROM_THE_DRAW else ())
        if name == "signed_error" and name not in given:
            value, real = _with_mask(as_float64(td_errors), mask)
            if value.shape.rank == 2:
                count = tf.maximum(tf.reduce_sum(tf.cast(real, tf.float64), 1), 1)
                value = tf.reduce_sum(tf.where(real, value, tf.zeros_like(value)), 1) / count
        if not tf.nest.flatten(value):
            how = "info=, from a draw by priority" if name in FROM_THE_DRAW else "signals="
            raise ValueError(f"The scheme needs {name!r}. Give update_from_td_errors {how}.")
        if name == "experience":
            found[name] = tf.nest.map_structure(_as_tensor, value)
        else:
            found[name] = _one_for_each_key(name, value, _as_tensor(td_errors), (1,))
    return found


def as_tensors(
    keys: types.Tensor, name: str, values: types.Tensor, mask: types.Tensor | None = None
) -> list[tf.Tensor]:
    """Converts the arguments of an update, and checks that they have the same length."""
    tensors = [*map(_as_tensor, (keys, values) if mask is None else (keys, values, mask))]
    _check(name, tensors[0].dtype.name, *[graphs.shape(tensor) or () for tensor in tensors])
    return tensors


@functools.lru_cache(256)
def _check(name: str, key_dtype: str, *shapes: tuple[int | None, ...]) -> None:
    if key_dtype != "uint64":
        raise TypeError(
            f"keys must be uint64, got {key_dtype}. Pass info.key as it is: a cast can change a "
            "key."
        )
    for label, shape in zip(("keys", name, "mask"), shapes, strict=False):
        if len(shape) not in (1, 2):
            raise ValueError(f"{label} must have shape [B] or [B, T], got {shape}.")
        if shape[0] != shapes[0][0] and None not in (shape[0], shapes[0][0]):
            raise ValueError(
                f"{label} has shape {shape} and keys has shape {shapes[0]}: their lengths must "
                "match."
            )


def _as_tensor(value: types.Tensor) -> tf.Tensor:
    if isinstance(value, tf.Tensor):
        return value
    # An array is copied, since a tensor may share its memory, and an update may be applied later.
    return tf.convert_to_tensor(value if tf.is_tensor(value) else np.array(value))


def by_item(
    keys: tf.Tensor, values: tf.Tensor, mask: tf.Tensor | None = None, *, raw: bool, eta: float
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Returns `[B]` keys, their float64 priorities or absolute errors, and which of those count."""
    keys = flat_keys(keys)
    if raw:
        return keys, as_float64(values), tf.ones_like(keys, tf.bool)
    return keys, *item_errors(keys, values, mask, eta)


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
    if values.shape.rank not in ranks or not values.shape[:1].is_compatible_with(keys.shape[:1]):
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
    errors, mask = _with_mask(errors, mask)
    if errors.shape.rank == 1:
        return tf.abs(errors), mask
    return schemes.sequence_error(errors, mask, eta), tf.reduce_any(mask, 1)


def over_pieces(
    keys: tf.Tensor, errors: types.Tensor, mask: types.Tensor | None, eta: float
) -> tuple[tf.Tensor, tf.Tensor]:
    """Does what `item_errors` does, over all the rows that have the same key."""
    errors, mask = _with_mask(_one_for_each_key("td_errors", errors, keys, (1, 2)), mask)
    count = tf.shape(keys)[0]
    mask = tf.equal(keys[:, None], keys)[:, :, None] & tf.reshape(mask, [count, -1])
    mask = tf.reshape(mask, [count, -1])
    errors = tf.broadcast_to(tf.reshape(errors, [-1]), tf.shape(mask))
    return schemes.sequence_error(errors, mask, eta), tf.reduce_any(mask, 1)


def _with_mask(errors: tf.Tensor, mask: types.Tensor | None) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the errors, and a mask of their shape."""
    mask = tf.ones_like(errors, tf.bool) if mask is None else tf.cast(mask, tf.bool)
    length = mask.shape[-1] or 0
    if errors.shape.rank == 1 and mask.shape.rank == 2:
        mask = tf.reduce_any(mask, 1)
    elif mask.shape.rank == 2 and errors.shape[1] in (length - 1, *range(2, length)):
        # `info.mask` is by step; a transition is real if its end is. A burn-in may be left out.
        mask = mask[:, -errors.shape[1] :]
    if not mask.shape.is_compatible_with(errors.shape):
        raise ValueError(
            f"For each item, mask has shape {mask.shape[1:]}, but td_errors has shape "
            f"{errors.shape[1:]}."
        )
    return errors, mask


def raw_priorities(keys: tf.Tensor, priorities: types.Tensor) -> tf.Tensor:
    """Returns a float64 priority for each of `[B]` or `[B, T]` keys.

    One bad value is an error. XLA drops that assertion, so there it turns every value into NaN,
    and the update is skipped and counted.
    """
    priorities = _one_for_each_key("priorities", priorities, keys, (1,))
    if tf.executing_eagerly():
        _check_priorities(priorities.numpy())
        return priorities
    sound = tf.reduce_all(tf.math.is_finite(priorities) & (priorities >= 0))
    message = "priorities must be finite and not negative; none was applied:"
    with tf.control_dependencies([tf.Assert(sound, [message, priorities])]):
        return tf.where(sound, priorities, tf.constant(np.nan, tf.float64))


def given_priorities(priorities: npt.ArrayLike | None, count: int, each: str) -> np.ndarray | None:
    """Returns the priorities that a user gave for `count` of `each`, as float64."""
    if priorities is None:
        return None
    values = np.asarray(priorities, np.float64)
    if values.shape != (count,):
        raise ValueError(
            f"priorities has shape {values.shape}, but needs ({count},): one for each {each}."
        )
    _check_priorities(values)
    return values


def _check_priorities(priorities: np.ndarray) -> None:
    """Raises `ValueError` at the first priority that is NaN, infinite or negative."""
    bad = np.flatnonzero(~(np.isfinite(priorities) & (priorities >= 0)))
    if bad.size:
        raise ValueError(
            f"priorities must be finite and not negative, but priorities[{bad[0]}] is "
            f"{priorities[bad[0]]}. None was applied."
        )
