"""Refits the heads to a dataset, by fitted value iteration on fixed features."""

from __future__ import annotations

import abc
import functools

import numpy as np
import tensorflow as tf
import threadpoolctl
from tf_agents.trajectories import Trajectory

from per_tfagents.agents.bdqn import diagnostics, table
from per_tfagents.agents.bdqn.evidence import Regression
from per_tfagents.agents.bdqn.q_function import QFunction
from per_tfagents.agents.bdqn.settings import Settings
from per_tfagents.agents.bdqn.targets import BellmanTargets
from per_tfagents.agents.rewards import RewardUnit

_LEAST_NOISE = 1e-10  # Of the squared value scale. Below it, rounding would swamp the prior.
_thread_pools = functools.cache(threadpoolctl.ThreadpoolController)


class Refit(tf.Module, abc.ABC):
    """Reads a dataset as a table, sweeps over it, and hands the posterior to the policies.

    A sweep is one regression on targets that are backed up from the sweep before. The features stay
    the same, so the sweeps share their factorization. A subclass is a choice of backup, with the
    Q-functions which that needs.

    Attributes:
        online: The Q-function that gradient steps train.
        target: The one that their targets bootstrap from.
        acting: Whichever of the two the policies read, and a refit writes.
        bellman: Makes those targets.
        reader: Reads a dataset as the table that the backup needs.
        health: Has the metrics of the last refit.
        noise_variance: The variance of a target, in the units of the values. An estimate of it is a
            variable.
        reward_unit: The unit of `online`'s values, if that is not the unit of `acting`'s.
    """

    online: QFunction
    target: QFunction
    acting: QFunction
    bellman: BellmanTargets
    reader: table.Reader
    noise_variance: float | tf.Variable
    reward_unit: RewardUnit | None = None

    def __init__(self, settings: Settings) -> None:
        super().__init__(name="refit")
        self._settings, self.health = settings, diagnostics.Health(settings)

    @property
    def period(self) -> int:
        """The number of gradient steps between refits, at present."""
        return self._settings.refit_period

    @property
    def items(self) -> int:
        """The most items for the next refit."""
        return self._settings.refit_items

    @property
    def scale(self) -> float:
        """The present unit of `acting`'s values."""
        scale = self.acting.scale
        return scale if isinstance(scale, float) else float(tf.convert_to_tensor(scale))

    def before_step(self, experience: Trajectory, step: tf.Variable) -> None:
        """Does what the backup needs before a gradient step."""

    def error_variables(self) -> list[tf.Variable]:
        """Returns what the TD errors depend on, besides the policy and the trainable variables."""
        return []

    def noise(self) -> float:
        """Returns the present `noise_variance`, also of a mirrored variable."""
        return float(tf.convert_to_tensor(self.noise_variance, tf.float64))

    def __call__(self, dataset: tf.data.Dataset, total: int) -> Trajectory:
        """Refits, and returns a chunk of the data. An error changes nothing."""
        states, windows, chunk = self.reader(dataset)
        if not ((windows.actions >= 0) & (windows.actions < self.online.num_actions)).all():
            raise ValueError("The dataset holds an action outside the action spec.")
        if not all(np.isfinite(x).all() for x in (*states, *windows) if x is not None):
            raise ValueError(
                "The evidence is not finite, so the posterior was left unchanged: an observation "
                "or reward is NaN or inf, or the feature network has diverged."
            )
        states, windows, unit = self._in_units(states, windows)
        noise = self._settings.noise_variance
        if noise and isinstance(self.noise_variance, tf.Variable):
            noise = max(noise / unit**2, _LEAST_NOISE)
        # NumPy and SciPy each have threads that spin while they wait, and so starve each other.
        with _thread_pools().limit(limits=1, user_api="blas"), np.errstate(all="ignore"):
            regression = Regression(
                states.features,
                windows.states[:, 0],
                windows.actions[:, 0],
                self.online.num_actions,
                self._settings.prior_variance,
                noise or self.noise(),
                max(total / len(windows.states), 1) if self._settings.is_auto else 1,
            )
            self._sweep(regression, states, windows)
            if not np.isfinite(regression.values).all():
                raise ValueError(
                    "The Bellman sweeps diverged, so the posterior was left unchanged. Lower "
                    "refit_sweeps or prior_variance."
                )
            self.acting.mean.assign(regression.weights[0])
            self.acting.whitening.assign(regression.whitening)
            if isinstance(self.noise_variance, tf.Variable):
                self.noise_variance.assign(regression.noise_variance)
            self._finish(regression, states, windows)
            self.health.update(regression, windows, self.scale)
        return chunk

    def _in_units(
        self, states: table.States, windows: table.Windows
    ) -> tuple[table.States, table.Windows, float]:
        """Returns the table in the unit that the values will have after this refit, and that."""
        return states, windows, self.scale

    @abc.abstractmethod
    def update_target(self) -> None:
        """Gives `target` all that it takes from `online`."""

    @abc.abstractmethod
    def _sweep(self, regression: Regression, states: table.States, windows: table.Windows) -> None:
        """Fits the regression to each backup in turn. The first set of targets is for `mean`."""

    @abc.abstractmethod
    def _finish(self, regression: Regression, states: table.States, windows: table.Windows) -> None:
        """Stores what the backup keeps of a refit, besides the mean and the covariance."""
