"""A batch of items as the N transitions that carry a `ValueAgent`'s loss."""

from __future__ import annotations

import tensorflow as tf
from tf_agents.trajectories import Trajectory
from tf_agents.typing import types

from per_tfagents.agents import rewards
from per_tfagents.agents.value.network import QNetwork
from per_tfagents.agents.value.policies import split
from per_tfagents.replay.items.item_format import ITEM_STATE

START, END = 0, -1


class Windows:
    """Each item is one transition, from its first step to its last.

    Attributes:
        acted: False for a transition that carries no loss. Its shape is that of the errors.
        total: `[N]` discounted sums of the rewards.
        factor: `[N]` discounts of the values at the ends.
    """

    def __init__(self, items: Trajectory, splitter: types.Splitter | None, gamma: float) -> None:
        self.items, self._splitter = items, splitter
        # Stock observers can start an item on the boundary between episodes, where nothing acted.
        self.acted = ~items.is_boundary()[:, 0]
        self.total, self.factor = rewards.n_step_return(items, gamma)

    def at(self, steps: types.NestedTensor, side: int) -> types.NestedTensor:
        """Picks each transition's `START` or `END`: `[B, T, ...]` to `[N, ...]`."""
        return tf.nest.map_structure(lambda leaf: leaf[:, side], steps)

    def mask(self, side: int) -> tf.Tensor | None:
        """Returns the legal actions there."""
        return split(self._splitter, self.at(self.items.observation, side))[1]

    def features(self, network: QNetwork, side: int, training: bool = False) -> tf.Tensor:
        """Returns a network's `[N, D]` features there."""
        inputs, _ = split(self._splitter, self.at(self.items.observation, side))
        return network.features(inputs, training)

    def by_item(self, values: tf.Tensor) -> tf.Tensor:
        """Returns the mean of each item's `[N]` values."""
        return values


class Sequences(Windows):
    """Each step but an item's last starts a transition, which ends `n_step` later or with the item.

    The buffer marks a burn-in as boundary steps. They carry no loss, and only warm the memory.
    """

    def __init__(
        self, items: Trajectory, splitter: types.Splitter | None, gamma: float, n_step: int
    ) -> None:
        self.items, self._splitter = items, splitter
        self.acted = ~items.is_boundary()[:, :-1]
        self._ends, *returns = rewards.n_step_returns(items, gamma, n_step)
        self.total, self.factor = (tf.reshape(each, [-1]) for each in returns)
        self._unrolled: dict[int, tf.Tensor] = {}

    def at(self, steps: types.NestedTensor, side: int) -> types.NestedTensor:
        """Picks each transition's `START` or `END`."""
        return tf.nest.map_structure(
            lambda x: _rows(x[:, :-1] if side == START else tf.gather(x, self._ends, batch_dims=1)),
            steps,
        )

    def features(self, network: QNetwork, side: int, training: bool = False) -> tf.Tensor:
        """Unrolls the network once, from the item's stored state or else from zero."""
        assert network.memory is not None
        if id(network) not in self._unrolled:
            items, info = self.items, self.items.policy_info
            inputs, _ = split(self._splitter, tf.nest.map_structure(_rows, items.observation))
            features = network.features(inputs, training)
            features = tf.reshape(features, [-1, items.reward.shape[1], features.shape[1]])
            state = tf.zeros([tf.shape(features)[0], *network.memory.state_spec.shape])
            if isinstance(info, dict) and ITEM_STATE in info:
                state = info[ITEM_STATE][:, 0]
            outputs = network.memory.unroll(features, state, items.is_first(), items.is_boundary())
            self._unrolled[id(network)] = network.joined(features, outputs)
        return self.at(self._unrolled[id(network)], side)

    def by_item(self, values: tf.Tensor) -> tf.Tensor:
        """Returns the mean over each item's transitions that carry a loss."""
        acted = tf.cast(self.acted, values.dtype)
        total = tf.reduce_sum(tf.reshape(values, tf.shape(acted)) * acted, 1)
        return total / tf.maximum(tf.reduce_sum(acted, 1), 1)


def _rows(steps: tf.Tensor) -> tf.Tensor:
    return tf.reshape(steps, [-1, *steps.shape[2:]])
