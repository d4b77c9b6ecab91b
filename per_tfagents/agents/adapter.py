"""The interface through which the library trains, evaluates and exports an agent."""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf
from tf_agents.agents import TFAgent
from tf_agents.agents.tf_agent import LossInfo
from tf_agents.policies.greedy_policy import GreedyPolicy
from tf_agents.policies.tf_policy import TFPolicy
from tf_agents.specs import tensor_spec
from tf_agents.trajectories import Trajectory
from tf_agents.typing import types

from per_tfagents._compat import stock_agents, tracing
from per_tfagents.agents import rewards, weighting
from per_tfagents.replay.buffer import PrioritizedReplayBuffer
from per_tfagents.replay.mixture.mixture import Replay, ReplayMixture

ExportedFunction = Callable[[types.NestedTensor], types.NestedTensor]


class AgentAdapter:
    """Tells the library how one kind of agent takes importance weights and reports its errors.

    Subclass it, override what differs for your agent, and pass it to `register_agent`. Most agents
    need only `train`. One adapter serves every agent of its class, so each method takes the agent.

    Attributes:
        needs_uniform_view: Whether `between_steps` draws from the buffer uniformly, which a Reverb
            buffer can do only with `uniform_view=True`.
    """

    needs_uniform_view: bool = False

    def train(
        self, agent: TFAgent, experience: Trajectory, weights: tf.Tensor
    ) -> tuple[LossInfo, tf.Tensor]:
        """Takes one gradient step. It is traced into a graph, and compiled with XLA if possible.

        By default it passes the weights to the agent's `train`, and reads `extra.td_error`.

        Args:
            agent: The agent to train.
            experience: A batch of windows, `[B, T, ...]`.
            weights: The importance weights, float32 `[B]`. Each must scale its item's loss.

        Returns:
            The agent's `LossInfo`, and its unweighted errors, `[B]` or `[B, steps]`. Their signs
            are ignored.

        Raises:
            TypeError: If the agent reports no `extra.td_error`.
        """
        loss_info, _ = weighting.train(agent, experience, weights)
        errors = getattr(loss_info.extra, "td_error", ())
        if not tf.is_tensor(errors):
            raise weighting.refusal(agent, "reports no extra.td_error")
        return loss_info, errors

    def td_errors(self, agent: TFAgent, experience: Trajectory) -> tf.Tensor:
        """Computes the errors that `train` would report, without changing the agent.

        Actors use them as the first priorities of new items. By default it runs `train` on copies
        of the variables, which costs a gradient step; override it with the forward pass alone to
        save that. Call it inside a `tf.function`, as an observer does.

        Args:
            agent: The agent whose errors are wanted.
            experience: A batch of windows, `[B, T, ...]`.

        Returns:
            The errors, `[B]` or `[B, steps]`.
        """
        is_known = not weighting.is_customized(agent)  # A subclass may have changed the loss.
        if is_known and (forward := self._forward_errors(agent, experience)) is not None:
            return forward

        def errors(experience: Trajectory) -> tf.Tensor:
            weights = tf.ones(tf.shape(tf.nest.flatten(experience)[0])[:1])
            with tf.summary.record_if(False), tracing.without_retracing():
                return self.train(agent, experience, weights)[1]

        return tracing.call_on_copies(errors, experience)

    def _forward_errors(self, agent: TFAgent, experience: Trajectory) -> tf.Tensor | None:
        """Returns the errors from a forward pass of a known agent's loss, or None."""
        return None

    def signals(self, agent: TFAgent, experience: Trajectory) -> dict[str, tf.Tensor]:
        """Returns what schemes may name in their `needs`. None by default.

        It is traced before the gradient step, and only for a scheme that needs one of them. XLA
        leaves out the others. It must not change the agent.

        Args:
            agent: The agent that is about to train.
            experience: The batch of windows, `[B, T, ...]`.

        Returns:
            `[B]` numbers by name. "target_error" is the absolute error of the target network
            against the same target, and "uncertainty" a standard deviation of the action's value.
        """
        return {}

    def error_variables(self, agent: TFAgent) -> list[tf.Variable]:
        """Returns what remote actors get for `td_errors`, besides the collect policy's variables.

        Args:
            agent: The agent. By default these are its trainable variables, and its rewards' unit.
        """
        unit = rewards.unit_of(agent)
        return [*agent.trainable_variables, *(unit.variables if unit else ())]

    def greedy_policy(self, agent: TFAgent) -> TFPolicy:
        """Returns the deterministic policy that runs evaluate and export.

        By default it takes the mode of `agent.policy`'s distribution. A policy that has no
        distribution, or no mode, is returned as it is.

        Args:
            agent: The agent, whose variables the policy shares.
        """
        if isinstance(agent.policy, GreedyPolicy):
            return agent.policy
        policy = GreedyPolicy(agent.policy)
        inputs = tensor_spec.add_outer_dims_nest(
            (policy.time_step_spec, policy.policy_state_spec), [1]
        )
        try:
            tf.function(policy.distribution, autograph=False).get_concrete_function(*inputs)
        except (NotImplementedError, ValueError):
            return agent.policy
        return policy

    def exported_functions(self, agent: TFAgent) -> dict[str, ExportedFunction]:
        """Returns the functions that a run's SavedModel has besides the policy's. None by default.

        Args:
            agent: The agent that is being exported.

        Returns:
            Functions by name. Each maps a batch of observations to a nest of tensors.
        """
        return {}

    def metrics(self, agent: TFAgent) -> dict[str, float | None]:
        """Returns numbers by name, which a run adds to each line of its metrics. None by default.

        Args:
            agent: The agent that has just been evaluated.
        """
        return {}

    def between_steps(self, agent: TFAgent, replay: Replay, steps_taken: int) -> None:
        """Does the agent's work outside its gradient steps, such as a refit. None by default.

        It runs eagerly, after each call of a train step and each `run` of a learner.

        Args:
            agent: The agent that has just trained.
            replay: The buffer that it trained on.
            steps_taken: The number of gradient steps in that call.
        """

    def has_work_between_steps(self, agent: TFAgent, steps_taken: int) -> bool:
        """Returns whether to call `between_steps` now. By default, whenever it is overridden.

        Args:
            agent: The agent that has just trained.
            steps_taken: The number of gradient steps in that call.
        """
        return getattr(self.between_steps, "__func__", None) is not AgentAdapter.between_steps

    def check(self, agent: TFAgent, replay: Replay) -> None:
        """Refuses an agent and a buffer that do not fit together, before any training.

        An override should call this one too.

        Args:
            agent: The agent that is about to train.
            replay: The buffer that it will draw from.

        Raises:
            TypeError: If `replay` is not a prioritized buffer, or the agent ignores the weights.
            ValueError: If the two differ in sequence length or gamma, or a uniform view is missing.
        """
        name = type(agent).__name__
        if not isinstance(replay, PrioritizedReplayBuffer | ReplayMixture):
            raise TypeError(
                f"replay must be a prioritized buffer, got {type(replay).__name__}. A stock Reverb "
                "buffer can be adopted with PrioritizedReverbReplayBuffer.wrap()."
            )
        length = agent.train_sequence_length
        if length not in (None, replay.sequence_length):
            raise ValueError(
                f"{name} trains on {length} steps (train_sequence_length), but the buffer has "
                f"sequence_length={replay.sequence_length}. For n-step targets it is n + 1."
            )
        gamma = stock_agents.gamma(agent)
        if (
            gamma is not None
            and replay.gamma is not None
            and abs(float(gamma) - replay.gamma) > 1e-7
        ):
            raise ValueError(
                f"{name} has gamma={gamma}, but the buffer pads windows for gamma={replay.gamma}."
            )
        if self.needs_uniform_view:
            replay.require_uniform_view(f"{name}, for its work between gradient steps,")
        if weighting.is_customized(agent) and not self._has_users_train():
            weighting.require_weighted(
                agent,
                lambda experience, weights: self.train(agent, experience, weights)[0],
                replay.data_spec,
                replay.sequence_length,
            )

    def _has_users_train(self) -> bool:
        """Whoever writes a `train` answers for its weights."""
        return not str(type(self).train.__module__).startswith("per_tfagents.")
