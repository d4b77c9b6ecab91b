"""Loads Gymnasium environments, in the manner of TF-Agents' suites."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import gin
import gymnasium
from tf_agents.environments import py_environment

from per_tfagents._util import checks, limits
from per_tfagents.environments import families
from per_tfagents.environments.wrappers import BatchedGymnasium, GymnasiumWrapper

__all__ = ["load"]


@gin.configurable
def load(
    environment_name: str,
    discount: float = 1.0,
    max_episode_steps: int | None = None,
    gym_env_wrappers: Sequence[Callable[..., Any]] = (),
    env_wrappers: Sequence[Callable[..., Any]] = (),
    gym_kwargs: dict[str, Any] | None = None,
    *,
    seed: int | None = None,
    batch_size: int | None = None,
    render_mode: str | None = None,
) -> py_environment.PyEnvironment:
    """Returns the named environment as a `PyEnvironment`.

    Args:
        environment_name: Any id that `gymnasium.make` takes, `module:Id` included; also
            `MinAtar/...`, `ALE/...` and `bsuite/DeepSea-v0`, if their packages are installed.
        discount: The discount of each step that does not terminate.
        max_episode_steps: Replaces the registered time limit; 0 removes it. As in `suite_gym`, it
            counts the steps outside `gym_env_wrappers`, so an action that they repeat counts once.
        gym_env_wrappers: Applied to the Gymnasium environment.
        env_wrappers: Applied to the `PyEnvironment`.
        gym_kwargs: For the environment's constructor.
        seed: Seeds the first reset.
        batch_size: If set, that many copies are stepped as one batch, each with its own seed.
        render_mode: "rgb_array" makes `render()` work.

    Returns:
        The environment, or the batch of them.

    Raises:
        ValueError: If the name is unknown, an argument is wrong, or a space is not supported.
        ImportError: If the environment needs a package that is not installed.
    """
    if not isinstance(environment_name, str):
        raise ValueError(f"environment_name must be an id, got {environment_name!r}.")
    if not isinstance(gym_kwargs, Mapping | None):
        raise ValueError(f"gym_kwargs must be a dict, got {gym_kwargs!r}.")
    gym_env_wrappers = _checked_wrappers("gym_env_wrappers", gym_env_wrappers)
    env_wrappers = _checked_wrappers("env_wrappers", env_wrappers)
    options = dict(gym_kwargs or {})
    if render_mode is not None:
        options["render_mode"] = render_mode
    if max_episode_steps is not None:
        max_episode_steps = checks.integer("max_episode_steps", max_episode_steps, 0)
        options["max_episode_steps"] = -1  # Gymnasium's own limit would be inside the wrappers.

    def make() -> py_environment.PyEnvironment:
        env = families.with_repeatable_reset(_make(environment_name, options))
        for wrapper in gym_env_wrappers:
            env = wrapper(env)
        if max_episode_steps:
            env = gymnasium.wrappers.TimeLimit(env, max_episode_steps)
        env = GymnasiumWrapper(env, discount, seed)
        for wrapper in env_wrappers:
            env = wrapper(env)
        return env

    if batch_size is None:
        return make()
    batch_size = checks.integer("batch_size", batch_size, 1, limits.NUM_ENVS)
    batch = BatchedGymnasium([make() for _ in range(batch_size)])
    batch.seed(seed)
    return batch


def _checked_wrappers(
    name: str, wrappers: Iterable[Callable[..., Any]]
) -> list[Callable[..., Any]]:
    listed = list(wrappers) if isinstance(wrappers, Iterable) else None
    if listed is None or not all(map(callable, listed)):
        raise ValueError(f"{name} must be a list of wrappers, got {wrappers!r}.")
    return listed


def _make(name: str, options: dict[str, Any]) -> gymnasium.Env[Any, Any]:
    families.register(name)
    try:
        return gymnasium.make(name, **options)
    except gymnasium.error.DependencyNotInstalled as error:
        raise ImportError(f"Environment {name!r} needs another package: {error}") from error
    except (gymnasium.error.Error, ModuleNotFoundError) as error:
        raise ValueError(f"Unknown environment {name!r}: {error}") from error
