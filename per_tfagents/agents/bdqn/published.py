"""The refit of a BDQN without a value scale, which by default is the published one.

Its first sweep fits the targets of the gradient steps (Azizzadenesheli et al. 2018). With m and s
the posterior mean and standard deviation, each further one fits

    y = reward + discount * max_a (m(s', a) + optimism * s(s', a))
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import tensorflow as tf
from tf_agents.trajectories import Trajectory
from tf_agents.typing import types

from per_tfagents.agents.bdqn import randomness
from per_tfagents.agents.bdqn.evidence import Regression
from per_tfagents.agents.bdqn.q_function import QFunction
from per_tfagents.agents.bdqn.refit import Refit
from per_tfagents.agents.bdqn.settings import Settings
from per_tfagents.agents.bdqn.table import Reader, States, Windows
from per_tfagents.agents.bdqn.targets import BellmanTargets

_LEAST_VALUE_SQUARE = 1e-6  # Of the prior variance. It keeps the noise above 0 if all targets are.


class _Heads(tf.Module):
    """The evidence of the last refit, under the names that checkpoints have for it."""

    def __init__(self, shape: tuple[int, int], noise_variance: float | tf.Variable) -> None:
        super().__init__(name="heads")

        def zeros(name: str, *shape: int) -> tf.Variable:
            return tf.Variable(tf.zeros(shape, tf.float64), trainable=False, name=name)

        self._gram, self._moment = zeros("gram", *shape, shape[1]), zeros("moment", *shape)
        # Nothing reads the rest, but a checkpoint must be matched whole.
        self._factor, self._mean = zeros("factor", *shape, shape[1]), zeros("mean", *shape)
        self._noise_variance, self._seeds = noise_variance, randomness.SeedStream(0)

    def kept(self, share: float) -> tuple[np.ndarray, np.ndarray]:
        return share * self._gram.numpy(), share * self._moment.numpy()

    def keep(self, gram: np.ndarray, moment: np.ndarray) -> None:
        self._gram.assign(gram)
        self._moment.assign(moment)


class PublishedRefit(Refit):
    """Fits the heads of `online`. A window counts as one transition, from its start to its end."""

    def __init__(self, settings: Settings, seed: int | None, step: Callable[[], tf.Tensor]) -> None:
        super().__init__(settings)
        self.reader = Reader(settings, self._inputs, self._encode, self._windows)
        # Under the prior's mean, zero, the features would get no gradient until a refit.
        key, shape = randomness.resolve_seed(seed), settings.shape
        mean = tf.random.stateless_normal(shape, [key, 0], stddev=shape[1] ** -0.5)
        self.online = self.acting = QFunction(settings.features, settings, mean)
        self.target = QFunction(settings.target_features, settings, mean)

        def thompson_seed() -> tf.Tensor:
            return tf.stack([key + 1, tf.cast(step(), tf.int64)])

        drawing = thompson_seed if settings.thompson_targets else None
        optimism = settings.optimism
        self.bellman = BellmanTargets(self.online, self.target, settings, optimism, drawing)
        self.noise_variance = settings.noise_variance or tf.Variable(
            1.0, False, dtype=tf.float64, name="noise_variance"
        )
        self._heads = _Heads(shape, self.noise_variance)

    def update_target(self) -> None:
        """Copies the features and the heads."""
        self.target.update_towards(self.online)

    def _inputs(self, chunk: Trajectory) -> types.NestedTensor:
        # Only a further sweep needs the state at a window's end.
        steps = np.s_[:: self._settings.n_step] if self._settings.refit_sweeps > 1 else np.s_[:1]
        return tf.nest.map_structure(lambda x: x[:, steps], (chunk.observation, chunk.step_type))

    def _encode(self, inputs: types.NestedTensor) -> States:
        return States(*self.online.encode(*inputs))

    def _windows(self, chunk: Trajectory, states: tf.Tensor) -> Windows:
        batch = self.bellman.transitions(chunk)
        fields = batch.action, batch.reward, batch.discount, ~batch.start.is_last()
        actions, rewards, discounts, acts = (field[:, None] for field in fields)
        return Windows(states, actions, rewards, discounts, acts, self.bellman(batch))

    def _sweep(self, regression: Regression, states: States, windows: Windows) -> None:
        settings, targets = self._settings, np.asarray(windows.targets, np.float64)
        regression.fit(targets[None])
        if settings.noise_variance is None:
            least = _LEAST_VALUE_SQUARE * settings.prior_variance
            regression.estimate_noise(value_square=max(np.mean(targets**2), least))
        if settings.forgetting_factor:  # It comes after the noise: old rows have no residuals.
            regression.add(*self._heads.kept(settings.forgetting_factor))
        is_needed = settings.optimism and settings.refit_sweeps > 1
        bonus = settings.optimism * regression.std() if is_needed else 0
        for _ in range(settings.refit_sweeps - 1):
            values = regression.values[0] + bonus
            best = states.best(values)
            # Where no action is allowed, as in a final state, the first stands in.
            ahead = np.where(best == -np.inf, values[:, 0], best)[windows.states[:, 1]]
            regression.fit((windows.rewards[:, 0] + windows.discounts[:, 0] * ahead)[None])

    def _finish(self, regression: Regression, states: States, windows: Windows) -> None:
        self._heads.keep(*regression.evidence())
        if self._settings.refit_sweeps > 1:
            self.update_target()  # Older targets would train the features to undo the sweeps.
