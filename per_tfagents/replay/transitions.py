"""Reads plain arrays of transitions as the steps of episodes, a chunk at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from per_tfagents._util import checks
from per_tfagents.replay.items.fields import Field
from per_tfagents.replay.items.item_format import FIRST, LAST, MID, ItemFormat
from per_tfagents.replay.items.windows import Leaves

_CHUNK_BYTES = 1 << 22
_MOST_IN_A_CHUNK = 1 << 16
_FLAG = Field("flag", (), np.dtype(bool))

# Gives the arguments of `add_transitions` by name, for one part of a log after the other.
Groups = Callable[[], Iterable[Mapping[str, Any]]]


class _Column:
    """One of the caller's arrays. It is read in slices, so it may be a memory map or in HDF5."""

    def __init__(self, name: str, values: Any, field: Field) -> None:
        self.name = name
        self._field = field
        if not hasattr(values, "shape"):
            try:
                values = np.asarray(values, object if field.is_string else None)
            except ValueError:
                raise ValueError(f"The entries of {name} differ in shape.") from None
        self._values = values
        shape, needed = tuple(values.shape), field.value_shape
        if not shape or [n for n in shape[1:] if n != 1] != [n for n in needed if n != 1]:
            wanted = ", ".join(map(str, ("N", *needed)))
            raise ValueError(f"{name} has shape {shape}, but the spec needs [{wanted}].")
        self.length: int = shape[0]

    def read(self, start: int, stop: int) -> np.ndarray:
        """Returns those entries in the field's dtype, or raises if that would change one."""
        field, values = self._field, np.asarray(self._values[start:stop])
        values = values.reshape(len(values), *field.value_shape)
        if field.is_string:
            return field.array(values)
        if values.dtype.kind not in "biuf" + "c" * (field.dtype.kind == "c"):
            raise ValueError(f"{self.name} has dtype {values.dtype}, but must hold numbers.")
        with np.errstate(all="ignore"):
            cast = values.astype(field.dtype, copy=False)
        self.refuse(~np.isfinite(values), values, start, "not finite")
        changed = ~np.isfinite(cast) if field.dtype.kind in "fc" else cast != values
        wanted = "0 or 1" if field.dtype == bool else f"a value of the spec's {field.dtype}"
        self.refuse(changed, values, start, f"which is not {wanted}")
        return cast

    def refuse(self, wrong: np.ndarray, values: np.ndarray, start: int, reason: str) -> None:
        """Raises `ValueError` at the first wrong entry, if there is one."""
        if wrong.any():
            index = tuple(np.argwhere(wrong)[0])
            raise ValueError(f"{self.name}[{start + index[0]}] has {values[index]}, {reason}.")


class _Chunk(NamedTuple):
    """Consecutive transitions. The first three hold arrays by the index of their field."""

    observations: dict[int, np.ndarray]
    next_observations: dict[int, np.ndarray]
    others: dict[int, np.ndarray]
    terminated: np.ndarray
    ends: np.ndarray


