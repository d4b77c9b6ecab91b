"""Reads Minari datasets into a buffer."""

from __future__ import annotations

import dataclasses
import inspect
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import tensorflow as tf
from tf_agents.typing import types

from per_tfagents._compat import gin_state
from per_tfagents._util import extras
from per_tfagents.environments import spaces
from per_tfagents.replay.buffer import PrioritizedReplayBuffer
from per_tfagents.replay.hindsight import Hindsight

Dataset = Any  # A `minari.MinariDataset`, which cannot be imported without the extra.

# Episodes are added together up to this size, since each call has a fixed cost.
_GROUP_BYTES = 1 << 22


def load(source: str | os.PathLike[str] | Dataset) -> Dataset:
    """Opens a local dataset by its id or its folder. One that is already open is returned."""
    minari = extras.require("minari", "minari", "A Minari dataset")
    if isinstance(source, minari.MinariDataset):
        return source
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"dataset must be a Minari id, folder or dataset, got {source!r}.")
    if (folder := Path(source).expanduser() / "data").is_dir():
        return minari.MinariDataset(folder)
    try:
        return minari.load_dataset(os.fspath(source))
    except FileNotFoundError:
        raise ValueError(
            f"There is no Minari dataset {os.fspath(source)!r} on this machine. Record it with "
            "`per-tfagents record`, or fetch it with `minari download`."
        ) from None


def _fits(theirs: types.Spec, ours: types.Spec) -> bool:
    dtypes = [tf.as_dtype(spec.dtype) for spec in (theirs, ours)]
    if tuple(theirs.shape) != tuple(ours.shape) or dtypes[0].is_floating != dtypes[1].is_floating:
        return False
    if not (hasattr(theirs, "maximum") and hasattr(ours, "maximum")):
        return True
    largest = np.finfo(np.float32).max
    bounds = [
        [np.clip(getattr(spec, name), -largest, largest) for spec in (theirs, ours)]
        for name in ("minimum", "maximum")
    ]
    return all(np.allclose(first, second, rtol=1e-4) for first, second in bounds)


def require_same_spaces(dataset: Dataset, data_spec: types.NestedSpec) -> None:
    """Raises `ValueError` unless the dataset's spaces are the ones that the spec describes."""
    for name, ours in (("observation", data_spec.observation), ("action", data_spec.action)):
        space = getattr(dataset, f"{name}_space")
        theirs = spaces.Converter(space, name).spec
        try:
            fits = tf.nest.map_structure(_fits, theirs, ours, check_types=False)
        except (TypeError, ValueError):
            fits = False
        if not all(tf.nest.flatten(fits)):
            raise ValueError(
                f"The dataset {dataset.id} has the {name} space {space}, which differs from the "
                f"environment's, {ours}."
            )


