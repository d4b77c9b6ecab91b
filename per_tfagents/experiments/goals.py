"""Gives `Hindsight` what an environment has: its functions, its `info` and its own goals."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import numpy as np
import tensorflow as tf
from tf_agents.environments.py_environment import PyEnvironment

from per_tfagents._compat import gin_state
from per_tfagents.environments import interface, spaces, wrappers
from per_tfagents.replay.hindsight import GoalFunction, Hindsight


def hindsight_for(env: PyEnvironment, hindsight: Hindsight | None = None) -> Hindsight:
    """Returns a `Hindsight` whose functions get each step's `info`, and goals as `env` has them.

    Args:
        env: An environment or a batch from `suite_gymnasium.load`, whose steps are relabelled.
        hindsight: The settings. A function that they lack is the environment's own.

    Raises:
        ValueError: If the achieved and the desired goal count from different starts.
    """
    hindsight, one = hindsight or Hindsight(), getattr(env, "prototype", env)
    leaves = tf.nest.pack_sequence_as(one.observation_spec(), interface.of_env(one).observation)
    keys = "achieved_goal", "desired_goal"
    goals: list[Any] = [leaves.get(key) if isinstance(leaves, dict) else None for key in keys]
    starts = [[leaf.start for leaf in tf.nest.flatten(goal)] for goal in goals if goal]
    if starts[:-1] != starts[1:]:
        raise ValueError(f"achieved_goal and desired_goal differ in their start: {starts}.")

    def with_own_values(name: str) -> GoalFunction | None:
        given = getattr(hindsight, name)
        if given is None and next(wrappers.attributes(one, name), None) is None:
            return None

        @functools.cache
        def function() -> GoalFunction:
            try:
                one.current_time_step()
            except ValueError:  # It has had no reset, since workers step, or a dataset is read.
                one.reset()
            return given or next(wrappers.attributes(one, name))

        return lambda achieved, desired, info: function()(
            spaces.map_leaves(_own_value, goals[0], achieved),
            spaces.map_leaves(_own_value, goals[1], desired),
            info,
        )

    with gin_state.empty():
        return dataclasses.replace(
            hindsight,
            compute_reward=with_own_values("compute_reward"),
            compute_terminated=with_own_values("compute_terminated"),
            get_info=hindsight.get_info or env.get_info,
        )


def _own_value(leaf: interface.Leaf, value: np.ndarray) -> np.ndarray:
    return (value + leaf.start if leaf.start else value).astype(leaf.dtype)
