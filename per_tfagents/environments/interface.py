"""An environment's own observations and actions, described so that a saved policy can use them."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf
from gymnasium import spaces
from tf_agents.environments.py_environment import PyEnvironment
from tf_agents.typing import types

from per_tfagents.environments.wrappers import GymnasiumWrapper


@dataclasses.dataclass(frozen=True)
class Leaf:
    """One array of an observation or an action, as the environment has it.

    Attributes:
        dtype: The name of its dtype.
        start: What the environment's value is above the agent's, whose discrete values start at 0.
        is_int: Whether the environment has a Python int here.
        bounds: The least and the greatest value of a float64 action, which float32 would blur.
    """

    dtype: str
    start: int | list[Any] = 0
    is_int: bool = False
    bounds: list[Any] | None = None


@dataclasses.dataclass(frozen=True)
class Interface:
    """The leaves of an environment's observations and actions, each in `tf.nest` order."""

    observation: list[Leaf]
    action: list[Leaf]

    def to_json(self) -> dict[str, Any]:
        """Returns the interface as JSON values."""
        return dataclasses.asdict(self)


def from_json(values: dict[str, Any]) -> Interface:
    """Reads what `Interface.to_json` returned."""
    return Interface(
        *([Leaf(**leaf) for leaf in values[part]] for part in ("observation", "action"))
    )


def of_specs(observation_spec: types.NestedSpec, action_spec: types.NestedSpec) -> Interface:
    """Returns the interface of an environment whose values are just what its specs say."""
    return Interface(
        *(
            [Leaf(tf.as_dtype(spec.dtype).name) for spec in tf.nest.flatten(specs)]
            for specs in (observation_spec, action_spec)
        )
    )


def of_env(env: PyEnvironment) -> Interface:
    """Returns the interface of one environment, in Gymnasium's terms if no wrapper changes them."""
    specs, inner = (env.observation_spec(), env.action_spec()), env
    while hasattr(type(inner), "wrapped_env"):
        inner = inner.wrapped_env()
    plain = of_specs(*specs)
    if not isinstance(inner, GymnasiumWrapper):
        return plain
    same_observations, same_actions = (
        own == theirs
        for own, theirs in zip(specs, (inner.observation_spec(), inner.action_spec()), strict=True)
    )
    return Interface(
        _leaves(inner.gym.observation_space, False) if same_observations else plain.observation,
        _leaves(inner.gym.action_space, True) if same_actions else plain.action,
    )


def _leaves(space: spaces.Space[Any], is_action: bool) -> list[Leaf]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = [space[key] for key in sorted(space)] if isinstance(space, spaces.Dict) else space
        return [leaf for part in parts for leaf in _leaves(part, is_action)]
    bounds = None
    if is_action and isinstance(space, spaces.Box) and space.dtype == np.float64:
        largest = np.finfo(np.float64).max  # JSON has no infinity.
        bounds = np.clip([space.low, space.high], -largest, largest).tolist()
    start = np.asarray(getattr(space, "start", 0))
    is_int = isinstance(space, spaces.Discrete)
    return [Leaf(np.dtype(space.dtype).name, start.tolist() if start.any() else 0, is_int, bounds)]
