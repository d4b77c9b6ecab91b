"""The state that prioritization keeps beside a buffer's items."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from per_tfagents._compat import graphs
from per_tfagents._util import checks
from per_tfagents.prioritization import schedules, schemes, weights
from per_tfagents.prioritization.diagnostics import Diagnostics

Signals = Mapping[str, Any]


class PriorityState(tf.Module):
    """Holds beta's step, the insert priority, the counters and the scheme's own variables.

    Every priority passes through here before it is stored, because a negative one kills a Reverb
    table and an infinite one corrupts a sum tree. All methods that take tensors compile under XLA.
    The attributes that hold variables are checkpoint keys.

    Attributes:
        scheme: How errors become priorities.
        normalize: What importance weights are divided by: "batch", "buffer" or None.
        eta: The share of the maximum in a sequence's error.
        insert_priority: The priority that a new item gets.
        batches: The number of prioritized batches drawn.
        skipped_updates: The number of errors and priorities that could not be used.
        dropped_actions: The number of actions whose result never came.
        diagnostics: Statistics of the recent draws.
        scheme_variables: The scheme's variables by name, or None if it has none.
    """

    def __init__(
        self,
        scheme: schemes.Scheme,
        beta: schedules.Beta,
        normalize: str | None,
        insert_priority_decay: float,
        eta: float,
    ) -> None:
        super().__init__(name="priority_state")
        self.scheme = schemes.checked(scheme)
        self.normalize = normalize
        self.eta = checks.fraction("eta", eta)
        self._beta = schedules.checked("beta", beta, 1)
        self._decay = checks.number(
            "insert_priority_decay", insert_priority_decay, 0, 1, above=True
        )
        self.insert_priority = graphs.variable(1.0, tf.float64, "insert_priority")
        self.batches = graphs.variable(0, tf.int64, "batches")
        self.skipped_updates = graphs.variable(0, tf.int64, "skipped_updates")
        self.dropped_actions = graphs.variable(0, tf.int64, "dropped_actions")
        self.diagnostics = Diagnostics(may_warn=self.scheme.rerank_period is None)
        self.scheme_variables = schemes.variables_of(scheme) or None

    def beta(self) -> tf.Tensor:
        """Returns the exponent of the next batch's importance weights."""
        return schedules.value_at(self._beta, self.batches)

    def last_beta(self) -> tf.Tensor:
        """Returns that of the batch that was just drawn."""
        return schedules.value_at(self._beta, self.batches - 1)

    def importance_weights(
        self, probability: tf.Tensor, size: tf.Tensor, least_probability: tf.Tensor | None = None
    ) -> tf.Tensor:
        """Returns the weights of a prioritized batch, and counts the batch, which moves beta."""
        weight = tf.ones_like(probability, tf.float32)
        if self.scheme.weighted:
            weight = weights.importance_weights(
                probability, size, self.beta(), self.normalize, least_probability
            )
        self.batches.assign_add(1)
        return weight

    def usable_mask(self, values: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
        """Narrows `mask` to values that are finite and not negative, and counts the others."""
        usable = tf.math.is_finite(values) & (values >= 0)
        self.skipped_updates.assign_add(tf.reduce_sum(tf.cast(mask & ~usable, tf.int64)))
        return mask & usable

    @property
    def needs(self) -> tuple[str, ...]:
        """The signals that the scheme takes."""
        return tuple(self.scheme.needs)

    def apply_scheme(
        self, scores: tf.Tensor, mask: tf.Tensor, signals: Signals | None = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Turns the errors or ranks under `mask` into priorities, with those signals that it needs.

        Returns:
            The priorities, not yet clipped, and the mask of those that can be used.
        """
        inputs = scores, {name: (signals or {})[name] for name in self.needs}
        if self.scheme_variables:
            priorities = self._of_masked_only(inputs, mask)
        else:
            # This is cheaper than leaving the others out, and keeps the mean and the maximum.
            share = tf.cast(mask, tf.float64)
            share /= tf.maximum(tf.reduce_sum(share), 1)

            def filled(values: tf.Tensor) -> tf.Tensor:
                mean = tf.reduce_sum(share * tf.where(mask, values, tf.zeros_like(values)))
                return tf.where(mask, values, mean)

            numbers = {k: x if k == "experience" else filled(x) for k, x in inputs[1].items()}
            priorities = self._checked_call(filled(scores), numbers)
        return priorities, self.usable_mask(priorities, mask)

    def _of_masked_only(self, inputs: tuple[tf.Tensor, Signals], mask: tf.Tensor) -> tf.Tensor:
        """Shows a scheme with state the real scores alone, since it may count or sum them."""
        zeros = tf.zeros_like(inputs[0])

        def compute() -> tf.Tensor:
            chosen = tf.where(mask)
            real = tf.nest.map_structure(lambda x: tf.gather_nd(x, chosen), inputs)
            return tf.tensor_scatter_nd_update(zeros, chosen, self._checked_call(*real))

        return tf.cond(tf.reduce_any(mask), compute, lambda: zeros)

    def _checked_call(self, scores: tf.Tensor, signals: Signals) -> tf.Tensor:
        priorities = tf.cast(self.scheme.priorities(scores, **signals), tf.float64)
        name = type(self.scheme).__name__
        if not priorities.shape.is_compatible_with(scores.shape):
            raise ValueError(
                f"{name}.priorities must return one priority for each error, shaped [B], but "
                f"returned shape {priorities.shape}."
            )
        if schemes.variables_of(self.scheme).keys() != (self.scheme_variables or {}).keys():
            raise ValueError(f"{name} must make its variables in __init__, so that they are saved.")
        return tf.ensure_shape(priorities, scores.shape)

    def clip(self, priorities: tf.Tensor) -> tf.Tensor:
        """Brings priorities within the bounds that keep a sum tree exact."""
        floor, cap = schemes.priority_bounds(schedules.largest(self.scheme.alpha))
        return tf.clip_by_value(
            priorities, tf.constant(floor, tf.float64), tf.constant(cap, tf.float64)
        )

    def clip_and_track_max(
        self, priorities: tf.Tensor, mask: tf.Tensor, *, decay: bool = True
    ) -> tf.Tensor:
        """Clips priorities, and raises the insert priority to the largest one under `mask`.

        Args:
            priorities: `[B]` float64.
            mask: `[B]`; the others come back as the smallest priority allowed.
            decay: Whether this is an update, at which the insert priority first decays.
        """
        priorities = self.clip(tf.where(mask, priorities, tf.zeros_like(priorities)))
        current = self.insert_priority.read_value()
        kept = self._decay * current if decay else current
        raised = tf.maximum(kept, tf.reduce_max(priorities))
        self.insert_priority.assign(tf.where(tf.reduce_any(mask), raised, current))
        return priorities

    def admit(self, priorities: tf.Tensor) -> tf.Tensor:
        """Clips new items' priorities, and raises the insert priority to them. A NaN stays."""
        usable = self.usable_mask(priorities, tf.ones_like(priorities, tf.bool))
        clipped = self.clip_and_track_max(priorities, usable, decay=False)
        return tf.where(usable, clipped, tf.constant(float("nan"), tf.float64))

    def reset(self) -> None:
        """Returns to the state of a new buffer."""
        self.insert_priority.assign(1.0)
        for counter in (self.batches, self.skipped_updates, self.dropped_actions):
            counter.assign(0)
        self.diagnostics.reset()
        self.scheme.reset()

    def summary(self, size: int, inserts: int) -> dict[str, object]:
        """Returns the counters and the diagnostics as plain Python values."""
        alpha = self.scheme.alpha
        is_scheduled = isinstance(alpha, schedules.LinearSchedule)
        return {
            **({"alpha": float(schedules.value_at(alpha, self.batches))} if is_scheduled else {}),
            "batches": int(graphs.read(self.batches)),
            "beta": float(self.beta()),
            "insert_priority": float(graphs.read(self.insert_priority)),
            "skipped_updates": int(graphs.read(self.skipped_updates)),
            "dropped_actions": int(graphs.read(self.dropped_actions)),
            **self.diagnostics.summary(size, inserts),
        }
