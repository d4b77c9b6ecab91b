"""The adapters for DQN, SAC, TD3 and DDPG, which train on their own losses.

An actor-critic reports no errors, so they are read where they enter its critics' loss.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator

import tensorflow as tf
from tf_agents.agents import DdpgAgent, DqnAgent, Td3Agent, TFAgent
from tf_agents.agents.tf_agent import LossInfo
from tf_agents.trajectories import TimeStep, Trajectory

from per_tfagents._compat import stock_agents
from per_tfagents.agents import weighting
from per_tfagents.agents.adapter import AgentAdapter, ExportedFunction
from per_tfagents.replay.mixture.mixture import Replay


class DqnAdapter(AgentAdapter):
    """Adapts `DqnAgent`, which takes weights and reports its TD errors by itself."""

    def _forward_errors(self, agent: DqnAgent, experience: Trajectory) -> tf.Tensor:
        with weighting.td_loss_per_sample(agent):
            return agent.loss(experience, **stock_agents.target_options(agent)).extra.td_error

    def signals(self, agent: DqnAgent, experience: Trajectory) -> dict[str, tf.Tensor]:
        """Returns the "target_error", unless the agent is recurrent."""
        if agent.train_sequence_length is None:
            return {}
        lead = stock_agents.values_less_targets(agent, experience)[0]
        return {"target_error": tf.abs(self.td_errors(agent, experience) + lead)}

    def exported_functions(self, agent: DqnAgent) -> dict[str, ExportedFunction]:
        """Returns `q_values`, unless the agent is recurrent."""
        values = functools.partial(stock_agents.q_values, agent)
        return {"q_values": values} if agent.train_sequence_length else {}


class ActorCriticAdapter(AgentAdapter):
    """Adapts an agent whose critics share one `td_errors_loss_fn`. The largest error counts."""

    def train(
        self, agent: TFAgent, experience: Trajectory, weights: tf.Tensor
    ) -> tuple[LossInfo, tf.Tensor]:
        """Takes one step, and reads the errors from the calls of the critics' loss."""
        with self.prepared(agent, experience, weights) as weights:
            loss_info, calls = weighting.train(agent, experience, weights)
        return loss_info, _largest_error(agent, experience, calls)

    @contextlib.contextmanager
    def prepared(
        self, agent: TFAgent, experience: Trajectory, weights: tf.Tensor
    ) -> Iterator[tf.Tensor]:
        """Surrounds a step, and yields its weights: 0 for an item that starts on a boundary."""
        yield tf.where(_has_action(experience), weights, 0.0)

    def _forward_errors(self, agent: TFAgent, experience: Trajectory) -> tf.Tensor:
        return _largest_error(agent, experience, self._errors(agent, experience))

    def signals(self, agent: TFAgent, experience: Trajectory) -> dict[str, tf.Tensor]:
        """Returns the "target_error". Where a target is random, this one has a draw of its own."""
        leads = stock_agents.values_less_targets(agent, experience)
        errors = [x + lead for x, lead in zip(self._errors(agent, experience), leads, strict=False)]
        return {"target_error": tf.abs(_largest_error(agent, experience, errors))}

    def _errors(self, agent: TFAgent, experience: Trajectory) -> list[tf.Tensor]:
        with weighting.td_loss_per_sample(agent) as calls:
            stock_agents.critic_loss(agent, experience)
        return calls

    def check(self, agent: TFAgent, replay: Replay) -> None:
        """Also refuses a recurrent agent."""
        weighting.require_feed_forward(agent)
        super().check(agent, replay)


class Td3Adapter(ActorCriticAdapter):
    """Adapts `Td3Agent`, which trains on one replica only."""

    @contextlib.contextmanager
    def prepared(
        self, agent: Td3Agent, experience: Trajectory, weights: tf.Tensor
    ) -> Iterator[tf.Tensor]:
        """Also builds the critics' optimizer so that a checkpoint can restore it."""
        stock_agents.order_critic_optimizer(agent)
        with super().prepared(agent, experience, weights) as weights:
            yield weights

    def check(self, agent: TFAgent, replay: Replay) -> None:
        """Also refuses a strategy with several replicas."""
        if tf.distribute.get_strategy().num_replicas_in_sync > 1:
            raise ValueError(
                "Td3Agent cannot train on several replicas: it updates its actor inside a tf.cond, "
                "where TensorFlow cannot sum gradients."
            )
        super().check(agent, replay)


class DdpgAdapter(ActorCriticAdapter):
    """Adapts `DdpgAgent`, which multiplies a `[B, A]` actor loss by the weights as they come."""

    @contextlib.contextmanager
    def prepared(
        self, agent: DdpgAgent, experience: Trajectory, weights: tf.Tensor
    ) -> Iterator[tf.Tensor]:
        """Also gives the actor's weights an axis for each of the action's."""

        def wrap(actor_loss: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
            def reshaped(
                time_steps: TimeStep, weights: tf.Tensor | None = None, training: bool = False
            ) -> tf.Tensor:
                if weights is not None and weights.shape.rank == 1:
                    weights = tf.reshape(weights, [-1] + [1] * _action_rank(agent))
                return actor_loss(time_steps, weights=weights, training=training)

            return reshaped

        with (
            stock_agents.overridden(agent, "actor_loss", wrap),
            super().prepared(agent, experience, weights) as weights,
        ):
            yield weights


def _action_rank(agent: DdpgAgent) -> int:
    ranks = {spec.shape.rank for spec in tf.nest.flatten(agent.action_spec)}
    if len(ranks) > 1:
        raise ValueError("DdpgAgent can only be weighted if all its actions have the same rank.")
    return ranks.pop()


def _has_action(experience: Trajectory) -> tf.Tensor:
    """Stock observers can start an item on the boundary between episodes, where nothing acted."""
    return ~experience.is_boundary()[:, 0]


def _largest_error(agent: TFAgent, experience: Trajectory, calls: list[tf.Tensor]) -> tf.Tensor:
    if not calls:
        raise weighting.refusal(agent, "computes its critic loss without td_errors_loss_fn")
    has_action = _has_action(experience)
    errors = [tf.reshape(call, tf.shape(has_action)) for call in calls]
    # Comparing is false for NaN, so the second term keeps that of either critic.
    largest = functools.reduce(lambda a, b: tf.where(abs(a) >= abs(b), a, b) + 0 * a, errors)
    return tf.where(has_action, largest, 0.0)
