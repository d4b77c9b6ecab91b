"""The agent's two policies: greedy on the posterior mean, and exploring."""

import tensorflow as tf
import tensorflow_probability as tfp
from tf_agents.policies import tf_policy
from tf_agents.specs import tensor_spec
from tf_agents.trajectories import policy_step
from tf_agents.trajectories import time_step as ts
from tf_agents.typing import types

from per_tfagents._compat import policy_checkpoints
from per_tfagents.agents.bdqn import exploration as rules
from per_tfagents.agents.bdqn import networks, q_function, randomness

_KEPT_PENALTY = 0.99  # At each step, so that a long episode's penalties do not add up without end.


class PosteriorMeanPolicy(policy_checkpoints.CheckpointSharingPolicy):
    """Takes the allowed action with the highest posterior mean."""

    def __init__(
        self, time_step_spec: ts.TimeStep, action_spec: types.TensorSpec, q: q_function.QFunction
    ) -> None:
        super().__init__(
            time_step_spec, action_spec, observation_and_action_constraint_splitter=q.splitter
        )
        self._q = q

    def _action(
        self, time_step: ts.TimeStep, policy_state: types.NestedTensor, seed: int | None = None
    ) -> policy_step.PolicyStep:
        squash, time_step = networks.with_one_batch_axis(time_step, self.time_step_spec)
        features, mask = self._q.encode(time_step.observation, time_step.step_type)
        action = q_function.best_action(self._q.values(features), mask)
        return policy_step.PolicyStep(squash.unflatten(tf.cast(action, self.action_spec.dtype)))

    def _distribution(
        self, time_step: ts.TimeStep, policy_state: types.NestedTensor
    ) -> policy_step.PolicyStep:
        step = self._action(time_step, policy_state)
        return step._replace(action=tfp.distributions.Deterministic(step.action))


class ExploringPolicy(tf_policy.TFPolicy):
    """Takes the allowed action that an exploration rule scores highest.

    The posterior stands still between refits, so it would promise as much of an action that has
    just led nowhere as before. With a `repeat_penalty`, the state holds the sum of the episode's
    whitened features, each of length 1. Its product with an action's own is that action's deviation
    times the number of like ones that were taken.

    If the Q-function has a `reward_rate`, a quarter of a batch starts from the greedy values,
    since a network learns of its errors only if they are acted on. As that rate rises to 1, they
    become three quarters and lose the penalty. Where reward is common, a detour only lowers the
    n-step targets.
    """

    def __init__(
        self,
        time_step_spec: ts.TimeStep,
        action_spec: types.TensorSpec,
        q: q_function.QFunction,
        exploration: rules.Exploration,
        *,
        repeat_penalty: float,
        emit_statistics: bool,
        seed: int | None,
    ) -> None:
        fields = rules.ActionStatistics._fields
        info_spec = rules.ActionStatistics(
            *(tf.TensorSpec([q.num_actions], name=f) for f in fields)
        )
        state_spec = exploration.state_spec(q.num_actions, q.num_weights)
        tried = tf.TensorSpec([q.num_actions, q.num_weights], name="tried")
        super().__init__(
            time_step_spec,
            action_spec,
            policy_state_spec=(state_spec, tried) if repeat_penalty else state_spec,
            info_spec=info_spec if emit_statistics else (),
            automatic_state_reset=False,
            observation_and_action_constraint_splitter=q.splitter,
        )
        self._q = q
        # A checkpoint of the greedy policy matches their shared variables by position.
        policy_checkpoints.list_variables_first(self, q)
        self._exploration = exploration
        is_ids = isinstance(exploration, rules.InformationDirected)
        self._ids = exploration if is_ids else rules.InformationDirected()
        self._emit_statistics = emit_statistics
        self._repeat_penalty = repeat_penalty
        self._seeds = randomness.SeedStream(seed)

    def belief(
        self, observation: types.NestedTensor, step_type: tf.Tensor | None = None
    ) -> rules.Belief:
        """Returns the posterior at a batch of observations."""
        return self._belief(*self._q.encode(observation, step_type))

    def _belief(self, features: tf.Tensor, mask: tf.Tensor | None) -> rules.Belief:
        scale = self._q.scale
        whitened = self._q.whiten(features) * scale
        added = tf.cast(self._q.added_variance, tf.float32)
        variance = tf.reduce_sum(tf.square(whitened), axis=-1) + added * tf.square(scale)
        mean = self._q.values(features) * scale
        return rules.Belief(mean, variance, whitened, mask, self._q.noise_std)

    def statistics(self, belief: rules.Belief) -> rules.ActionStatistics:
        """Returns the terms of the policy's `InformationDirected` rule, or of the default one."""
        return self._ids.statistics(belief)

    def _action(
        self, time_step: ts.TimeStep, policy_state: types.NestedTensor, seed: int | None = None
    ) -> policy_step.PolicyStep:
        squash, time_step = networks.with_one_batch_axis(time_step, self.time_step_spec)
        features, mask = self._q.encode(time_step.observation, time_step.step_type)
        belief = self._belief(features, mask)
        mean, penalty = self._q.exploring_values(features) * self._q.scale, self._repeat_penalty
        if (rate := self._q.reward_rate) is not None:
            so_far = tf.range(tf.shape(mean)[0] + 1, dtype=tf.float32) * (1 + 2 * rate) // 4
            is_greedy = (so_far[1:] > so_far[:-1])[:, None]
            mean = tf.where(is_greedy, belief.mean, mean)
            penalty *= tf.where(is_greedy, 1 - rate, 1.0)
        state = self._current_state(time_step, policy_state)
        if self._repeat_penalty:
            state, tried = state
            mean -= penalty * tf.reduce_sum(belief.whitened * tried, -1)
        scores, state = self._exploration.scores(
            belief._replace(mean=mean), state, lambda: self._seeds(seed)
        )
        action = q_function.best_action(scores, belief.mask)
        if self._repeat_penalty:
            share = tf.one_hot(action, self._q.num_actions) * tf.math.rsqrt(belief.variance + 1e-37)
            state = state, _KEPT_PENALTY * tried + share[..., None] * belief.whitened
        action = tf.cast(action, self.action_spec.dtype)
        info = self.statistics(belief) if self._emit_statistics else ()
        return tf.nest.map_structure(squash.unflatten, policy_step.PolicyStep(action, state, info))

    def _current_state(
        self, time_step: ts.TimeStep, state: types.NestedTensor
    ) -> types.NestedTensor:
        """Returns the state with one batch axis, zeroed at an episode's start or if missing."""
        batch_size = tf.shape(time_step.step_type)[0]
        zeros = tensor_spec.zero_spec_nest(self.policy_state_spec, outer_dims=[batch_size])
        if state is None or not tf.nest.flatten(state):
            return zeros

        def reset(value: tf.Tensor, zero: tf.Tensor) -> tf.Tensor:
            # `PyTFEagerPolicy.get_initial_state(None)` gives a state with no rows.
            missing = tf.where(tf.equal(tf.size(value), 0), tf.size(zero), 0)
            value = tf.reshape(tf.pad(tf.reshape(value, [-1]), [[0, missing]]), tf.shape(zero))
            first = tf.reshape(time_step.is_first(), [-1] + [1] * (zero.shape.rank - 1))
            return tf.where(first, zero, value)

        return tf.nest.map_structure(reset, state, zeros)