def _task(spec: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments and the reward wrappers of an `EnvSpec`, as JSON values."""
    wrappers = [each for each in spec.get("additional_wrappers", ()) if "Reward" in each["name"]]
    task = defaults | spec["kwargs"] | {"render_mode": None}
    task["reward wrappers"] = [(each["name"], each["kwargs"]) for each in wrappers]
    return json.loads(json.dumps(task, default=repr))


def require_same_task(dataset: Dataset, env: gymnasium.Env[Any, Any]) -> None:
    """Raises `ValueError` if the dataset says that it was made in, and for, another environment."""
    stored = dataset.storage.metadata
    if not (stored.get("env_spec") and (spec := env.spec)):
        return
    parameters = inspect.signature(type(env.unwrapped).__init__).parameters.values()
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    wrappers = [*map(vars, getattr(spec, "additional_wrappers", ()))]
    ours = _task({"kwargs": spec.kwargs, "additional_wrappers": wrappers}, defaults)
    for name in ("eval_env_spec", "env_spec"):
        theirs = json.loads(stored.get(name) or stored["env_spec"])
        differences = [f"it is of {theirs['id']}, not {spec.id}"]
        if theirs["id"] == spec.id or theirs["entry_point"] == spec.entry_point:
            task = _task(theirs, defaults)
            differences = [
                f"it has {key} = {task.get(key)!r}, not {ours.get(key)!r}"
                for key in task | ours
                if task.get(key) != ours.get(key)
            ]
        if not differences:
            return
    raise ValueError(f"The dataset {dataset.id} is of another task: {'; '.join(differences)}.")


def _converted(dataset: Dataset, episode: Any, name: str, steps: int) -> types.NestedArray:
    """Checks and converts an episode's observations or actions, as an environment's are."""
    converter = spaces.Converter(getattr(dataset, f"{name}_space"), name)
    try:
        return converter.from_gym(getattr(episode, f"{name}s"), (steps,))
    except ValueError as error:
        raise ValueError(f"In episode {episode.id} of the dataset {dataset.id}, {error}.") from None


def _transitions_of(dataset: Dataset, episode: Any) -> dict[str, types.NestedArray]:
    observations = _converted(dataset, episode, "observation", len(episode) + 1)
    truncated = np.array(episode.truncations, bool)
    truncated[-1:] = True
    return {
        "observations": tf.nest.map_structure(lambda x: x[:-1], observations),
        "actions": _converted(dataset, episode, "action", len(episode)),
        "rewards": np.asarray(episode.rewards),
        "next_observations": tf.nest.map_structure(lambda x: x[1:], observations),
        "terminated": np.asarray(episode.terminations),
        "truncated": truncated,
    }


def groups(dataset: Dataset) -> Iterator[dict[str, types.NestedArray]]:
    """Yields the arguments of `add_transitions`, for a few megabytes of episodes at a time."""
    group, size = [], 0
    for number, episode in enumerate(dataset.iterate_episodes(), 1):
        group.append(_transitions_of(dataset, episode))
        size += sum(leaf.nbytes for leaf in tf.nest.flatten(group[-1]))
        if size >= _GROUP_BYTES or number == dataset.total_episodes:
            yield tf.nest.map_structure(lambda *parts: np.concatenate(parts), *group)
            group, size = [], 0


def _infos(dataset: Dataset) -> Iterator[dict[str, Any]]:
    """Yields the `info` of each action. Minari's first is that of the reset, if it has that."""
    for episode in dataset.iterate_episodes():
        for step in range(-len(episode), 0):
            yield _entry(episode.infos or {}, step)


def _entry(columns: dict[str, Any], index: int) -> dict[str, Any]:
    return {
        key: _entry(column, index) if isinstance(column, dict) else column[index]
        for key, column in columns.items()
        if isinstance(column, dict) or (np.ndim(column) and len(column) >= -index)
    }


def add_minari_dataset(
    replay: PrioritizedReplayBuffer,
    dataset: str | os.PathLike[str] | Dataset,
    *,
    discount: float = 1.0,
    hindsight: Hindsight | None = None,
    verbose: bool = True,
) -> None:
    """Adds all episodes of a Minari dataset to a buffer, without holding them all in memory.

    Args:
        replay: A buffer whose spec is a `Trajectory`.
        dataset: The id or the folder of a local dataset, or a `MinariDataset`.
        discount: That of each step that does not terminate, as for `suite_gymnasium.load`.
        hindsight: Also adds the episodes with other goals. Its functions get the dataset's infos.
        verbose: Whether a long import shows a progress bar.

    Raises:
        ValueError: If the dataset is missing, its spaces differ from the buffer's spec, or it has
            a value that `add_transitions` refuses. Nothing is then written. Also at the first
            episode that hindsight's functions do not fit.
        ImportError: If Minari is not installed.
    """
    dataset = load(dataset)
    require_same_spaces(dataset, replay.data_spec)
    if isinstance(hindsight, Hindsight):
        with gin_state.empty():
            hindsight = dataclasses.replace(hindsight, get_info=_infos(dataset).__next__)
    replay.add_transition_groups(
        lambda: (group | {"discount": discount} for group in groups(dataset)), hindsight, verbose
    )
