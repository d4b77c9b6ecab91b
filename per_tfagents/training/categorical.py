"""A C51 loss that applies importance weights and reports each item's cross-entropy."""

from __future__ import annotations

from typing import Any

import gin
import tensorflow as tf
from tf_agents.agents.categorical_dqn import categorical_dqn_agent
from tf_agents.agents.dqn.dqn_agent import DqnLossInfo
from tf_agents.agents.tf_agent import LossInfo
from tf_agents.utils import common

from per_tfagents._util import gin_names


def loss(
    agent: Any,
    experience: Any,
    td_errors_loss_fn: Any = None,
    gamma: float | None = None,
    reward_scale_factor: float | None = None,
    weights: tf.Tensor | None = None,
    training: bool = False,
) -> LossInfo:
    """The stock loss (Bellemare et al. 2017), weighted. `td_error` is the cross-entropy."""
    del td_errors_loss_fn
    if agent._q_network.state_spec:
        raise ValueError("A recurrent C51 is not supported: its loss does not mask padding.")
    gamma = agent._gamma if gamma is None else gamma
    scale = agent._reward_scale_factor if reward_scale_factor is None else reward_scale_factor
    time_steps, policy_steps, next_time_steps = agent._as_transition(experience)

    observation = time_steps.observation
    if agent._observation_and_action_constraint_splitter is not None:
        observation, _ = agent._observation_and_action_constraint_splitter(observation)
    logits, _ = agent._q_network(observation, step_type=time_steps.step_type, training=training)
    logits = tf.gather(logits, policy_steps.action, batch_dims=1)

    atoms = agent._support
    shifted = scale * next_time_steps.reward[:, None]
    shifted += gamma * next_time_steps.discount[:, None] * atoms
    target = categorical_dqn_agent.project_distribution(
        shifted, agent._next_q_distribution(next_time_steps), atoms
    )
    cross_entropy = tf.nn.softmax_cross_entropy_with_logits(tf.stop_gradient(target), logits)
    cross_entropy = tf.where(time_steps.is_last(), 0.0, cross_entropy)
    total = common.aggregate_losses(
        cross_entropy, sample_weight=weights, regularization_loss=agent._q_network.losses
    ).total_loss
    common.summarize_scalar_dict({"total_loss": total}, agent.train_step_counter, "Losses/")
    return LossInfo(total, DqnLossInfo(td_loss=cross_entropy, td_error=cross_entropy))


@gin.configurable(module=gin_names.CATEGORICAL)
class PrioritizedCategoricalDqnAgent(categorical_dqn_agent.CategoricalDqnAgent):
    """C51 for hand-written loops: `train` applies `weights` and returns `extra.td_error`.

    The stock agent does neither. `make_train_step` and `PrioritizedLearner` take either.
    """

    _loss = loss


KNOWN_LOSSES = (categorical_dqn_agent.CategoricalDqnAgent._loss, loss)
