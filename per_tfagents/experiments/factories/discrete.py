"""The factories for discrete actions: DQN, C51 and the Bayesian DDQN."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import gin
import tensorflow as tf
from tf_agents.agents import DqnAgent, TFAgent
from tf_agents.agents.dqn.dqn_agent import DdqnAgent
from tf_agents.networks import network, sequential
from tf_agents.networks.categorical_q_network import CategoricalQNetwork
from tf_agents.trajectories import TimeStep
from tf_agents.typing import types

from per_tfagents._compat import gin_config
from per_tfagents._util import checks, gin_names
from per_tfagents.agents.bdqn import exploration as rules
from per_tfagents.agents.bdqn.agent import BdqnAgent
from per_tfagents.agents.categorical import PrioritizedCategoricalDqnAgent
from per_tfagents.experiments.factories import networks, options
from per_tfagents.experiments.factories.observations import Features, Observations


def _count_actions(agent: str, spec: types.NestedTensorSpec) -> int:
    if tf.nest.is_nested(spec) or not spec.dtype.is_integer or spec.shape.rank:
        continuous = not tf.nest.is_nested(spec) and spec.dtype.is_floating
        raise ValueError(
            f"{agent} needs a Discrete action space, but this environment's is "
            f"{'continuous' if continuous else 'compound'}: {spec}. For continuous actions, start "
            "from the config pendulum_sac_per."
        )
    return int(spec.maximum) + 1


@gin.configurable(module=gin_names.FACTORIES, denylist=options.FROM_EXPERIMENT)
def dqn_agent(
    time_step_spec: TimeStep,
    action_spec: types.NestedTensorSpec,
    *,
    gamma: float,
    n_step: int,
    train_step_counter: tf.Variable,
    features: Features | None = None,
    learning_rate: options.Rate = 1e-3,
    adam_epsilon: float = options.ADAM_EPSILON,
    epsilon: options.Rate = 0.1,
    double: bool = True,
    dueling: bool = False,
    optimizer: options.Optimizer = "adam",
    target_update_period: int | None = None,
    target_update_tau: float | None = None,
    encode_observations: bool | None = None,
    normalize_observations: bool = False,
    observation_and_action_constraint_splitter: types.Splitter | None = None,
) -> TFAgent:
    """Makes a stock `DdqnAgent` or `DqnAgent`, with a linear head on a feature network.

    Args:
        time_step_spec: The environment's.
        action_spec: The environment's, which must be one discrete action.
        gamma: The discount factor.
        n_step: The length of the targets.
        train_step_counter: Counts the gradient steps, and drives the schedules.
        features: Makes the feature network from the observation spec. The default is `MlpFeatures`.
        learning_rate: A number, or a `LinearSchedule`.
        adam_epsilon: The epsilon of Adam and AdamW.
        epsilon: The chance of a random action while collecting, or a `LinearSchedule`.
        double: Whether the targets are Double DQN's. The bindings of `DdqnAgent` apply either
            way, so that this changes nothing else.
        dueling: Whether the head adds up a state's value and each action's advantage.
        optimizer: "adam", "adamw", "rmsprop" or "sgd", or a function of `learning_rate`.
        target_update_period: The train steps between updates of the target networks.
        target_update_tau: The share of the way that each such update goes.
        encode_observations: Whether discrete observations become one-hot, and images go through
            convolutions. By default they do, unless `features` is a network of your own.
        normalize_observations: Whether numbers are scaled by statistics that a run keeps updating.
        observation_and_action_constraint_splitter: As for the stock agents. A run passes one for
            `Experiment.action_mask`.

    Returns:
        The agent.

    Raises:
        ValueError: If the actions are not discrete, or a setting is wrong.
    """
    num_actions = _count_actions("DQN", action_spec)
    head = networks.DuelingHead if checks.boolean("dueling", dueling) else tf.keras.layers.Dense
    classes = (DdqnAgent,) if checks.boolean("double", double) else (DqnAgent, DdqnAgent)
    splitter = options.find_splitter(observation_and_action_constraint_splitter, *classes)
    observations = Observations(
        time_step_spec.observation, features, encode_observations, normalize_observations, splitter
    )
    last_layer = head(num_actions)
    layers = [observations.feature_network(), last_layer]
    arguments = {
        "time_step_spec": time_step_spec,
        "action_spec": action_spec,
        "q_network": sequential.Sequential(layers, input_spec=observations.input_spec),
        "n_step_update": n_step,
        "gamma": gamma,
        "optimizer": options.make_optimizer(optimizer, learning_rate, adam_epsilon),
        "epsilon_greedy": options.over_train_steps("epsilon", epsilon, train_step_counter),
        "train_step_counter": train_step_counter,
        options.SPLITTER: splitter,
        **options.target_updates(target_update_period, target_update_tau),
    }
    if double:
        return DdqnAgent(**arguments)
    own = gin.get_bindings(DqnAgent, resolve_references=False)
    return DqnAgent(**arguments, **gin_config.borrow_bindings(DdqnAgent, leave={*arguments, *own}))


@gin.configurable(module=gin_names.FACTORIES, denylist=options.FROM_EXPERIMENT)
def c51_agent(
    time_step_spec: TimeStep,
    action_spec: types.NestedTensorSpec,
    *,
    gamma: float,
    n_step: int,
    train_step_counter: tf.Variable,
    fc_layer_params: Sequence[int] = (128, 128),
    learning_rate: options.Rate = 1e-3,
    epsilon: options.Rate = 0.1,
    features: Features | None = None,
    dueling: bool = False,
    optimizer: options.Optimizer = "adam",
    target_update_period: int | None = None,
    target_update_tau: float | None = None,
    encode_observations: bool | None = None,
    normalize_observations: bool = False,
    observation_and_action_constraint_splitter: types.Splitter | None = None,
) -> TFAgent:
    """Makes a C51 agent on a stock `CategoricalQNetwork`.

    Args:
        time_step_spec: The environment's.
        action_spec: The environment's, which must be one discrete action.
        gamma: The discount factor.
        n_step: The length of the targets.
        train_step_counter: Counts the gradient steps, and drives the schedules.
        fc_layer_params: The sizes of the hidden layers.
        learning_rate: A number, or a `LinearSchedule`.
        epsilon: The chance of a random action while collecting, or a `LinearSchedule`.
        features: Makes a feature network that comes before the hidden layers.
        dueling: Whether values and advantages each have hidden layers of their own.
        optimizer: "adam", "adamw", "rmsprop" or "sgd", or a function of `learning_rate`.
        target_update_period: The train steps between updates of the target networks.
        target_update_tau: The share of the way that each such update goes.
        encode_observations: Whether discrete observations become one-hot, and images go through
            convolutions. By default they do, unless `features` is a network of your own.
        normalize_observations: Whether numbers are scaled by statistics that a run keeps updating.
        observation_and_action_constraint_splitter: As for the stock agents. A run passes one for
            `Experiment.action_mask`.

    Returns:
        The agent.

    Raises:
        ValueError: If the actions are not discrete, or a setting is wrong.
    """
    _count_actions("C51", action_spec)
    sizes, is_dueling = options.layer_sizes(fc_layer_params), checks.boolean("dueling", dueling)
    splitter = options.find_splitter(
        observation_and_action_constraint_splitter, PrioritizedCategoricalDqnAgent
    )
    observations = Observations(
        time_step_spec.observation, features, encode_observations, normalize_observations, splitter
    )

    def head(spec: types.TensorSpec) -> network.Network:
        kind = networks.DuelingCategoricalNetwork if is_dueling else CategoricalQNetwork
        return kind(spec, action_spec, fc_layer_params=sizes)

    return PrioritizedCategoricalDqnAgent(
        time_step_spec,
        action_spec,
        observations.before(head),
        n_step_update=n_step,
        gamma=gamma,
        optimizer=options.make_optimizer(optimizer, learning_rate),
        epsilon_greedy=options.over_train_steps("epsilon", epsilon, train_step_counter),
        train_step_counter=train_step_counter,
        observation_and_action_constraint_splitter=splitter,
        **options.target_updates(target_update_period, target_update_tau),
    )


@gin.configurable(module=gin_names.FACTORIES, denylist=options.FROM_EXPERIMENT)
def bdqn_agent(
    time_step_spec: TimeStep,
    action_spec: types.NestedTensorSpec,
    *,
    gamma: float,
    n_step: int,
    train_step_counter: tf.Variable,
    features: Features | None = None,
    exploration: rules.Exploration | None = None,
    value_scale: float | None = None,
    learning_rate: options.Rate = 1e-3,
    adam_epsilon: float = options.ADAM_EPSILON,
    optimizer: options.Optimizer = "adam",
    target_update_period: int | None = None,
    target_update_tau: float | None = None,
    encode_observations: bool | None = None,
    normalize_observations: bool = False,
    observation_and_action_constraint_splitter: types.Splitter | None = None,
) -> TFAgent:
    """Makes a `BdqnAgent` on a feature network.

    Args:
        time_step_spec: The environment's.
        action_spec: The environment's, which must be one discrete action.
        gamma: The discount factor.
        n_step: The length of the targets.
        train_step_counter: Counts the gradient steps, and drives the schedules.
        features: Makes the feature network from the observation spec. The default is `MlpFeatures`.
        exploration: The rule for collecting. The default is Thompson sampling, which with
            `value_scale` draws again in loops.
        value_scale: The rough size of the best discounted return. See `BdqnAgent`.
        learning_rate: A number, or a `LinearSchedule`.
        adam_epsilon: The epsilon of Adam and AdamW.
        optimizer: "adam", "adamw", "rmsprop" or "sgd", or a function of `learning_rate`.
        target_update_period: The train steps between updates of the target networks.
        target_update_tau: The share of the way that each such update goes.
        encode_observations: Whether discrete observations become one-hot, and images go through
            convolutions. By default they do, unless `features` is a network of your own.
        normalize_observations: Whether numbers are scaled by statistics that a run keeps updating.
        observation_and_action_constraint_splitter: As for the stock agents. A run passes one for
            `Experiment.action_mask`.

    Returns:
        The agent.

    Raises:
        ValueError: If the actions are not discrete, or a setting is wrong.
    """
    _count_actions("BDQN", action_spec)
    if value_scale is not None and normalize_observations:
        raise ValueError(
            "With value_scale, the features must not change between refits, as they would under "
            "normalize_observations. MlpFourierFeatures scales its own inputs."
        )
    splitter = options.find_splitter(observation_and_action_constraint_splitter, BdqnAgent)
    observations = Observations(
        time_step_spec.observation, features, encode_observations, normalize_observations, splitter
    )
    scale: dict[str, Any] = {} if value_scale is None else {"value_scale": value_scale}
    in_loops = {"resample_in_loops": True} if scale else {}
    rule = rules.ThompsonSampling(**in_loops) if exploration is None else exploration
    if isinstance(rule, rules.Exploration):  # Other runs of the experiment must not share it.
        rule = copy.deepcopy(rule) if rule.variables else copy.copy(rule)
    return BdqnAgent(
        time_step_spec,
        action_spec,
        observations.feature_network(),
        n_step_update=n_step,
        gamma=gamma,
        optimizer=options.make_optimizer(optimizer, learning_rate, adam_epsilon),
        exploration=rule,
        **scale,
        train_step_counter=train_step_counter,
        observation_and_action_constraint_splitter=splitter,
        **options.target_updates(target_update_period, target_update_tau),
    )
