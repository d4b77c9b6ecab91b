"""What a refit says about exploration: the metrics, two warnings, and histograms."""

from __future__ import annotations

import warnings

import numpy as np
import tensorflow as tf
from tf_agents.specs import tensor_spec
from tf_agents.trajectories import trajectory
from tf_agents.typing import types

from per_tfagents.agents.bdqn import exploration, policies
from per_tfagents.agents.bdqn.evidence import Regression
from per_tfagents.agents.bdqn.settings import Settings
from per_tfagents.agents.bdqn.table import Windows

SAMPLE_SIZE = 256
NAMES = ("std_replayed", "std_new", "noise_std", "q_size", "bonus_share")
_OUTGROWN = 2.0
_NEGLIGIBLE = 0.02  # Of the value scale.
_REFITS_BEFORE_WARNING = 3


class Health:
    """Keeps the metrics of the last refit, and warns once of each thing that has gone wrong."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.metrics: dict[str, float | None] = dict.fromkeys(NAMES)
        self._streaks: dict[str, int] = {}

    def update(self, regression: Regression, windows: Windows, unit: float) -> None:
        """Takes in a sample of the rows of a refit, whose values are in `unit`."""
        has_scale, optimism = self._settings.has_scale, self._settings.optimism
        rows = np.s_[:: max(len(windows.states) // SAMPLE_SIZE, 1)]
        values, *hoped = regression.values[:, windows.states[rows, 0], windows.actions[rows, 0]]
        deviations = regression.deviations(rows)
        bonuses = np.maximum(hoped[0] - values, 0) if has_scale else optimism * deviations[0]
        replayed, new, prior = deviations.mean(1).tolist()
        size, bonus = float(np.abs(values).mean()), float(bonuses.mean())
        sizes = [unit * x for x in (replayed, new, regression.noise_variance**0.5, size)]
        self.metrics = dict(zip(NAMES, [*sizes, bonus / (size + bonus or 1)], strict=True))

        negligible = _NEGLIGIBLE * (1.0 if has_scale else min(prior, 1.0))
        found = max(np.ptp(windows.rewards[windows.acts]), np.ptp(values), values.max())
        has_died = max(found, new, bonus) < negligible
        advice = (
            "If a better return is possible, raise optimism, or a value_scale that you gave."
            if has_scale
            else "Set value_scale='auto', as the config bdqn does."
        )
        self._warn_once(
            "died",
            has_died,
            "BDQN's exploration has died with no reward found: all states seem to have the same "
            f"value, and none seems new. {advice}",
        )
        large = float(np.quantile(np.abs(values), 0.75))
        self._warn_once(
            "outgrown",
            self._settings.value_scale is not None and large > _OUTGROWN,
            f"BDQN's values have outgrown value_scale={unit:g}: a quarter are beyond "
            f"{large * unit:.3g}. That ends optimism, and clips them. Set value_scale='auto'.",
        )

    def _warn_once(self, name: str, holds: bool, message: str) -> None:
        """Warns when something has held for several refits in a row."""
        streak = self._streaks.get(name, 0)
        if streak < _REFITS_BEFORE_WARNING:
            self._streaks[name] = streak = streak + 1 if holds else 0
            if streak == _REFITS_BEFORE_WARNING:
                warnings.warn(message, RuntimeWarning, stacklevel=2)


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
        starts = tf.nest.map_structure(lambda x: x[:SAMPLE_SIZE, 0], (observation, step_type))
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
