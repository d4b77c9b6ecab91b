"""The factories for continuous actions: SAC, TD3 and DDPG."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import gin
import numpy as np
import tensorflow as tf
from tf_agents.agents import DdpgAgent, SacAgent, Td3Agent, TFAgent
from tf_agents.agents.ddpg.actor_network import ActorNetwork
from tf_agents.agents.ddpg.critic_network import CriticNetwork
from tf_agents.agents.sac.tanh_normal_projection_network import TanhNormalProjectionNetwork
from tf_agents.networks import network
from tf_agents.networks.actor_distribution_network import ActorDistributionNetwork
from tf_agents.trajectories import TimeStep
from tf_agents.typing import types

from per_tfagents._compat import stock_agents
from per_tfagents._util import checks, gin_names
from per_tfagents.experiments.factories import options
from per_tfagents.experiments.factories.observations import Features, Observations

# As in Fujimoto et al. 2018. The noise is a share of half of the action's range.
_TAU, _POLICY_DELAY, _TARGET_NOISE, _TARGET_NOISE_CLIP = 0.005, 2, 0.2, 0.5
_UNBOUNDED = 1e30


def _require_continuous(agent: str, action_spec: types.NestedTensorSpec, n_step: int) -> None:
    if not all(spec.dtype.is_floating for spec in tf.nest.flatten(action_spec)):
        raise ValueError(f"{agent} needs a continuous action space, but got {action_spec}.")
    if n_step != 1:
        raise ValueError(f"{agent} has one-step targets, but Experiment.n_step is {n_step}.")


def _half_range(agent: str, spec: types.NestedTensorSpec) -> np.ndarray:
    """Returns half of the range of each entry of the action."""
    if not tf.nest.is_nested(spec) and hasattr(spec, "maximum"):
        half = np.asarray(spec.maximum / 2 - spec.minimum / 2, np.float32)
        if half.max() < _UNBOUNDED:
            return half
    raise ValueError(f"{agent} needs one Box of actions with finite bounds, but got {spec}.")


def _critic(
    observations: Observations, action_spec: types.NestedTensorSpec, sizes: Sequence[int] | None
) -> network.Network:
    head = functools.partial(
        CriticNetwork,
        joint_fc_layer_params=sizes,
        kernel_initializer="glorot_uniform",
        last_kernel_initializer="glorot_uniform",
    )
    return observations.before(head, with_action=action_spec)


def _deterministic_networks(
    observations: Observations, action_spec: types.TensorSpec, sizes: Sequence[int] | None
) -> dict[str, network.Network]:
    """Returns the actor and the critic of TD3 or DDPG, under the agents' names for them."""
    actor = observations.before(lambda spec: ActorNetwork(spec, action_spec, fc_layer_params=sizes))
    return {"actor_network": actor, "critic_network": _critic(observations, action_spec, sizes)}


@gin.configurable(module=gin_names.FACTORIES, denylist=options.FROM_EXPERIMENT)
def sac_agent(
    time_step_spec: TimeStep,
    action_spec: types.NestedTensorSpec,
    *,
    gamma: float,
    n_step: int,
    train_step_counter: tf.Variable,
    fc_layer_params: Sequence[int] = (128, 128),
    learning_rate: options.Rate = 1e-3,
    features: Features | None = None,
    optimizer: options.Optimizer = "adam",
    target_update_period: int | None = None,
    target_update_tau: float | None = None,
    encode_observations: bool | None = None,
    normalize_observations: bool = False,
) -> TFAgent:
    """Makes a stock `SacAgent` with a squashed Gaussian policy.

    Args:
        time_step_spec: The environment's.
        action_spec: The environment's, which must be continuous.
        gamma: The discount factor.
        n_step: The length of the targets, which must be 1.
        train_step_counter: Counts the gradient steps, and drives the schedules.
        fc_layer_params: The sizes of the hidden layers of the actor and of each critic.
        learning_rate: A number, or a `LinearSchedule`, for all the agent's optimizers.
        features: Makes a feature network that comes before the hidden layers. The actor and each
            critic get one of their own.
        optimizer: "adam", "adamw", "rmsprop" or "sgd", or a function of `learning_rate`.
        target_update_period: The train steps between updates of the target networks.
        target_update_tau: The share of the way that each such update goes.
        encode_observations: Whether discrete observations become one-hot, and images go through
            convolutions. By default they do, unless `features` is a network of your own.
        normalize_observations: Whether numbers are scaled by statistics that a run keeps updating.

    Returns:
        The agent.

    Raises:
        ValueError: If the actions are not continuous, or a setting is wrong.
    """
    _require_continuous("SAC", action_spec, n_step)
    sizes = options.layer_sizes(fc_layer_params)
    observations = Observations(
        time_step_spec.observation, features, encode_observations, normalize_observations
    )
    actor = functools.partial(
        ActorDistributionNetwork,
        output_tensor_spec=action_spec,
        fc_layer_params=sizes,
        continuous_projection_net=TanhNormalProjectionNetwork,
    )
    optimizers = {
        f"{part}_optimizer": options.make_optimizer(optimizer, learning_rate)
        for part in ("actor", "critic", "alpha")
    }
    make = functools.partial(
        SacAgent,
        time_step_spec,
        action_spec,
        critic_network=_critic(observations, action_spec, sizes),
        actor_network=observations.before(actor),
        gamma=gamma,
        train_step_counter=train_step_counter,
        **options.target_updates(target_update_period, target_update_tau),
    )
    return stock_agents.make_sac(make, optimizers)


