"""Windowing for `add_batch`: what `windowing.Windower` does, in a graph and for all lanes."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from per_tfagents._compat import graphs
from per_tfagents.replay.in_graph.storage import serials
from per_tfagents.replay.items.item_format import FIRST, LAST, ItemFormat


class Windows(NamedTuple):
    rows: tf.Tensor  # `[N, R]` row serials, padded by repeating the last.
    wanted: tf.Tensor  # `[N]`


class Lanes(tf.Module):
    """The open episode of each environment of a batch."""

    def __init__(self, item_format: ItemFormat, count: int) -> None:
        super().__init__(name="lanes")
        self.count = count
        self._format = item_format
        self._recent = graphs.variable(np.zeros([count, item_format.rows]), tf.int64, "recent")
        self._steps = graphs.variable(np.zeros(count), tf.int64, "steps")
        self._terminal = graphs.variable(np.zeros(count, bool), tf.bool, "terminal")

    def _ending_now(self, lengths: np.ndarray, wanted: tf.Tensor) -> Windows:
        """For each lane and length, the window of that many steps that ends at the newest."""
        rows = self._format.rows
        picks = np.minimum(np.arange(rows) + (self._format.length - lengths)[:, None], rows - 1)
        starts = self._steps[:, None] - lengths
        wanted &= (starts >= 0) & tf.equal(starts % self._format.stride, 0)
        windows = tf.gather(self._recent.read_value(), picks, axis=1)
        return Windows(tf.reshape(windows, [-1, rows]), tf.reshape(wanted, [-1]))

    def interrupt(self, lanes: tf.Tensor) -> tuple[Windows, tf.Tensor]:
        """Ends the episodes of `lanes` (bool). Returns their windows and the actions dropped."""
        lengths = np.arange(self._format.length - 1, 0, -1)
        windows = self._ending_now(
            lengths, lanes[:, None] & (self._terminal[:, None] | (lengths > 1))
        )
        dropped = lanes & (self._steps > 0) & ~self._terminal & (self._format.length > 1)
        self._steps.assign(tf.where(lanes, tf.zeros_like(self._steps), self._steps))
        return windows, tf.reduce_sum(tf.cast(dropped, tf.int64))

    def push(
        self, leaves: list[tf.Tensor], row_head: tf.Tensor
    ) -> tuple[tuple[tf.Tensor, tf.Tensor, tf.Tensor], Windows, tf.Tensor]:
        """Takes a step of each lane.

        Returns:
          The arguments of `Storage.write_rows`, the finished windows and the actions dropped.
        """
        item_format, stack = self._format, self._format.history + 1
        step_type = leaves[item_format.step_type]
        interrupted, dropped = self.interrupt(tf.equal(step_type, FIRST))
        boundary = tf.equal(step_type, LAST)
        opening = tf.equal(self._steps, 0) & ~boundary
        active = opening | (self._steps > 0)

        # An episode's first step brings a row for every frame of its stack.
        frames = [item_format.packer.pack_tensors(leaves, age) for age in reversed(range(stack))]
        rows = tf.reshape(tf.stack(frames, 1), [self.count * stack, item_format.packer.width])
        wanted = tf.reshape(tf.stack([opening] * (stack - 1) + [active], 1), [-1])
        numbers = serials(row_head, wanted)
        new = tf.reshape(numbers, [self.count, stack])
        self._recent.assign(
            tf.where(
                opening[:, None],
                tf.concat([self._recent[:, stack:], new], 1),
                tf.concat([self._recent[:, 1:], new[:, -1:]], 1),
            )
        )
        self._steps.assign_add(tf.cast(active, tf.int64))
        discount = tf.reshape(leaves[item_format.discount], [self.count, -1])
        self._terminal.assign(tf.reduce_all(tf.equal(discount, 0), 1))

        lengths = np.arange(item_format.length, 0, -1)
        due = tf.where(boundary[:, None], lengths > 1, lengths == item_format.length)
        finished = self._ending_now(lengths, due)
        self._steps.assign(tf.where(boundary, tf.zeros_like(self._steps), self._steps))
        windows = Windows(*(tf.concat(pair, 0) for pair in zip(interrupted, finished, strict=True)))
        return (rows, numbers, wanted), windows, dropped

    def forget(self) -> None:
        self._steps.assign(tf.zeros_like(self._steps))

    def any_open(self) -> bool:
        return bool(graphs.read(self._steps).any())
