"""Makes a seed decide all that an environment draws, whichever generator it draws from."""

from __future__ import annotations

import contextlib
import copy
import pickle
import random
from collections.abc import Iterator, Sequence
from typing import Any

import gymnasium
import numpy as np
from tf_agents.environments.py_environment import PyEnvironment
from tf_agents.specs import array_spec


def seeds_for(seed: int | None, count: int) -> list[int | None]:
    """Returns the seeds of a batch's environments. Batches with nearby seeds share none."""
    if seed is None:
        return [None] * count
    return np.random.SeedSequence(seed).generate_state(count).tolist()


def seed_if_possible(env: PyEnvironment, seed: int | None) -> None:
    """Seeds an environment, if there is a seed and the environment has a `seed` of its own."""
    if seed is not None:
        with contextlib.suppress(NotImplementedError):
            env.seed(seed)


def seed_spaces(env: gymnasium.Env[Any, Any], seed: int | None) -> None:
    """Seeds the `sample` of every space of an environment and its wrappers, if there is a seed."""
    if seed is not None:
        for_observations, for_actions, for_inner = seeds_for(seed, 3)
        env.observation_space.seed(for_observations)
        env.action_space.seed(for_actions)
        if isinstance(env, gymnasium.Wrapper):
            seed_spaces(env.env, for_inner)


def seed_global_generators(entropy: int | Sequence[int]) -> None:
    """Seeds the global generators of NumPy and Python."""
    seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
    np.random.seed(seed)
    random.seed(seed)


@contextlib.contextmanager
def own_global_generators(seed: int) -> Iterator[None]:
    """Seeds those generators for the block. Afterwards they go on as if it had not been."""
    numpy_state, python_state = np.random.get_state(), random.getstate()
    seed_global_generators(seed)
    try:
        yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)


def require_seedable(first: PyEnvironment, second: PyEnvironment) -> None:
    """Tries two copies of one environment on different seeds, and closes them.

    Raises:
        ValueError: If both drew the same numbers from a generator that was copied with them.
    """
    with first, second:
        unused = _generator_states(first)
        action = array_spec.sample_spec_nest(first.action_spec(), np.random.RandomState(0))
        for seed, env in enumerate((first, second)):
            seed_if_possible(env, seed)
            env.reset()
            env.step(copy.deepcopy(action))
        if (_generator_states(first) & _generator_states(second)) - unused:
            raise ValueError(
                "The environment draws from a random generator that its seed does not reach, so "
                "its copies would all play the same episodes. Seed that generator in reset(seed) "
                "or seed(), or pass a function that makes a new environment."
            )


def _generator_states(env: PyEnvironment) -> set[bytes]:
    parts: dict[int, Any] = {}
    copy.deepcopy(getattr(env, "gym", env), parts)  # It lists all that the environment holds.
    states: list[object] = []
    for part in parts.values():
        if isinstance(part, np.random.Generator):
            states.append(part.bit_generator.state)
        elif isinstance(part, np.random.RandomState):
            states.append(part.get_state())
        elif isinstance(part, random.Random):
            states.append(part.getstate())
    return set(map(pickle.dumps, states))
