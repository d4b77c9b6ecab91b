"""Loads Gymnasium environments, in the manner of TF-Agents' suites."""

from __future__ import annotations

import copy
import inspect
import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import gin
import gymnasium
from gymnasium.vector import AsyncVectorEnv, VectorEnv
from tf_agents.environments import wrappers as stock_wrappers
from tf_agents.environments.py_environment import PyEnvironment
from tf_agents.environments.tf_environment import TFEnvironment

from per_tfagents._util import checks, limits
from per_tfagents.environments import families, seeding, wrappers
from per_tfagents.environments.batch import START_METHODS, Batch, WorkerBatch

__all__ = ["load"]

Environment: TypeAlias = (
    gymnasium.Env[Any, Any] | VectorEnv[Any, Any, Any] | PyEnvironment | TFEnvironment
)
EnvironmentSource: TypeAlias = str | Callable[..., Environment] | Environment
_KINDS = gymnasium.Env, VectorEnv, PyEnvironment, TFEnvironment
_NO_CHANGES = "spec", "_np_random", "_np_random_seed"  # A constructor alone does not repeat these.


def is_source(value: object) -> bool:
    """Returns whether `load` can make environments from `value`."""
    return isinstance(value, _KINDS) or callable(value) or (isinstance(value, str) and bool(value))


@gin.configurable
def load(
    environment_name: EnvironmentSource,
    discount: float = 1.0,
    max_episode_steps: int | None = None,
    gym_env_wrappers: Sequence[Callable[..., Any]] = (),
    env_wrappers: Sequence[Callable[..., Any]] = (),
    gym_kwargs: dict[str, Any] | None = None,
    *,
    seed: int | None = None,
    batch_size: int | None = None,
    render_mode: str | None = None,
    workers: int = 0,
    worker_timeout: float = 120.0,
    worker_start_method: str | None = None,
) -> PyEnvironment:
    """Returns the named environment as a `PyEnvironment` that copies and checks all values.

    Args:
        environment_name: Any id that `gymnasium.make` takes, `module:Id` included; also
            `BitFlip-v0`, and `MinAtar/...`, `ALE/...`, `MiniGrid-...`, `Fetch...` and
            `bsuite/DeepSea-v0` if their packages are installed.
            Or a function that returns a new Gymnasium environment, vector environment,
            `PyEnvironment` or `TFEnvironment`. Or one of those itself, which is copied; a vector
            environment only if there is a `batch_size`.
        discount: The discount of each step that does not terminate.
        max_episode_steps: Replaces the registered time limit; 0 removes it. As in `suite_gym`, it
            counts the steps outside `gym_env_wrappers`, so an action that they repeat counts once.
        gym_env_wrappers: Applied to the Gymnasium environment.
        env_wrappers: Applied to the `PyEnvironment`.
        gym_kwargs: For the environment's constructor, or for the function.
        seed: Seeds the first reset.
        batch_size: If set, that many copies are stepped as one batch, each with its own seed. Of
            a vector environment, as many are made as give at least that size.
        render_mode: "rgb_array" makes `render()` work.
        workers: If not 0, the batch is shared among this many processes, or one for each copy if
            those are fewer. A worker that dies, hangs or fails raises a `RuntimeError` with its
            number. The copies get the same seeds as without workers.
        worker_timeout: The seconds after which a worker that has not answered counts as hung.
        worker_start_method: As in `multiprocessing`. The default is "fork" on Linux, and "spawn"
            elsewhere. An environment that uses TensorFlow needs "spawn".

    Returns:
        The environment, or the batch of them.

    Raises:
        ValueError: If the name is unknown, an argument is wrong, a space is not supported, or
            the copies of an environment cannot be seeded apart.
        ImportError: If the environment needs a package that is not installed.
    """
    if not is_source(environment_name):
        raise ValueError(f"environment_name must be an id or a function, got {environment_name!r}.")
    if not isinstance(gym_kwargs, Mapping | None):
        raise ValueError(f"gym_kwargs must be a dict, got {gym_kwargs!r}.")
    gym_env_wrappers = _checked_wrappers("gym_env_wrappers", gym_env_wrappers)
    env_wrappers = _checked_wrappers("env_wrappers", env_wrappers)
    options = dict(gym_kwargs or {})
    if render_mode is not None and _takes_render_mode(environment_name):
        options["render_mode"] = render_mode
    if max_episode_steps is not None:
        max_episode_steps = checks.integer("max_episode_steps", max_episode_steps, 0)
        if isinstance(environment_name, str):
            options["max_episode_steps"] = -1  # Gymnasium's own limit would be inside the wrappers.

    def make() -> PyEnvironment:
        is_as_given = isinstance(environment_name, VectorEnv) and batch_size is None and not options
        env: Any = environment_name if is_as_given else _make(environment_name, options)
        if isinstance(env, TFEnvironment):
            if gym_env_wrappers or env_wrappers or max_episode_steps or workers or discount != 1:
                raise ValueError("A TFEnvironment takes no wrappers, limit, discount or workers.")
            return wrappers.TFAdapter(env, seed)
        if isinstance(env, VectorEnv):
            if gym_env_wrappers or env_wrappers or max_episode_steps is not None:
                raise ValueError(
                    "Give a vector environment its wrappers and limit where it is made."
                )
            return wrappers.VectorAdapter(families.with_repeatable_reset(env), discount, seed)
        if isinstance(env, gymnasium.Env):
            if not isinstance(environment_name, str):
                _require_no_shorter_limit(env, max_episode_steps)
            env = families.with_repeatable_reset(env)
            for wrapper in gym_env_wrappers:
                env = wrapper(env)
            if max_episode_steps:
                env = gymnasium.wrappers.TimeLimit(env, max_episode_steps)
            env = wrappers.GymnasiumWrapper(env, discount, seed)
        elif gym_env_wrappers or discount != 1:
            raise ValueError("A PyEnvironment takes no gym_env_wrappers and no discount.")
        else:
            env = stock_wrappers.TimeLimit(env, max_episode_steps) if max_episode_steps else env
            seeding.seed_if_possible(env, seed)
        for wrapper in env_wrappers:
            env = wrapper(env)
        return env if type(env) is wrappers.GymnasiumWrapper else wrappers.Checked(env)

    workers = checks.integer("workers", workers, 0, limits.NUM_ENVS)
    if batch_size is None:
        if workers:
            raise ValueError("workers share a batch of environments, so they need batch_size.")
        return make()
    batch_size = checks.integer("batch_size", batch_size, 1, limits.NUM_ENVS)
    if batch_size > 1 and isinstance(environment_name, gymnasium.Env | PyEnvironment):
        is_gym = isinstance(environment_name, gymnasium.Env)
        copies: list[Any] = [_make(environment_name, options) for _ in range(2)]
        seeding.require_seedable(*map(wrappers.GymnasiumWrapper, copies) if is_gym else copies)
    if workers:
        checks.one_of("worker_start_method", worker_start_method, (None, *START_METHODS))
        timeout = checks.positive("worker_timeout", worker_timeout)
        env_id = environment_name if isinstance(environment_name, str) else ""
        return WorkerBatch(make, batch_size, seed, workers, timeout, worker_start_method, env_id)
    return Batch(make, batch_size, seed)


