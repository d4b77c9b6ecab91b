"""The refit of a BDQN with `value_scale="auto"`, and the network that it starts from.

Gradient steps train the network as they do a `ValueAgent`'s: in the rewards' unit, towards
Munchausen targets from a lagged copy. Its values are the prior mean of the optimistic refit, so the
regression learns only what the network has missed. Where the features can tell all states apart,
that is everything, as in a table. Elsewhere a sample of the buffer knows less than the network. The
greedy policy is then the network's, and the regression corrects only the values for exploring.
"""

from __future__ import annotations

import numpy as np
import tensorflow as tf
from tf_agents.trajectories import Trajectory

from per_tfagents._compat import graphs
from per_tfagents.agents import rewards
from per_tfagents.agents.bdqn import q_function
from per_tfagents.agents.bdqn.evidence import Regression
from per_tfagents.agents.bdqn.fourier import Beside
from per_tfagents.agents.bdqn.optimistic import OptimisticRefit
from per_tfagents.agents.bdqn.settings import Settings
from per_tfagents.agents.bdqn.table import States, Windows
from per_tfagents.agents.bdqn.targets import BellmanTargets, Transitions
from per_tfagents.agents.value import targets
from per_tfagents.agents.value.policies import split

_GAIN = 10.0  # The length of a normalized layer's output, for which learning rates are chosen.
_LONGEST_HORIZON = 1000
_MOST_STATES = 32_000
_MOST_BYTES = 1 << 29  # Of those states. Large images take longer to read than to fit.
_STATES_AT_FIRST_PERIOD = 400
_ITEMS_FOR_A_STATE = 10  # Reading this many takes about as long as fitting one state does.
_SETTLED = 0.1  # Of the noise.
_TABLE_SWEEPS = 4  # A table's sweeps are cheap and cannot diverge, so it gets this many times more.


def _horizon(discount: float) -> float:
    return 1 / max(1 - float(discount), 1 / _LONGEST_HORIZON)


def found_scale(rewards: np.ndarray, discounts: np.ndarray, gamma: float) -> float:
    """Returns twice the gains of an average episode and the costs of an endless one.

    Optimism promises that much, or the largest reward if that is more. So it outweighs the costs of
    a long path, and a small reward at every step, before anything better has been found.
    """
    gains, costs = (np.maximum(sign * rewards, 0).mean(dtype=np.float64) for sign in (1, -1))
    total = gains * _horizon(discounts.mean()) + costs * _horizon(gamma)
    return float(max(np.abs(rewards).max(), 2 * total))


class _Network(q_function.UnitQFunction):
    """The values that gradient steps train, in the rewards' unit."""

    def values(self, features: tf.Tensor) -> tf.Tensor:
        return _GAIN * super().values(features)

    def weights(self) -> list[tf.Variable]:
        return [*self.network.variables, self.mean]


class _SoftTargets(BellmanTargets):
    """Munchausen targets, for rewards in their unit."""

    def __init__(self, lagged: _Network, settings: Settings, unit: rewards.RewardUnit) -> None:
        super().__init__(lagged, lagged, settings)
        self._unit = unit

    def __call__(self, batch: Transitions) -> tf.Tensor:
        lagged, settings = self._target, self._settings
        (first, allowed), (last, mask) = (
            lagged.encode(step.observation) for step in (batch.start, batch.end)
        )
        tau = targets.temperature(lagged.num_actions, settings.gamma**settings.n_step)
        values, taken = lagged.values(last), tf.one_hot(batch.action, lagged.num_actions)
        policy, entropy = targets.soft(values, mask, tau)
        ahead = tf.reduce_sum(policy * values, 1) + entropy
        bonus = targets.munchausen_bonus(lagged.values(first), allowed, tau, taken)
        reward = batch.reward / (abs(settings.reward_scale) * self._unit())
        return tf.stop_gradient(reward + bonus + batch.discount * ahead)


