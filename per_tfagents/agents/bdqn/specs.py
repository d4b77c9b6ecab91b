"""Reads the sizes that a BDQN needs from its specs, and refuses those that it cannot use."""

import tensorflow as tf
from tf_agents.networks import network
from tf_agents.specs import tensor_spec
from tf_agents.typing import types


def num_actions(spec: types.NestedTensorSpec) -> int:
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


def network_input(
    observation_spec: types.NestedTensorSpec, splitter: types.Splitter | None, actions: int
) -> types.NestedTensorSpec:
    """Returns the spec of an observation without its mask, which must fit the actions."""
    if splitter is None:
        return observation_spec
    input_spec, mask_spec = splitter(observation_spec)
    if isinstance(mask_spec, tf.TensorSpec) and mask_spec.shape != [actions]:
        raise ValueError(f"The action mask must have shape [{actions}], but has {mask_spec.shape}.")
    return input_spec


def num_features(feature_network: network.Network, input_spec: types.NestedTensorSpec) -> int:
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
