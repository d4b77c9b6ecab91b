"""The factories for discrete actions: our value agent, DQN, C51 and the Bayesian DDQN."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import gin
import tensorflow as tf
from tf_agents.agents import CategoricalDqnAgent, DqnAgent, TFAgent
from tf_agents.agents.dqn.dqn_agent import DdqnAgent
from tf_agents.networks import network, sequential
from tf_agents.networks.categorical_q_network import CategoricalQNetwork
from tf_agents.typing import types

from per_tfagents._compat import gin_config, stock_agents
from per_tfagents._util import checks
from per_tfagents.agents.bdqn import exploration as rules
from per_tfagents.agents.bdqn.agent import BdqnAgent
from per_tfagents.agents.categorical import PrioritizedCategoricalDqnAgent
from per_tfagents.agents.factories import networks, options
from per_tfagents.agents.factories.observations import Observations
from per_tfagents.agents.factories.options import SPLITTER, Shared
from per_tfagents.agents.value.agent import ValueAgent

_NARROWEST_SUPPORT = 1e-12


def _count_actions(agent: str, spec: types.NestedTensorSpec) -> int:
    if tf.nest.is_nested(spec) or not spec.dtype.is_integer or spec.shape.rank:
        raise ValueError(
            f"{agent} needs a Discrete action space, but got {spec}. The default agent takes "
            "continuous, MultiDiscrete and MultiBinary actions too."
        )
    return int(spec.maximum) + 1


@options.factory
def value_agent(
    shared: Shared,
    *,
    head: str = "scalar",
    dueling: bool = False,
    noisy: bool = False,
    munchausen: bool = True,
    double: bool | None = None,
    layer_norm: bool = True,
    recurrent: bool = False,
    fc_layer_params: Sequence[int] = (),
    epsilon: options.Rate = 0.05,
    observation_and_action_constraint_splitter: types.Splitter | None = None,
) -> TFAgent:
    """Makes a `ValueAgent`, which is the default for discrete actions.

    Args:
        shared: The arguments of every factory.
        head: "scalar", "categorical" or "quantile".
        dueling: Whether the head adds up a state's value and each action's advantage.
        noisy: Whether the layers after the features have learned noise.
        munchausen: Whether the targets are Munchausen's.
        double: Whether they are Double DQN's. By default they are unless `munchausen`.
        layer_norm: Whether each dense layer is normalized, but for those of your own `features`.
        recurrent: Whether an LSTM follows the features, for a task that needs memory.
        fc_layer_params: The sizes of hidden layers between the features and the head.
        epsilon: The share of random actions while collecting, or a `LinearSchedule`.
        observation_and_action_constraint_splitter: As for `dqn_agent`.

    Raises:
        ValueError: If the actions are not discrete or too many, or a setting is wrong.
    """
    splitter = observation_and_action_constraint_splitter or options.bound_on(SPLITTER, ValueAgent)
    return ValueAgent(
        torso=Observations(shared, splitter, layer_norm=layer_norm).torso(),
        optimizer=shared.new_optimizer(),
        head=head,
        dueling=dueling,
        noisy=noisy,
        munchausen=munchausen,
        double=double,
        layer_norm=layer_norm,
        recurrent=recurrent,
        fc_layer_params=fc_layer_params,
        n_step_update=shared.n_step,
        epsilon_greedy=epsilon,
        observation_and_action_constraint_splitter=splitter,
        **shared.arguments(ValueAgent),
    )


@options.factory
def dqn_agent(
    shared: Shared,
    *,
    epsilon: options.Rate = 0.1,
    double: bool = True,
    dueling: bool = False,
    observation_and_action_constraint_splitter: types.Splitter | None = None,
) -> TFAgent:
    """Makes a stock `DdqnAgent` or `DqnAgent`, with a linear head on a feature network.

    Args:
        shared: The arguments of every factory.
        epsilon: The chance of a random action while collecting, or a `LinearSchedule`.
        double: Whether the targets are Double DQN's. The bindings of `DdqnAgent` apply either
            way, so that this changes nothing else.
        dueling: Whether the head adds up a state's value and each action's advantage.
        observation_and_action_constraint_splitter: As for the stock agents. A run passes one for
            `Experiment.action_mask`.

    Raises:
        ValueError: If the actions are not discrete, or a setting is wrong.
    """
    num_actions = _count_actions("DQN", shared.action_spec)
    head = networks.DuelingHead if checks.boolean("dueling", dueling) else tf.keras.layers.Dense
    is_double = checks.boolean("double", double)
    classes = (DdqnAgent, DqnAgent) if is_double else (DqnAgent, DdqnAgent)
    splitter = observation_and_action_constraint_splitter or options.bound_on(SPLITTER, *classes)
    observations = Observations(shared, splitter)
    last_layer = head(num_actions)
    layers = [observations.feature_network(), last_layer]
    arguments = shared.arguments(*classes) | {
        "q_network": sequential.Sequential(layers, input_spec=observations.input_spec),
        "n_step_update": shared.n_step,
        "optimizer": shared.new_optimizer(),
        "epsilon_greedy": shared.scheduled("epsilon", epsilon),
        SPLITTER: splitter,
    }
    if double:
        return DdqnAgent(**arguments)
    own = gin.get_bindings(DqnAgent, resolve_references=False)
    return DqnAgent(**arguments, **gin_config.borrow_bindings(DdqnAgent, leave={*arguments, *own}))


@options.factory
def c51_agent(
    shared: Shared,
    *,
    fc_layer_params: Sequence[int] = (128, 128),
    epsilon: options.Rate = 0.1,
    dueling: bool = False,
    fit_support: bool = True,
    observation_and_action_constraint_splitter: types.Splitter | None = None,
) -> TFAgent:
    """Makes a C51 agent on a stock `CategoricalQNetwork`.

    Args:
        shared: The arguments of every factory.
        fc_layer_params: The sizes of the hidden layers.
        epsilon: The chance of a random action while collecting, or a `LinearSchedule`.
        dueling: Whether values and advantages each have hidden layers of their own.
        fit_support: Whether the support widens to hold the returns. It starts from the agent's
            `min_q_value` and `max_q_value` if they are bound, and otherwise from 0. With False,
            returns are clipped to those two, as published.
        observation_and_action_constraint_splitter: As for `dqn_agent`.

    Raises:
        ValueError: If the actions are not discrete, or a setting is wrong.
    """
    _count_actions("C51", shared.action_spec)
    sizes, is_dueling = checks.layer_sizes(fc_layer_params), checks.boolean("dueling", dueling)
    classes = PrioritizedCategoricalDqnAgent, CategoricalDqnAgent
    splitter = observation_and_action_constraint_splitter or options.bound_on(SPLITTER, *classes)

    def head(spec: types.TensorSpec) -> network.Network:
        kind = networks.DuelingCategoricalNetwork if is_dueling else CategoricalQNetwork
        return kind(spec, shared.action_spec, fc_layer_params=sizes)

    support = {"min_q_value": -_NARROWEST_SUPPORT, "max_q_value": _NARROWEST_SUPPORT}
    is_unbound = all(options.unless_bound(each, **support) == support for each in classes)
    agent = PrioritizedCategoricalDqnAgent(
        categorical_q_network=Observations(shared, splitter).before(head),
        n_step_update=shared.n_step,
        optimizer=shared.new_optimizer(),
        epsilon_greedy=shared.scheduled("epsilon", epsilon),
        observation_and_action_constraint_splitter=splitter,
        **shared.arguments(*classes),
        **support if checks.boolean("fit_support", fit_support) and is_unbound else {},
    )
    if fit_support:
        stock_agents.make_support_variable(agent)
    return agent


@options.factory
def bdqn_agent(
    shared: Shared,
    *,
    exploration: rules.Exploration | None = None,
    value_scale: float | str | None = None,
    observation_and_action_constraint_splitter: types.Splitter | None = None,
) -> TFAgent:
    """Makes a `BdqnAgent` on a feature network.

    Args:
        shared: The arguments of every factory.
        exploration: The rule for collecting. The default is Thompson sampling, which with
            "auto" draws again every 20 steps, and with another `value_scale` in loops.
        value_scale: "auto" for a new task, which also gives the network of `value_agent`, beside
            random features. `BdqnAgent` describes the other choices.
        observation_and_action_constraint_splitter: As for `dqn_agent`.

    Raises:
        ValueError: If the actions are not discrete, or a setting is wrong.
    """
    _count_actions("BDQN", shared.action_spec)
    splitter = observation_and_action_constraint_splitter or options.bound_on(SPLITTER, BdqnAgent)
    scale = {} if value_scale is None else {"value_scale": value_scale}
    value_scale = options.bound_on("value_scale", BdqnAgent) if value_scale is None else value_scale
    redraw: dict[str, Any] = {"resample_in_loops": True} if scale else {}
    if value_scale == "auto":  # Its repeat penalty changes the scores, so a loop would not show.
        redraw = options.unless_bound(rules.ThompsonSampling, resample_period=20)
    rule = rules.ThompsonSampling(**redraw) if exploration is None else exploration
    if isinstance(rule, rules.Exploration):  # Other runs of the experiment must not share it.
        rule = copy.deepcopy(rule) if rule.variables else copy.copy(rule)
    if value_scale == "auto":  # Each gets a normalizer, since the policies' must stand still.
        features = {
            name: Observations(shared, splitter, layer_norm=True).torso_beside_random_features()
            for name in ("feature_network", "target_feature_network")
        }
    else:
        observations = Observations(shared, splitter, is_fixed=value_scale is not None)
        features = {"feature_network": observations.feature_network()}
    return BdqnAgent(
        **features,
        n_step_update=shared.n_step,
        optimizer=shared.new_optimizer(),
        exploration=rule,
        observation_and_action_constraint_splitter=splitter,
        **shared.arguments(BdqnAgent) | scale,
    )
