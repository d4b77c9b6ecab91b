"""Records a trained policy's episodes as a Minari dataset."""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import inspect
import io
import itertools
import os
import warnings
from typing import Any

import gymnasium
import numpy as np
import tensorflow as tf

from per_tfagents._util import checks, extras
from per_tfagents.environments import spaces
from per_tfagents.environments.wrappers import GymnasiumWrapper
from per_tfagents.experiments import building, folder
from per_tfagents.experiments.config import experiment as settings
from per_tfagents.experiments.config import resolving
from per_tfagents.experiments.config.experiment import Experiment
from per_tfagents.experiments.logged.reading import Dataset
from per_tfagents.experiments.policy import Policy, load_policy

_PARTS = "observation", "action"


def _stacked(space: gymnasium.Space[Any], values: list[Any]) -> Any:
    empty: Any = gymnasium.vector.utils.create_empty_array(space, len(values))
    joined = gymnasium.vector.utils.concatenate(space, values, empty)
    return tf.nest.map_structure(np.asarray, joined)


def _numbers(infos: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns the numbers that each action's `info` has, after zeros in place of the reset's."""
    columns = {}
    for key in infos[0]:
        with contextlib.suppress(KeyError, ValueError):
            values = np.array([info[key] for info in infos])
            if isinstance(key, str) and values.dtype.kind in "biuf" and 0 < values.ndim < 3:
                columns[key] = list(np.insert(values, 0, 0, axis=0))
    return columns


def _past_jpeg(space: gymnasium.Space[Any], values: np.ndarray) -> Any:
    """Returns values in a form that Minari 0.5.3, which has no switch for JPEG, keeps exactly.

    It encodes arrays and lists of uint8, but no deque. And it decodes images of any format.
    """
    from minari.dataset.minari_storage import is_image_space
    from PIL import Image

    if not is_image_space(space):
        return collections.deque(values)
    if values.shape[3:] not in ((), (2,), (3,), (4,)):
        raise ValueError(f"Minari 0.5.3 cannot store {space} exactly. Record with Minari 0.5.4.")
    files = [io.BytesIO() for _ in values]
    for file, frame in zip(files, values, strict=True):
        Image.fromarray(frame).save(file, "PNG")
    size = max(file.tell() for file in files)
    return [np.frombuffer(file.getvalue().ljust(size, b"\0"), np.uint8) for file in files]


def _play(env: gymnasium.Env[Any, Any], policy: Policy, seed: int, limit: int) -> dict[str, Any]:
    """Returns one episode, as the arguments of Minari's `EpisodeBuffer`."""
    policy.reset()
    observations, actions, rewards = [copy.deepcopy(env.reset(seed=seed)[0])], [], []
    terminated = truncated = False
    infos = []
    while not (terminated or truncated):
        actions.append(policy.act(observations[-1]))
        observation, reward, terminated, truncated, info = env.step(copy.deepcopy(actions[-1]))
        infos.append({key: x.copy() if isinstance(x, np.ndarray) else x for key, x in info.items()})
        observations.append(copy.deepcopy(observation))
        rewards.append(float(reward))
        truncated = truncated or len(actions) == limit
    before_last = [False] * (len(actions) - 1)
    return {
        "seed": seed,
        "observations": _stacked(env.observation_space, observations),
        "actions": _stacked(env.action_space, actions),
        "rewards": rewards,
        "terminations": [*before_last, bool(terminated)],
        "truncations": [*before_last, bool(truncated)],
        "infos": _numbers(infos),
    }


def _if_recoverable(env: gymnasium.Env[Any, Any]) -> gymnasium.Env[Any, Any] | None:
    """Returns `env` if Minari can write down how to make it again."""
    try:
        return env if env.spec and env.spec.to_json() else None
    except (TypeError, ValueError):
        return None


def record_minari_dataset(
    root_dir: str | os.PathLike[str],
    dataset_id: str,
    episodes: int = 20,
    *,
    seed: int | None = None,
    experiment: Experiment | None = None,
) -> Dataset:
    """Plays a run's best policy, and saves the episodes as a local Minari dataset.

    Args:
        root_dir: The run's folder.
        dataset_id: The new dataset's id, such as "mountain_car/expert-v0".
        episodes: The number of episodes.
        seed: The first episode's seed. The others count up from it.
        experiment: The run's experiment, if that has Python objects which gin could not write down.

    Returns:
        The `MinariDataset`.

    Raises:
        ValueError: If the id is malformed or taken, the run has no policy, or its environment is
            not a Gymnasium one, or Minari cannot store its images exactly.
        ImportError: If Minari is not installed.
    """
    minari = extras.require("minari", "minari", "Recording a dataset")
    episodes = checks.integer("episodes", episodes)
    try:
        minari.dataset.minari_dataset.parse_dataset_id(dataset_id)
    except (ValueError, TypeError):
        raise ValueError(f"{dataset_id!r} is no Minari id, such as 'cartpole/mine-v0'.") from None
    if (path := minari.storage.get_dataset_path(dataset_id)).exists():
        raise ValueError(f"The dataset {dataset_id} already exists, in {path}. Choose another id.")
    root = folder.path_of(root_dir)
    policy = load_policy(root)
    resolved = resolving.resolve(experiment or settings.load_config(root / folder.CONFIG), root)
    experiment = resolved.experiment
    seed = settings.eval_seed(experiment) if seed is None else checks.integer("seed", seed, 0)
    with resolved.active(), building.make_eval_env(experiment, 1) as batch:
        if not isinstance(batch.prototype, GymnasiumWrapper):
            raise ValueError("Minari needs a Gymnasium environment, without env_wrappers.")
        building.seed_globally(experiment)
        env, limit = batch.prototype.gym, experiment.eval_max_steps
        if (space := spaces.without_text(env.observation_space)) != env.observation_space:
            pick = functools.partial(spaces.map_leaves, lambda _, x: x, spaces.as_nest(space))
            env = gymnasium.wrappers.TransformObservation(env, pick, space)
        played = [_play(env, policy, seed + index, limit) for index in range(episodes)]
        create = minari.create_dataset_from_buffers
        lossless = inspect.signature(create).parameters.keys() & {"jpeg_encoding"}
        for episode, name in itertools.product(() if lossless else played, _PARTS):
            nest = spaces.as_nest(getattr(env, f"{name}_space"))
            episode[f"{name}s"] = spaces.map_leaves(_past_jpeg, nest, episode[f"{name}s"])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # Minari asks for an author and a link.
            return create(
                dataset_id,
                [minari.data_collector.EpisodeBuffer(**episode) for episode in played],
                env=_if_recoverable(env),
                observation_space=env.observation_space,
                action_space=env.action_space,
                algorithm_name=experiment.name,
                description=f"The greedy policy of a run after {policy.env_steps:,} steps.",
                **dict.fromkeys(lossless, False),
            )
