"""What an item is: a window of steps, how it is stored, and how it is read back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tf_agents.trajectories import Trajectory

from per_tfagents._util import checks
from per_tfagents.replay.items import frames
from per_tfagents.replay.items.fields import Fields
from per_tfagents.replay.items.packing import Packer

FIRST, MID, LAST = 0, 1, 2  # `StepType`, as plain ints.


class ItemFormat:
    """The shape of a buffer's items.

    An item is stored as `rows` rows: `history` earlier frames, then `length` steps.
    """

    def __init__(
        self,
        data_spec: Any,
        sequence_length: int | None,
        gamma: float | None,
        stride: int = 1,
        frame_stack: int = 1,
    ) -> None:
        self.fields = Fields(data_spec)
        self.episodic = isinstance(self.fields.spec, Trajectory)
        if sequence_length is None:
            sequence_length = 2 if self.episodic else 1
        self.length = checks.integer("sequence_length", sequence_length)
        self.gamma = None if gamma is None else checks.number("gamma", gamma, 0, 1, above=True)
        self.stride = checks.integer("stride", stride)
        self.history = checks.integer("frame_stack", frame_stack) - 1
        if self.stride > self.length:
            raise ValueError(
                f"stride={stride} with sequence_length={self.length} would leave steps in no item."
            )
        if not self.episodic and (self.history or self.stride > 1):
            raise ValueError("frame_stack and stride need a Trajectory as the data_spec.")
        self.rows = self.history + self.length
        self.stacks = frames.find_stacks(self.fields, self.history + 1) if self.history else {}
        self.packer = Packer(self.fields, self.stacks)
        if self.episodic:
            self.step_type = self.fields.index("step_type")
            self.next_step_type = self.fields.index("next_step_type")
            self.discount = self.fields.index("discount")

    def require_gamma(self) -> None:
        if self.episodic and self.length > 2 and self.gamma is None:
            raise ValueError(
                f"sequence_length={self.length} needs gamma, the agent's discount factor, to pad "
                "the windows that an episode's end cuts short."
            )

    def require_episodes(self, method: str) -> None:
        if not self.episodic:
            raise TypeError(f"{method} needs a Trajectory as the data_spec. Use add_items.")
        self.require_gamma()

    def describe(self) -> dict[str, Any]:
        """The settings that stored items depend on."""
        return {
            "sequence_length": self.length,
            "stride": self.stride,
            "frame_stack": self.history + 1,
            **self.fields.describe(),
        }

    def assemble(self, leaves: Sequence[tf.Tensor], stored: tf.Tensor) -> tuple[Any, tf.Tensor]:
        """Makes the experience and its mask from stored rows.

        Args:
          leaves: For each field, `[B, rows, ...]`. Padding repeats the last stored row.
          stored: `[B, length]`, false on padding.
        """
        last = tf.reduce_sum(tf.cast(stored, tf.int32), 1) - 1
        steps = [
            self.stacks[i].rebuild(leaf, last) if i in self.stacks else leaf[:, self.history :]
            for i, leaf in enumerate(leaves)
        ]
        experience = tf.nest.pack_sequence_as(self.fields.spec, steps)
        if not self.episodic or self.length == 1:
            return experience, stored
        return _pad(experience, stored, self.gamma or 1.0)


def _pad(steps: Trajectory, stored: tf.Tensor, gamma: float) -> tuple[Trajectory, tf.Tensor]:
    """From a short window's final observation on, sets reward 0 and discount 1 / gamma.

    A stock agent multiplies each discount by gamma, so the padding leaves its n-step target
    exactly that of the shorter window.
    """
    # A terminal step whose boundary step never came still makes a whole transition: nothing is
    # bootstrapped from its next observation, so the copy that follows it serves as the boundary.
    no_future = tf.reduce_all(
        tf.equal(steps.discount, 0), list(range(2, steps.discount.shape.rank))
    )
    terminal = stored & no_future & tf.not_equal(steps.step_type, LAST)
    mask = stored | tf.pad(terminal[:, :-1], [[0, 0], [1, 0]])
    acted = stored & tf.concat([mask[:, 1:], stored[:, -1:]], 1)

    def fill(values: tf.Tensor, constant: float) -> tf.Tensor:
        keep = acted[(..., *(None,) * (values.shape.rank - 2))]
        return tf.where(keep, values, tf.constant(constant, values.dtype))

    padded = steps._replace(
        step_type=fill(steps.step_type, LAST),
        next_step_type=fill(steps.next_step_type, FIRST),
        reward=tf.nest.map_structure(lambda reward: fill(reward, 0), steps.reward),
        discount=fill(steps.discount, 1 / gamma),
    )
    return padded, mask
