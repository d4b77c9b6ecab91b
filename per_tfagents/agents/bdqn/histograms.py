"""TensorBoard histograms of the action statistics, over some of the states in a refit."""

from __future__ import annotations

import numpy as np
import tensorflow as tf
from tf_agents.specs import tensor_spec
from tf_agents.trajectories import trajectory
from tf_agents.typing import types

from per_tfagents.agents.bdqn import exploration, policies

_STATES = 256


class Histograms:
    """Writes `Posterior/NAME/action_N` for each of a collect policy's statistics."""

    def __init__(self, policy: policies.ExploringPolicy) -> None:
        self._policy = policy
        windows = tensor_spec.add_outer_dims_nest(policy.time_step_spec, [None, None])
        self._first_statistics = tf.function(
            self._statistics_at_starts, [windows.observation, windows.step_type], autograph=False
        )

    def _statistics_at_starts(
        self, observation: types.NestedTensor, step_type: tf.Tensor
    ) -> tuple[exploration.ActionStatistics, tf.Tensor | None]:
        starts = tf.nest.map_structure(lambda x: x[:_STATES, 0], (observation, step_type))
        belief = self._policy.belief(*starts)
        return self._policy.statistics(belief), belief.mask

    def write(self, windows: trajectory.Trajectory, step: tf.Variable) -> None:
        """Summarizes the allowed actions in the first states of `windows`, shaped [B, T, ...]."""
        statistics, mask = self._first_statistics(windows.observation, windows.step_type)
        allowed = True if mask is None else mask.numpy()
        for name, tensor in statistics._asdict().items():
            values = tensor.numpy()
            shown = allowed & np.isfinite(values)
            for action in range(values.shape[1]):
                # One op, where `tf.summary.histogram` runs dozens and would outweigh a small refit.
                histogram = tf.raw_ops.HistogramSummary(
                    tag=f"Posterior/{name}/action_{action}", values=values[shown[:, action], action]
                )
                tf.summary.experimental.write_raw_pb(histogram, step=step)
