"""Describes Gymnasium spaces as array specs, and converts their values in both directions."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from tf_agents.specs import ArraySpec, BoundedArraySpec
from tf_agents.typing import types

_MOST_CLASSES = 100_000  # An integer with more possible values is taken for a number.
_ROUNDING = 4 * float(np.finfo(np.float32).eps)


class Converter(NamedTuple):
    """A space's spec, and the functions that turn its values into the spec's and back."""

    spec: types.NestedArraySpec
    from_gym: Callable[[Any], types.NestedArray]
    to_gym: Callable[[types.NestedArray], Any]


def _rounded_inwards(
    space: spaces.Box, low: np.ndarray, high: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Moves each float32 bound that rounding has put outside `space` to the next value inside."""
    inner_low = np.where(low < space.low, np.nextafter(low, high), low)
    inner_high = np.where(high > space.high, np.nextafter(high, low), high)
    return inner_low, np.maximum(inner_low, inner_high)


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


def _leaf_spec(space: spaces.Space[Any], name: str, is_action: bool) -> ArraySpec:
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
        low, high = _rounded_inwards(space, low, high)
    low_spec, high = (x.flat[0] if x.size and (x == x.flat[0]).all() else x for x in (low, high))
    if dtype.kind == "f" or not np.ndim(high):  # See `is_categorical`.
        low = low_spec
    return BoundedArraySpec(space.shape, dtype, low, high, name)


def converter(space: spaces.Space[Any], name: str, *, is_action: bool = False) -> Converter:
    """Returns the converter of a space.

    Float64 becomes float32 and discrete values start at 0, as TF-Agents' agents expect.

    Args:
        space: A Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of them.
        name: The name of its spec.
        is_action: Whether the spec has to lie inside the space. An observation's has to hold it.

    Raises:
        ValueError: If the space is of another kind.
    """
    nested = functools.partial(converter, is_action=is_action)
    if isinstance(space, spaces.Dict):
        named = {key: nested(part, f"{name}/{key}") for key, part in space.spaces.items()}
        return Converter(
            {key: part.spec for key, part in named.items()},
            lambda value: {key: part.from_gym(value[key]) for key, part in named.items()},
            lambda value: {key: part.to_gym(value[key]) for key, part in named.items()},
        )
    if isinstance(space, spaces.Tuple):
        parts = [nested(part, f"{name}/{index}") for index, part in enumerate(space.spaces)]
        return Converter(
            tuple(part.spec for part in parts),
            lambda value: tuple(p.from_gym(v) for p, v in zip(parts, value, strict=True)),
            lambda value: tuple(p.to_gym(v) for p, v in zip(parts, value, strict=True)),
        )
    spec = _leaf_spec(space, name, is_action)
    is_rounded = isinstance(space, spaces.Box) and space.dtype == np.float64
    start = getattr(space, "start", None)

    def from_gym(value: Any) -> np.ndarray:
        # A copy, because some environments write each observation over the last.
        array = np.array(value if start is None else value - start, spec.dtype)
        if array.shape != spec.shape:
            raise ValueError(f"{name} has shape {array.shape}, not {spec.shape}")
        return array

    def to_gym(value: Any) -> Any:
        if isinstance(space, spaces.Discrete):
            return int(np.asarray(value).item() + space.start)
        array = np.asarray(value, space.dtype).reshape(spec.shape)
        if is_rounded:  # A policy's float32 arithmetic can still round to just beyond a bound.
            inside = np.clip(array, space.low, space.high)  # type: ignore[attr-defined]
            return np.where(abs(array - inside) <= _ROUNDING * abs(inside), inside, array)
        return array if start is None else array + start

    return Converter(spec, from_gym, to_gym)
