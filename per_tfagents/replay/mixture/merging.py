"""Joins the draws of a mixture's buffers into one batch."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from per_tfagents._compat import graphs
from per_tfagents.prioritization import weights
from per_tfagents.prioritization.state import PriorityState
from per_tfagents.replay.buffer import PrioritizedReplayBuffer
from per_tfagents.replay.mixture.keys import KeyTag
from per_tfagents.replay.mixture.shares import Shares
from per_tfagents.replay.sample_info import Sample, SampleInfo


class MixtureState(tf.Module):
    """What a checkpoint of a mixture's training holds. The attributes are checkpoint keys."""

    def __init__(self, buffers: Sequence[PrioritizedReplayBuffer]) -> None:
        super().__init__(name="mixture")
        self.members = [buffer.priority_state for buffer in buffers]
        with tf.device(self.members[0].batches.device):
            self.batches = graphs.variable(0, tf.int64, "batches")


def _raw_weights(state: PriorityState, info: SampleInfo) -> tf.Tensor:
    """Returns the weights of the batch that was just drawn, before they were normalized."""
    if not state.scheme.weighted:
        return tf.ones_like(info.weight)
    return weights.importance_weights(info.probability, info.table_size, state.last_beta(), None)


class Merger:
    """Makes batches of one size. Its methods can be traced.

    Attributes:
        parts: Each buffer that has a share, with the number of items to draw from it.
    """

    def __init__(
        self,
        buffers: Sequence[PrioritizedReplayBuffer],
        tags: Sequence[KeyTag],
        shares: Shares,
        state: MixtureState,
        batch_size: int,
        *,
        uniform: bool,
        normalize: bool,
    ) -> None:
        sizes = shares.most_rows(batch_size)
        self.parts = [(buffer, size) for buffer, size in zip(buffers, sizes, strict=True) if size]
        self._tags = [tag for tag, size in zip(tags, sizes, strict=True) if size]
        self._shares = shares
        self._state = state
        self._batch_size = batch_size
        self._uniform = uniform
        self._normalize = normalize

    def choose_rows(self, *, count: bool = True) -> tf.Tensor:
        """Returns the next batch's rows among the parts' draws. Counting it moves the shares."""
        step = self._state.batches.assign_add(int(count)) - int(count)
        return self._shares.rows(self._batch_size, step)

    def merge(self, samples: Sequence[Sample], rows: tf.Tensor, *, remember: bool) -> Sample:
        """Returns those rows of the parts' samples, with the mixture's keys and weights."""
        parts = []
        for (buffer, _), tag, (experience, info) in zip(
            self.parts, self._tags, samples, strict=True
        ):
            weight = info.weight if self._uniform else _raw_weights(buffer.priority_state, info)
            key = tag.add(info.key, remember=remember)
            parts.append(tf.nest.flatten((experience, info._replace(key=key, weight=weight))))
        leaves = [tf.concat(column, 0) for column in zip(*parts, strict=True)]
        if not self._shares.are_fixed:
            leaves = [tf.gather(leaf, rows) for leaf in leaves]
        experience, info = tf.nest.pack_sequence_as(samples[0], leaves)
        if self._normalize and not self._uniform:
            info = info._replace(weight=info.weight / tf.reduce_max(info.weight))
        return experience, info

    def split(self, values: tf.Tensor, rows: tf.Tensor) -> list[tf.Tensor]:
        """Hands a batch's `[B]` values back to the parts. A draw that was not used gets 0."""
        sizes = [size for _, size in self.parts]
        if not self._shares.are_fixed:
            values = tf.tensor_scatter_nd_update(
                tf.zeros(sum(sizes), values.dtype), rows[:, None], values
            )
        return tf.split(values, sizes)
