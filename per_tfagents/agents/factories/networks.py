"""The few networks that the factories need beyond TF-Agents' own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import tensorflow as tf
from tf_agents.networks import network
from tf_agents.networks.categorical_q_network import CategoricalQNetwork
from tf_agents.specs import BoundedTensorSpec
from tf_agents.typing import types

from per_tfagents.agents.bdqn.networks import dueling

Features: TypeAlias = Callable[[types.NestedTensorSpec], network.Network]


class Chain(network.Network):
    """Applies two networks in turn. A copy has new ones, so twin critics start out different.

    Args:
        input_tensor_spec: The spec of the observation, or of `(observation, action)`.
        make_first: Makes the network for the observation, from its spec.
        make_second: Makes the network for the first one's output, from its spec.
        with_action: Whether an action comes with the observation, and goes on to the second.
        name: The network's name.
    """

    def __init__(
        self,
        input_tensor_spec: types.NestedTensorSpec,
        make_first: Features,
        make_second: Features,
        with_action: bool = False,
        name: str = "Chain",
    ) -> None:
        observation_spec = input_tensor_spec[0] if with_action else input_tensor_spec
        first = make_first(observation_spec)
        if tf.nest.flatten(first.state_spec):
            raise ValueError("A recurrent feature network needs an agent factory of your own.")
        between = first.create_variables(observation_spec)
        second = make_second((between, input_tensor_spec[1]) if with_action else between)
        super().__init__(input_tensor_spec, state_spec=second.state_spec, name=name)
        self._first, self._second = first, second
        self._with_action = with_action

    @property
    def num_atoms(self) -> int:
        """The number of atoms, which C51 asks its network for."""
        return self._second.num_atoms

    def call(
        self,
        inputs: types.NestedTensor,
        step_type: tf.Tensor | None = None,
        network_state: types.NestedTensor = (),
        training: bool = False,
    ) -> tuple[Any, types.NestedTensor]:
        """Returns the second network's output and state."""
        observation = inputs[0] if self._with_action else inputs
        between, _ = self._first(observation, step_type=step_type, training=training)
        between = (between, inputs[1]) if self._with_action else between
        return self._second(
            between, step_type=step_type, network_state=network_state, training=training
        )


class DuelingHead(tf.keras.layers.Layer):
    """Maps features to action values, through a linear value and linear advantages."""

    def __init__(self, num_actions: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._value = tf.keras.layers.Dense(1)
        self._advantages = tf.keras.layers.Dense(num_actions)

    def call(self, features: tf.Tensor) -> tf.Tensor:
        """Returns `[..., num_actions]`."""
        return dueling(self._value(features), self._advantages(features), -1)


class DuelingCategoricalNetwork(network.Network):
    """C51's logits from a value stream and an advantage stream, as in Rainbow."""

    def __init__(
        self,
        input_tensor_spec: types.TensorSpec,
        action_spec: types.TensorSpec,
        fc_layer_params: Sequence[int] | None,
        name: str = "DuelingCategoricalNetwork",
    ) -> None:
        super().__init__(input_tensor_spec, name=name)
        self._value, self._advantages = (
            CategoricalQNetwork(input_tensor_spec, spec, fc_layer_params=fc_layer_params)
            for spec in (BoundedTensorSpec([], action_spec.dtype, 0, 0), action_spec)
        )

    @property
    def num_atoms(self) -> int:
        """The number of atoms in each action's distribution."""
        return self._value.num_atoms

    def call(self, observation: tf.Tensor, **kwargs: Any) -> tuple[tf.Tensor, tuple[()]]:
        """Returns `[..., actions, atoms]`, and the empty state."""
        return dueling(self._value(observation)[0], self._advantages(observation)[0], -2), ()
