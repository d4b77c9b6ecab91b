"""Runs an agent's own `train` so that each importance weight scales its own sample's loss."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from typing import NamedTuple

import tensorflow as tf
from absl import logging
from tf_agents.agents import TFAgent
from tf_agents.agents.tf_agent import LossInfo
from tf_agents.trajectories import Trajectory
from tf_agents.typing import types

from per_tfagents._compat import stock_agents
from per_tfagents.agents import loss_graph, sample_losses


class TdLoss(NamedTuple):
    """One call of an agent's `td_errors_loss_fn`. Both fields have an entry for each sample."""

    errors: tf.Tensor
    losses: tf.Tensor


@contextlib.contextmanager
def td_loss_per_sample(agent: TFAgent) -> Iterator[list[TdLoss]]:
    """Makes the agent's `td_errors_loss_fn`, if it has one, return a loss for each sample.

    Yields:
        A list that receives each call made inside the block.
    """
    calls: list[TdLoss] = []

    def wrap(loss_fn: types.LossFn) -> types.LossFn:
        def recorded(targets: tf.Tensor, predictions: tf.Tensor) -> tf.Tensor:
            losses = sample_losses.per_sample(loss_fn, targets, predictions)
            calls.append(TdLoss(targets - predictions, losses))
            return losses

        return recorded

    if getattr(agent, stock_agents.TD_LOSS_FUNCTION, None) is None:
        yield calls
    else:
        with stock_agents.overridden(agent, stock_agents.TD_LOSS_FUNCTION, wrap):
            ours = getattr(agent, stock_agents.TD_LOSS_FUNCTION)
            yield calls
            # A function that is passed to DQN's `_loss` takes the place of ours.
            if (used := getattr(agent, stock_agents.TD_LOSS_FUNCTION)) is not ours:
                sample_losses.require_element_wise(used)


def train(
    agent: TFAgent, experience: Trajectory, weights: tf.Tensor
) -> tuple[LossInfo, list[TdLoss]]:
    """Takes one weighted step, and returns its `LossInfo` and the calls of the TD loss function.

    Raises:
        TypeError: If the agent is a subclass whose loss leaves the weights out.
    """
    weights = tf.identity(weights)  # A constant becomes a tensor of the graph that is checked.
    with td_loss_per_sample(agent) as calls:
        # Scripts often set `agent.train = tf.function(agent.train)`. The class has the plain
        # method, whose tensors are in our graph.
        loss_info = type(agent).train(agent, experience, weights=weights)
    if is_customized(agent) and tf.is_symbolic_tensor(loss_info.loss):
        _require_weighted(agent, loss_info.loss, experience, weights, calls)
    return loss_info, calls


def is_customized(agent: TFAgent) -> bool:
    """Returns whether the agent has methods from outside TF-Agents and this library."""
    return any(
        inspect.isroutine(member) and name != "__init__"
        for base in type(agent).__mro__
        if base not in TFAgent.__mro__
        and base.__module__.partition(".")[0] not in ("tf_agents", "per_tfagents")
        for name, member in vars(base).items()
    )


def require_feed_forward(agent: TFAgent) -> None:
    """Refuses a recurrent agent of a kind whose loss would count a window's padding."""
    if agent.train_sequence_length is None:
        raise ValueError(
            f"A recurrent {type(agent).__name__} is not supported: its loss does not mask padding."
        )


def refusal(agent: TFAgent, reason: str) -> TypeError:
    """Returns the error for an agent that cannot be trained as it is. `reason` follows its name."""
    name = type(agent).__name__
    return TypeError(
        f"{name} {reason}. Say how it takes importance weights and reports TD errors with "
        f"per_tfagents.register_agent({name}, train_fn)."
    )


def _require_weighted(
    agent: TFAgent, loss: tf.Tensor, experience: Trajectory, weights: tf.Tensor, calls: list[TdLoss]
) -> None:
    found = loss_graph.trace_weights(loss, weights)
    if not found.is_weighted or any(call.losses.ref() in found.unweighted for call in calls):
        raise refusal(agent, "does not multiply each sample's TD loss by its entry in `weights`")
    if any(x.ref() in found.unweighted for x in tf.nest.flatten(experience) if tf.is_tensor(x)):
        logging.warning(
            "Part of %s's loss is not scaled by `weights`, so prioritized sampling biases it.",
            type(agent).__name__,
        )
