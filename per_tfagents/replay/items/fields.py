"""The leaves of a data spec, and the check of incoming steps against them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import tensorflow as tf
from tf_agents.specs import tensor_spec
from tf_agents.typing import types

from per_tfagents._util import checks
from per_tfagents.replay.items import strings

OuterShape = tuple[int | None, ...]  # The batch and time axes before a field's own.
_Sample = tuple[types.NestedTensor, Any]
_NUMPY_VALUES = (np.ndarray, np.generic)


@dataclasses.dataclass(frozen=True)
class Field:
    """One leaf of a data spec. Its name is a dotted path, such as "observation.pixels".

    `shape` and `dtype` are those that it is stored with, which for strings are the encoded ones.
    """

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    max_string_bytes: int = 0

    @property
    def is_string(self) -> bool:
        """Whether the spec has strings here."""
        return self.max_string_bytes > 0

    @property
    def value_shape(self) -> tuple[int, ...]:
        """The shape that the spec has."""
        return self.shape[:-1] if self.is_string else self.shape

    def check(self, shape: Sequence[int | None], dtype: np.dtype, outer: OuterShape) -> None:
        """Raises `ValueError` unless a value has our dtype, and our shape after `outer`."""
        needed = outer + self.value_shape
        shape = tuple(shape)[:-1] if self.is_string else shape
        if not tf.TensorShape(needed).is_compatible_with(shape):
            hint = ""
            if not outer and tuple(shape)[1:] == self.value_shape:
                hint = " For a batched environment, use observer(batch_size=...)."
            raise ValueError(
                f"Field '{self.name}' has shape {tuple(shape)}, but the spec needs {needed}.{hint}"
            )
        if dtype != self.dtype:
            raise ValueError(
                f"Field '{self.name}' has dtype {dtype}, but the spec needs {self.dtype}."
            )

    def array(self, value: npt.ArrayLike) -> np.ndarray:
        """Converts `value`. Plain Python numbers take the field's dtype, if they fit into it."""
        if self.is_string:
            return strings.encode_array(self.name, value, self.max_string_bytes)
        array = np.asarray(value)
        plain = isinstance(value, int | float | list) and not isinstance(value, np.generic)
        integers = array.dtype.kind in "iu" and self.dtype.kind in "iu"
        if not (plain and (integers or np.can_cast(array.dtype, self.dtype, "same_kind"))):
            return array
        with np.errstate(over="ignore"):
            cast = array.astype(self.dtype)
        changed = cast != array if integers else np.isfinite(cast) != np.isfinite(array)
        if changed.any():
            raise ValueError(
                f"Field '{self.name}' has the value {array[changed][0]}, which does not fit into "
                f"the spec's {self.dtype}."
            )
        return cast

    def tensor(self, value: types.TensorOrArray) -> tf.Tensor:
        """Does what `array` does, for a value that may be symbolic."""
        if not tf.is_tensor(value):
            return tf.convert_to_tensor(self.array(value))
        tensor = tf.convert_to_tensor(value)
        if self.is_string:
            return strings.encode_tensor(self.name, tensor, self.max_string_bytes)
        return tensor


_AddField = Callable[[str, types.TensorSpec], None]


class _Node:
    """One container of the spec. Walking these is several times faster than `tf.nest`."""

    def __init__(self, spec: types.NestedSpec, path: str, add_field: _AddField) -> None:
        self._path = path or "the step"
        self._is_mapping = isinstance(spec, Mapping)
        self._keys: list[Any] = sorted(spec) if self._is_mapping else list(range(len(spec)))
        self._names: tuple[str, ...] | None = getattr(spec, "_fields", None)
        self._children = [
            _parse(spec[key], f"{path}.{name}".lstrip("."), add_field)
            for key, name in zip(self._keys, self._names or self._keys, strict=True)
        ]

    def flatten(self, value: Any, leaves: list[Any]) -> None:
        """Appends the leaves of `value`. Dicts and named tuples are matched by name."""
        if self._names and (names := getattr(value, "_fields", self._names)) != self._names:
            if set(names) != set(self._names):
                raise self._misfit(f"the fields {list(names)}", f"{list(self._names)}")
            value = [getattr(value, name) for name in self._names]
        if self._is_mapping:
            if not (isinstance(value, Mapping) and value.keys() == set(self._keys)):
                raise self._misfit(_describe(value), f"keys {self._keys}")
        elif not (isinstance(value, tuple | list) and len(value) == len(self._keys)):
            raise self._misfit(_describe(value), f"{len(self._keys)} entries")
        for key, child in zip(self._keys, self._children, strict=True):
            if child is None:
                leaves.append(value[key])
            else:
                child.flatten(value[key], leaves)

    def child(self, name: str) -> _Node | None:
        """Returns the part of a named tuple that has this name, or None if it is a leaf."""
        return self._children[(self._names or ()).index(name)]

    def _misfit(self, found: str, needed: str) -> ValueError:
        return ValueError(f"Field '{self._path}' has {found}, but the spec needs {needed}.")


def _describe(container: object) -> str:
    if isinstance(container, Mapping):
        return f"keys {sorted(container)}"
    if isinstance(container, tuple | list):
        return f"{len(container)} entries"
    return type(container).__name__


def _parse(spec: types.NestedSpec, path: str, add_field: _AddField) -> _Node | None:
    if tf.nest.is_nested(spec):
        return _Node(spec, path, add_field)
    add_field(path or "item", spec)
    return None