class Transitions:
    """The arguments of `add_transitions`, whose shapes are checked at once.

    Attributes:
        count: The number of transitions.
    """

    def __init__(self, item_format: ItemFormat, arrays: Mapping[str, Any]) -> None:
        self._format = item_format
        self._discount = checks.fraction("discount", arrays.get("discount", 1.0))
        parts = {
            "observations": "observation",
            "next_observations": "observation",
            "actions": "action",
            "rewards": "reward",
        }
        self._columns = {
            name: self._split(name, arrays[name], part) for name, part in parts.items()
        }
        self._flags = [_Column(name, arrays[name], _FLAG) for name in ("terminated", "truncated")]
        columns = [*(c for each in self._columns.values() for c in each.values()), *self._flags]
        self.count = columns[0].length
        if any(column.length != self.count for column in columns):
            lengths = ", ".join(f"{column.name} has {column.length:,}" for column in columns)
            raise ValueError(f"The arrays must have the same length, but {lengths}.")
        step_bytes = item_format.packer.width * (item_format.history + 1)
        self._chunk_size = min(max(_CHUNK_BYTES // step_bytes, 1), _MOST_IN_A_CHUNK)

    def _split(self, name: str, value: Any, part: str) -> dict[int, _Column]:
        fields = self._format.fields
        return {
            index: _Column(
                name + fields.all[index].name.removeprefix(part), leaf, fields.all[index]
            )
            for index, leaf in zip(fields.under(part), fields.leaves_of(part, value), strict=True)
        }

    def _chunks(self) -> Iterator[_Chunk]:
        for start in range(0, self.count, self._chunk_size):
            yield self._read(start, min(start + self._chunk_size, self.count))

    def _read(self, start: int, stop: int) -> _Chunk:
        def read(name: str, more: int = 0) -> dict[int, np.ndarray]:
            until = min(stop + more, self.count)
            return {
                index: column.read(start, until) for index, column in self._columns[name].items()
            }

        observations, following = read("observations", 1), read("next_observations")
        actions, rewards = read("actions"), read("rewards")
        self._check_actions(actions, start)
        terminated, truncated = (column.read(start, stop) for column in self._flags)
        ends = terminated | truncated
        ends[-1] |= stop == self.count
        for index, values in observations.items():  # An episode also ends where the log jumps.
            after, result = values[1:], following[index][: len(values) - 1]
            differs = after != result
            ends[: len(after)] |= differs.any(tuple(range(1, differs.ndim)))
        observations = {index: values[: stop - start] for index, values in observations.items()}
        return _Chunk(observations, following, actions | rewards, terminated, ends)

    def _check_actions(self, actions: dict[int, np.ndarray], start: int) -> None:
        for index, values in actions.items():
            spec = self._format.fields.leaf_specs[index]
            if spec.dtype.is_integer and hasattr(spec, "maximum"):
                outside = (values < spec.minimum) | (values > spec.maximum)
                reason = f"outside the spec's range of {spec.minimum} to {spec.maximum}"
                self._columns["actions"][index].refuse(outside, values, start, reason)

    def check(self, axes: list[int]) -> list[int]:
        """Reads all the arrays, and raises at a wrong value. Returns the frame `axes` that fit."""
        stacks = self._format.stacks
        for chunk in self._chunks():
            before, after = (
                stacks.as_bytes(self._fill(part, len(chunk.ends)), len(chunk.ends))
                for part in (chunk.observations, chunk.next_observations)
            )
            axes = stacks.choices_that_fit(axes, before, after)
        return axes

    def _fill(self, given: dict[int, np.ndarray], count: int) -> list[np.ndarray]:
        """Returns all fields of `count` steps, with zeros for those that are not given."""
        return [
            given[index] if index in given else np.zeros((count, *field.shape), field.dtype)
            for index, field in enumerate(self._format.fields.all)
        ]

    def steps(self) -> Iterator[tuple[Leaves, int]]:
        """Yields consecutive steps, boundary steps included, and the number of their actions."""
        item_format, starts_episode = self._format, True
        next_step_type = item_format.fields.index("next_step_type")
        for chunk in self._chunks():
            count, ends = len(chunk.ends), chunk.ends
            acting = self._fill(chunk.observations | chunk.others, count)
            acting[item_format.step_type][:] = np.where([starts_episode, *ends[:-1]], FIRST, MID)
            acting[next_step_type][:] = np.where(ends, LAST, MID)
            acting[item_format.discount].T[...] = self._discount * ~chunk.terminated
            last = {index: values[ends] for index, values in chunk.next_observations.items()}
            boundary = self._fill(last, int(ends.sum()))
            boundary[item_format.step_type][:] = LAST
            boundary[next_step_type][:] = FIRST
            boundary[item_format.discount][:] = 1
            places, starts_episode = np.flatnonzero(ends) + 1, bool(ends[-1])
            pairs = zip(acting, boundary, strict=True)
            yield [np.insert(steps, places, extra, 0) for steps, extra in pairs], count
