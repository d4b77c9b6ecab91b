"""Stacked observations, split into frames for storage and put together again.

TF-Agents stacks frames along the last axis, and Gymnasium along a new first one. Some shapes, such
as (4, 4), fit both. So there is a numbered choice of axes, which writers find from the data unless
the user names it, and which is stored with each step.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from per_tfagents.replay.items.fields import Field, Fields

_Values = TypeVar("_Values", np.ndarray, tf.Tensor)

# The choices of axes. These numbers are stored.
USUAL_AXES, FIRST_AXIS, LAST_AXIS = 0, 1, 2


@dataclasses.dataclass(frozen=True)
class Stack:
    """A field that holds `count` frames side by side along `axis`, the oldest first."""

    field: Field
    count: int
    axis: int

    @functools.cached_property
    def frame_shape(self) -> tuple[int, ...]:
        """The shape of one frame."""
        shape = list(self.field.shape)
        shape[self.axis] //= self.count
        return tuple(shape)

    def frame(self, stacks: _Values, age: int) -> _Values:
        """Returns the frame that is `age` steps older than the newest, under any leading axes."""
        width = self.frame_shape[self.axis]
        start = (self.count - 1 - age) * width
        after: list[slice] = [slice(None)] * (len(self.field.shape) - self.axis - 1)
        index: tuple[Any, ...] = (..., slice(start, start + width), *after)
        return stacks[index]

    def rebuild(self, frames: tf.Tensor, last: tf.Tensor) -> tf.Tensor:
        """Stacks `[B, T + count - 1, ...]` frames; steps after `last` `[B]` repeat its stack."""
        frames = tf.reshape(frames, [tf.shape(frames)[0], frames.shape[1], *self.frame_shape])
        steps = frames.shape[1] - self.count + 1
        at = tf.minimum(tf.range(steps)[None], last[:, None])
        parts = [tf.gather(frames, at + offset, batch_dims=1) for offset in range(self.count)]
        return tf.concat(parts, self.axis + 2)

    @functools.cached_property
    def _shift(self) -> tuple[int, np.ndarray]:
        """The bytes between a value and its place a step later, and the newest frame's bytes."""
        distance = math.prod(self.frame_shape[self.axis :]) * self.field.dtype.itemsize
        newest = np.zeros(self.field.shape, bool)
        self.frame(newest, 0)[...] = True
        newest = np.repeat(newest.ravel(), self.field.dtype.itemsize)
        return distance, newest[: newest.size - distance]

    def follows(self, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """Returns, for each of N pairs of stacks, whether the second is the first moved on a step.

        Both are `[N, bytes]`. Comparing whole shifted rows is much faster than comparing slices.
        """
        distance, newest = self._shift
        same = before[:, distance:] == after[:, : newest.size]
        same |= newest
        return same.all(1)


def _fitting_axes(shape: tuple[int, ...], count: int) -> dict[int, int]:
    """Returns the axis of `shape` for each choice that fits it."""
    axes = {}
    if shape and shape[0] == count:
        axes[FIRST_AXIS] = axes[USUAL_AXES] = 0
    if shape and shape[-1] % count == 0:
        axes[LAST_AXIS] = len(shape) - 1
        if shape[-1] == count or not axes.keys() - {LAST_AXIS}:
            axes[USUAL_AXES] = len(shape) - 1
    return axes


class FrameStacks:
    """The stacked fields of a spec: the observation, or in a nested one each leaf of rank 3 up.

    Attributes:
        by_choice: For each distinct choice of axes, the stacks by field index.
        writable: The choices that a writer may use, the likeliest first.
    """

    def __init__(self, fields: Fields, count: int, axis: int | None) -> None:
        fitting = {
            index: axes
            for index, field in enumerate(fields.all)
            if count > 1 and _may_be_stack(field) and (axes := _fitting_axes(field.shape, count))
        }
        if count > 1 and not fitting:
            shapes = {f.name: f.shape for f in fields.all if f.name.startswith("observation")}
            raise ValueError(
                f"frame_stack={count} needs an observation that is already stacked, with a first "
                f"axis of {count} or a last axis that {count} divides, but the spec has {shapes}. "
                "Wrap the environment in gymnasium.wrappers.FrameStackObservation."
            )

        def stacks(choice: int) -> dict[int, Stack]:
            return {
                index: Stack(fields.all[index], count, axes.get(choice, axes[USUAL_AXES]))
                for index, axes in fitting.items()
            }

        self.by_choice = {USUAL_AXES: stacks(USUAL_AXES)}
        for choice in (FIRST_AXIS, LAST_AXIS):
            if stacks(choice) != self.usual:
                self.by_choice[choice] = stacks(choice)
        self.writable = list(self.by_choice)
        if axis is not None:
            named = FIRST_AXIS if axis == 0 else LAST_AXIS
            if unfit := [fields.all[i] for i, axes in fitting.items() if named not in axes]:
                raise ValueError(
                    f"frame_axis={axis} does not fit field '{unfit[0].name}', of shape "
                    f"{unfit[0].shape}, with frame_stack={count}."
                )
            self.writable = [named if named in self.by_choice else USUAL_AXES]

    @property
    def usual(self) -> dict[int, Stack]:
        """The stacks by field index, along the axes that their shapes suggest."""
        return self.by_choice[USUAL_AXES]

    def as_bytes(self, leaves: Sequence[np.ndarray], count: int) -> dict[int, np.ndarray]:
        """Copies the stacked fields of `count` steps, as `[count, bytes]` by field index."""
        return {
            index: np.frombuffer(leaves[index].tobytes(), np.uint8).reshape(count, -1)
            for index in self.usual
        }

    def choices_that_fit(
        self,
        choices: Sequence[int],
        before: dict[int, np.ndarray],
        after: dict[int, np.ndarray],
        mask: np.ndarray | slice = np.s_[:],
    ) -> list[int]:
        """Returns the choices under which the steps `after` follow `before`, wherever `mask` is.

        Raises:
            ValueError: If there is no such choice.
        """
        misfits = {
            choice: stack
            for choice in choices
            for index, stack in self.by_choice[choice].items()
            if not stack.follows(before[index], after[index])[mask].all()
        }
        if len(misfits) == len(choices):
            raise ValueError(not_a_stack_message(misfits[choices[0]]))
        return [choice for choice in choices if choice not in misfits]

    def rebuild(
        self, index: int, frames: tf.Tensor, last: tf.Tensor, choices: tf.Tensor
    ) -> tf.Tensor:
        """Stacks the frames of field `index`, each of the B items along its own choice of axes."""
        result = self.usual[index].rebuild(frames, last)
        for choice, stacks in self.by_choice.items():
            if stacks[index] != self.usual[index]:
                chosen = tf.reshape(tf.equal(choices, choice), [-1] + [1] * (result.shape.rank - 1))
                mix = functools.partial(_mix, chosen, stacks[index], frames, last, result)
                result = tf.cond(tf.reduce_any(chosen), mix, functools.partial(tf.identity, result))
        return result


def _mix(
    chosen: tf.Tensor, stack: Stack, frames: tf.Tensor, last: tf.Tensor, others: tf.Tensor
) -> tf.Tensor:
    return tf.where(chosen, stack.rebuild(frames, last), others)


def _may_be_stack(field: Field) -> bool:
    is_image = field.name.startswith("observation.") and len(field.shape) >= 3
    return (field.name == "observation" or is_image) and not field.is_string


def not_a_stack_message(stack: Stack) -> str:
    """Returns the error message for a step whose older frames are not those of the step before."""
    return (
        f"Field '{stack.field.name}' is not a stack of {stack.count} frames along axis "
        f"{stack.axis}, oldest first: a step's older frames differ from the step before."
    )
