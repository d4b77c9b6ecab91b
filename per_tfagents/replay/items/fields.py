"""The leaves of a data spec, and the check of incoming steps against them."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from tf_agents.specs import tensor_spec


@dataclasses.dataclass(frozen=True)
class Field:
    name: str  # A dotted path, such as "observation.pixels".
    shape: tuple[int, ...]
    dtype: np.dtype

    def check(self, shape: Any, dtype: Any, outer: tuple[int | None, ...]) -> None:
        wanted = outer + self.shape
        if not tf.TensorShape(wanted).is_compatible_with(shape):
            hint = ""
            if not outer and tuple(shape)[1:] == self.shape:
                hint = " For a batched environment, use observer(batch_size=...)."
            raise ValueError(
                f"Field '{self.name}' has shape {tuple(shape)}, but the spec needs {wanted}.{hint}"
            )
        if dtype != self.dtype:
            raise ValueError(
                f"Field '{self.name}' has dtype {dtype}, but the spec needs {self.dtype}."
            )

    def array(self, value: Any) -> np.ndarray:
        """Converts `value`. Plain Python numbers take the field's dtype if they can."""
        array = np.asarray(value)
        plain = isinstance(value, int | float | list) and not isinstance(value, np.generic)
        if plain and np.can_cast(array.dtype, self.dtype, "same_kind"):
            return array.astype(self.dtype)
        return array


class _Node:
    """One container of the spec. Walking these is several times faster than `tf.nest`."""

    def __init__(self, spec: Any, path: str, fields: list[Field]) -> None:
        self._path = path or "the step"
        self._is_mapping = isinstance(spec, Mapping)
        self._keys: list[Any] = sorted(spec) if self._is_mapping else list(range(len(spec)))
        self._children = [
            _parse(spec[key], f"{path}.{name}".lstrip("."), fields)
            for key, name in zip(self._keys, getattr(spec, "_fields", self._keys), strict=True)
        ]

    def flatten(self, value: Any, leaves: list[Any]) -> None:
        if self._is_mapping:
            fits = isinstance(value, Mapping) and value.keys() == set(self._keys)
        else:
            fits = isinstance(value, tuple | list) and len(value) == len(self._keys)
        if not fits:
            wanted = f"keys {self._keys}" if self._is_mapping else f"{len(self._keys)} entries"
            found = type(value).__name__
            if isinstance(value, Mapping):
                found = f"keys {sorted(value)}"
            elif isinstance(value, tuple | list):
                found = f"{len(value)} entries"
            raise ValueError(f"Field '{self._path}' has {found}, but the spec needs {wanted}.")
        for key, child in zip(self._keys, self._children, strict=True):
            if child is None:
                leaves.append(value[key])
            else:
                child.flatten(value[key], leaves)


def _parse(spec: Any, path: str, fields: list[Field]) -> _Node | None:
    if tf.nest.is_nested(spec):
        return _Node(spec, path, fields)
    name = path or "item"
    numeric = spec.dtype.is_floating or spec.dtype.is_integer or spec.dtype.is_complex
    if not isinstance(spec, tf.TensorSpec) or not (numeric or spec.dtype.is_bool):
        raise ValueError(f"Field '{name}' must be a dense numeric or bool tensor, got {spec}.")
    if not spec.shape.is_fully_defined():
        raise ValueError(f"Field '{name}' needs a fully defined shape, got {spec.shape}.")
    fields.append(Field(name, tuple(spec.shape), np.dtype(spec.dtype.as_numpy_dtype)))
    return None


class Fields:
    """A data spec as a flat list of fields, in `tf.nest` order."""

    def __init__(self, data_spec: Any) -> None:
        try:
            self.spec = tensor_spec.from_spec(data_spec)
        except (ValueError, TypeError) as error:
            raise TypeError(f"data_spec must be a nest of specs, got {data_spec!r}.") from error
        self.all: list[Field] = []
        self._root = _parse(self.spec, "", self.all)
        if not self.all:
            raise ValueError("data_spec has no fields.")

    def index(self, name: str) -> int:
        return [field.name for field in self.all].index(name)

    def describe(self) -> dict[str, str]:
        return {f"field {f.name}": f"{f.dtype}{list(f.shape)}" for f in self.all}

    def _leaves(self, value: Any) -> list[Any]:
        if self._root is None:
            return [value]
        leaves: list[Any] = []
        self._root.flatten(value, leaves)
        return leaves

    def leading_size(self, value: Any) -> int:
        shape = np.shape(self._leaves(value)[0])
        if not shape:
            raise ValueError(f"Field '{self.all[0].name}' needs a leading axis, but is a scalar.")
        return shape[0]

    def arrays(self, value: Any, outer: tuple[int, ...]) -> list[np.ndarray]:
        """The leaves of `value`, each checked to be `outer + field.shape` in the field's dtype."""
        arrays = []
        for field, leaf in zip(self.all, self._leaves(value), strict=True):
            array = leaf if type(leaf) is np.ndarray else field.array(leaf)
            if array.dtype != field.dtype or array.shape != outer + field.shape:
                field.check(array.shape, array.dtype, outer)
            arrays.append(array)
        return arrays

    def tensors(self, value: Any, outer: tuple[int | None, ...]) -> list[tf.Tensor]:
        """As `arrays`, for values that may be symbolic."""
        tensors = []
        for field, leaf in zip(self.all, self._leaves(value), strict=True):
            tensor = tf.convert_to_tensor(leaf if tf.is_tensor(leaf) else field.array(leaf))
            field.check(tensor.shape, np.dtype(tensor.dtype.as_numpy_dtype), outer)
            tensors.append(tf.ensure_shape(tensor, outer + field.shape))
            if outer and outer[0] is None:
                outer = (tensor.shape[0], *outer[1:])
        return tensors
