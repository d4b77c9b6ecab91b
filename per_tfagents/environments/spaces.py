"""Describes Gymnasium spaces as array specs, and copies, checks and converts their values."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from absl import logging
from gymnasium import spaces
from tf_agents.specs import ArraySpec, BoundedArraySpec
from tf_agents.typing import types
from tf_agents.utils import nest_utils

_MOST_CLASSES = 100_000  # An integer with more possible values is taken for a number.
_ROUNDING = 4 * float(np.finfo(np.float32).eps)
_SEQUENCES = tuple, list

Shape = tuple[int, ...]


def map_leaves(function: Callable[..., Any], like: Any, *nests: Any) -> Any:
    """Calls `function` on each leaf of `like`, and on the same parts of `nests`.

    This is for each step of an environment, where `tf.nest` would cost more than CartPole does.
    """
    if isinstance(like, dict):
        return type(like)(
            (key, map_leaves(function, like[key], *(each[key] for each in nests))) for key in like
        )
    if isinstance(like, _SEQUENCES):
        parts = [map_leaves(function, *each) for each in zip(like, *nests, strict=True)]
        return getattr(like, "_make", type(like))(parts)
    return function(like, *nests)


def map_named(function: Callable[[Any, str], Any], nest: Any, name: str = "") -> Any:
    """Calls `function` on each leaf of a nest, and on a name such as "observation/goal"."""
    leaves = nest_utils.flatten_with_joined_paths(nest)
    results = [function(leaf, f"{name}/{path}".strip("/")) for path, leaf in leaves]
    return tf.nest.pack_sequence_as(nest, results)


def as_nest(space: spaces.Space[Any]) -> Any:
    """Returns a space with Python's dicts and tuples in place of Gymnasium's."""
    if isinstance(space, spaces.Dict):
        return {key: as_nest(part) for key, part in space.items()}
    return tuple(map(as_nest, space)) if isinstance(space, spaces.Tuple) else space


def without_text(space: spaces.Space[Any]) -> spaces.Space[Any]:
    """Leaves out the text fields of a Dict, such as MiniGrid's mission, unless it has no other."""
    if not isinstance(space, spaces.Dict):
        return space
    kept = {k: without_text(x) for k, x in space.items() if getattr(x.dtype, "kind", "") != "U"}
    for key in space.keys() - kept.keys() if kept else ():
        _say_once("The observation's field %r is text, so the agent does not see it.", key)
    return spaces.Dict(list(kept.items())) if kept else space


_say_once = functools.cache(logging.warning)


def is_categorical(spec: types.Spec) -> bool:
    """Returns whether a spec is that of a `Discrete` or a `MultiDiscrete` space.

    As in TF-Agents' own Gym wrapper, the first is a bounded integer scalar, and the second has one
    minimum and a maximum for each entry. We never give the spec of a `Box` that second form.
    """
    dtype = np.dtype(getattr(spec.dtype, "as_numpy_dtype", spec.dtype))
    if dtype.kind not in "iu" or not hasattr(spec, "maximum") or np.ndim(spec.minimum):
        return False
    classes = np.sum(np.asarray(spec.maximum, float) - float(spec.minimum) + 1)
    return np.shape(spec.maximum) == tuple(spec.shape) and bool(classes <= _MOST_CLASSES)


def checker(spec: ArraySpec, name: str, space: Any = None) -> Callable[..., np.ndarray]:
    """Returns `check(value, outer=())`, which gives a new array of the spec's dtype.

    It raises a `ValueError` for a shape other than `outer + spec.shape`, a number that is not
    finite, a value that an integer dtype would change, and a category that does not exist. Any
    other value may lie outside the spec's bounds.

    Args:
        spec: The spec of one array.
        name: What the errors call it.
        space: The Gymnasium space that the spec describes, whose values may not start at 0.
    """
    dtype, shape, start = spec.dtype, spec.shape, np.int64(getattr(space, "start", 0))
    is_float, is_whole, is_shifted = dtype.kind == "f", dtype.kind in "iub", bool(np.any(start))
    has_classes = is_categorical(spec) or isinstance(space, spaces.MultiBinary)
    low, high = (spec.minimum + start, spec.maximum + start) if has_classes else (0, 0)

    def check(value: Any, outer: Shape = ()) -> np.ndarray:
        array = np.array(value, None if is_whole else dtype)
        if array.shape != outer + shape:
            if shape or array.shape != (*outer, 1):
                raise ValueError(f"{name} has shape {array.shape}, not {outer + shape}")
            array = array.reshape(outer)
        if is_float and not (
            np.count_nonzero(np.isfinite(array)) == array.size
            if array.ndim
            else math.isfinite(array)
        ):
            raise ValueError(f"{name} has {array[~np.isfinite(array)][0]}")
        if has_classes and np.count_nonzero((array < low) | (high < array)):
            raise ValueError(f"{name} is {array}, outside {low} to {high}")
        if is_whole and array.dtype != dtype:
            with np.errstate(invalid="ignore"):
                given, array = array, array.astype(dtype)
            if (changed := given != array).any():
                raise ValueError(f"{name} has {given[changed][0]}, which {dtype} cannot hold")
        return np.subtract(array, start, out=array) if is_shifted else array

    return check