@gin.configurable(module=gin_names.FACTORIES, denylist=options.FROM_EXPERIMENT)
def td3_agent(
    time_step_spec: TimeStep,
    action_spec: types.NestedTensorSpec,
    *,
    gamma: float,
    n_step: int,
    train_step_counter: tf.Variable,
    fc_layer_params: Sequence[int] = (128, 128),
    learning_rate: options.Rate = 1e-3,
    features: Features | None = None,
    exploration_noise: float = 0.1,
    optimizer: options.Optimizer = "adam",
    target_update_period: int | None = None,
    target_update_tau: float | None = None,
    encode_observations: bool | None = None,
    normalize_observations: bool = False,
) -> TFAgent:
    """Makes a stock `Td3Agent`, with the paper's target updates, delay and smoothing by default.

    Args:
        time_step_spec: The environment's.
        action_spec: The environment's, which must be continuous.
        gamma: The discount factor.
        n_step: The length of the targets, which must be 1.
        train_step_counter: Counts the gradient steps, and drives the schedules.
        fc_layer_params: The sizes of the hidden layers of the actor and of each critic.
        learning_rate: A number, or a `LinearSchedule`, for all the agent's optimizers.
        features: Makes a feature network that comes before the hidden layers. The actor and each
            critic get one of their own.
        exploration_noise: The standard deviation of the Gaussian noise while collecting, as a share
            of half of the action's range.
        optimizer: "adam", "adamw", "rmsprop" or "sgd", or a function of `learning_rate`.
        target_update_period: The train steps between updates of the target networks.
        target_update_tau: The share of the way that each such update goes.
        encode_observations: Whether discrete observations become one-hot, and images go through
            convolutions. By default they do, unless `features` is a network of your own.
        normalize_observations: Whether numbers are scaled by statistics that a run keeps updating.

    Returns:
        The agent.

    Raises:
        ValueError: If the actions are not continuous, or a setting is wrong.
    """
    _require_continuous("TD3", action_spec, n_step)
    sizes = options.layer_sizes(fc_layer_params)
    observations = Observations(
        time_step_spec.observation, features, encode_observations, normalize_observations
    )
    scale = _half_range("TD3", action_spec)
    defaults = options.unless_bound(
        Td3Agent,
        target_update_tau=_TAU,
        target_update_period=_POLICY_DELAY,
        actor_update_period=_POLICY_DELAY,
        exploration_noise_std=checks.number("exploration_noise", exploration_noise) * scale,
        target_policy_noise=_TARGET_NOISE * scale,
        target_policy_noise_clip=_TARGET_NOISE_CLIP * scale,
    )
    return Td3Agent(
        time_step_spec,
        action_spec,
        **_deterministic_networks(observations, action_spec, sizes),
        actor_optimizer=options.make_optimizer(optimizer, learning_rate),
        critic_optimizer=options.make_optimizer(optimizer, learning_rate),
        gamma=gamma,
        train_step_counter=train_step_counter,
        **defaults | options.target_updates(target_update_period, target_update_tau),
    )


@gin.configurable(module=gin_names.FACTORIES, denylist=options.FROM_EXPERIMENT)
def ddpg_agent(
    time_step_spec: TimeStep,
    action_spec: types.NestedTensorSpec,
    *,
    gamma: float,
    n_step: int,
    train_step_counter: tf.Variable,
    fc_layer_params: Sequence[int] = (128, 128),
    learning_rate: options.Rate = 1e-3,
    features: Features | None = None,
    exploration_noise: float = 0.1,
    optimizer: options.Optimizer = "adam",
    target_update_period: int | None = None,
    target_update_tau: float | None = None,
    encode_observations: bool | None = None,
    normalize_observations: bool = False,
) -> TFAgent:
    """Makes a stock `DdpgAgent`, with soft target updates and uncorrelated noise by default.

    Args:
        time_step_spec: The environment's.
        action_spec: The environment's, which must be continuous.
        gamma: The discount factor.
        n_step: The length of the targets, which must be 1.
        train_step_counter: Counts the gradient steps, and drives the schedules.
        fc_layer_params: The sizes of the hidden layers of the actor and of each critic.
        learning_rate: A number, or a `LinearSchedule`, for all the agent's optimizers.
        features: Makes a feature network that comes before the hidden layers. The actor and each
            critic get one of their own.
        exploration_noise: The standard deviation of the Gaussian noise while collecting, as a share
            of half of the action's range.
        optimizer: "adam", "adamw", "rmsprop" or "sgd", or a function of `learning_rate`.
        target_update_period: The train steps between updates of the target networks.
        target_update_tau: The share of the way that each such update goes.
        encode_observations: Whether discrete observations become one-hot, and images go through
            convolutions. By default they do, unless `features` is a network of your own.
        normalize_observations: Whether numbers are scaled by statistics that a run keeps updating.

    Returns:
        The agent.

    Raises:
        ValueError: If the actions are not continuous, or a setting is wrong.
    """
    _require_continuous("DDPG", action_spec, n_step)
    sizes = options.layer_sizes(fc_layer_params)
    observations = Observations(
        time_step_spec.observation, features, encode_observations, normalize_observations
    )
    noise = checks.number("exploration_noise", exploration_noise) * _half_range("DDPG", action_spec)
    defaults = options.unless_bound(DdpgAgent, target_update_tau=_TAU, ou_stddev=noise)
    return DdpgAgent(
        time_step_spec,
        action_spec,
        **_deterministic_networks(observations, action_spec, sizes),
        actor_optimizer=options.make_optimizer(optimizer, learning_rate),
        critic_optimizer=options.make_optimizer(optimizer, learning_rate),
        gamma=gamma,
        train_step_counter=train_step_counter,
        **defaults | options.target_updates(target_update_period, target_update_tau),
    )
