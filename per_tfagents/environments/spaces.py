"""Gymnasium spaces as array specs, and values in both directions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from tf_agents.specs import ArraySpec, BoundedArraySpec


class Converter(NamedTuple):
    spec: Any
    from_gym: Callable[[Any], Any]
    to_gym: Callable[[Any], Any]


def _leaf_spec(space: spaces.Space[Any], name: str) -> ArraySpec:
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
    low, high = (x.flat[0] if x.size and (x == x.flat[0]).all() else x for x in (low, high))
    return BoundedArraySpec(space.shape, dtype, low, high, name)


def converter(space: spaces.Space[Any], name: str) -> Converter:
    """Float64 becomes float32 and discrete values start at 0, as TF-Agents' agents expect."""
    if isinstance(space, spaces.Dict):
        named = {key: converter(part, f"{name}/{key}") for key, part in space.spaces.items()}
        return Converter(
            {key: part.spec for key, part in named.items()},
            lambda value: {key: part.from_gym(value[key]) for key, part in named.items()},
            lambda value: {key: part.to_gym(value[key]) for key, part in named.items()},
        )
    if isinstance(space, spaces.Tuple):
        parts = [converter(part, f"{name}/{index}") for index, part in enumerate(space.spaces)]
        return Converter(
            tuple(part.spec for part in parts),
            lambda value: tuple(p.from_gym(v) for p, v in zip(parts, value, strict=True)),
            lambda value: tuple(p.to_gym(v) for p, v in zip(parts, value, strict=True)),
        )
    spec = _leaf_spec(space, name)
    start = getattr(space, "start", None)

    def from_gym(value: Any) -> np.ndarray:
        # A copy, because some environments write each observation over the last.
        return np.array(value if start is None else value - start, spec.dtype)

    def to_gym(value: Any) -> Any:
        if isinstance(space, spaces.Discrete):
            return int(np.asarray(value).item() + space.start)
        array = np.asarray(value, space.dtype).reshape(spec.shape)
        return array if start is None else array + start

    return Converter(spec, from_gym, to_gym)
