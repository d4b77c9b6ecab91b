"""Reads and stands in for the private members of TF-Agents' agents.

The agents have no accessors for their settings, and of the stock ones only DQN reports an error for
each sample. The errors of the others can be seen only where they pass through the loss function.
"""

from __future__ import annotations

import contextlib
import copy
import threading
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tf_agents.agents import (
    CategoricalDqnAgent,
    DdpgAgent,
    SacAgent,
    Td3Agent,
    TFAgent,
    data_converter,
)
from tf_agents.policies.categorical_q_policy import CategoricalQPolicy
from tf_agents.policies.tf_policy import TFPolicy
from tf_agents.trajectories import Trajectory, Transition
from tf_agents.typing import types

# The names of the members that the adapters override.
TD_LOSS_FUNCTION = "_td_errors_loss_fn"
LOSS_METHOD = "_loss"


def gamma(agent: TFAgent) -> float | None:
    """Returns the agent's discount factor, or None if it keeps none where stock agents do."""
    return getattr(agent, "_gamma", None)


def epsilon(agent: TFAgent) -> float | None:
    """Returns the present share of random actions, or None if it is not kept where DQN's is."""
    share = getattr(agent, "_epsilon_greedy", None)
    return None if share is None else float(share() if callable(share) else share)


def value_optimizer(agent: TFAgent) -> types.Optimizer | None:
    """Returns the optimizer of the agent's values, or None if it is not where a stock one's is."""
    return getattr(agent, "_critic_optimizer", getattr(agent, "_optimizer", None))


def target_options(agent: TFAgent) -> dict[str, float]:
    """Returns the arguments that training passes to the loss, whose own defaults are both 1."""
    return {"gamma": agent._gamma, "reward_scale_factor": agent._reward_scale_factor}


def critic_loss(agent: TFAgent, experience: Trajectory) -> tf.Tensor:
    """Returns the loss of an agent's critics, as in training. SAC's is handed its settings."""
    start, step, end = agent._as_transition(experience)
    if not isinstance(agent, SacAgent):
        return agent.critic_loss(start, step.action, end)
    options = {"td_errors_loss_fn": agent._td_errors_loss_fn, **target_options(agent)}
    return agent.critic_loss(start, step.action, end, **options)


def _network_input(agent: TFAgent, observations: types.NestedTensor) -> types.NestedTensor:
    split = agent._observation_and_action_constraint_splitter
    return split(observations)[0] if split else observations


def values_less_targets(agent: TFAgent, experience: Trajectory) -> list[tf.Tensor]:
    """Returns Q(s, a) less the target network's, `[B]`, for a DQN or for each of the critics."""
    start, step, _ = agent._as_transition(experience)
    if hasattr(agent, "_q_network"):
        seen = _network_input(agent, start.observation)
        own, target = (net(seen)[0] for net in (agent._q_network, agent._target_q_network))
        return [tf.gather(own - target, tf.reshape(step.action, [-1]), batch_dims=1)]
    names = [f"critic_network{end}" for end in ("", "_1", "_2")]
    inputs = start.observation, step.action
    return [
        getattr(agent, f"_{name}")(inputs)[0] - getattr(agent, f"_target_{name}")(inputs)[0]
        for name in names
        if hasattr(agent, f"_{name}")
    ]


def q_values(agent: TFAgent, observations: types.NestedTensor) -> tf.Tensor:
    """Returns the `[B, A]` values of a DQN or a C51 without a state, in the rewards' own units."""
    values = agent._q_network(_network_input(agent, observations))[0]
    if isinstance(agent, CategoricalDqnAgent):
        values = tf.reduce_sum(tf.nn.softmax(values) * agent._support, -1)
    return values / agent._reward_scale_factor


def order_critic_optimizer(agent: Td3Agent) -> None:
    """Builds the critics' optimizer, if it is new, with its variables in a fixed order.

    TD3 hands them over in a set's order, which differs in each process. A Keras optimizer saves its
    state by position, so a restore would fail, or give each variable another one's moments.
    """
    optimizer = agent._critic_optimizer
    if isinstance(optimizer, tf.keras.optimizers.Optimizer) and not getattr(optimizer, "_built", 0):
        critics = agent._critic_network_1, agent._critic_network_2
        variables = {id(v): v for critic in critics for v in critic.trainable_variables}
        with tf.init_scope(), tf.name_scope(optimizer.name):
            optimizer.build(list(variables.values()))


def make_sac(make: Callable[..., TFAgent], optimizers: dict[str, types.Optimizer]) -> TFAgent:
    """Returns `make(**optimizers)`, also for an optimizer that SAC's constructor would reject.

    It converts each to Keras' legacy class, and AdamW has none. Such a one is put in afterwards.
    """
    without_legacy = {
        name: optimizer
        for name, optimizer in optimizers.items()
        if isinstance(optimizer, tf.keras.optimizers.Optimizer)
        and not hasattr(tf.keras.optimizers.legacy, type(optimizer).__name__)
    }
    agent = make(**optimizers | dict.fromkeys(without_legacy))
    for name, optimizer in without_legacy.items():
        setattr(agent, f"_{name}", optimizer)
    return agent


