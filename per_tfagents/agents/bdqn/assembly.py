"""Makes a BDQN's Q-functions, targets and refit, which differ with and without a value scale."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf
from tf_agents.networks import network
from tf_agents.trajectories import policy_step, trajectory
from tf_agents.trajectories import time_step as ts
from tf_agents.typing import types

from per_tfagents.agents.bdqn import noise, posterior, randomness, settings
from per_tfagents.agents.bdqn.q_function import QFunction
from per_tfagents.agents.bdqn.refit import Refit
from per_tfagents.agents.bdqn.scaled.q_function import FittedQFunction, UnitQFunction
from per_tfagents.agents.bdqn.scaled.refit import ScaledRefit
from per_tfagents.agents.bdqn.scaled.states import StateReader
from per_tfagents.agents.bdqn.targets import BellmanTargets


class Layout(NamedTuple):
    """An agent's specs, networks and returns. `shape` is that of its heads, [A, D]."""

    time_step_spec: ts.TimeStep
    action_spec: types.TensorSpec
    splitter: types.Splitter | None
    features: network.Network
    target_features: network.Network
    use_bias: bool
    shape: tuple[int, int]
    gamma: float
    n_step: int
    reward_scale: float


class Parts(NamedTuple):
    """The Q-function that is trained, the one that targets bootstrap from, and what fits them."""

    online: QFunction
    target: QFunction
    bellman: BellmanTargets
    refit: Refit | ScaledRefit


def unscaled(
    layout: Layout, model: settings.Model, seed: int | None, train_step: Callable[[], tf.Tensor]
) -> Parts:
    """Returns the parts of an agent without a value scale, which acts on `online`."""
    prior, (num_actions, size) = model.prior_variance, layout.shape
    variance = noise.variable(1.0) if model.noise_variance is None else model.noise_variance
    heads = posterior.Posterior(size, num_actions, prior, variance, model.forgetting_factor, seed=0)
    # Under the prior's mean, zero, the features would get no gradient until a refit.
    first_seed = randomness.resolve_seed(seed)
    mean = tf.random.stateless_normal(layout.shape, [first_seed, 0], stddev=size**-0.5)
    online, target = (
        QFunction(features, layout.splitter, layout.use_bias, mean, prior)
        for features in (layout.features, layout.target_features)
    )

    def thompson_seed() -> tf.Tensor:
        return tf.stack([first_seed + 1, tf.cast(train_step(), tf.int64)])

    drawing = thompson_seed if model.thompson_targets else None
    bellman = _targets(layout, online, target, model.optimism, drawing)
    window_spec = trajectory.from_transition(
        layout.time_step_spec, policy_step.PolicyStep(layout.action_spec), layout.time_step_spec
    )
    refit = Refit(heads, bellman, window_spec, layout.n_step + 1, model.refit_sweeps)
    return Parts(online, target, bellman, refit)


def scaled(layout: Layout, model: settings.Model, value_scale: float) -> Parts:
    """Returns the parts of an agent with a value scale, which acts on `target`."""
    prior, shape = model.prior_variance, layout.shape
    # A regression with little noise has large weights that cancel, under which gradient steps go
    # astray. So the features are trained under a head of their own.
    online = UnitQFunction(
        layout.features, layout.splitter, layout.use_bias, tf.zeros(shape), prior, trainable=True
    )
    fitted = FittedQFunction(
        layout.target_features, layout.splitter, layout.use_bias, shape, prior, value_scale
    )
    observation_spec = layout.time_step_spec.observation
    refit = ScaledRefit(
        StateReader(
            online, fitted, observation_spec, layout.gamma, layout.reward_scale / value_scale
        ),
        online,
        fitted,
        prior_variance=prior,
        noise_variance=model.noise_variance and model.noise_variance / value_scale**2,
        optimism=model.optimism,
        advantage_learning=model.advantage_learning,
        sweeps=model.refit_sweeps,
    )
    return Parts(online, fitted, _targets(layout, fitted, fitted, 0.0, None), refit)


def _targets(
    layout: Layout,
    acting: QFunction,
    target: QFunction,
    optimism: float,
    thompson_seed: Callable[[], tf.Tensor] | None,
) -> BellmanTargets:
    return BellmanTargets(
        acting,
        target,
        layout.time_step_spec,
        layout.action_spec,
        gamma=layout.gamma,
        n_step_update=layout.n_step,
        reward_scale_factor=layout.reward_scale / acting.scale,
        optimism=optimism,
        thompson_seed=thompson_seed,
    )
