"""Continuous actions: scaled to [-1, 1] for the agent, and with noise for each environment."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
from tf_agents.distributions.utils import SquashToSpecNormal
from tf_agents.policies.tf_policy import TFPolicy
from tf_agents.specs import BoundedTensorSpec
from tf_agents.trajectories import PolicyStep, TimeStep
from tf_agents.typing import types

_UNBOUNDED = 1e30


class Box:
    """Maps a Box of actions to a vector in [-1, 1], which leaves out entries that cannot vary.

    Args:
        agent: The agent's name, for messages.
        spec: The environment's action spec.

    Attributes:
        spec: That spec.
        unit_spec: The spec of the vector.

    Raises:
        ValueError: If the actions are not one continuous Box with finite bounds.
    """

    def __init__(self, agent: str, spec: types.NestedTensorSpec) -> None:
        if tf.nest.is_nested(spec) or not spec.dtype.is_floating:
            raise ValueError(f"{agent} needs a continuous action space, one Box, but got {spec}.")
        bounds = getattr(spec, "minimum", -np.inf), getattr(spec, "maximum", np.inf)
        low, high = (np.broadcast_to(bound, spec.shape).astype(float) for bound in bounds)
        if np.abs([low, high]).max() > _UNBOUNDED or np.all(low == high):
            raise ValueError(
                f"{agent} needs actions with finite bounds that differ, but got {spec}. If a "
                "wrapper such as ClipAction has removed the bounds, leave it out."
            )
        self.spec = spec
        self._middle, self._half = (low + high) / 2, (high - low) / 2
        self._free = np.flatnonzero(low < high)
        self._source = np.maximum(np.cumsum(low < high) - 1, 0).reshape(low.shape)
        self.unit_spec = BoundedTensorSpec(self._free.shape, tf.float32, -1, 1, spec.name)

    def from_unit(self, unit: tf.Tensor) -> tf.Tensor:
        """Returns the environment's actions for `[..., N]` vectors."""
        actions = self._entries(unit) * self._half + self._middle
        return tf.clip_by_value(actions, self.spec.minimum, self.spec.maximum)

    def to_unit(self, action: tf.Tensor) -> tf.Tensor:
        """Returns the vectors for the environment's actions, with their outer axes."""
        outer = action.shape.rank - self.spec.shape.rank
        flat = tf.reshape(action, tf.concat([tf.shape(action)[:outer], [self._half.size]], 0))
        free = tf.gather(flat, self._free, axis=-1)
        unit = (free - self._middle.flat[self._free]) / self._half.flat[self._free]
        return tf.ensure_shape(tf.cast(unit, tf.float32), [*action.shape[:outer], len(self._free)])

    def distribution(self, unit: Any) -> Any:
        """Returns an actor's distribution over vectors as one over the environment's actions."""
        if not isinstance(unit, SquashToSpecNormal):
            return tfp.distributions.Deterministic(self.from_unit(unit.mode()))
        normal = unit.input_distribution
        kinds = tfp.distributions
        kind = kinds.MultivariateNormalDiag if self.spec.shape.rank else kinds.Normal
        spread = self._entries(normal.mean()), self._entries(normal.stddev())
        return SquashToSpecNormal(kind(*spread), self.spec)

    def _entries(self, vectors: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.gather(vectors, self._source, axis=-1), self.spec.dtype)


class BoxPolicy(TFPolicy):
    """Gives the actions of a policy over vectors in [-1, 1] in the environment's units."""

    def __init__(self, policy: TFPolicy, box: Box) -> None:
        specs = policy.policy_state_spec, policy.info_spec
        super().__init__(policy.time_step_spec, box.spec, *specs, automatic_state_reset=False)
        self._wrapped_policy, self._box = policy, box

    def _action(
        self, time_step: TimeStep, policy_state: types.NestedTensor, seed: int | None = None
    ) -> PolicyStep:
        step = self._wrapped_policy.action(time_step, policy_state, seed)
        return step._replace(action=self._box.from_unit(step.action))

    def _distribution(self, time_step: TimeStep, policy_state: types.NestedTensor) -> PolicyStep:
        step = self._wrapped_policy.distribution(time_step, policy_state)
        return step._replace(action=self._box.distribution(step.action))


class NoisyPolicy(TFPolicy):
    """Adds Ornstein-Uhlenbeck noise, of which TF-Agents' policies give a whole batch one draw.

    Args:
        policy: A policy without state.
        stddev: The standard deviation of each step's new noise.
        damping: The share of the last step's noise that is dropped. Below 1, the noise is the
            policy's state, which starts each episode at 0.
    """

    def __init__(self, policy: TFPolicy, stddev: types.Float, damping: float) -> None:
        spec = policy.action_spec
        state_spec = () if damping == 1 else tf.TensorSpec(spec.shape, spec.dtype, "noise")
        super().__init__(policy.time_step_spec, spec, state_spec, policy.info_spec)
        self._wrapped_policy, self._stddev, self._damping = policy, stddev, damping

    def _action(
        self, time_step: TimeStep, policy_state: types.NestedTensor, seed: int | None = None
    ) -> PolicyStep:
        step = self._wrapped_policy.action(time_step, (), seed)
        noise = tf.random.normal(tf.shape(step.action), dtype=step.action.dtype, seed=seed)
        noise *= self._stddev
        if self._damping != 1:
            noise = policy_state = noise + (1 - self._damping) * policy_state
        return PolicyStep(step.action + noise, policy_state, step.info)

    def _distribution(self, time_step: TimeStep, policy_state: types.NestedTensor) -> PolicyStep:
        raise NotImplementedError("Clipped noise has no distribution.")
