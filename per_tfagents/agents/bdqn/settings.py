"""Checks a BDQN's arguments, and holds those that its parts share."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf
from tf_agents.networks import network
from tf_agents.specs import tensor_spec
from tf_agents.typing import types
from tf_agents.utils import common

from per_tfagents._util import checks, limits

_PUBLISHED: dict[str, Any] = {
    "noise_variance": 1.0,
    "optimism": 0.0,
    "advantage_learning": 0.0,
    "repeat_penalty": 0.0,
    "refit_period": 1000,
    "refit_items": 20_000,
    "refit_sweeps": 1,
    "target_update_period": 1,
}
_SCALED = {"noise_variance": "auto", "optimism": 1.0, "refit_sweeps": 4}
_AUTO = _SCALED | {
    "advantage_learning": 0.9,
    "repeat_penalty": 2.0,
    "refit_period": 24,
    "refit_items": 1_000_000,
    "target_update_period": 100,
}


class Settings:
    """The arguments of `BdqnAgent`, checked, and with the defaults that go with `value_scale`.

    Args:
        given: Those arguments, by name.

    Attributes:
        value_scale: The number that was given, or None. `has_scale` is also true with "auto".
        noise_variance: None if the noise is estimated.
        shape: That of the heads, [A, D].

    Raises:
        TypeError: If the feature network is not a `Network`.
        ValueError: If a number is out of range, two settings do not go together, or the actions,
            the mask or the network are of a kind that a BDQN cannot use.
    """

    def __init__(self, given: Mapping[str, Any]) -> None:
        value_scale = given["value_scale"]
        if isinstance(value_scale, str) and value_scale != "auto":
            raise ValueError(f"value_scale must be a number, 'auto' or None, got {value_scale!r}.")
        self.is_auto, self.has_scale = value_scale == "auto", value_scale is not None
        defaults = _PUBLISHED | (_AUTO if self.is_auto else _SCALED if self.has_scale else {})
        own = {**given, **{name: x for name, x in defaults.items() if given[name] is None}}

        def checked(check: Callable[..., Any], name: str, *limits: float) -> Any:
            return check(name, own[name], *limits)

        if isinstance(noise := own["noise_variance"], str) and noise != "auto":
            raise ValueError(f"noise_variance must be a number or 'auto', got {noise!r}.")
        is_given = self.has_scale and not self.is_auto
        self.value_scale = checks.positive("value_scale", value_scale) if is_given else None
        self.noise_variance = None if noise == "auto" else checks.positive("noise_variance", noise)
        self.gamma = checked(checks.fraction, "gamma")
        self.n_step = checked(checks.integer, "n_step_update")
        self.prior_variance = checked(checks.positive, "prior_variance")
        self.optimism = checked(checks.number, "optimism")
        self.advantage_learning = checked(checks.fraction, "advantage_learning")
        self.repeat_penalty = checked(checks.number, "repeat_penalty")
        self.thompson_targets = checked(checks.boolean, "thompson_targets")
        self.forgetting_factor = checked(checks.fraction, "forgetting_factor")
        self.target_update_tau = checked(checks.fraction, "target_update_tau")
        self.target_update_period = checked(checks.integer, "target_update_period")
        self.refit_items = checked(checks.integer, "refit_items")
        self.refit_sweeps = checked(checks.integer, "refit_sweeps", 1, limits.REFIT_SWEEPS)
        self.refit_period = checked(checks.integer, "refit_period")
        self.max_refit_period = 2**31 if self.is_auto else self.refit_period
        if own["max_refit_period"] is not None:
            self.max_refit_period = checked(checks.integer, "max_refit_period", self.refit_period)
        if self.has_scale and (self.thompson_targets or self.forgetting_factor):
            raise ValueError("thompson_targets and forgetting_factor need value_scale=None.")
        for name in ("advantage_learning", "max_refit_period"):
            if own[name] and not self.has_scale:
                raise ValueError(f"{name} needs value_scale.")

        self.time_step_spec = tensor_spec.from_spec(own["time_step_spec"])
        self.action_spec = tensor_spec.from_spec(own["action_spec"])
        self.splitter = own["observation_and_action_constraint_splitter"]
        self.features, self.use_bias = own["feature_network"], own["use_bias"]
        self.reward_scale = own["reward_scale_factor"]
        actions = _num_actions(self.action_spec)
        input_spec = self.time_step_spec.observation
        if self.splitter is not None:
            input_spec, mask = self.splitter(input_spec)
            if isinstance(mask, tf.TensorSpec) and mask.shape != [actions]:
                raise ValueError(
                    f"The action mask must have shape [{actions}], but has {mask.shape}."
                )
        self._input_spec = input_spec
        self.shape = actions, self.size_of(self.features)
        self.target_features = self.copy_of(self.features, own["target_feature_network"])

    def size_of(self, features: network.Network) -> int:
        """Returns the number of a head's weights on that network."""
        return _num_features(features, self._input_spec) + bool(self.use_bias)

    def copy_of(
        self, features: network.Network, given: network.Network | None = None
    ) -> network.Network:
        """Returns a network like `features`, with other weights: the `given` one, or a new one."""
        if given is not None:
            given.create_variables(self._input_spec)
        return common.maybe_copy_target_network_with_checks(
            features, given, "TargetFeatures", self._input_spec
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
