"""Trains any known agent with importance weights, and gets each item's error from that pass."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tf_agents.agents import (
    CategoricalDqnAgent,
    CqlSacAgent,
    DdpgAgent,
    DqnAgent,
    SacAgent,
    Td3Agent,
    TFAgent,
)
from tf_agents.agents.tf_agent import LossInfo

from per_tfagents.agents.bdqn.agent import BdqnAgent
from per_tfagents.replay.buffer import PrioritizedReplayBuffer
from per_tfagents.training import categorical

TrainFn = Callable[[Any, Any, tf.Tensor], tuple[LossInfo, tf.Tensor]]

_ACTOR_CRITICS = (SacAgent, Td3Agent, DdpgAgent)
_train_fns: dict[type, TrainFn | None] = {}


def register_agent(agent_class: type[TFAgent], train_fn: TrainFn) -> None:
    """Teaches `make_train_step` and `PrioritizedLearner` an agent class and its subclasses.

    Args:
      agent_class: A subclass of `TFAgent`.
      train_fn: `train_fn(agent, experience, weights)` takes one training step, with the `[B]`
        weights applied to the loss. It returns `(loss_info, td_errors)`; the errors are
        unweighted, and `[B]` or `[B, steps]`.
    """
    if not (isinstance(agent_class, type) and issubclass(agent_class, TFAgent)):
        raise TypeError(f"register_agent takes a subclass of TFAgent, got {agent_class!r}.")
    if not callable(train_fn):
        raise TypeError(f"train_fn must be callable, got {train_fn!r}.")
    _train_fns[agent_class] = train_fn


def train_fn_for(agent: TFAgent, replay: PrioritizedReplayBuffer) -> Callable[..., Any]:
    """Checks that the two fit together. Returns `train(experience, weights)`."""
    name = type(agent).__name__
    train_fn = next((_train_fns[c] for c in type(agent).__mro__ if c in _train_fns), None)
    if train_fn is _train_categorical and type(agent)._loss not in categorical.KNOWN_LOSSES:
        train_fn = None
    if train_fn is None:
        raise TypeError(
            f"per_tfagents does not know how {name} takes importance weights or reports TD errors. "
            f"Teach it with per_tfagents.register_agent({name}, train_fn)."
        )
    if not isinstance(replay, PrioritizedReplayBuffer):
        raise TypeError(
            f"replay must be a prioritized buffer, got {type(replay).__name__}. A stock Reverb "
            "buffer can be adopted with PrioritizedReverbReplayBuffer.wrap()."
        )
    length = agent.train_sequence_length
    if length is None and train_fn in (_train_categorical, _train_actor_critic):
        raise ValueError(f"A recurrent {name} is not supported: its loss does not mask padding.")
    if length not in (None, replay.sequence_length):
        raise ValueError(
            f"{name} trains on {length} steps (train_sequence_length), but the buffer has "
            f"sequence_length={replay.sequence_length}. For n-step targets it is n + 1."
        )
    gamma = getattr(agent, "_gamma", None)
    if gamma is not None and replay.gamma is not None and abs(float(gamma) - replay.gamma) > 1e-7:
        raise ValueError(
            f"{name} has gamma={gamma}, but the buffer pads windows for gamma={replay.gamma}."
        )
    if isinstance(agent, BdqnAgent):
        replay._require_uniform_view("BdqnAgent, to refit its posterior,")
    return functools.partial(train_fn, agent)


def _train(agent: TFAgent, experience: Any, weights: tf.Tensor) -> LossInfo:
    # Scripts often set `agent.train = tf.function(agent.train)`. The class has the plain method,
    # whose tensors are in our graph.
    return type(agent).train(agent, experience, weights=weights)


def _train_reporting(agent: TFAgent, experience: Any, weights: tf.Tensor) -> tuple[LossInfo, Any]:
    loss_info = _train(agent, experience, weights)
    errors = getattr(loss_info.extra, "td_error", ())
    if not tf.is_tensor(errors):
        name = type(agent).__name__
        raise TypeError(
            f"{name} reports no extra.td_error. Use per_tfagents.register_agent({name}, train_fn)."
        )
    return loss_info, errors


class _Override:
    """Stands in for an attribute of one agent. Each tracing thread (replica) has its own value."""

    def __init__(self, original: Any, is_own: bool) -> None:
        self.original = original
        self.is_own = is_own
        self.by_thread: dict[int, Callable[..., Any]] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        function = self.by_thread.get(threading.get_ident())
        return (
            function(self.original, *args, **kwargs) if function else self.original(*args, **kwargs)
        )


@contextlib.contextmanager
def _overridden(agent: TFAgent, name: str, function: Callable[..., Any]) -> Iterator[None]:
    """Inside the block, `agent.name(...)` calls `function(original, ...)`."""
    override = getattr(agent, name)
    if not isinstance(override, _Override):
        override = vars(agent)[name] = _Override(override, name in vars(agent))
    override.by_thread[threading.get_ident()] = function
    try:
        yield
    finally:
        del override.by_thread[threading.get_ident()]
        if not override.by_thread:
            del vars(agent)[name]
            if override.is_own:
                vars(agent)[name] = override.original


def _train_categorical(agent: Any, experience: Any, weights: tf.Tensor) -> tuple[LossInfo, Any]:
    with _overridden(agent, "_loss", lambda _, *a, **k: categorical.loss(agent, *a, **k)):
        return _train_reporting(agent, experience, weights)


def _train_actor_critic(agent: Any, experience: Any, weights: tf.Tensor) -> tuple[LossInfo, Any]:
    """Each critic's errors pass through `td_errors_loss_fn`. The larger one counts."""
    acted = ~experience.is_boundary()[:, 0]  # Stock observers can start an item on a boundary.
    errors = []

    def record(loss_fn: Callable[..., Any], targets: tf.Tensor, predictions: tf.Tensor) -> Any:
        errors.append(tf.reshape(tf.abs(targets - predictions), tf.shape(weights)))
        return loss_fn(targets, predictions)

    with contextlib.ExitStack() as stack:
        stack.enter_context(_overridden(agent, "_td_errors_loss_fn", record))
        if isinstance(agent, DdpgAgent):
            stack.enter_context(_overridden(agent, "actor_loss", _ddpg_actor_loss(agent)))
        loss_info = _train(agent, experience, tf.where(acted, weights, 0.0))
    return loss_info, tf.where(acted, tf.reduce_max(errors, 0), 0.0)


