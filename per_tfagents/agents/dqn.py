"""The adapter for DQN and double DQN, recurrent or not."""

from __future__ import annotations

import tensorflow as tf
from tf_agents.agents import DqnAgent
from tf_agents.trajectories import Trajectory

from per_tfagents._compat import stock_agents
from per_tfagents.agents import weighting
from per_tfagents.agents.adapter import AgentAdapter


class DqnAdapter(AgentAdapter):
    """Adapts `DqnAgent`, which takes weights and reports its TD errors by itself."""

    def td_errors(self, agent: DqnAgent, experience: Trajectory) -> tf.Tensor:
        """Computes the TD errors in a forward pass."""
        if weighting.is_customized(agent):
            return super().td_errors(agent, experience)
        with weighting.td_loss_per_sample(agent):
            return agent.loss(experience, **stock_agents.target_options(agent)).extra.td_error
