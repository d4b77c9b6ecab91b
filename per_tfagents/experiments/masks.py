"""Masks of legal actions, kept in a Dict observation."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf
from tf_agents.policies.greedy_policy import GreedyPolicy
from tf_agents.typing import types

from per_tfagents._util import checks
from per_tfagents.agents import joint_actions

# The name of the function in an exported policy that says whether any action is legal.
EXPORTED_NAME = "has_legal_action"

Legality = Callable[[types.NestedTensor], tf.Tensor]


def splitter(
    key: str, observation_spec: types.NestedTensorSpec, action_spec: types.NestedTensorSpec
) -> types.Splitter:
    """Returns the stock agents' splitter for the mask under `key`.

    Raises:
        ValueError: If there is no such key, or it does not hold an entry for each action.
    """
    if not isinstance(observation_spec, Mapping):
        raise ValueError(
            f"Experiment.action_mask={key!r} needs a Dict observation, but the environment's is "
            f"{observation_spec}."
        )
    if key not in observation_spec:
        raise ValueError(
            f"Experiment.action_mask={key!r} is no key of the observation. "
            f"{checks.suggestion(key, map(str, observation_spec))}"
        )
    if not joint_actions.are_discrete(action_spec):
        raise ValueError(f"Experiment.action_mask needs Discrete actions, but got {action_spec}.")
    mask, count = observation_spec[key], joint_actions.JointActions(action_spec).count
    if tf.nest.is_nested(mask) or mask.shape != [count]:
        raise ValueError(
            f"Experiment.action_mask={key!r} must have an entry for each of the {count} actions, "
            f"but it is {mask}."
        )
    others = [name for name in observation_spec if name != key] or [key]

    def split(observation: Mapping[str, Any]) -> tuple[Any, Any]:
        if len(others) == 1:
            return observation[others[0]], observation[key]
        return {name: observation[name] for name in others}, observation[key]

    return split


def _splitter_of(policy: Any) -> types.Splitter | None:
    split = getattr(policy, "observation_and_action_constraint_splitter", None)
    if split is None and isinstance(policy, GreedyPolicy):  # It does not pass its policy's on.
        return _splitter_of(policy.wrapped_policy)
    return split


def of_legal_actions(policy: Any, values: Legality) -> Legality:
    """Returns a function that gives `values`, with -inf where a policy's mask forbids an action."""
    split: Any = _splitter_of(policy)
    return lambda seen: tf.where(tf.cast(split(seen)[1], tf.bool), values(seen), float("-inf"))


def legality(policy: Any) -> Legality | None:
    """Returns a function that says which observations allow any action, if the policy has masks.

    Args:
        policy: A `TFPolicy`, or an exported one.
    """
    if (split := _splitter_of(policy)) is None:
        return getattr(policy, EXPORTED_NAME, None)

    def has_legal_action(observation: types.NestedTensor) -> tf.Tensor:
        return tf.reduce_any(tf.cast(split(observation)[1], tf.bool), -1)

    return has_legal_action


def no_legal_action(where: str) -> ValueError:
    """Returns the error for a mask that allows nothing."""
    return ValueError(
        f"The action mask allows no action {where}. Only an episode's last observation may do that."
    )
