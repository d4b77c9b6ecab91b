"""Checks a BDQN's arguments, and holds those that its parts share."""

from __future__ import annotations

import tensorflow as tf
from tf_agents.networks import network
from tf_agents.specs import tensor_spec
from tf_agents.trajectories import time_step as ts
from tf_agents.typing import types
from tf_agents.utils import common

from per_tfagents._util import checks, limits

_LEAST_NOISE = 1e-10  # Of the squared value scale. Below it, rounding would swamp the prior.


class Model:
    """The arguments of `BdqnAgent` of the same names, whose defaults depend on `value_scale`.

    The attribute `noise_variance` is None if the noise is estimated.

    Raises:
        ValueError: If a number is out of range, or two settings do not go together.
    """

    def __init__(
        self,
        *,
        value_scale: float | None,
        prior_variance: float,
        noise_variance: float | str | None,
        optimism: float | None,
        advantage_learning: float,
        thompson_targets: bool,
        refit_period: int,
        max_refit_period: int | None,
        refit_sweeps: int | None,
        forgetting_factor: float,
    ) -> None:
        is_scaled = value_scale is not None
        noise, bonus, sweeps = ("auto", 1.0, 4) if is_scaled else (1.0, 0.0, 1)
        noise = noise if noise_variance is None else noise_variance
        if isinstance(noise, str) and noise != "auto":
            raise ValueError(f"noise_variance must be a number or 'auto', got {noise!r}.")
        sweeps = sweeps if refit_sweeps is None else refit_sweeps
        longest = refit_period if max_refit_period is None else max_refit_period

        self.value_scale = checks.positive("value_scale", value_scale) if is_scaled else None
        self.prior_variance = checks.positive("prior_variance", prior_variance)
        self.noise_variance = None if noise == "auto" else checks.positive("noise_variance", noise)
        self.optimism = checks.number("optimism", bonus if optimism is None else optimism)
        self.advantage_learning = checks.fraction("advantage_learning", advantage_learning)
        self.thompson_targets = checks.boolean("thompson_targets", thompson_targets)
        self.refit_period = checks.integer("refit_period", refit_period)
        self.max_refit_period = checks.integer("max_refit_period", longest, self.refit_period)
        self.refit_sweeps = checks.integer("refit_sweeps", sweeps, 1, limits.REFIT_SWEEPS)
        self.forgetting_factor = checks.fraction("forgetting_factor", forgetting_factor)
        if self.value_scale and self.noise_variance:
            self.noise_variance = max(self.noise_variance, _LEAST_NOISE * self.value_scale**2)
        if is_scaled and (thompson_targets or forgetting_factor):
            raise ValueError("thompson_targets and forgetting_factor need value_scale=None.")
        if not is_scaled and advantage_learning:
            raise ValueError("advantage_learning needs value_scale.")
        if not is_scaled and max_refit_period is not None:
            raise ValueError("max_refit_period needs value_scale.")


class Layout:
    """An agent's specs, networks and returns. `shape` is that of its heads, [A, D].

    Raises:
        TypeError: If `features` is not a `Network`.
        ValueError: If the actions, the mask or the network are of a kind that a BDQN cannot use.
    """

    def __init__(
        self,
        time_step_spec: ts.TimeStep,
        action_spec: types.TensorSpec,
        splitter: types.Splitter | None,
        features: network.Network,
        target_features: network.Network | None,
        *,
        use_bias: bool,
        gamma: float,
        n_step: int,
        reward_scale: float,
    ) -> None:
        self.time_step_spec = tensor_spec.from_spec(time_step_spec)
        self.action_spec = tensor_spec.from_spec(action_spec)
        self.splitter, self.features, self.use_bias = splitter, features, use_bias
        self.gamma, self.n_step, self.reward_scale = gamma, n_step, reward_scale
        actions = _num_actions(self.action_spec)
        input_spec = self.time_step_spec.observation
        if splitter is not None:
            input_spec, mask = splitter(input_spec)
            if isinstance(mask, tf.TensorSpec) and mask.shape != [actions]:
                raise ValueError(
                    f"The action mask must have shape [{actions}], but has {mask.shape}."
                )
        self.shape = actions, _num_features(features, input_spec) + bool(use_bias)
        self.target_features = common.maybe_copy_target_network_with_checks(
            features, target_features, "TargetFeatures", input_spec
        )


def _num_actions(spec: types.NestedTensorSpec) -> int:
    """Returns the number of actions, which must be discrete and scalar."""
    if not (
        isinstance(spec, tensor_spec.BoundedTensorSpec)
        and spec.dtype.is_integer
        and spec.shape.rank == 0
        and spec.minimum == 0
    ):
        raise ValueError(
            "BdqnAgent needs discrete actions: one scalar, bounded integer spec with minimum 0, "
            f"but action_spec is {spec}."
        )
    return int(spec.maximum) + 1


def _num_features(feature_network: network.Network, input_spec: types.NestedTensorSpec) -> int:
    """Builds the network, which must give [B, D] without state, and returns D."""
    if not isinstance(feature_network, network.Network):
        raise TypeError(
            "feature_network must be a TF-Agents Network, such as MlpFeatures or a "
            f"tf_agents.networks.Sequential of Keras layers, but is {feature_network!r}."
        )
    if tf.nest.flatten(feature_network.state_spec):
        raise ValueError("BdqnAgent does not support a recurrent feature_network.")
    spec = feature_network.create_variables(input_spec)
    if not (isinstance(spec, tf.TensorSpec) and spec.shape.rank == 1 and spec.dtype.is_floating):
        raise ValueError(
            "feature_network must give floating-point features shaped [B, D], but for one "
            f"observation it gives {spec}."
        )
    return int(spec.shape[0])