def exploration_noise(agent: TFAgent) -> tuple[types.Float, float] | None:
    """Returns the standard deviation and the damping of TD3's or DDPG's noise."""
    if isinstance(agent, DdpgAgent):
        return agent._ou_stddev, agent._ou_damping
    return (agent._exploration_noise_std, 1.0) if isinstance(agent, Td3Agent) else None


def set_collect_policy(agent: TFAgent, policy: TFPolicy) -> None:
    """Replaces the agent's collect policy by one with the same specs of its steps."""
    agent._collect_policy = policy


def convert_windows(
    agent: TFAgent,
    length: int,
    convert: Callable[[Trajectory], Trajectory],
    after_step: Callable[[Trajectory], object] | None,
) -> None:
    """Has an actor-critic train on windows of `length` steps, which `convert` makes two long.

    `after_step` is given the windows of each gradient step.
    """
    as_transition, train = agent._as_transition, agent._train_fn

    def step(experience: Trajectory, **options: Any) -> Any:
        loss_info = train(experience=experience, **options)
        if after_step:
            after_step(experience)
        return loss_info

    agent._as_transition = lambda experience: as_transition(convert(experience))
    agent._train_fn, agent._train_sequence_length = step, length


def convert_actions(
    agent: TFAgent, wrap: Callable[[TFPolicy], TFPolicy], to_own: Callable[[tf.Tensor], tf.Tensor]
) -> None:
    """Has an actor-critic give and take other actions than the ones that it was built on.

    Args:
        agent: It goes on learning on its own actions.
        wrap: Gives the policy over the other actions, for each of the agent's policies.
        to_own: Converts the actions in a batch of experience back.
    """
    unconverted = copy.copy(agent)
    if isinstance(agent, SacAgent):  # It reads the agent's policy and its action spec.
        agent._actions_and_log_probs = unconverted._actions_and_log_probs
    agent._as_transition = lambda experience: unconverted._as_transition(
        experience._replace(action=to_own(tf.convert_to_tensor(experience.action)))
    )
    agent._policy, agent._collect_policy = wrap(agent.policy), wrap(agent.collect_policy)
    agent._action_spec = agent.policy.action_spec
    agent._data_context = agent._collect_data_context = data_converter.DataContext(
        agent.time_step_spec, agent.action_spec, agent.collect_policy.info_spec
    )


def make_support_variable(agent: CategoricalDqnAgent) -> None:
    """Puts one variable in place of the atoms that C51 and its policies each keep."""
    mean = tf.VariableAggregation.MEAN
    support = tf.Variable(agent._support, trainable=False, name="support", aggregation=mean)
    for holder in (agent, *(m for m in agent.submodules if isinstance(m, CategoricalQPolicy))):
        holder._support = support


def categorical_parts(
    agent: CategoricalDqnAgent, experience: Trajectory, training: bool
) -> tuple[Transition, tf.Tensor, tf.Tensor, tf.Tensor, list[tf.Tensor]]:
    """Returns what C51's loss is computed from.

    Returns:
        The transitions, the `[B, A, N]` logits at their starts, the `[B, N]` masses at their ends,
        the N atoms, and the network's own losses.
    """
    start, _, end = transitions = agent._as_transition(experience)
    network, seen = agent._q_network, _network_input(agent, start.observation)
    logits, _ = network(seen, step_type=start.step_type, training=training)
    return transitions, logits, agent._next_q_distribution(end), agent._support, network.losses


def has_stock_categorical_loss(agent: CategoricalDqnAgent) -> bool:
    """Returns whether the agent's class leaves C51's loss as it is."""
    return type(agent)._loss is CategoricalDqnAgent._loss


class _Override:
    """Stands in for a callable of one agent. Each tracing thread (replica) has its own value."""

    def __init__(self, original: Callable[..., Any], is_instance_attribute: bool) -> None:
        self.original = original
        self.is_instance_attribute = is_instance_attribute
        self.by_thread: dict[int, Callable[..., Any]] = {}

    def current(self) -> Callable[..., Any]:
        return self.by_thread.get(threading.get_ident(), self.original)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.current()(*args, **kwargs)


_overrides_lock = threading.Lock()


@contextlib.contextmanager
def overridden(
    agent: TFAgent, name: str, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]
) -> Iterator[None]:
    """Replaces the callable `agent.name` by `wrap(agent.name)`, in this block and this thread.

    It writes to the instance's dictionary, so that checkpoints do not see the change.
    """
    thread = threading.get_ident()
    with _overrides_lock:
        override = getattr(agent, name)
        if not isinstance(override, _Override):
            override = _Override(override, name in vars(agent))
        outer = override.by_thread.get(thread)
        override.by_thread[thread] = wrap(override.current())
        vars(agent)[name] = override
    try:
        yield
    finally:
        with _overrides_lock:
            if outer is None:
                del override.by_thread[thread]
            else:
                override.by_thread[thread] = outer
            if not override.by_thread:
                del vars(agent)[name]
                if override.is_instance_attribute:
                    vars(agent)[name] = override.original
