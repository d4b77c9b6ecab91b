"""Runs an agent's own `train` so that each importance weight scales its own sample's loss.

Given a TD loss that is already averaged over the batch, TF-Agents broadcasts it, and every sample
is then weighted alike. So such a function is applied to each sample. A subclass can still lose the
weights, and is checked.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf
from absl import logging
from tf_agents.agents import TFAgent
from tf_agents.agents.tf_agent import LossInfo
from tf_agents.trajectories import Trajectory
from tf_agents.typing import types

from per_tfagents._compat import random_ops, stock_agents, tracing
from per_tfagents.agents import gauges

_PROBE_ITEMS = 8
# Errors on both sides of 0 and of 1, where the usual losses change their form.
_PROBE_TARGETS = (0.9, 0.2, 3.0, 0.5)
_PROBE_PREDICTIONS = (0.3, 0.6, 0.4, 7.0)


@contextlib.contextmanager
def td_loss_per_sample(agent: TFAgent) -> Iterator[list[tf.Tensor]]:
    """Makes the agent's `td_errors_loss_fn`, if it has one, return a loss for each sample.

    Yields:
        A list that receives the errors of each call made inside the block.
    """
    calls: list[tf.Tensor] = []

    def wrap(loss_fn: types.LossFn) -> types.LossFn:
        def recorded(targets: tf.Tensor, predictions: tf.Tensor) -> tf.Tensor:
            calls.append(targets - predictions)
            return per_sample(loss_fn, targets, predictions)

        return recorded

    if getattr(agent, stock_agents.TD_LOSS_FUNCTION, None) is None:
        yield calls
    else:
        with stock_agents.overridden(agent, stock_agents.TD_LOSS_FUNCTION, wrap):
            ours = getattr(agent, stock_agents.TD_LOSS_FUNCTION)
            yield calls
            # A function that is passed to DQN's `_loss` takes the place of ours.
            if (used := getattr(agent, stock_agents.TD_LOSS_FUNCTION)) is not ours:
                _require_element_wise(used)


def train(
    agent: TFAgent, experience: Trajectory, weights: tf.Tensor
) -> tuple[LossInfo, list[tf.Tensor]]:
    """Takes one weighted step, and returns its `LossInfo` and the errors of each TD loss."""
    with td_loss_per_sample(agent) as calls:
        # Scripts often set `agent.train = tf.function(agent.train)`. The class has the plain
        # method, whose tensors are in our graph.
        loss_info = type(agent).train(agent, experience, weights=weights)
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


def per_sample(loss_fn: types.LossFn, targets: tf.Tensor, predictions: tf.Tensor) -> tf.Tensor:
    """Returns the loss of each prediction, in the shape of `predictions`: `[B]` or `[B, T]`.

    A function that is element-wise already sees the whole batch, so one that uses a statistic of
    the batch, as `pal_loss` does, keeps its meaning. Any other is given one sample at a time.

    Raises:
        ValueError: If the function's result is neither the mean nor the sum of such losses.
    """
    gauges.note(mean_value=predictions, td_error=targets - predictions)
    if isinstance(loss_fn, tf.keras.losses.Loss):
        loss_fn = copy.copy(loss_fn)
        loss_fn.reduction = tf.keras.losses.Reduction.NONE
    losses = tf.convert_to_tensor(loss_fn(targets, predictions))
    if losses.shape.rank is not None and not any(
        _fits(losses, shaped) for shaped in (predictions, predictions[..., None])
    ):
        _require_separable(loss_fn)
        losses = _one_at_a_time(loss_fn, tf.reshape(targets, [-1]), tf.reshape(predictions, [-1]))
    return tf.ensure_shape(tf.reshape(losses, tf.shape(predictions)), predictions.shape)


def _require_element_wise(loss_fn: types.LossFn) -> None:
    """Raises `ValueError` unless a function that we cannot wrap gives a loss for each sample."""
    with tf.init_scope():
        targets = tf.constant(_PROBE_TARGETS)
        if loss_fn(targets, tf.constant(_PROBE_PREDICTIONS)).shape != targets.shape:
            raise ValueError(
                f"{_name(loss_fn)}, which the agent passes to its own _loss, reduces over the "
                "batch, so importance weights cannot be applied to it. Give it to the agent's "
                "constructor as td_errors_loss_fn instead."
            )


def _name(loss_fn: types.LossFn) -> str:
    return getattr(loss_fn, "__name__", type(loss_fn).__name__)


def _fits(losses: tf.Tensor, predictions: tf.Tensor) -> bool:
    """Whether the shapes agree. An axis that `keepdims` left at 1 does not fit an unknown size."""
    return losses.shape.is_compatible_with(predictions.shape) and not any(
        size == 1 and wanted is None
        for size, wanted in zip(losses.shape, predictions.shape, strict=True)
    )


def _one_at_a_time(loss_fn: types.LossFn, targets: tf.Tensor, predictions: tf.Tensor) -> tf.Tensor:
    """Returns the loss of each of N samples, `[N]` or `[N, 1]`, as if it were the whole batch."""
    rows = targets[:, None], predictions[:, None]
    try:
        losses = tf.convert_to_tensor(loss_fn(*rows))
    except (ValueError, tf.errors.InvalidArgumentError):  # It takes nothing but vectors.
        losses = None
    if losses is not None and losses.shape.rank and _fits(tf.reshape(losses, [-1]), predictions):
        return losses  # It reduces only the last axis, as Keras' losses do.
    return tf.vectorized_map(lambda row: loss_fn(*row), rows, warn=False)


def _require_separable(loss_fn: types.LossFn) -> None:
    """Checks on a few numbers that splitting the function by sample keeps its meaning."""
    name = _name(loss_fn)
    problem = ValueError(
        f"td_errors_loss_fn={name} reduces over the batch, and not by a mean or a sum of each "
        "sample's own loss, so importance weights cannot be applied to it. Use a function that "
        "returns a loss for each sample, such as common.element_wise_huber_loss."
    )
    with tf.init_scope():
        targets, predictions = tf.constant(_PROBE_TARGETS), tf.constant(_PROBE_PREDICTIONS)
        try:
            whole = np.asarray(loss_fn(targets, predictions))
            parts = [loss_fn(t[None], p[None]) for t, p in zip(targets, predictions, strict=True)]
        except (ValueError, tf.errors.InvalidArgumentError) as error:
            raise problem from error
    if whole.size != 1 or not np.isclose(whole.item(), [np.mean(parts), np.sum(parts)], 1e-4).any():
        raise problem


def require_weighted(
    agent: TFAgent, step: Callable[[Trajectory, tf.Tensor], LossInfo], spec: Trajectory, length: int
) -> None:
    """Checks on made-up items that changing one of weight 0 does not change the loss.

    A loss may use the batch's statistics, and so depend a little on every item. It is refused only
    if an item counts exactly as much with weight 0 as with weight 1. With no weight on any item,
    the statistics do not matter, so any change then shows a term that is not weighted.

    Args:
        agent: The agent, which is left unchanged.
        step: Takes one of its weighted steps.
        spec: The spec of one step of an item.
        length: The number of steps in an item.

    Raises:
        TypeError: If the weights make no difference.
    """

    def loss(experience: Trajectory, weights: tf.Tensor) -> tf.Tensor:
        with tf.summary.record_if(False), random_ops.seeded(agent.train_step_counter):
            return step(experience, weights).loss

    def first_replica(batch: tuple[Trajectory, tf.Tensor]) -> tf.Tensor:
        strategy = tf.distribute.get_strategy()
        return strategy.experimental_local_results(strategy.run(loss, batch))[0]

    # Each call starts from the same variables, and so draws the same random numbers.
    run = tf.function(lambda *batch: tracing.call_on_copies(first_replica, batch), autograph=False)

    def differ(first: Trajectory, second: Trajectory, weights: tf.Tensor) -> bool:
        losses = run(first, weights), run(second, weights)
        return not np.allclose(*losses, rtol=1e-5, equal_nan=True)

    equal, other = (_made_up(spec, length, observation) for observation in (1, 0))
    weighted, unweighted = (_rewarded(equal, item) for item in (0, 1))
    only_first = tf.one_hot(0, _PROBE_ITEMS)
    # An agent that cannot take this batch is trusted. Its real faults show at its first real step.
    with contextlib.suppress(ValueError, tf.errors.OpError):
        if differ(equal, unweighted, only_first) and not differ(weighted, unweighted, only_first):
            raise refusal(agent, "does not multiply each sample's loss by its entry in `weights`")
        if differ(weighted, other, 0 * only_first):
            logging.warning(
                "Part of %s's loss is not scaled by `weights`, so prioritized sampling biases it.",
                type(agent).__name__,
            )


def _made_up(spec: Trajectory, length: int, observation: int) -> Trajectory:
    """Returns equal items, whose discount of 0 keeps any noise out of their targets."""

    def filled(specs: types.NestedTensorSpec, value: int) -> types.NestedTensor:
        return tf.nest.map_structure(
            lambda x: tf.fill([_PROBE_ITEMS, length, *x.shape], _scalar(value, x.dtype)), specs
        )

    values = {"observation": observation, "reward": -3, "step_type": 1, "next_step_type": 1}
    return Trajectory(**{k: filled(x, values.get(k, 0)) for k, x in spec._asdict().items()})


def _scalar(value: int, dtype: tf.DType) -> tf.Tensor:
    return tf.as_string(value) if dtype == tf.string else tf.cast(value, dtype)


def _rewarded(items: Trajectory, item: int) -> Trajectory:
    def raised(reward: tf.Tensor) -> tf.Tensor:
        return tf.tensor_scatter_nd_update(reward, [[item]], reward[:1] + 10)

    return items._replace(reward=tf.nest.map_structure(raised, items.reward))
