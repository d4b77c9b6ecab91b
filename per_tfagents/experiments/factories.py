"""The agents that a config can name.

A factory takes the two specs, and `gamma`, `n_step` and `train_step_counter` by keyword. Other
settings of an agent are bound on its own class, as in `DdqnAgent.target_update_period = 100`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

import gin
import tensorflow as tf
from tf_agents.agents import DqnAgent, SacAgent, TFAgent
from tf_agents.agents.ddpg.critic_network import CriticNetwork
from tf_agents.agents.dqn.dqn_agent import DdqnAgent
from tf_agents.agents.sac.tanh_normal_projection_network import TanhNormalProjectionNetwork
from tf_agents.networks import network, sequential
from tf_agents.networks.actor_distribution_network import ActorDistributionNetwork
from tf_agents.networks.categorical_q_network import CategoricalQNetwork
from tf_agents.trajectories import TimeStep
from tf_agents.typing import types

from per_tfagents._compat import gin_config
from per_tfagents._util import checks, gin_names, limits
from per_tfagents.agents.bdqn import exploration as rules
from per_tfagents.agents.bdqn.agent import BdqnAgent
from per_tfagents.agents.bdqn.networks import MlpFeatures
from per_tfagents.agents.categorical import PrioritizedCategoricalDqnAgent
from per_tfagents.prioritization.schedules import LinearSchedule

_FROM_EXPERIMENT = ["time_step_spec", "action_spec", "gamma", "n_step", "train_step_counter"]
Rate = float | LinearSchedule
Features = Callable[[types.NestedTensorSpec], network.Network]


def _over_train_steps(
    name: str, value: Rate, counter: tf.Variable
) -> float | Callable[[], tf.Tensor]:
    if not isinstance(value, LinearSchedule):
        return checks.fraction(name, value)
    checks.fraction(f"{name}'s start", value.start)
    checks.fraction(f"{name}'s end", value.end)
    schedule = dataclasses.replace(value, step_counter=counter)
    return lambda: tf.cast(schedule(), tf.float32)


def _adam(learning_rate: Rate, epsilon: float = 1e-7) -> tf.keras.optimizers.Optimizer:
    checks.number("adam_epsilon", epsilon)
    if isinstance(learning_rate, LinearSchedule):
        decay = tf.keras.optimizers.schedules.PolynomialDecay(
            learning_rate.start, learning_rate.steps, learning_rate.end
        )
        return tf.keras.optimizers.Adam(decay, epsilon=epsilon)
    rate = checks.positive("learning_rate", learning_rate)
    return tf.keras.optimizers.Adam(rate, epsilon=epsilon)


def _feature_network(features: Features, time_step_spec: TimeStep) -> network.Network:
    if not callable(features) or isinstance(features, tf.keras.layers.Layer):
        raise ValueError(
            f"features must name a network without calling it, like @MlpFeatures, got {features!r}."
        )
    return features(time_step_spec.observation)


def _layer_sizes(sizes: Sequence[int] | None) -> tuple[int, ...] | None:
    if sizes is None:
        return None
    if not isinstance(sizes, list | tuple):
        raise ValueError(f"fc_layer_params must be a tuple, like (128,), got {sizes!r}.")
    return tuple(checks.integer("fc_layer_params", n, 1, limits.LAYER_UNITS) for n in sizes)


def _count_actions(agent: str, spec: types.NestedTensorSpec) -> int:
    if tf.nest.is_nested(spec) or not spec.dtype.is_integer or spec.shape.rank:
        continuous = not tf.nest.is_nested(spec) and spec.dtype.is_floating
        raise ValueError(
            f"{agent} needs a Discrete action space, but this environment's is "
            f"{'continuous' if continuous else 'compound'}: {spec}. For continuous actions, start "
            "from the config pendulum_sac_per."
        )
    return int(spec.maximum) + 1


@gin.configurable(module=gin_names.FACTORIES, denylist=_FROM_EXPERIMENT)
def dqn_agent(
    time_step_spec: TimeStep,
    action_spec: types.NestedTensorSpec,
    *,
    gamma: float,
    n_step: int,
    train_step_counter: tf.Variable,
    features: Features = MlpFeatures,
    learning_rate: Rate = 1e-3,
    adam_epsilon: float = 1e-7,
    epsilon: Rate = 0.1,
    double: bool = True,
) -> TFAgent:
    """Makes a stock `DdqnAgent` or `DqnAgent`, with a linear head on a feature network.

    Args:
        time_step_spec: The environment's.
        action_spec: The environment's, which must be one discrete action.
        gamma: The discount factor.
        n_step: The length of the targets.
        train_step_counter: Counts the gradient steps, and drives the schedules.
        features: Makes the feature network from the observation spec.
        learning_rate: Adam's.
        adam_epsilon: Adam's.
        epsilon: The chance of a random action while collecting.
        double: Whether the targets are Double DQN's. The bindings of `DdqnAgent` apply either
            way, so that this changes nothing else.

    Returns:
        The agent.

    Raises:
        ValueError: If the actions are not discrete, or a setting is wrong.
    """
    head = tf.keras.layers.Dense(_count_actions("DQN", action_spec))
    layers = [_feature_network(features, time_step_spec), head]
    arguments = {
        "time_step_spec": time_step_spec,
        "action_spec": action_spec,
        "q_network": sequential.Sequential(layers, input_spec=time_step_spec.observation),
        "n_step_update": n_step,
        "gamma": gamma,
        "optimizer": _adam(learning_rate, adam_epsilon),
        "epsilon_greedy": _over_train_steps("epsilon", epsilon, train_step_counter),
        "train_step_counter": train_step_counter,
    }
    if checks.boolean("double", double):
        return DdqnAgent(**arguments)
    own = gin.get_bindings(DqnAgent, resolve_references=False)
    return DqnAgent(**arguments, **gin_config.borrow_bindings(DdqnAgent, leave={*arguments, *own}))


@gin.configurable(module=gin_names.FACTORIES, denylist=_FROM_EXPERIMENT)
def c51_agent(
    time_step_spec: TimeStep,
    action_spec: types.NestedTensorSpec,
    *,
    gamma: float,
    n_step: int,
    train_step_counter: tf.Variable,
    fc_layer_params: Sequence[int] = (128, 128),
    learning_rate: Rate = 1e-3,
    epsilon: Rate = 0.1,
) -> TFAgent:
    """Makes a C51 agent on a stock `CategoricalQNetwork`.

    Args:
        time_step_spec: The environment's.
        action_spec: The environment's, which must be one discrete action.
        gamma: The discount factor.
        n_step: The length of the targets.
        train_step_counter: Counts the gradient steps, and drives the schedules.
        fc_layer_params: The sizes of the hidden layers.
        learning_rate: Adam's.
        epsilon: The chance of a random action while collecting.

    Returns:
        The agent.

    Raises:
        ValueError: If the actions are not discrete, or a setting is wrong.
    """
    _count_actions("C51", action_spec)
    return PrioritizedCategoricalDqnAgent(
        time_step_spec,
        action_spec,
        CategoricalQNetwork(
            time_step_spec.observation, action_spec, fc_layer_params=_layer_sizes(fc_layer_params)
        ),
        n_step_update=n_step,
        gamma=gamma,
        optimizer=_adam(learning_rate),
        epsilon_greedy=_over_train_steps("epsilon", epsilon, train_step_counter),
        train_step_counter=train_step_counter,
    )


@gin.configurable(module=gin_names.FACTORIES, denylist=_FROM_EXPERIMENT)
def bdqn_agent(
    time_step_spec: TimeStep,
    action_spec: types.NestedTensorSpec,
    *,
    gamma: float,
    n_step: int,
    train_step_counter: tf.Variable,
    features: Features = MlpFeatures,
    exploration: rules.Exploration | None = None,
    learning_rate: Rate = 1e-3,
    adam_epsilon: float = 1e-7,
) -> TFAgent:
    """Makes a `BdqnAgent` on a feature network.

    Args:
        time_step_spec: The environment's.
        action_spec: The environment's, which must be one discrete action.
        gamma: The discount factor.
        n_step: The length of the targets.
        train_step_counter: Counts the gradient steps, and drives the schedules.
        features: Makes the feature network from the observation spec.
        exploration: The rule for collecting. The default is Thompson sampling.
        learning_rate: Adam's.
        adam_epsilon: Adam's.

    Returns:
        The agent.

    Raises:
        ValueError: If the actions are not discrete, or a setting is wrong.
    """
    _count_actions("BDQN", action_spec)
    return BdqnAgent(
        time_step_spec,
        action_spec,
        _feature_network(features, time_step_spec),
        n_step_update=n_step,
        gamma=gamma,
        optimizer=_adam(learning_rate, adam_epsilon),
        exploration=rules.ThompsonSampling() if exploration is None else exploration,
        train_step_counter=train_step_counter,
    )


@gin.configurable(module=gin_names.FACTORIES, denylist=_FROM_EXPERIMENT)
def sac_agent(
    time_step_spec: TimeStep,
    action_spec: types.NestedTensorSpec,
    *,
    gamma: float,
    n_step: int,
    train_step_counter: tf.Variable,
    fc_layer_params: Sequence[int] = (128, 128),
    learning_rate: Rate = 1e-3,
) -> TFAgent:
    """Makes a stock `SacAgent` with a squashed Gaussian policy.

    Args:
        time_step_spec: The environment's.
        action_spec: The environment's, which must be continuous.
        gamma: The discount factor.
        n_step: The length of the targets, which must be 1.
        train_step_counter: Counts the gradient steps, and drives the schedules.
        fc_layer_params: The sizes of the hidden layers of the actor and the critics.
        learning_rate: Adam's, for the actor, the critics and the temperature.

    Returns:
        The agent.

    Raises:
        ValueError: If the actions are not continuous, or a setting is wrong.
    """
    if not all(spec.dtype.is_floating for spec in tf.nest.flatten(action_spec)):
        raise ValueError(f"SAC needs a continuous action space, but got {action_spec}.")
    if n_step != 1:
        raise ValueError(f"SAC has one-step targets, but Experiment.n_step is {n_step}.")
    sizes = _layer_sizes(fc_layer_params)
    observation_spec = time_step_spec.observation
    return SacAgent(
        time_step_spec,
        action_spec,
        critic_network=CriticNetwork(
            (observation_spec, action_spec),
            joint_fc_layer_params=sizes,
            kernel_initializer="glorot_uniform",
            last_kernel_initializer="glorot_uniform",
        ),
        actor_network=ActorDistributionNetwork(
            observation_spec,
            action_spec,
            fc_layer_params=sizes,
            continuous_projection_net=TanhNormalProjectionNetwork,
        ),
        actor_optimizer=_adam(learning_rate),
        critic_optimizer=_adam(learning_rate),
        alpha_optimizer=_adam(learning_rate),
        gamma=gamma,
        train_step_counter=train_step_counter,
    )
