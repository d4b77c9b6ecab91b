"""An environment's own observations and actions, described so that a saved policy can use them."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf
from gymnasium import spaces
from tf_agents.environments.py_environment import PyEnvironment
from tf_agents.typing import types

from per_tfagents.environments import wrappers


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
    """Returns the interface of an environment, in Gymnasium's terms if no wrapper changes them."""
    plain = of_specs(env.observation_spec(), env.action_spec())
    inner = next((x for x in wrappers.layers(env) if isinstance(x, wrappers.Adapter)), None)
    if inner is None:
        return plain
    observations, actions = (tf.nest.flatten(x.spaces) for x in (inner.observations, inner.actions))
    same_observations = env.observation_spec() == inner.observation_spec()
    same_actions = env.action_spec() == inner.action_spec()
    return Interface(
        [_leaf(space, False) for space in observations] if same_observations else plain.observation,
        [_leaf(space, True) for space in actions] if same_actions else plain.action,
    )


def obstacle_to_export(env: PyEnvironment) -> str | None:
    """Returns why no saved policy could play an environment, if there is a reason."""
    if any(wrappers.attributes(env, "update_running_mean")):
        return (
            "No checkpoint or policy would hold a wrapper's running statistics. In place of "
            "NormalizeObservation use Experiment.normalize_observations = True, and in place of "
            "NormalizeReward a fixed scale, with TransformReward."
        )
    keys = _keys((env.observation_spec(), env.action_spec()))
    odd = [key for key in keys if not isinstance(key, str)]
    return f"An exported policy needs keys that are text, and not {odd[0]!r}." if odd else None


def _keys(nest: Any) -> list[object]:
    if isinstance(nest, dict):
        return [*nest, *_keys([*nest.values()])]
    return [key for part in nest for key in _keys(part)] if isinstance(nest, tuple | list) else []


def _leaf(space: spaces.Space[Any], is_action: bool) -> Leaf:
    bounds = None
    if is_action and isinstance(space, spaces.Box) and space.dtype == np.float64:
        largest = np.finfo(np.float64).max  # JSON has no infinity.
        bounds = np.clip([space.low, space.high], -largest, largest).tolist()
    start = np.asarray(getattr(space, "start", 0))
    is_int = isinstance(space, spaces.Discrete)
    return Leaf(np.dtype(space.dtype).name, start.tolist() if start.any() else 0, is_int, bounds)
