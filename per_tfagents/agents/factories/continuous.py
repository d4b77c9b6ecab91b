"""The factories for continuous actions: SAC, TD3 and DDPG."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tf_agents.agents import DdpgAgent, SacAgent, Td3Agent, TFAgent
from tf_agents.agents.ddpg.actor_network import ActorNetwork
from tf_agents.agents.ddpg.critic_network import CriticNetwork
from tf_agents.agents.sac.tanh_normal_projection_network import TanhNormalProjectionNetwork
from tf_agents.networks.actor_distribution_network import ActorDistributionNetwork
from tf_agents.trajectories import Trajectory

from per_tfagents._compat import stock_agents
from per_tfagents._util import checks
from per_tfagents.agents import rewards
from per_tfagents.agents.bdqn import networks
from per_tfagents.agents.factories import actions, options
from per_tfagents.agents.factories.networks import Features
from per_tfagents.agents.factories.observations import Observations
from per_tfagents.agents.factories.options import Shared

# As in Fujimoto et al. 2018. The noise is a share of half of the action's range.
_TAU, _POLICY_DELAY, _TARGET_NOISE, _TARGET_NOISE_CLIP = 0.005, 2, 0.2, 0.5


def _normalized_relu(rows: tf.Tensor) -> tf.Tensor:
    return tf.nn.relu(networks.layer_norm(rows))


class _ActorCritic:
    """What the three factories have in common.

    Attributes:
        spec: The actions that the agent learns on.
        half_range: Half of the range of each of their entries.
    """

    def __init__(
        self, name: str, shared: Shared, sizes: Sequence[int], layer_norm: bool, scale_rewards: bool
    ) -> None:
        self._box = actions.Box(name, shared.action_spec)
        self._shared = shared
        self._sizes = checks.layer_sizes(sizes)
        self._layer_norm = checks.boolean("layer_norm", layer_norm)
        self._scale_rewards = checks.boolean("scale_rewards", scale_rewards)
        self.spec = self._box.unit_spec if shared.rescale else shared.action_spec
        self.half_range = np.float32(self.spec.maximum / 2 - self.spec.minimum / 2)

    def arguments(self, actor: Features) -> dict[str, Any]:
        """Returns the networks and the action spec, under the agents' names for them."""
        observations = Observations(self._shared)
        critic = functools.partial(
            CriticNetwork,
            joint_fc_layer_params=self._sizes,
            kernel_initializer="glorot_uniform",
            last_kernel_initializer="glorot_uniform",
            **{"activation_fn": _normalized_relu} if self._layer_norm else {},
        )
        actor = functools.partial(actor, output_tensor_spec=self.spec, fc_layer_params=self._sizes)
        return {
            "action_spec": self.spec,
            "critic_network": observations.before(critic, with_action=self.spec),
            "actor_network": observations.before(actor),
        }

    def optimizers(self, *parts: str) -> dict[str, Any]:
        """Returns a new optimizer for the actor, for the critics and for each further part."""
        return {
            f"{part}_optimizer": self._shared.new_optimizer()
            for part in ("actor", "critic", *parts)
        }

    def finished(self, agent: TFAgent) -> TFAgent:
        """Gives the agent its targets, the environment's units, and noise for each environment."""
        steps, gamma = self._shared.n_step, self._shared.gamma
        unit = rewards.RewardUnit() if self._scale_rewards else None

        def as_one_step(windows: Trajectory) -> Trajectory:
            if unit is not None:
                windows = windows._replace(reward=windows.reward / unit(windows))
            return rewards.as_one_step(windows, gamma) if steps > 1 else windows

        stock_agents.convert_windows(agent, steps + 1, as_one_step, unit.update if unit else None)
        agent.reward_unit = unit
        if noise := stock_agents.exploration_noise(agent):
            stock_agents.set_collect_policy(agent, actions.NoisyPolicy(agent.policy, *noise))
        if self.spec != self._shared.action_spec:
            in_box = functools.partial(actions.BoxPolicy, box=self._box)
            stock_agents.convert_actions(agent, in_box, self._box.to_unit)
        return agent


