"""Loads Gymnasium environments, in the manner of TF-Agents' suites."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import gin
import gymnasium
from tf_agents.environments import py_environment

from per_tfagents._util import checks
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
      max_episode_steps: Replaces the registered time limit; 0 removes it.
      gym_env_wrappers: Applied to the Gymnasium environment.
      env_wrappers: Applied to the `PyEnvironment`.
      gym_kwargs: For the environment's constructor.
      seed: Seeds the first reset.
      batch_size: If set, that many copies are stepped as one batch, each with its own seed.
      render_mode: "rgb_array" makes `render()` work.
    """
    options = dict(gym_kwargs or {})
    if render_mode is not None:
        options["render_mode"] = render_mode
    if max_episode_steps is not None:
        options["max_episode_steps"] = (
            checks.integer("max_episode_steps", max_episode_steps, 0) or -1
        )

    def make() -> py_environment.PyEnvironment:
        env = _make(environment_name, options)
        for wrapper in gym_env_wrappers:
            env = wrapper(env)
        env = GymnasiumWrapper(env, discount, seed)
        for wrapper in env_wrappers:
            env = wrapper(env)
        return env

    if batch_size is None:
        return make()
    batch = BatchedGymnasium([make() for _ in range(checks.integer("batch_size", batch_size))])
    batch.seed(seed)
    return batch


def _make(name: str, options: dict[str, Any]) -> gymnasium.Env[Any, Any]:
    families.register(name)
    try:
        return gymnasium.make(name, **options)
    except gymnasium.error.DependencyNotInstalled as error:
        raise ImportError(f"Environment {name!r} needs another package: {error}") from error
    except (gymnasium.error.Error, ModuleNotFoundError) as error:
        raise ValueError(f"Unknown environment {name!r}: {error}") from error
