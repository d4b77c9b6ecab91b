"""The adapter for C51, and a loss that applies weights and reports each item's cross-entropy."""

from __future__ import annotations

import functools

import gin
import tensorflow as tf
from tf_agents.agents import CategoricalDqnAgent
from tf_agents.agents.categorical_dqn import categorical_dqn_agent
from tf_agents.agents.dqn.dqn_agent import DqnLossInfo
from tf_agents.agents.tf_agent import LossInfo
from tf_agents.trajectories import Trajectory
from tf_agents.typing import types
from tf_agents.utils import common

from per_tfagents._compat import stock_agents
from per_tfagents.agents import gauges, weighting
from per_tfagents.agents.adapter import AgentAdapter, ExportedFunction
from per_tfagents.replay.mixture.mixture import Replay


def widened(atoms: tf.Tensor, returns: tf.Tensor, masses: tf.Tensor) -> tf.Tensor:
    """Moves each end of a support outwards by the mean amount that is clipped there.

    So the support grows fast while it biases the values, and comes to rest as the bias vanishes.

    Args:
        atoms: `[N]` evenly spaced values.
        returns: `[B, N]` values that are projected onto them.
        masses: `[B, N]` probabilities of those values.
    """
    low, high = atoms[0], atoms[-1]
    below, above = (
        tf.reduce_mean(tf.reduce_sum(masses * tf.nn.relu(excess), 1))
        for excess in (low - returns, returns - high)
    )
    return tf.linspace(low - below, high + above, atoms.shape[0])


def loss(
    agent: CategoricalDqnAgent,
    experience: Trajectory,
    td_errors_loss_fn: types.LossFn | None = None,
    gamma: float | None = None,
    reward_scale_factor: float | None = None,
    weights: tf.Tensor | None = None,
    training: bool = False,
) -> LossInfo:
    """Computes C51's loss (Bellemare et al. 2017), weighted. `td_error` is the cross-entropy."""
    del td_errors_loss_fn
    weighting.require_feed_forward(agent)
    own = stock_agents.target_options(agent)
    gamma = own["gamma"] if gamma is None else gamma
    scale = own["reward_scale_factor"] if reward_scale_factor is None else reward_scale_factor
    parts = stock_agents.categorical_parts(agent, experience, training)
    (time_steps, policy_steps, next_time_steps), logits, masses, atoms, penalties = parts
    logits = tf.gather(logits, policy_steps.action, batch_dims=1)

    shifted = scale * next_time_steps.reward[:, None]
    shifted += gamma * next_time_steps.discount[:, None] * atoms
    masses = tf.stop_gradient(masses)
    target = categorical_dqn_agent.project_distribution(
        shifted, masses, tf.convert_to_tensor(atoms)
    )
    values = tf.reduce_sum(tf.nn.softmax(logits) * atoms, 1)
    gauges.note(mean_value=values, td_error=tf.reduce_sum(shifted * masses, 1) - values)
    if training and isinstance(atoms, tf.Variable):
        atoms.assign(widened(atoms, shifted, tf.where(time_steps.is_last()[:, None], 0.0, masses)))
    cross_entropy = tf.nn.softmax_cross_entropy_with_logits(tf.stop_gradient(target), logits)
    cross_entropy = tf.where(time_steps.is_last(), 0.0, cross_entropy)
    total = common.aggregate_losses(
        cross_entropy, sample_weight=weights, regularization_loss=penalties
    ).total_loss
    common.summarize_scalar_dict({"total_loss": total}, agent.train_step_counter, "Losses/")
    return LossInfo(total, DqnLossInfo(td_loss=cross_entropy, td_error=cross_entropy))


@gin.configurable
class PrioritizedCategoricalDqnAgent(CategoricalDqnAgent):
    """C51 for hand-written loops: `train` applies `weights` and returns `extra.td_error`.

    The stock agent does neither. `make_train_step` and `PrioritizedLearner` take either. The
    arguments are those of `CategoricalDqnAgent`, and the network must not be recurrent.
    """

    _loss = loss


class CategoricalAdapter(AgentAdapter):
    """Adapts `CategoricalDqnAgent`, by training it on `loss` in place of its own."""

    def train(
        self, agent: CategoricalDqnAgent, experience: Trajectory, weights: tf.Tensor
    ) -> tuple[LossInfo, tf.Tensor]:
        """Takes one step. The errors are the cross-entropies."""
        if not stock_agents.has_stock_categorical_loss(agent):
            return super().train(agent, experience, weights)
        weighted_loss = functools.partial(loss, agent)
        with stock_agents.overridden(agent, stock_agents.LOSS_METHOD, lambda _: weighted_loss):
            return super().train(agent, experience, weights)

    def _forward_errors(self, agent: CategoricalDqnAgent, experience: Trajectory) -> tf.Tensor:
        return loss(agent, experience).extra.td_error

    def exported_functions(self, agent: CategoricalDqnAgent) -> dict[str, ExportedFunction]:
        """Returns `q_values`."""
        return {"q_values": functools.partial(stock_agents.q_values, agent)}

    def check(self, agent: CategoricalDqnAgent, replay: Replay) -> None:
        """Also refuses a recurrent agent, and a loss that is built on the stock, unweighted one."""
        is_ours = isinstance(agent, PrioritizedCategoricalDqnAgent)
        if not (is_ours or stock_agents.has_stock_categorical_loss(agent)):
            raise weighting.refusal(
                agent,
                "overrides CategoricalDqnAgent's loss, which ignores weights (that of "
                "PrioritizedCategoricalDqnAgent applies them)",
            )
        weighting.require_feed_forward(agent)
        super().check(agent, replay)
