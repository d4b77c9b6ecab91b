"""The adapter for `BdqnAgent`, which refits the posterior on its schedule."""

from __future__ import annotations

import tensorflow as tf
from tf_agents.policies.tf_policy import TFPolicy
from tf_agents.trajectories import Trajectory

from per_tfagents._compat import graphs
from per_tfagents.agents.adapter import AgentAdapter, ExportedFunction
from per_tfagents.agents.bdqn.agent import BdqnAgent
from per_tfagents.replay.mixture.mixture import Replay, ReplayMixture

# A refit reads the buffer in chunks of about this many bytes, within these numbers of items.
_CHUNK_BYTES = 1 << 23
_MIN_CHUNK_ITEMS, _MAX_CHUNK_ITEMS = 32, 1024


class BdqnAdapter(AgentAdapter):
    """Adapts `BdqnAgent`."""

    needs_uniform_view = True

    def _forward_errors(self, agent: BdqnAgent, experience: Trajectory) -> tf.Tensor:
        return agent.loss(experience).extra.td_error

    def signals(self, agent: BdqnAgent, experience: Trajectory) -> dict[str, tf.Tensor]:
        """Returns the posterior's "uncertainty" about each item's first action."""
        first = tf.nest.map_structure(lambda leaf: leaf[:, 0], experience)
        deviations = agent.action_statistics(first.observation).std
        return {"uncertainty": tf.gather(deviations, first.action, batch_dims=1)}

    def greedy_policy(self, agent: BdqnAgent) -> TFPolicy:
        """Returns the agent's own policy, which is greedy on the posterior mean."""
        return agent.policy

    def exported_functions(self, agent: BdqnAgent) -> dict[str, ExportedFunction]:
        """Returns `q_values`, and `action_statistics` with a dictionary as its result."""
        return {
            "q_values": lambda observation: agent.action_statistics(observation).mean,
            "action_statistics": lambda observation: agent.action_statistics(observation)._asdict(),
        }

    def error_variables(self, agent: BdqnAgent) -> list[tf.Variable]:
        """Returns the agent's own choice."""
        return agent.error_variables()

    def metrics(self, agent: BdqnAgent) -> dict[str, float | None]:
        """Returns the agent's `refit_metrics`."""
        return agent.refit_metrics

    def has_work_between_steps(self, agent: BdqnAgent, steps_taken: int) -> bool:
        """Returns whether the last steps crossed a multiple of `refit_period`."""
        step = int(graphs.read(agent.train_step_counter))
        return step // agent.refit_period > (step - steps_taken) // agent.refit_period

    def between_steps(self, agent: BdqnAgent, replay: Replay, steps_taken: int) -> None:
        """Refits the posterior to a uniform sample of the buffer, if a refit is due."""
        if self.has_work_between_steps(agent, steps_taken):
            chunk = min(max(_CHUNK_BYTES // replay.item_bytes, _MIN_CHUNK_ITEMS), _MAX_CHUNK_ITEMS)
            items = replay.snapshot(agent.refit_items, chunk, min_coverage=agent.refit_coverage)
            is_uniform = not isinstance(replay, ReplayMixture)  # A mixture's follow its shares.
            agent.fit_posterior(items, int(replay.num_frames()) if is_uniform else 0)
