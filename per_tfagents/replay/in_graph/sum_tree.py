"""Batched float64 trees over a fixed number of slots. All methods compile under XLA.

A node has 16 children and each level is one variable, so a million slots need five gathers. A
parent is always recomputed from its children, so rounding error never builds up.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from per_tfagents._compat import graphs

FANOUT = 16


def scatter(variable: tf.Variable, indices: tf.Tensor, values: tf.Tensor) -> None:
    """Sets `variable[indices] = values`. On a CPU, the last of repeated indices wins."""
    if indices.shape[0] == 1:  # XLA would fuse a lone write into later reads, and copy the array.
        indices, values = tf.concat([indices] * 2, 0), tf.concat([values] * 2, 0)
    variable.scatter_nd_update(indices[:, None], values)


class _Tree(tf.Module):
    """A tree whose every parent is `reduce` of its children."""

    def __init__(self, capacity: int, empty: float, reduce: Callable[..., tf.Tensor]) -> None:
        super().__init__(name="tree")
        self._empty = empty
        self._reduce = reduce
        self._levels: list[tf.Variable] = []  # A checkpoint key. The leaves come first.
        nodes = capacity
        while nodes > 1 or not self._levels:
            nodes = -(-nodes // FANOUT)
            self._levels.append(
                graphs.variable(np.full(nodes * FANOUT, empty), tf.float64, "level")
            )

    @staticmethod
    def _children(level: tf.Variable, parents: tf.Tensor) -> tf.Tensor:
        return tf.gather(tf.reshape(level, [-1, FANOUT]), parents)

    def root(self) -> tf.Tensor:
        """Returns the sum, or the minimum, of all leaves."""
        return self._reduce(self._levels[-1])

    def get(self, slots: tf.Tensor) -> tf.Tensor:
        """Returns the leaves `slots`."""
        return tf.gather(self._levels[0], slots)

    def update(self, slots: tf.Tensor, values: tf.Tensor) -> None:
        """Sets the leaves `slots` (int32 `[B]`) and recomputes their ancestors."""
        scatter(self._levels[0], slots, values)
        for below, level in zip(self._levels, self._levels[1:], strict=False):
            slots = tf.bitwise.right_shift(slots, 4)
            if below.shape[0] <= FANOUT * 4 * (slots.shape[0] or 0):
                self._recompute(below, level)  # Cheaper than a scatter on so small a level.
            else:
                scatter(level, slots, self._reduce(self._children(below, slots), 1))

    def rebuild(self, values: tf.Tensor) -> None:
        """Sets all `capacity` leaves."""
        self._assign(self._levels[0], values)
        for below, level in zip(self._levels, self._levels[1:], strict=False):
            self._recompute(below, level)

    def _recompute(self, below: tf.Variable, level: tf.Variable) -> None:
        self._assign(level, self._reduce(tf.reshape(below, [-1, FANOUT]), 1))

    def _assign(self, level: tf.Variable, values: tf.Tensor) -> None:
        spare = level.shape[0] - values.shape[0]
        level.assign(tf.concat([values, tf.fill([spare], tf.constant(self._empty, tf.float64))], 0))


class MinTree(_Tree):
    """Tracks the smallest leaf. An empty slot holds infinity."""

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity, np.inf, tf.reduce_min)


class SumTree(_Tree):
    """Draws slots in proportion to their leaves. An empty slot holds 0."""

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity, 0.0, tf.reduce_sum)

    def find(self, targets: tf.Tensor) -> tf.Tensor:
        """Returns, for each target in [0, root], the slot whose span of the total mass holds it.

        Each level takes the last child that has mass and starts at or before the target. So
        while the root is positive, rounding can never lead to a slot without mass.
        """
        order = tf.range(FANOUT)[None]
        nodes = tf.zeros_like(targets, tf.int32)
        for level in reversed(self._levels):
            # Where draws outnumber parents, each parent's children are summed only once.
            if level.shape[0] <= FANOUT * (targets.shape[0] or 1):
                starts, rows = _starts(tf.reshape(level, [-1, FANOUT])), nodes
                own_starts = tf.gather(starts, rows)
            else:
                starts, rows = _starts(self._children(level, nodes)), tf.range(tf.size(nodes))
                own_starts = starts
            child = tf.reduce_max(tf.where(own_starts <= targets[:, None], order, 0), 1)
            targets -= tf.gather(tf.reshape(starts, [-1]), rows * FANOUT + child)
            nodes = nodes * FANOUT + child
        return nodes


def _starts(masses: tf.Tensor) -> tf.Tensor:
    """Returns the mass before each of `[N, FANOUT]` children, or infinity if the child has none."""
    before = tf.matmul(masses, np.triu(np.ones((FANOUT, FANOUT)), 1))
    return tf.where(masses > 0, before, tf.constant(np.inf, tf.float64))
