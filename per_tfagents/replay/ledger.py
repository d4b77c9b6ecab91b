"""The state that prioritization keeps beside the items. Its graph methods compile under XLA."""

from __future__ import annotations

import tensorflow as tf

from per_tfagents._compat import graphs
from per_tfagents._util import checks
from per_tfagents.prioritization import schedules, schemes, weights
from per_tfagents.replay import sample_info
from per_tfagents.replay.diagnostics import Diagnostics


def checked_scheme(scheme: schemes.Scheme) -> schemes.Scheme:
    if not isinstance(scheme, schemes.Scheme):
        raise TypeError(
            "prioritization must be Proportional(), RankBased(), LossAdjusted() or Uniform(), "
            f"got {scheme!r}."
        )
    return scheme


class Ledger(tf.Module):
    """Beta's step, the insert priority and the counters."""

    def __init__(
        self,
        scheme: schemes.Scheme,
        beta: schedules.Beta,
        normalize: str | None,
        insert_priority_decay: float,
        eta: float,
    ) -> None:
        super().__init__(name="ledger")
        self.scheme = checked_scheme(scheme)
        self.normalize = normalize
        self.eta = checks.fraction("eta", eta)
        self._beta = schedules.checked_beta(beta)
        self._decay = checks.number(
            "insert_priority_decay", insert_priority_decay, 0, 1, above=True
        )
        self.insert_priority = graphs.variable(1.0, tf.float64, "insert_priority")
        self.batches = graphs.variable(0, tf.int64, "batches")
        self.skipped_updates = graphs.variable(0, tf.int64, "skipped_updates")
        self.dropped_actions = graphs.variable(0, tf.int64, "dropped_actions")
        self.diagnostics = Diagnostics()

    def beta(self) -> tf.Tensor:
        return schedules.beta_at(self._beta, self.batches)

    def weigh(
        self,
        draw: sample_info.Draw,
        mask: tf.Tensor,
        age: tf.Tensor,
        least_probability: tf.Tensor | None = None,
    ) -> sample_info.SampleInfo:
        """Adds importance weights to a prioritized batch, and counts it."""
        info = sample_info.unweighted(draw, mask)
        if self.scheme.weighted:
            info = info._replace(
                weight=weights.importance_weights(
                    draw.probability,
                    draw.table_size,
                    self.beta(),
                    self.normalize,
                    least_probability,
                )
            )
        self.batches.assign_add(1)
        self.diagnostics.record(info, age)
        return info

    def screen(self, values: tf.Tensor, wanted: tf.Tensor) -> tf.Tensor:
        """Returns which of the `wanted` values are finite, and counts the rest as skipped."""
        finite = tf.math.is_finite(values)
        self.skipped_updates.assign_add(tf.reduce_sum(tf.cast(wanted & ~finite, tf.int64)))
        return wanted & finite

    def bound(self, priorities: tf.Tensor) -> tf.Tensor:
        floor, cap = schemes.priority_bounds(self.scheme.alpha)
        return tf.clip_by_value(
            priorities, tf.constant(floor, tf.float64), tf.constant(cap, tf.float64)
        )

    def admit(self, priorities: tf.Tensor, usable: tf.Tensor) -> tf.Tensor:
        """Bounds new priorities, and raises the insert priority to the largest usable one."""
        priorities = self.bound(tf.where(usable, priorities, tf.zeros_like(priorities)))
        current = self.insert_priority.read_value()
        raised = tf.maximum(self._decay * current, tf.reduce_max(priorities))
        self.insert_priority.assign(tf.where(tf.reduce_any(usable), raised, current))
        return priorities

    def reset(self) -> None:
        self.insert_priority.assign(1.0)
        for counter in (self.batches, self.skipped_updates, self.dropped_actions):
            counter.assign(0)
        self.diagnostics.reset()
