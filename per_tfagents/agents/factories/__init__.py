"""The agents that an experiment can name.

A factory takes the two specs, and `gamma`, `n_step` and `train_step_counter` by keyword. Other
settings of an agent are bound on its own class, as in `DdqnAgent.gradient_clipping = 10`.
"""

from per_tfagents.agents.factories.continuous import ddpg_agent, sac_agent, td3_agent
from per_tfagents.agents.factories.discrete import bdqn_agent, c51_agent, dqn_agent, value_agent

__all__ = [
    "bdqn_agent",
    "c51_agent",
    "ddpg_agent",
    "dqn_agent",
    "sac_agent",
    "td3_agent",
    "value_agent",
]
