"""Finds the adapter for an agent's class."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import cast

import tensorflow as tf
from tf_agents import agents
from tf_agents.agents import TFAgent
from tf_agents.agents.tf_agent import LossInfo
from tf_agents.trajectories import Trajectory

from per_tfagents.agents import stock, weighting
from per_tfagents.agents.adapter import AgentAdapter
from per_tfagents.agents.bdqn.adapter import BdqnAdapter
from per_tfagents.agents.bdqn.agent import BdqnAgent
from per_tfagents.agents.categorical import CategoricalAdapter
from per_tfagents.agents.value.agent import ValueAdapter, ValueAgent

TrainFn = Callable[[TFAgent, Trajectory, tf.Tensor], tuple[LossInfo, tf.Tensor]]

_adapters: dict[type[TFAgent], AgentAdapter | None] = {
    agents.DqnAgent: stock.DqnAdapter(),
    agents.CategoricalDqnAgent: CategoricalAdapter(),
    agents.SacAgent: stock.ActorCriticAdapter(),
    agents.Td3Agent: stock.Td3Adapter(),
    agents.DdpgAgent: stock.DdpgAdapter(),
    BdqnAgent: BdqnAdapter(),
    ValueAgent: ValueAdapter(),
    agents.CqlSacAgent: None,  # It is a SacAgent, but its conservative term ignores the weights.
}
# What a function takes from the parent class's adapter. The rest depends on `train`.
_INHERITED = (
    "needs_uniform_view",
    "signals",
    "error_variables",
    "metrics",
    "greedy_policy",
    "exported_functions",
    "has_work_between_steps",
    "between_steps",
)


class _FunctionAdapter(AgentAdapter):
    """Trains with a user's function, and leaves the rest to the parent class's adapter."""

    def __init__(self, train_fn: TrainFn, parent: AgentAdapter | None) -> None:
        self._train_fn = train_fn
        if isinstance(parent, _FunctionAdapter):
            parent = parent.stock_parent
        self.stock_parent: AgentAdapter | None = parent
        for name in _INHERITED if parent else ():
            setattr(self, name, getattr(parent, name))

    def train(
        self, agent: TFAgent, experience: Trajectory, weights: tf.Tensor
    ) -> tuple[LossInfo, tf.Tensor]:
        with contextlib.ExitStack() as stack:
            if isinstance(parent := self.stock_parent, stock.ActorCriticAdapter):
                weights = stack.enter_context(parent.prepared(agent, experience, weights))
            if parent is not None:
                stack.enter_context(weighting.td_loss_per_sample(agent))
            result = self._train_fn(agent, experience, weights)
        return result

    def _has_users_train(self) -> bool:
        return True


def register_agent(
    agent_class: type[TFAgent], train_fn: AgentAdapter | type[AgentAdapter] | TrainFn
) -> None:
    """Teaches the library an agent class and its subclasses.

    Args:
        agent_class: A subclass of `TFAgent`.
        train_fn: An `AgentAdapter`, as a class or an instance. Or a function
            `train_fn(agent, experience, weights)` that does what `AgentAdapter.train` does: it
            takes one step with the `[B]` weights applied to the loss, and returns
            `(loss_info, td_errors)`, the errors being unweighted and `[B]` or `[B, steps]`. With a
            function, the agent keeps all else from the adapter of its parent class.

    Raises:
        TypeError: If an argument is none of these, or the adapter would drop the work between
            steps that the parent class needs, such as a BDQN's refit.
    """
    if not (isinstance(agent_class, type) and issubclass(agent_class, TFAgent)):
        raise TypeError(f"register_agent takes a subclass of TFAgent, got {agent_class!r}.")
    parent = _inherited_adapter(agent_class)
    if isinstance(train_fn, type) and issubclass(train_fn, AgentAdapter):
        train_fn = train_fn()
    if isinstance(train_fn, AgentAdapter):
        is_idle = type(train_fn).between_steps is AgentAdapter.between_steps
        if issubclass(agent_class, BdqnAgent) and is_idle:
            raise TypeError(
                f"{type(train_fn).__name__} would never refit {agent_class.__name__}'s posterior. "
                "Derive it from type(per_tfagents.adapter_for(BdqnAgent)), or register a function."
            )
        _adapters[agent_class] = train_fn
    elif callable(train_fn):
        _adapters[agent_class] = _FunctionAdapter(cast(TrainFn, train_fn), parent)
    else:
        raise TypeError(f"train_fn must be callable or an AgentAdapter, got {train_fn!r}.")


def adapter_for(agent: TFAgent | type[TFAgent]) -> AgentAdapter:
    """Finds the adapter of an agent.

    Args:
        agent: An agent, or its class.

    Returns:
        The adapter of its class, or else that of its nearest registered parent class.

    Raises:
        TypeError: If there is none.
    """
    agent_class = agent if isinstance(agent, type) else type(agent)
    adapter = _inherited_adapter(agent_class)
    if adapter is None:
        name = agent_class.__name__
        raise TypeError(
            f"per_tfagents does not know how {name} takes importance weights or reports TD errors. "
            f"Teach it with per_tfagents.register_agent({name}, train_fn)."
        )
    return adapter


def _inherited_adapter(agent_class: type) -> AgentAdapter | None:
    return next((_adapters[base] for base in agent_class.__mro__ if base in _adapters), None)