def _field(name: str, spec: types.TensorSpec, max_string_bytes: int) -> Field:
    numeric = spec.dtype.is_floating or spec.dtype.is_integer or spec.dtype.is_complex
    if not isinstance(spec, tf.TensorSpec) or not (numeric or spec.dtype in (tf.bool, tf.string)):
        raise ValueError(
            f"Field '{name}' must be a dense numeric, bool or string tensor, got {spec}."
        )
    if not spec.shape.is_fully_defined():
        raise ValueError(f"Field '{name}' needs a fully defined shape, got {spec.shape}.")
    if spec.dtype == tf.string:
        shape = (*spec.shape, strings.HEADER_BYTES + max_string_bytes)
        return Field(name, shape, np.dtype(np.uint8), max_string_bytes)
    return Field(name, tuple(spec.shape), np.dtype(spec.dtype.as_numpy_dtype))


def _flatten(node: _Node | None, value: Any) -> list[Any]:
    if node is None:
        return [value]
    leaves: list[Any] = []
    node.flatten(value, leaves)
    return leaves


class Fields:
    """A data spec as a flat list of fields, in `tf.nest` order."""

    def __init__(self, data_spec: types.NestedSpec, max_string_bytes: int) -> None:
        longest = checks.integer("max_string_bytes", max_string_bytes, 1, strings.MOST_BYTES)
        try:
            self.spec = tensor_spec.from_spec(data_spec)
        except (ValueError, TypeError) as error:
            raise TypeError(f"data_spec must be a nest of specs, got {data_spec!r}.") from error
        self.all: list[Field] = []
        self._root = _parse(
            self.spec, "", lambda name, spec: self.all.append(_field(name, spec, longest))
        )
        if not self.all:
            raise ValueError("data_spec has no fields.")
        self._indices = {field.name: index for index, field in enumerate(self.all)}
        self.leaf_specs: list[tf.TensorSpec] = tf.nest.flatten(self.spec)
        self.has_strings = any(field.is_string for field in self.all)

    def under(self, path: str) -> list[int]:
        """Returns the positions of the fields at or below a dotted path."""
        return [i for i, field in enumerate(self.all) if f"{field.name}.".startswith(f"{path}.")]

    def leaves_of(self, part: str, value: Any) -> list[Any]:
        """Flattens a value of one part of a `Trajectory`, such as "observation"."""
        assert self._root is not None
        return _flatten(self._root.child(part), value)

    def decode_strings(self, sample: _Sample) -> _Sample:
        """Gives the experience of a drawn `(experience, info)` its strings back."""
        if not self.has_strings:
            return sample
        pairs = zip(self.all, tf.nest.flatten(sample[0]), strict=True)
        leaves = [strings.decode(leaf) if field.is_string else leaf for field, leaf in pairs]
        return tf.nest.pack_sequence_as(self.spec, leaves), sample[1]

    def index(self, name: str) -> int:
        """Returns the position of the field called `name`."""
        return self._indices[name]

    def describe(self) -> dict[str, str]:
        """Returns each field's dtype and shape as text, for comparing with a save."""
        return {
            f"field {f.name}": f"string{list(f.value_shape)} of {f.max_string_bytes} bytes"
            if f.is_string
            else f"{f.dtype}{list(f.shape)}"
            for f in self.all
        }

    def _leaves(self, value: types.NestedTensorOrArray) -> list[Any]:
        return _flatten(self._root, value)

    def outer_rank(self, value: types.NestedTensorOrArray) -> int:
        """Returns how many more axes the first leaf of `value` has than its field."""
        leaf = self._leaves(value)[0]
        return (len(leaf.shape) if tf.is_tensor(leaf) else np.ndim(leaf)) - len(
            self.all[0].value_shape
        )

    def stacked_arrays(
        self, value: types.NestedTensorOrArray, inner: tuple[int, ...] = ()
    ) -> list[np.ndarray]:
        """Does what `arrays` does, for a first axis of any one length followed by `inner`."""
        shape = np.shape(self._leaves(value)[0])
        if not shape:
            raise ValueError(f"Field '{self.all[0].name}' needs a leading axis, but is a scalar.")
        return self.arrays(value, (shape[0], *inner))

    def arrays(self, value: types.NestedTensorOrArray, outer: tuple[int, ...]) -> list[np.ndarray]:
        """Returns the leaves of `value`, each checked to fit its field after the axes `outer`."""
        arrays = []
        for field, leaf in zip(self.all, self._leaves(value), strict=True):
            is_ready = isinstance(leaf, _NUMPY_VALUES) and not field.max_string_bytes
            array = np.asarray(leaf) if is_ready else field.array(leaf)
            if array.dtype != field.dtype or array.shape != outer + field.shape:
                field.check(array.shape, array.dtype, outer)
            arrays.append(array)
        return arrays

    def tensors(self, value: types.NestedTensorOrArray, outer: OuterShape) -> list[tf.Tensor]:
        """Does what `arrays` does, for values that may be symbolic."""
        tensors = []
        for field, leaf in zip(self.all, self._leaves(value), strict=True):
            tensor = field.tensor(leaf)
            field.check(tensor.shape, np.dtype(tensor.dtype.as_numpy_dtype), outer)
            tensors.append(tf.ensure_shape(tensor, outer + field.shape))
            if outer and outer[0] is None:
                outer = (tensor.shape[0], *outer[1:])
        return tensors