def _require_no_shorter_limit(env: gymnasium.Env[Any, Any], max_episode_steps: int | None) -> None:
    own = env.spec and env.spec.max_episode_steps
    if own and max_episode_steps is not None and not 0 < max_episode_steps <= own:
        raise ValueError(
            f"max_episode_steps={max_episode_steps} cannot lift the limit of {own} that the "
            "environment was made with. Set it where the environment is made."
        )


def _checked_wrappers(name: str, given: Iterable[Callable[..., Any]]) -> list[Callable[..., Any]]:
    listed = list(given) if isinstance(given, Iterable) else None
    if listed is None or not all(map(callable, listed)):
        raise ValueError(f"{name} must be a list of wrappers, got {given!r}.")
    return listed


def _takes_render_mode(source: EnvironmentSource) -> bool:
    return isinstance(source, str) or (
        callable(source) and "render_mode" in inspect.signature(source).parameters
    )


def _make(source: EnvironmentSource, options: dict[str, Any]) -> Environment:
    if isinstance(source, str):
        return _make_by_id(source, options)
    if isinstance(source, _KINDS) and options:
        raise ValueError("gym_kwargs cannot be applied to an environment that is already made.")
    env = _copy(source) if isinstance(source, _KINDS) else source(**options)
    if not isinstance(env, _KINDS) or (isinstance(env, PyEnvironment) and env.batched):
        raise ValueError(
            "The function must return a gymnasium.Env, a gymnasium.vector.VectorEnv, a "
            f"TFEnvironment, or one PyEnvironment that is not batched, but it returned "
            f"{env!r}."
        )
    return env


def _copy(source: Environment) -> Environment:
    """Returns a deep copy. `EzPickle` constructs one anew, so that is compared with its source."""
    original = wrappers.layers(source)[-1]
    try:
        if any(isinstance(layer, AsyncVectorEnv) for layer in wrappers.layers(source)):
            raise copy.Error("it has processes")
        env = copy.deepcopy(source)
        copied = vars(wrappers.layers(env)[-1])
        for name in vars(original) if isinstance(original, gymnasium.utils.EzPickle) else ():
            if name in _NO_CHANGES:
                copied[name] = copy.deepcopy(vars(original)[name])
            elif _state(vars(original)[name]) != _state(copied.get(name)):
                raise copy.Error(f"a copy is constructed anew, and gets another {name}")
    except (TypeError, RecursionError, copy.Error) as error:
        raise ValueError(
            f"{source} cannot be copied ({error}). Pass a function that makes a new one."
        ) from error
    return env


def _state(value: object) -> object:
    """Returns something that is equal for equal attributes, as far as that can be told."""
    if isinstance(value, gymnasium.Space | dict | list | tuple):
        return repr(value)
    try:
        return pickle.dumps(value)
    except (TypeError, AttributeError, pickle.PicklingError):
        return type(value)


def _make_by_id(name: str, options: dict[str, Any]) -> gymnasium.Env[Any, Any]:
    families.register(name)
    try:
        return gymnasium.make(name, **options)
    except gymnasium.error.DependencyNotInstalled as error:
        raise ImportError(f"Environment {name!r} needs another package: {error}") from error
    except (gymnasium.error.Error, ModuleNotFoundError) as error:
        raise ValueError(f"Unknown environment {name!r}: {error}") from error
