"""Records a trained policy's episodes as a Minari dataset."""

from __future__ import annotations

import copy
import inspect
import os
import warnings
from typing import Any

import gymnasium
import numpy as np
import tensorflow as tf

from per_tfagents._util import checks, extras
from per_tfagents.environments.wrappers import GymnasiumWrapper
from per_tfagents.experiments import building, folder
from per_tfagents.experiments.config import experiment as settings
from per_tfagents.experiments.config import resolving
from per_tfagents.experiments.config.experiment import Experiment
from per_tfagents.experiments.logged.reading import Dataset
from per_tfagents.experiments.policy import Policy, load_policy


def _stacked(space: gymnasium.Space[Any], values: list[Any]) -> Any:
    empty: Any = gymnasium.vector.utils.create_empty_array(space, len(values))
    joined = gymnasium.vector.utils.concatenate(space, values, empty)
    return tf.nest.map_structure(np.asarray, joined)


def _play(env: gymnasium.Env[Any, Any], policy: Policy, seed: int, limit: int) -> dict[str, Any]:
    """Returns one episode, as the arguments of Minari's `EpisodeBuffer`."""
    policy.reset()
    observations, actions, rewards = [copy.deepcopy(env.reset(seed=seed)[0])], [], []
    terminated = truncated = False
    while not (terminated or truncated):
        actions.append(policy.act(observations[-1]))
        observation, reward, terminated, truncated, _ = env.step(actions[-1])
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
            not a Gymnasium one.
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
        played = [_play(env, policy, seed + index, limit) for index in range(episodes)]
        create = minari.create_dataset_from_buffers
        lossless = inspect.signature(create).parameters.keys() & {"jpeg_encoding"}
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