def _ddpg_actor_loss(agent: DdpgAgent) -> Callable[..., tf.Tensor]:
    """DDPG multiplies a `[B, A]` loss by the weights, so they need a matching rank."""
    ranks = {spec.shape.rank for spec in tf.nest.flatten(agent.action_spec)}
    if len(ranks) > 1:
        raise ValueError("DdpgAgent can only be weighted if all its actions have the same rank.")
    new_axes = (None,) * ranks.pop()

    def actor_loss(original: Any, time_steps: Any, weights: tf.Tensor, training: bool) -> tf.Tensor:
        return original(time_steps, weights=weights[(slice(None), *new_axes)], training=training)

    return actor_loss


def td_errors(agent: Any, experience: Any) -> tf.Tensor:
    """The errors that training would report, without training."""
    if isinstance(agent, BdqnAgent):
        return agent.loss(experience).extra.td_error
    options = {"gamma": agent._gamma, "reward_scale_factor": agent._reward_scale_factor}
    if isinstance(agent, CategoricalDqnAgent):
        return categorical.loss(agent, experience, **options).extra.td_error
    if isinstance(agent, DqnAgent):  # Its `loss` defaults to gamma 1.
        return agent.loss(experience, **options).extra.td_error
    if not isinstance(agent, _ACTOR_CRITICS):
        raise TypeError(f"Actors cannot compute the TD errors of {type(agent).__name__}.")
    errors = []

    def record(_: Any, targets: tf.Tensor, predictions: tf.Tensor) -> tf.Tensor:
        errors.append(tf.abs(targets - predictions))
        return errors[-1]

    time_steps, policy_steps, next_time_steps = agent._as_transition(experience)
    with _overridden(agent, "_td_errors_loss_fn", record):
        extra = {"td_errors_loss_fn": agent._td_errors_loss_fn, **options}
        agent.critic_loss(
            time_steps,
            policy_steps.action,
            next_time_steps,
            **(extra if isinstance(agent, SacAgent) else {}),
        )
    return tf.reduce_max(errors, 0)


_train_fns.update(dict.fromkeys(_ACTOR_CRITICS, _train_actor_critic))
_train_fns.update({DqnAgent: _train_reporting, BdqnAgent: _train_reporting})
_train_fns[CategoricalDqnAgent] = _train_categorical
_train_fns[CqlSacAgent] = None  # A SacAgent, but its conservative term ignores the weights.
