"""The Bellman targets that gradient steps fit."""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf
from tf_agents.agents import data_converter
from tf_agents.trajectories import time_step as ts
from tf_agents.trajectories import trajectory
from tf_agents.typing import types

from per_tfagents.agents.bdqn import q_function
from per_tfagents.agents.bdqn.settings import Settings


class Transitions(NamedTuple):
    """A batch of n-step transitions. The target is `reward + discount * value(end)`."""

    start: ts.TimeStep
    action: tf.Tensor
    reward: tf.Tensor
    discount: tf.Tensor
    end: ts.TimeStep


class BellmanTargets:
    """Double-DQN targets, with `optimism` standard deviations added to the next state's values.

    b(a) = optimism * s_target(s', a)
    a'   = argmax_a m_online(s', a) + b(a)
    y    = reward + discount * (m_target(s', a') + b(a'))

    With `thompson_seed`, a' is the best action under a draw from the online posterior instead.
    """

    def __init__(
        self,
        online: q_function.QFunction,
        target: q_function.QFunction,
        settings: Settings,
        optimism: float = 0.0,
        thompson_seed: Callable[[], tf.Tensor] | None = None,
    ) -> None:
        self._online = online
        self._target = target
        # Policy info plays no part in a target, so experience may come with or without it.
        context = data_converter.DataContext(settings.time_step_spec, settings.action_spec, ())
        gamma, n_step = settings.gamma, settings.n_step
        self._as_transition = data_converter.AsNStepTransition(context, gamma, n_step)
        self._settings = settings
        self._optimism = optimism
        self._thompson_seed = thompson_seed

    def transitions(self, experience: types.NestedTensor) -> Transitions:
        """Reduces windows [B, n + 1, ...] to transitions, applying gamma and reward scale."""
        if isinstance(experience, trajectory.Trajectory):
            experience = experience._replace(policy_info=())
        start, policy_step, end = self._as_transition(experience)
        return Transitions(
            start,
            tf.cast(policy_step.action, tf.int32),
            self._settings.reward_scale / self._target.scale * end.reward,
            self._settings.gamma * end.discount,
            end,
        )

    def __call__(self, batch: Transitions) -> tf.Tensor:
        """Returns the targets y, [B]."""
        online_features, mask = self._online.encode(batch.end.observation, batch.end.step_type)
        target_features, _ = self._target.encode(batch.end.observation, batch.end.step_type)
        bonus = 0.0
        if self._optimism:
            bonus = self._optimism * self._target.std(target_features)
        scores = self._online.values(online_features) + bonus
        if self._thompson_seed is not None:
            std = self._online.std(online_features)
            scores += std * tf.random.stateless_normal(tf.shape(scores), self._thompson_seed())
        best = q_function.best_action(scores, mask)
        value = q_function.select(self._target.values(target_features) + bonus, best)
        return tf.stop_gradient(batch.reward + batch.discount * self._target.bounded(value))
