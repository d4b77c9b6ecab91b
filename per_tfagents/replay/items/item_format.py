"""What an item is: a window of steps, how it is stored, and how it is read back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf
from tf_agents.trajectories import Trajectory
from tf_agents.typing import types

from per_tfagents._util import checks, limits
from per_tfagents.replay.items import strings
from per_tfagents.replay.items.fields import Fields
from per_tfagents.replay.items.frames import FrameStacks
from per_tfagents.replay.items.packing import Packer

FIRST, MID, LAST = 0, 1, 2  # `StepType`, as plain ints.
# This entry of a step's `policy_info` is kept only for the first step of each item.
ITEM_STATE = "item_state"

_Row = TypeVar("_Row")


class ItemFormat:
    """The shape of a buffer's items. The arguments are the buffers' own.

    An item is stored as `rows` rows: `history` earlier frames, then `length` steps. A window that
    an episode's end cuts short repeats its last row, and is given `padding_values` when it is read.

    Attributes:
        episodic: Whether steps are `Trajectory`s, which mark the ends of episodes.
        step_type: The index of that field, if `episodic`.
        discount: The index of that field, if `episodic`.
        state_bytes: The size of `ITEM_STATE` in a packed row. A store keeps it apart.
        step_bytes: The size of the rest.
    """

    def __init__(
        self,
        data_spec: types.NestedSpec,
        sequence_length: int | None,
        gamma: float | None,
        stride: int = 1,
        frame_stack: int = 1,
        frame_axis: int | None = None,
        max_string_bytes: int = strings.DEFAULT_MAX_BYTES,
        burn_in: int = 0,
    ) -> None:
        self.fields = Fields(data_spec, max_string_bytes)
        self.episodic = isinstance(self.fields.spec, Trajectory)
        if sequence_length is None:
            sequence_length = 2 if self.episodic else 1
        self.length = checks.integer("sequence_length", sequence_length, 1, limits.SEQUENCE_LENGTH)
        self.gamma = None if gamma is None else checks.number("gamma", gamma, 0, 1, above=True)
        self.stride = checks.integer("stride", stride)
        self.history = checks.integer("frame_stack", frame_stack, 1, limits.FRAME_STACK) - 1
        checks.one_of("frame_axis", frame_axis, (None, 0, -1))
        if self.stride > self.length:
            raise ValueError(
                f"stride={stride} with sequence_length={self.length} would leave steps in no item."
            )
        self.burn_in = checks.integer("burn_in", burn_in, 0)
        if burn_in and self.stride > self.length - 1 - burn_in:
            raise ValueError(
                f"With burn_in={burn_in} and stride={stride}, some steps would carry no loss. The "
                f"buffer needs a sequence_length of at least {burn_in + stride + 1}."
            )
        if not self.episodic and (self.history or self.stride > 1 or burn_in):
            raise ValueError("frame_stack, stride and burn_in need a Trajectory as the data_spec.")
        self.rows = self.history + self.length
        self.stacks = FrameStacks(self.fields, self.history + 1, frame_axis)
        self.packer = Packer(self.fields, self.stacks)
        parts = [*map(self.packer.columns, self.fields.under(f"policy_info.{ITEM_STATE}"))]
        self._state_at = parts[0].start if parts else 0
        self.state_bytes = sum(part.stop - part.start for part in parts)
        self.step_bytes = self.packer.width - self.state_bytes
        if self.episodic:
            self.step_type = self.fields.index("step_type")
            self.discount = self.fields.index("discount")

    def require_gamma(self) -> None:
        """Raises `ValueError` if windows need padding and there is no gamma to pad them for."""
        if self.episodic and self.length > 2 and self.gamma is None:
            raise ValueError(
                f"sequence_length={self.length} needs gamma, the agent's discount factor, to pad "
                "the windows that an episode's end cuts short."
            )

    def require_episodes(self, method: str) -> None:
        """Raises unless `method`, which writes episodes, can be used."""
        if not self.episodic:
            raise TypeError(f"{method} needs a Trajectory as the data_spec. Use add_items.")
        self.require_gamma()

    def describe(self) -> dict[str, Any]:
        """Returns the settings that stored items depend on."""
        return {
            "sequence_length": self.length,
            "stride": self.stride,
            "frame_stack": self.history + 1,
            **({"burn_in": self.burn_in} if self.burn_in else {}),
            **self.fields.describe(),
        }

    @property
    def state(self) -> slice:
        """The bytes of a packed row that hold `ITEM_STATE`."""
        return slice(self._state_at, self._state_at + self.state_bytes)

    def starts_an_item(self, start: Any, actions: Any) -> Any:
        """Returns whether the window from an episode's step `start`, with these actions, is one.

        An episode's first item needs no burn-in. A later one must have an action beyond it.
        """
        is_due = (start >= 0) & (start % self.stride == 0)
        return is_due & ((start == 0) | (actions > self.burn_in)) if self.burn_in else is_due

    def without_state(self, rows: Any) -> Any:
        """Returns packed rows, an array or a tensor, as a store keeps them."""
        if not self.state_bytes:
            return rows
        join = tf.concat if tf.is_tensor(rows) else np.concatenate
        return join([rows[..., : self.state.start], rows[..., self.state.stop :]], -1)

    def with_state(self, rows: tf.Tensor, states: tf.Tensor) -> tf.Tensor:
        """Puts each item's `[B, state_bytes]` back into all its `[B, rows, ...]`."""
        states, at = tf.tile(states[:, None], [1, self.rows, 1]), self.state.start
        return tf.concat([rows[..., :at], states, rows[..., at:]], -1)

    def padded(self, rows: list[_Row]) -> list[_Row]:
        """Fills a short window's rows up, by repeating the last."""
        return rows + rows[-1:] * (self.rows - len(rows))

    def padding_values(self) -> dict[int, float]:
        """Returns the values, by field index, that a short window has from its last observation on.

        A stock agent multiplies each discount by gamma. So with reward 0 and discount 1 / gamma,
        its n-step target is exactly that of the shorter window.
        """
        values = {
            "step_type": LAST,
            "next_step_type": FIRST,
            "reward": 0,
            "discount": 1 / (self.gamma or 1.0),
        }
        names = (field.name.partition(".")[0] for field in self.fields.all)
        return {index: values[name] for index, name in enumerate(names) if name in values}

    def unpack(self, rows: tf.Tensor, stored: tf.Tensor) -> tuple[types.NestedTensor, tf.Tensor]:
        """Makes the experience and its mask from stored rows. Its strings are still encoded.

        Args:
            rows: `[B, rows, width or more]` uint8.
            stored: `[B, length]`, false where a row only repeats the one before.
        """
        leaves, axes = self.packer.unpack_tensors(rows)
        last = tf.reduce_sum(tf.cast(stored, tf.int32), 1) - 1
        steps = [
            self.stacks.rebuild(index, leaf, last, axes)
            if index in self.stacks.usual
            else leaf[:, self.history :]
            for index, leaf in enumerate(leaves)
        ]
        mask = stored
        if self.episodic and self.length > 1:
            mask, acted = self._real_steps(steps, stored)
            steps = self.fill_padding(steps, acted)
        if self.burn_in:
            steps[self.step_type], mask = self._with_burn_in(steps[self.step_type], mask)
        return tf.nest.pack_sequence_as(self.fields.spec, steps), mask

    def _with_burn_in(self, step_types: tf.Tensor, mask: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Makes the burn-in into boundary steps, on which no agent takes a loss, and masks it.

        An item has none if it starts its episode, or if nothing would be left.
        """
        has_one = tf.not_equal(step_types[:, :1], FIRST) & mask[:, self.burn_in + 1, None]
        places = np.arange(self.length)
        step_types = tf.where(has_one & (places < self.burn_in), LAST, step_types)
        return step_types, mask & ~(has_one & (places <= self.burn_in))

    def _real_steps(
        self, steps: Sequence[tf.Tensor], stored: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the masks of the steps that are real, and of those that keep their values."""
        # A terminal step whose boundary step never came still makes a whole transition. Nothing is
        # bootstrapped from its next observation, so the copy that follows serves as the boundary.
        discount = steps[self.discount]
        no_future = tf.reduce_all(tf.equal(discount, 0), list(range(2, discount.shape.rank)))
        terminal = stored & no_future & tf.not_equal(steps[self.step_type], LAST)
        real = stored | tf.pad(terminal[:, :-1], [[0, 0], [1, 0]])
        return real, stored & tf.concat([real[:, 1:], stored[:, -1:]], 1)

    def fill_padding(self, steps: Sequence[tf.Tensor], keep: tf.Tensor) -> list[tf.Tensor]:
        """Writes `padding_values` into `[B, length, ...]` fields, wherever `keep` is false."""
        filled = list(steps)
        for index, value in self.padding_values().items():
            kept = keep[(..., *(None,) * (steps[index].shape.rank - 2))]
            filled[index] = tf.where(kept, steps[index], tf.constant(value, steps[index].dtype))
        return filled

    @property
    def may_have_padding(self) -> bool:
        """Whether an item can have steps that are not real."""
        return self.episodic and self.length > 2

    def real_lengths(self, rows: tf.Tensor) -> tf.Tensor:
        """Returns how many steps of each `[N, length, width]` item come before padding of ours."""
        leaves, _ = self.packer.unpack_tensors(rows)
        is_padding = tf.equal(leaves[self.step_type], LAST)
        for index in self.fields.under("reward") + self.fields.under("discount"):
            values = leaves[index]
            fits = values >= 1 if index >= self.discount else tf.equal(values, 0)
            is_padding &= tf.reduce_all(fits, list(range(2, values.shape.rank)))
        # The first of those steps is real: it has the episode's last observation.
        run = tf.reduce_sum(tf.math.cumprod(tf.cast(is_padding, tf.int64), 1, reverse=True), 1)
        return self.length - tf.maximum(run - 1, 0)

    def without_lone_time_axis(self, experience: types.NestedTensor) -> types.NestedTensor:
        """Drops the time axis of a batch of items if they have one step."""
        if self.length > 1:
            return experience
        return tf.nest.map_structure(lambda leaf: tf.squeeze(leaf, 1), experience)
