"""Does for `add_batch` what `items.windows.Windower` does, in a graph and for all environments."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from per_tfagents._compat import graphs
from per_tfagents.replay.in_graph.storage import Storage, serials
from per_tfagents.replay.items.item_format import FIRST, LAST, ItemFormat


class Windows(NamedTuple):
    """A fixed number of candidate windows, of which those under `write_mask` are real."""

    rows: tf.Tensor  # `[N, R]` row serials, padded by repeating the last.
    starts: tf.Tensor  # `[N]` places in their episodes.
    write_mask: tf.Tensor  # `[N]`


class NewRows(NamedTuple):
    """A fixed number of candidate rows, of which those under `write_mask` are real."""

    data: tf.Tensor  # `[N, width]`
    serials: tf.Tensor  # `[N]`
    write_mask: tf.Tensor  # `[N]`


class BatchedWindower(tf.Module):
    """Keeps the open episode of each of `num_envs` environments. It compiles under XLA."""

    def __init__(self, item_format: ItemFormat, num_envs: int) -> None:
        super().__init__(name="windower")
        self.num_envs = num_envs
        self._format = item_format
        # These three names are checkpoint keys. `_recent` holds the serials of the newest rows.
        self._recent = graphs.variable(np.zeros([num_envs, item_format.rows]), tf.int64, "recent")
        self._steps = graphs.variable(np.zeros(num_envs), tf.int64, "steps")
        self._terminal = graphs.variable(np.zeros(num_envs, bool), tf.bool, "terminal")

    def _ending_now(self, lengths: np.ndarray, due: tf.Tensor, acts_last: Any = 0) -> Windows:
        """Returns, for each environment and length, the window that ends at the newest step."""
        rows = self._format.rows
        picks = np.minimum(np.arange(rows) + (self._format.length - lengths)[:, None], rows - 1)
        starts = self._steps[:, None] - lengths
        due &= self._format.starts_an_item(starts, acts_last + lengths - 1)
        windows = tf.gather(self._recent.read_value(), picks, axis=1)
        return Windows(
            tf.reshape(windows, [-1, rows]), tf.reshape(starts, [-1]), tf.reshape(due, [-1])
        )

    def end_episodes(self, ending: tf.Tensor) -> tuple[Windows, tf.Tensor]:
        """Ends the episodes where `ending`. Returns their windows, and the actions dropped."""
        lengths = np.arange(self._format.length - 1, 0, -1)
        due = ending[:, None] & (self._terminal[:, None] | (lengths > 1))
        windows = self._ending_now(lengths, due, tf.cast(self._terminal[:, None], tf.int64))
        dropped = ending & (self._steps > 0) & ~self._terminal & (self._format.length > 1)
        self._steps.assign(tf.where(ending, tf.zeros_like(self._steps), self._steps))
        return windows, tf.reduce_sum(tf.cast(dropped, tf.int64))

    def _frame_rows(self, leaves: list[tf.Tensor]) -> tf.Tensor:
        """Packs each step once for each frame of its stack, as `[num_envs, frames, width]`."""
        axes, ages = self._format.stacks.writable[0], range(self._format.history, -1, -1)
        return tf.stack([self._format.packer.pack_tensors(leaves, age, axes) for age in ages], 1)

    def broken_stacks(self, leaves: list[tf.Tensor], storage: Storage) -> tf.Tensor:
        """Returns whose step goes on with an episode, but not with the frames stored for it."""
        item_format = self._format
        if not item_format.history:
            return tf.zeros(self.num_envs, tf.bool)
        stored, held = storage.read_rows(self._recent[:, -item_format.history :])
        differs = tf.not_equal(self._frame_rows(leaves)[:, :-1], stored)
        frames = [differs[..., item_format.packer.columns(i)] for i in item_format.stacks.usual]
        goes_on = (self._steps > 0) & tf.not_equal(leaves[item_format.step_type], FIRST)
        return goes_on & tf.reduce_any(tf.concat(frames, 2) & held[..., None], [1, 2])

    def push(self, leaves: list[tf.Tensor], storage: Storage) -> tuple[NewRows, Windows, tf.Tensor]:
        """Takes a step of each environment.

        A broken frame stack starts a new episode, so the items stay exact even under XLA, which
        cannot raise an error for it.

        Returns:
            The rows to store, the finished windows, and the number of actions dropped.
        """
        item_format, frames = self._format, self._format.history + 1
        step_type = leaves[item_format.step_type]
        restarting = tf.equal(step_type, FIRST) | self.broken_stacks(leaves, storage)
        cut_short, dropped = self.end_episodes(restarting)
        boundary = tf.equal(step_type, LAST)
        opening = tf.equal(self._steps, 0) & ~boundary
        active = opening | (self._steps > 0)

        # An episode's first step brings a row for every frame of its stack.
        data = tf.reshape(self._frame_rows(leaves), [-1, item_format.packer.width])
        write_mask = tf.reshape(tf.stack([opening] * (frames - 1) + [active], 1), [-1])
        rows = NewRows(data, serials(storage.row_head.read_value(), write_mask), write_mask)
        new = tf.reshape(rows.serials, [self.num_envs, frames])
        self._recent.assign(
            tf.where(
                opening[:, None],
                tf.concat([self._recent[:, frames:], new], 1),
                tf.concat([self._recent[:, 1:], new[:, -1:]], 1),
            )
        )
        self._steps.assign_add(tf.cast(active, tf.int64))
        discount = tf.reshape(leaves[item_format.discount], [self.num_envs, -1])
        self._terminal.assign(tf.reduce_all(tf.equal(discount, 0), 1))

        lengths = np.arange(item_format.length, 0, -1)
        due = tf.where(boundary[:, None], lengths > 1, lengths == item_format.length)
        finished = self._ending_now(lengths, due)
        self._steps.assign(tf.where(boundary, tf.zeros_like(self._steps), self._steps))
        windows = Windows(*(tf.concat(pair, 0) for pair in zip(cut_short, finished, strict=True)))
        return rows, windows, dropped

    def forget(self, before: tf.Tensor | int = 2**62) -> None:
        """Drops the open episodes, or those whose newest row has a serial below `before`."""
        self._steps.assign(self._steps * tf.cast(self._recent[:, -1] >= before, tf.int64))

    def any_open(self) -> bool:
        """Returns, eagerly, whether any episode is open."""
        return bool(graphs.read(self._steps).any())
