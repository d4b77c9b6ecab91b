"""The greedy policy of a `ValueAgent`, and the one with which it explores."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
from tf_agents.policies.tf_policy import TFPolicy
from tf_agents.trajectories import PolicyStep, TimeStep
from tf_agents.typing import types

from per_tfagents.agents.joint_actions import JointActions
from per_tfagents.agents.value import targets
from per_tfagents.agents.value.heads import Head
from per_tfagents.agents.value.network import Noise, QNetwork
from per_tfagents.replay.items.item_format import ITEM_STATE


def split(
    splitter: types.Splitter | None, observation: types.NestedTensor
) -> tuple[types.NestedTensor, tf.Tensor | None]:
    """Returns the network's input, and a boolean `[B, A]` mask or None."""
    if splitter is None:
        return observation, None
    inputs, mask = splitter(observation)
    return inputs, tf.reshape(tf.cast(mask, tf.bool), [-1, mask.shape[-1]])


def _memory_spec(network: QNetwork) -> types.NestedTensorSpec:
    return () if network.memory is None else network.memory.state_spec


class GreedyValuePolicy(TFPolicy):
    """Takes the legal action of the highest value, without noise. Its state is any memory's."""

    def __init__(
        self,
        time_step_spec: TimeStep,
        action_spec: types.NestedTensorSpec,
        network: QNetwork,
        head: Head,
        splitter: types.Splitter | None,
        **specs: types.NestedTensorSpec,
    ) -> None:
        super().__init__(
            time_step_spec,
            action_spec,
            clip=False,
            automatic_state_reset=False,
            observation_and_action_constraint_splitter=splitter,
            **specs or {"policy_state_spec": _memory_spec(network)},
        )
        self._network, self._head, self._joint = network, head, JointActions(action_spec)

    def _remembered(self, time_step: TimeStep, memory: Any) -> Any:
        """Returns the memory that a step starts from, which is zero in a new episode."""
        if self._network.memory is None:
            return ()
        return tf.where(tf.convert_to_tensor(time_step.is_first())[..., None], 0.0, memory)

    def _best(
        self, time_step: TimeStep, memory: Any, noise: Noise | None = None
    ) -> tuple[tf.Tensor, tf.Tensor | None, Any]:
        inputs, mask = split(self.observation_and_action_constraint_splitter, time_step.observation)
        features = self._network.features(inputs)
        if (cell := self._network.memory) is not None:
            outputs, after = cell.step(features, tf.reshape(memory, [-1, memory.shape[-1]]))
            features = self._network.joined(features, outputs)
            memory = tf.reshape(after, tf.shape(memory))
        values = self._head.values(self._network(features, noise))
        return tf.argmax(targets.legal(values, mask), 1), mask, memory

    def _actions(self, indices: tf.Tensor, time_step: TimeStep) -> types.NestedTensor:
        is_batch = len(time_step.step_type.shape) == 1
        return self._joint.actions(
            indices if is_batch else tf.reshape(indices, tf.shape(time_step.step_type))
        )

    def _action(
        self, time_step: TimeStep, policy_state: types.NestedTensor, seed: int | None = None
    ) -> PolicyStep:
        best, _, memory = self._best(time_step, self._remembered(time_step, policy_state))
        return PolicyStep(self._actions(best, time_step), memory)

    def _distribution(self, time_step: TimeStep, policy_state: types.NestedTensor) -> PolicyStep:
        step = self._action(time_step, policy_state)
        return step._replace(
            action=tf.nest.map_structure(tfp.distributions.Deterministic, step.action)
        )


class ExploringPolicy(GreedyValuePolicy):
    """Acts on noisy values, and takes a share `epsilon` of its actions at random.

    With `longest_repeat` above 1, a random action is held for at least k steps with chance 1 / k,
    up to that many (Dabney et al. 2021). The policy's state has that action with the number of
    steps that it has left, and then any memory. With `stores_state`, its info is the memory before
    each step. Epsilon is the variable `scheduled`, unless it is `fixed`.
    """

    def __init__(
        self,
        time_step_spec: TimeStep,
        action_spec: types.NestedTensorSpec,
        network: QNetwork,
        head: Head,
        splitter: types.Splitter | None,
        scheduled: tf.Variable,
        fixed: float | None,
        longest_repeat: int,
        stores_state: bool,
    ) -> None:
        repeat = tf.TensorSpec([2], tf.int64, "repeat") if longest_repeat > 1 else ()
        state, info = repeat, {}
        if network.memory is not None:
            state = repeat, _memory_spec(network)
            info = {ITEM_STATE: state[1]} if stores_state else {}
        parts = time_step_spec, action_spec, network, head, splitter
        super().__init__(*parts, policy_state_spec=state, info_spec=info or ())
        self._scheduled, self._fixed, self._longest = scheduled, fixed, longest_repeat

    def _action(
        self, time_step: TimeStep, policy_state: types.NestedTensor, seed: int | None = None
    ) -> PolicyStep:
        key = tf.random.uniform([2], maxval=2**31, dtype=tf.int64, seed=seed)
        is_recurrent = self._network.memory is not None
        repeat, before = policy_state if is_recurrent else (policy_state, ())
        before = self._remembered(time_step, before)
        best, mask, memory = self._best(time_step, before, Noise(key, for_each_row=True))
        draws = tf.random.stateless_uniform([tf.shape(best)[0], self._joint.count + 2], key)
        random = tf.argmax(targets.legal(draws[:, 2:], mask), 1)
        epsilon = self._scheduled if self._fixed is None else self._fixed
        mean_length = float(np.sum(1 / np.arange(1, self._longest + 1)))
        starts = draws[:, 0] < epsilon / (epsilon + (1 - epsilon) * mean_length)
        indices = tf.where(starts, random, best)
        if self._longest > 1:
            held, left = tf.unstack(tf.reshape(repeat, [-1, 2]), axis=1)
            holds = (left > 0) & ~tf.reshape(time_step.is_first(), [-1])
            if mask is not None:
                holds &= tf.gather(mask, held, batch_dims=1)
            length = tf.cast(tf.minimum(1 / (1 - draws[:, 1]), self._longest), tf.int64)
            indices = tf.where(holds, held, indices)
            left = tf.where(holds, left, tf.where(starts, length, 1)) - 1
            repeat = tf.reshape(tf.stack([indices, left], 1), tf.shape(repeat))
        state = (repeat, memory) if is_recurrent else repeat
        info = {ITEM_STATE: before} if self.info_spec else ()
        return PolicyStep(self._actions(indices, time_step), state, info)

    def _distribution(self, time_step: TimeStep, policy_state: types.NestedTensor) -> PolicyStep:
        raise NotImplementedError("The exploring policy has no distribution.")
