"""The adapters for SAC, TD3 and DDPG, whose errors are read where they enter the critics' loss."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tf_agents.agents import DdpgAgent, SacAgent, Td3Agent, TFAgent
from tf_agents.agents.tf_agent import LossInfo
from tf_agents.trajectories import TimeStep, Trajectory

from per_tfagents._compat import stock_agents
from per_tfagents.agents import weighting
from per_tfagents.agents.adapter import AgentAdapter
from per_tfagents.replay.buffer import PrioritizedReplayBuffer


class ActorCriticAdapter(AgentAdapter):
    """Adapts an agent whose critics share one `td_errors_loss_fn`. The largest error counts."""

    def train(
        self, agent: TFAgent, experience: Trajectory, weights: tf.Tensor
    ) -> tuple[LossInfo, tf.Tensor]:
        """Takes one step, in which an item that starts on an episode's boundary has no weight."""
        weights = tf.where(_has_action(experience), weights, 0.0)
        loss_info, calls = weighting.train(agent, experience, weights)
        return loss_info, _largest_error(agent, experience, calls)

    def td_errors(self, agent: TFAgent, experience: Trajectory) -> tf.Tensor:
        """Computes the critics' errors in a forward pass."""
        if weighting.is_customized(agent):
            return super().td_errors(agent, experience)
        start, policy_step, end = stock_agents.as_transition(agent, experience)
        with weighting.td_loss_per_sample(agent) as calls:
            agent.critic_loss(start, policy_step.action, end, **self._critic_options(agent))
        return _largest_error(agent, experience, calls)

    def check(self, agent: TFAgent, replay: PrioritizedReplayBuffer) -> None:
        """Also refuses a recurrent agent."""
        weighting.require_feed_forward(agent)
        super().check(agent, replay)

    def _critic_options(self, agent: TFAgent) -> dict[str, Any]:
        """Returns the arguments that `critic_loss` needs besides the transition."""
        return {}


class SacAdapter(ActorCriticAdapter):
    """Adapts `SacAgent`, whose critic loss is handed its settings."""

    def _critic_options(self, agent: SacAgent) -> dict[str, Any]:
        loss_fn = getattr(agent, stock_agents.TD_LOSS_FUNCTION)
        return {"td_errors_loss_fn": loss_fn, **stock_agents.target_options(agent)}


class Td3Adapter(ActorCriticAdapter):
    """Adapts `Td3Agent`, which trains on one replica only."""

    def train(
        self, agent: Td3Agent, experience: Trajectory, weights: tf.Tensor
    ) -> tuple[LossInfo, tf.Tensor]:
        """Takes one step, with an optimizer that a checkpoint can restore."""
        stock_agents.order_critic_optimizer(agent)
        return super().train(agent, experience, weights)

    def check(self, agent: TFAgent, replay: PrioritizedReplayBuffer) -> None:
        """Also refuses a strategy with several replicas."""
        if tf.distribute.get_strategy().num_replicas_in_sync > 1:
            raise ValueError(
                "Td3Agent cannot train on several replicas: it updates its actor inside a tf.cond, "
                "where TensorFlow cannot sum gradients."
            )
        super().check(agent, replay)


class DdpgAdapter(ActorCriticAdapter):
    """Adapts `DdpgAgent`, which multiplies a `[B, A]` actor loss by the weights as they come."""

    def train(
        self, agent: DdpgAgent, experience: Trajectory, weights: tf.Tensor
    ) -> tuple[LossInfo, tf.Tensor]:
        """Takes one step, and gives the actor's weights an axis for each of the action's."""
        ranks = {spec.shape.rank for spec in tf.nest.flatten(agent.action_spec)}
        if len(ranks) > 1:
            raise ValueError(
                "DdpgAgent can only be weighted if all its actions have the same rank."
            )
        shape = [-1] + [1] * ranks.pop()

        def wrap(actor_loss: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
            def reshaped(
                time_steps: TimeStep, weights: tf.Tensor | None = None, training: bool = False
            ) -> tf.Tensor:
                weights = None if weights is None else tf.reshape(weights, shape)
                return actor_loss(time_steps, weights=weights, training=training)

            return reshaped

        with stock_agents.overridden(agent, "actor_loss", wrap):
            return super().train(agent, experience, weights)


def _has_action(experience: Trajectory) -> tf.Tensor:
    """Stock observers can start an item on the boundary between episodes, where nothing acted."""
    return ~experience.is_boundary()[:, 0]


def _largest_error(
    agent: TFAgent, experience: Trajectory, calls: list[weighting.TdLoss]
) -> tf.Tensor:
    if not calls:
        raise weighting.refusal(agent, "computes its critic loss without td_errors_loss_fn")
    has_action = _has_action(experience)
    errors = [tf.reshape(tf.abs(call.errors), tf.shape(has_action)) for call in calls]
    return tf.where(has_action, tf.reduce_max(errors, 0), 0.0)
