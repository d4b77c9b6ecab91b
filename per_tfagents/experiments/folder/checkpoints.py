"""Saves and restores a run's agent, best policy, counters and replay, all of one moment."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tf_agents.agents import TFAgent
from tf_agents.specs import tensor_spec

from per_tfagents._util import archive, formats, paths
from per_tfagents.agents import registry
from per_tfagents.agents.factories import normalizer
from per_tfagents.experiments.config import experiment as settings
from per_tfagents.experiments.config.experiment import Experiment
from per_tfagents.replay.buffer import PrioritizedReplayBuffer
from per_tfagents.replay.items.fields import Fields
from per_tfagents.replay.items.strings import DEFAULT_MAX_BYTES
from per_tfagents.replay.saving import SIZES

Counters = dict[str, Any]


class Best(NamedTuple):
    """The greedy policy's weights at its best evaluation so far."""

    eval_return: float
    env_steps: int
    weights: list[np.ndarray]


@contextlib.contextmanager
def tensorflow_writing(folder: Path) -> Iterator[Path]:
    """Yields a path by which TensorFlow can fill `folder`, and raises its failures as `OSError`."""
    try:
        with paths.plain_alias(folder) as alias:
            yield alias
    except tf.errors.OpError as error:
        raise OSError(f"Cannot write {folder}: {error.message}") from error


def _require_finite(agent: TFAgent) -> None:
    for variable in agent.variables:
        if variable.dtype.is_floating and not np.isfinite(variable.numpy()).all():
            raise FloatingPointError(
                f"The model has diverged: {variable.name} is not finite. The last checkpoint stays."
            )


def _archive(root: Path, keep: int = 2) -> archive.Archive:
    return archive.Archive(root / "checkpoints", formats.CHECKPOINT, keep)


class Checkpoints:
    """The numbered checkpoints in a run's folder.

    With a remote buffer only the client's state is saved, because `serve` saves the items.

    Args:
        root: The run's folder.
        experiment: The run's settings.
        agent: The agent to save and restore.
        replay: Its buffer, or None to restore the agent alone.
        protected: The buffer of the run's dataset, if it has one of its own.
    """

    def __init__(
        self,
        root: Path,
        experiment: Experiment,
        agent: TFAgent,
        replay: PrioritizedReplayBuffer | None,
        protected: PrioritizedReplayBuffer | None = None,
    ) -> None:
        self._archive = _archive(root, experiment.keep_checkpoints)
        self._agent = agent
        self._replay = replay
        self._protected = protected
        self._has_share = bool(experiment.dataset) and experiment.dataset_use == "share"
        self._sequence_length = settings.item_length(experiment)
        self._settings = {
            "env": settings.env_name(experiment),
            "agent": type(agent).__name__,
            "network": [variable.shape.as_list() for variable in agent.trainable_variables],
            **({} if replay is None else replay.settings()),
        }
        if normalizer.find(agent) is not None:
            self._settings["normalize_observations"] = True

    @staticmethod
    def exist(root: Path) -> bool:
        """Returns whether the run in `root` has any checkpoint, intact or not."""
        return not _archive(root).is_empty()

    def save(self, counters: Counters, best: Best | None) -> None:
        """Adds a checkpoint. If that fails, the earlier ones stay.

        Raises:
            FloatingPointError: If one of the agent's variables is not finite.
            OSError: If it cannot be written.
        """
        assert self._replay is not None
        _require_finite(self._agent)
        meta: dict[str, Any] = {"settings": self._settings, "counters": counters}
        meta |= {"best": best and best[:2], "replay_version": formats.REPLAY.version}
        if self._protected is not None:
            meta["dataset"] = self._protected.settings()
        with self._archive.write(meta) as path, tensorflow_writing(path) as alias:
            tf.train.Checkpoint(agent=self._agent).write(str(alias / "agent"))
            if best:
                np.savez(alias / "best.npz", *best.weights)
            (alias / "replay").mkdir()
            self._replay.write_state(alias / "replay")
            if self._protected is not None:
                (alias / "dataset").mkdir()
                self._protected.write_state(alias / "dataset")

    def restore(self) -> tuple[Counters, Best | None]:
        """Loads the newest intact checkpoint, and returns the rest of it. The buffer may be larger.

        Raises:
            ValueError: If all are damaged, or it was saved with other settings.
        """
        with self._archive.reading() as save:
            self._load(save)
            if not save.meta.get("best"):
                return save.meta["counters"], None
            with np.load(save.path / "best.npz") as weights:
                return save.meta["counters"], Best._make([*save.meta["best"], [*weights.values()]])

    def restore_networks(self) -> None:
        """Loads the agent alone, from a run that may have had another task and other settings.

        Raises:
            ValueError: If its spaces or its networks differ.
        """
        with self._archive.reading() as save, paths.plain_alias(save.path) as alias:
            spec = self._agent.collect_data_spec
            ours = self._settings | Fields(spec, DEFAULT_MAX_BYTES).describe()
            compared = ("agent", "network", "normalize_", "field observation", "field action")
            if changes := [
                f"{name.removeprefix('field ')} is {there} there and {here} here"
                for name, there, here in archive.differences(save.meta["settings"], ours)
                if name.startswith(compared)
            ]:
                raise ValueError(
                    f"Experiment.warm_start needs the same spaces and networks as {save.path} has, "
                    f"but {'; '.join(changes)}."
                )
            tf.train.Checkpoint(agent=self._agent).read(str(alias / "agent")).expect_partial()

    def _load(self, save: formats.Save) -> None:
        saved = save.meta["settings"]
        if self._replay is None:
            saved = {name: saved.get(name) for name in self._settings}
        # A run's buffer may grow. A smaller one would lose items.
        grows = self._settings.get("capacity", 0) > saved.get("capacity", 0)
        sizes = {name: self._settings[name] for name in SIZES if grows and name in self._settings}
        archive.require_same(saved | sizes, self._settings, save.path)
        if "dataset" in save.meta and not self._has_share and self._replay is not None:
            raise ValueError(
                f"{save.path} keeps its dataset in a buffer of its own, so Experiment.dataset_use "
                "must stay 'share'. For another use, start a new run."
            )
        protected = self._protected if "dataset" in save.meta else None
        if protected is not None:
            archive.require_same(save.meta["dataset"], protected.settings(), save.path / "dataset")
        counters, version = save.meta["counters"], save.meta["replay_version"]
        self._create_optimizer_variables()
        with paths.plain_alias(save.path) as alias:
            status = tf.train.Checkpoint(agent=self._agent).read(str(alias / "agent"))
            if counters["train_steps"]:  # Before its first step, an optimizer has saved nothing.
                status.assert_existing_objects_matched()
            status.expect_partial()
            if self._replay is not None:
                self._replay.read_state(alias / "replay", version, saved if grows else None)
            if protected is not None:
                protected.read_state(alias / "dataset", version)

    def _create_optimizer_variables(self) -> None:
        """Traces a step, which makes them, so that all are restored and checked at once."""
        agent, adapter = self._agent, registry.adapter_for(self._agent)
        train = tf.function(lambda *batch: adapter.train(agent, *batch), autograph=False)
        outer = (2, self._sequence_length)
        experience = tensor_spec.add_outer_dims_nest(agent.collect_data_spec, outer)
        with tf.summary.record_if(False):
            train.get_concrete_function(experience, tf.TensorSpec([2]))