@options.factory
def sac_agent(
    shared: Shared,
    *,
    fc_layer_params: Sequence[int] = (128, 128),
    layer_norm: bool = False,
    scale_rewards: bool = False,
) -> TFAgent:
    """Makes a stock `SacAgent` with a squashed Gaussian policy.

    An n-step target leaves out the entropy of the steps in between.

    Args:
        shared: The arguments of every factory.
        fc_layer_params: The sizes of the hidden layers of the actor and of each critic.
        layer_norm: Whether the critics' layers are normalized before their ReLU.
        scale_rewards: Whether rewards are divided by their typical size, so that the agent learns
            the same in any units.

    Raises:
        ValueError: If the actions are not one bounded Box, or a setting is wrong.
    """
    parts = _ActorCritic("SAC", shared, fc_layer_params, layer_norm, scale_rewards)
    actor = functools.partial(
        ActorDistributionNetwork, continuous_projection_net=TanhNormalProjectionNetwork
    )
    arguments = shared.arguments(SacAgent, period=1, tau=_TAU) | parts.arguments(actor)
    make = functools.partial(SacAgent, **arguments)
    return parts.finished(stock_agents.make_sac(make, parts.optimizers("alpha")))


@options.factory
def td3_agent(
    shared: Shared,
    *,
    fc_layer_params: Sequence[int] = (128, 128),
    exploration_noise: float = 0.1,
    layer_norm: bool = False,
    scale_rewards: bool = False,
) -> TFAgent:
    """Makes a stock `Td3Agent`, with the paper's target updates, delay and smoothing by default.

    Args:
        shared: The arguments of every factory.
        fc_layer_params: The sizes of the hidden layers of the actor and of each critic.
        exploration_noise: The standard deviation of the Gaussian noise while collecting, as a share
            of half of the action's range.
        layer_norm: As for `sac_agent`.
        scale_rewards: As for `sac_agent`.

    Raises:
        ValueError: If the actions are not one bounded Box, or a setting is wrong.
    """
    parts = _ActorCritic("TD3", shared, fc_layer_params, layer_norm, scale_rewards)
    defaults = options.unless_bound(
        Td3Agent,
        actor_update_period=_POLICY_DELAY,
        exploration_noise_std=checks.number("exploration_noise", exploration_noise)
        * parts.half_range,
        target_policy_noise=_TARGET_NOISE * parts.half_range,
        target_policy_noise_clip=_TARGET_NOISE_CLIP * parts.half_range,
    )
    arguments = defaults | shared.arguments(Td3Agent, period=_POLICY_DELAY, tau=_TAU)
    return parts.finished(
        Td3Agent(**arguments | parts.arguments(ActorNetwork) | parts.optimizers())
    )


@options.factory
def ddpg_agent(
    shared: Shared,
    *,
    fc_layer_params: Sequence[int] = (128, 128),
    exploration_noise: float = 0.1,
    layer_norm: bool = False,
    scale_rewards: bool = False,
) -> TFAgent:
    """Makes a stock `DdpgAgent`, with soft target updates and uncorrelated noise by default.

    Args:
        shared: The arguments of every factory.
        fc_layer_params: The sizes of the hidden layers of the actor and of the critic.
        exploration_noise: As for `td3_agent`.
        layer_norm: As for `sac_agent`.
        scale_rewards: As for `sac_agent`.

    Raises:
        ValueError: If the actions are not one bounded Box, or a setting is wrong.
    """
    parts = _ActorCritic("DDPG", shared, fc_layer_params, layer_norm, scale_rewards)
    noise = checks.number("exploration_noise", exploration_noise) * parts.half_range
    defaults = options.unless_bound(DdpgAgent, ou_stddev=noise)
    arguments = defaults | shared.arguments(DdpgAgent, period=1, tau=_TAU)
    return parts.finished(
        DdpgAgent(**arguments | parts.arguments(ActorNetwork) | parts.optimizers())
    )