def _spec(space: spaces.Space[Any], name: str, is_action: bool) -> ArraySpec:
    name = re.sub(r"[^\w./>-]", "_", name, flags=re.ASCII)  # TensorFlow names its nodes after it.
    if isinstance(space, spaces.Discrete):
        return BoundedArraySpec((), np.int64, 0, space.n.item() - 1, name)
    if isinstance(space, spaces.MultiDiscrete):
        return BoundedArraySpec(space.shape, np.int64, 0, space.nvec - 1, name)
    if isinstance(space, spaces.MultiBinary):
        return BoundedArraySpec(space.shape, np.int32, 0, 1, name)
    if not isinstance(space, spaces.Box):
        raise ValueError(
            f"The {name} space {space} is not supported. Use Box, Discrete, MultiDiscrete, "
            "MultiBinary, or a Dict or Tuple of them."
        )
    if space.dtype == np.bool_:
        return ArraySpec(space.shape, np.bool_, name)
    dtype: Any = np.dtype(np.float32 if space.dtype == np.float64 else space.dtype)
    limits: Any = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    low, high = (np.clip(x, limits.min, limits.max).astype(dtype) for x in (space.low, space.high))
    if is_action and space.dtype == np.float64:
        # A bound that rounding has put outside the space moves to the next value inside.
        low = np.where(low < space.low, np.nextafter(low, high), low)
        high = np.maximum(low, np.where(high > space.high, np.nextafter(high, low), high))
    low_spec, high = (x.flat[0] if x.size and (x == x.flat[0]).all() else x for x in (low, high))
    if dtype.kind == "f" or not np.ndim(high):  # See `is_categorical`.
        low = low_spec
    return BoundedArraySpec(space.shape, dtype, low, high, name)


def _restorer(space: Any) -> Callable[[Any, Shape], Any]:
    """Returns a function that gives a copy of a value as the space has it."""
    dtype, shape, start = space.dtype, space.shape, getattr(space, "start", None)
    first = space.start.item() if isinstance(space, spaces.Discrete) else None

    def restore(value: Any, outer: Shape) -> Any:
        if first is not None and not outer:
            return int(np.asarray(value).item()) + first
        array = np.array(value, dtype).reshape(outer + shape)
        if dtype == np.float64:  # A policy's float32 arithmetic can round to just beyond a bound.
            inside = np.clip(array, space.low, space.high)
            return np.where(abs(array - inside) <= _ROUNDING * abs(inside), inside, array)
        return array if start is None else array + start

    return restore


def _for_nest(functions: Any) -> Callable[[Any, Shape], Any]:
    """Makes one function of a nest of them."""
    if callable(functions):
        return functions
    return lambda value, outer: map_leaves(lambda own, leaf: own(leaf, outer), functions, value)


class Converter:
    """Turns a space's values into new arrays of a spec, and back.

    Float64 becomes float32 and discrete values start at 0, as TF-Agents' agents expect.

    Args:
        space: A Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of them.
        name: "observation", whose spec holds the space, or "action", whose spec lies inside it.

    Attributes:
        spaces: The space, as a nest.
        spec: The spec of one value.
        from_gym: Given a value and its outer shape, returns a checked copy. See `checker`.
        to_gym: Given the same, returns a copy as the environment has it.

    Raises:
        ValueError: If the space is of another kind.
    """

    def __init__(self, space: spaces.Space[Any], name: str) -> None:
        self.spaces = as_nest(without_text(space) if name == "observation" else space)
        self.spec = map_named(
            functools.partial(_spec, is_action=name == "action"), self.spaces, name
        )
        names = map_named(lambda _, path: path, self.spaces, name)
        checks = map_leaves(checker, self.spec, names, self.spaces)
        self.from_gym, self.to_gym = map(_for_nest, (checks, map_leaves(_restorer, self.spaces)))
