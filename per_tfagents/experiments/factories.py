"""The agents that a config can name.

A factory takes the two specs, and `gamma`, `n_step` and `train_step_counter` by keyword. Other
settings of an agent are bound on its own class, as in `DdqnAgent.target_update_period = 100`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import gin
import tensorflow as tf
from tf_agents.agents import DqnAgent, SacAgent, TFAgent
from tf_agents.agents.ddpg.critic_network import CriticNetwork
from tf_agents.agents.dqn.dqn_agent import DdqnAgent
from tf_agents.agents.sac.tanh_normal_projection_network import TanhNormalProjectionNetwork
from tf_agents.networks import network, sequential
from tf_agents.networks.actor_distribution_network import ActorDistributionNetwork
from tf_agents.networks.categorical_q_network import CategoricalQNetwork

from per_tfagents._util import checks, gin_names
from per_tfagents.agents.bdqn import exploration as rules
from per_tfagents.agents.bdqn.agent import BdqnAgent
from per_tfagents.agents.bdqn.networks import MlpFeatures
from per_tfagents.agents.categorical import PrioritizedCategoricalDqnAgent
from per_tfagents.prioritization.schedules import LinearSchedule

_FROM_EXPERIMENT = ["time_step_spec", "action_spec", "gamma", "n_step", "train_step_counter"]
_INSTEAD = {
    "sequence_length": "Experiment.n_step",
    "n_step_update": "Experiment.n_step",
    "epsilon_greedy": "the agent factory's epsilon",
    "optimizer": "the agent factory's learning_rate",
    "exploration": "bdqn_agent.exploration",
}
Rate = float | LinearSchedule


def refuse_bindings(configurable: Any, names: Iterable[str]) -> None:
    """Gin would silently ignore a binding for an argument that we pass ourselves."""
    bound = gin.get_bindings(configurable, resolve_references=False)
    for name in names:
        if name in bound:
            raise ValueError(
                f"The binding {configurable.__name__}.{name} would have no effect. Set "
                f"{_INSTEAD.get(name, f'Experiment.{name}')} instead."
            )


def _over_train_steps(name: str, value: Rate, counter: tf.Variable) -> Any:
    if not isinstance(value, LinearSchedule):
        return checks.fraction(name, value)
    schedule = dataclasses.replace(value, step_counter=counter)
    return lambda: tf.cast(schedule(), tf.float32)


def _adam(learning_rate: Rate, epsilon: float = 1e-7) -> tf.keras.optimizers.Optimizer:
    if isinstance(learning_rate, LinearSchedule):
        decay = tf.keras.optimizers.schedules.PolynomialDecay(
            learning_rate.start, learning_rate.steps, learning_rate.end
        )
        return tf.keras.optimizers.Adam(decay, epsilon=epsilon)
    rate = checks.positive("learning_rate", learning_rate)
    return tf.keras.optimizers.Adam(rate, epsilon=epsilon)


def _discrete_agent(
    agent_class: Any, *specs_and_network: Any, n_step: int, **options: Any
) -> TFAgent:
    refuse_bindings(agent_class, ["n_step_update", *options])
    return agent_class(*specs_and_network, n_step_update=n_step, **options)


def _count_actions(agent: str, spec: Any) -> int:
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
    time_step_spec: Any,
    action_spec: Any,
    *,
    gamma: float,
    n_step: int,
    train_step_counter: tf.Variable,
    features: Callable[..., network.Network] = MlpFeatures,
    learning_rate: Rate = 1e-3,
    adam_epsilon: float = 1e-7,
    epsilon: Rate = 0.1,
    double: bool = True,
) -> TFAgent:
    """A stock `DdqnAgent`, or `DqnAgent`, with a linear head on `features(observation_spec)`."""
    head = tf.keras.layers.Dense(_count_actions("DQN", action_spec))
    observation_spec = time_step_spec.observation
    return _discrete_agent(
        DdqnAgent if double else DqnAgent,
        time_step_spec,
        action_spec,
        sequential.Sequential([features(observation_spec), head], input_spec=observation_spec),
        n_step=n_step,
        gamma=gamma,
        optimizer=_adam(learning_rate, adam_epsilon),
        epsilon_greedy=_over_train_steps("epsilon", epsilon, train_step_counter),
        train_step_counter=train_step_counter,
    )


@gin.configurable(module=gin_names.FACTORIES, denylist=_FROM_EXPERIMENT)
def c51_agent(
    time_step_spec: Any,
    action_spec: Any,
    *,
    gamma: float,
    n_step: int,
    train_step_counter: tf.Variable,
    fc_layer_params: Sequence[int] = (128, 128),
    learning_rate: Rate = 1e-3,
    epsilon: Rate = 0.1,
) -> TFAgent:
    """C51 on a stock `CategoricalQNetwork`."""
    _count_actions("C51", action_spec)
    return _discrete_agent(
        PrioritizedCategoricalDqnAgent,
        time_step_spec,
        action_spec,
        CategoricalQNetwork(
            time_step_spec.observation, action_spec, fc_layer_params=fc_layer_params
        ),
        n_step=n_step,
        gamma=gamma,
        optimizer=_adam(learning_rate),
        epsilon_greedy=_over_train_steps("epsilon", epsilon, train_step_counter),
        train_step_counter=train_step_counter,
    )


@gin.configurable(module=gin_names.FACTORIES, denylist=_FROM_EXPERIMENT)
def bdqn_agent(
    time_step_spec: Any,
    action_spec: Any,
    *,
    gamma: float,
    n_step: int,
    train_step_counter: tf.Variable,
    features: Callable[..., network.Network] = MlpFeatures,
    exploration: rules.Exploration | None = None,
    learning_rate: Rate = 1e-3,
    adam_epsilon: float = 1e-7,
) -> TFAgent:
    """A `BdqnAgent` on `features(observation_spec)`, with Thompson sampling by default."""
    _count_actions("BDQN", action_spec)
    return _discrete_agent(
        BdqnAgent,
        time_step_spec,
        action_spec,
        features(time_step_spec.observation),
        n_step=n_step,
        gamma=gamma,
        optimizer=_adam(learning_rate, adam_epsilon),
        exploration=rules.ThompsonSampling() if exploration is None else exploration,
        train_step_counter=train_step_counter,
    )


@gin.configurable(module=gin_names.FACTORIES, denylist=_FROM_EXPERIMENT)
def sac_agent(
    time_step_spec: Any,
    action_spec: Any,
    *,
    gamma: float,
    n_step: int,
    train_step_counter: tf.Variable,
    fc_layer_params: Sequence[int] = (128, 128),
    learning_rate: Rate = 1e-3,
) -> TFAgent:
    """A stock `SacAgent` with a squashed Gaussian policy."""
    if not all(spec.dtype.is_floating for spec in tf.nest.flatten(action_spec)):
        raise ValueError(f"SAC needs a continuous action space, but got {action_spec}.")
    if n_step != 1:
        raise ValueError(f"SAC has one-step targets, but Experiment.n_step is {n_step}.")
    refuse_bindings(SacAgent, ["gamma"])
    observation_spec = time_step_spec.observation
    return SacAgent(
        time_step_spec,
        action_spec,
        critic_network=CriticNetwork(
            (observation_spec, action_spec),
            joint_fc_layer_params=fc_layer_params,
            kernel_initializer="glorot_uniform",
            last_kernel_initializer="glorot_uniform",
        ),
        actor_network=ActorDistributionNetwork(
            observation_spec,
            action_spec,
            fc_layer_params=fc_layer_params,
            continuous_projection_net=TanhNormalProjectionNetwork,
        ),
        actor_optimizer=_adam(learning_rate),
        critic_optimizer=_adam(learning_rate),
        alpha_optimizer=_adam(learning_rate),
        gamma=gamma,
        train_step_counter=train_step_counter,
    )