class AutoRefit(OptimisticRefit):
    """Finds the value scale in each refit's rewards. It never falls, and is 1 before any."""

    online: _Network
    reward_unit: rewards.RewardUnit

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        features = settings.features
        # Gradient steps leave out the features that they cannot change.
        learned = features.learned if isinstance(features, Beside) else features
        shape = settings.shape[0], settings.size_of(learned)
        self.online, self._lagged = (
            _Network(each, settings, tf.zeros(shape), has_covariance=False, trainable=True)
            for each in (learned, settings.copy_of(learned))
        )
        self.reward_unit = rewards.RewardUnit()
        self.bellman = _SoftTargets(self._lagged, settings, self.reward_unit)
        self.acting.scale = tf.Variable(1.0, False, name="value_scale")
        self.acting.noise_std = tf.Variable(self.noise() ** 0.5, False, name="noise_std")
        self.acting.reward_rate = self._reward_rate = tf.Variable(0.0, False, name="reward_rate")
        self._found = tf.Variable(0.0, False, dtype=tf.float64, name="found_scale")
        self._items = tf.Variable(1, False, dtype=tf.int64, name="items")
        leaves = tf.nest.flatten(settings.time_step_spec.observation)
        size = sum(leaf.shape.num_elements() * leaf.dtype.size for leaf in leaves)
        self._most_states = min(_MOST_STATES, _MOST_BYTES // max(size, 1))

    @property
    def items(self) -> int:
        """As many as would hold the most distinct states, at the last refit's rate."""
        states = int(graphs.read(self.distinct_states)) or self._settings.n_step + 1
        items = max(self._most_states * int(graphs.read(self._items)) // states, 1)
        return min(items, self._settings.refit_items)

    def _work(self) -> float:
        states, items = (int(graphs.read(each)) for each in (self.distinct_states, self._items))
        actions, features = self._settings.shape
        work = (states + features + items / _ITEMS_FOR_A_STATE) / _STATES_AT_FIRST_PERIOD
        return work * (actions + 2) / 4  # With two actions, about half of it is for each action.

    def before_step(self, experience: Trajectory, step: tf.Variable) -> None:
        """Takes in the rewards, and moves the lagged network if that is due."""
        if not isinstance(experience, Trajectory):
            raise TypeError("With value_scale='auto', train takes a Trajectory.")
        self.reward_unit.update(experience)
        if self._whole.network is not self.online.network:  # The rest learns its inputs' ranges.
            starts = tf.nest.map_structure(lambda leaf: leaf[:, 0], experience.observation)
            self._whole.network.fixed(split(self._settings.splitter, starts)[0], training=True)
        period, tau = self._settings.target_update_period, self._settings.target_update_tau
        share = tf.where(step == 0, 1.0, tf.where(step % period == 0, tau, 0.0))
        targets.follow(self.online.weights(), self._lagged.weights(), share, tau < 1)

    def error_variables(self) -> list[tf.Variable]:
        """Returns those of both networks, and of the unit."""
        return [*self.online.weights(), *self._lagged.weights(), *self.reward_unit.variables]

    def _in_units(self, states: States, windows: Windows) -> tuple[States, Windows, float]:
        before = self.scale
        steps = windows.rewards[windows.acts], windows.discounts[windows.acts]
        found = before * found_scale(*steps, self._settings.gamma)
        if self.reward_unit.is_known():  # Training may have met a reward that this sample lacks.
            found = max(found, self._reward_size())
        if graphs.read(self._found):  # A state that is rare in the buffer may pay again and again.
            best = states.values[windows.states[:, 0], 0, windows.actions[:, 0]].max()
            found = max(found, before * min(float(best), q_function.LARGEST_VALUE) / 2)
        self._now_found = max(found, float(graphs.read(self._found)))
        ratio = before / self._unit
        windows = windows._replace(rewards=windows.rewards * ratio)
        # What was promised before any reward says nothing of the first one's size.
        kept = ratio if graphs.read(self._found) else float(not found)
        return states._replace(values=states.values * kept), windows, self._unit

    @property
    def _unit(self) -> float:
        """The scale that the values will have after the refit in progress."""
        return self._now_found or self.scale

    def _reward_size(self) -> float:
        return abs(self._settings.reward_scale) * float(self.reward_unit())

    def _network_weights(self) -> np.ndarray:
        """Returns the weights that give the network's values on the whole features, [A, D]."""
        own, weights = _GAIN * graphs.read(self.online.mean), np.zeros(self._settings.shape)
        learned = own.shape[1] - self._settings.use_bias
        weights[:, -1] = own[:, -1] * self._settings.use_bias
        weights[:, :learned] = own[:, :learned] * (1 if own.shape == weights.shape else 2**0.5)
        return weights.astype(np.float32)

    def _sweep(self, regression: Regression, states: States, windows: Windows) -> None:
        # Before any reward the network knows nothing, and wider gaps would only harden errors.
        unit = self._reward_size() / self._unit * bool(self._now_found)
        prior = self._network_weights() * unit
        predicted = states.features @ prior.T
        at_rows = predicted[windows.states[:, 0], windows.actions[:, 0]]
        backup = self._backup(regression, states, windows, np.array([unit, unit]))
        is_table = len(predicted) <= prior.shape[1]
        # These are the last refit's. The present network's explore less well where reward is rare.
        values = states.values.swapaxes(0, 1)
        for sweep in range(self._settings.refit_sweeps * (_TABLE_SWEEPS if is_table else 1)):
            # These are the network's errors, and what optimism adds to the greedy targets.
            parts = np.diff(backup(*values), axis=0, prepend=at_rows[None])
            # Shrinking towards 0 would take most from the least tried actions, and so shun them.
            centres = parts.mean(1)[:, None] * (self._settings.use_bias and not is_table)
            regression.fit(parts - centres)
            if not sweep and self._settings.noise_variance is None:
                regression.estimate_noise(value_square=1.0)
            if not sweep and not is_table:
                regression.shrink()
            before, values = values, predicted + np.cumsum(regression.values + centres[:, None], 0)
            if np.abs(values - before).max() < _SETTLED * regression.noise_variance**0.5:
                break
        regression.weights[..., -1] += centres / q_function.BIAS
        regression.values, regression.weights = values, prior + np.cumsum(regression.weights, 0)
        if not is_table:
            regression.weights[0], regression.values = prior, values - values[0] + predicted

    def _finish(self, regression: Regression, states: States, windows: Windows) -> None:
        super()._finish(regression, states, windows)
        self._found.assign(self._now_found)
        self._items.assign(len(windows.states))
        self.acting.scale.assign(self._unit)
        paid, discounts = windows.rewards[windows.acts] > 0, windows.discounts[windows.acts]
        on_the_way = paid & (discounts > 0)  # A reward that ends the episode is a goal.
        self._reward_rate.assign(min(float(on_the_way.mean()) * _horizon(discounts.mean()), 1.0))
        self.acting.noise_std.assign(self._unit * regression.noise_variance**0.5)
