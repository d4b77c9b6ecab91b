"""The agent, the replay and the counters of one moment, saved and restored together."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tf_agents.agents import TFAgent
from tf_agents.specs import tensor_spec

from per_tfagents._util import archive, formats
from per_tfagents.agents import registry
from per_tfagents.replay.buffer import PrioritizedReplayBuffer
from per_tfagents.replay.reverb_backend.buffer import PrioritizedReverbReplayBuffer


def require_finite(agent: TFAgent) -> None:
    for variable in agent.variables:
        if variable.dtype.is_floating and not np.isfinite(variable.numpy()).all():
            raise FloatingPointError(
                f"The model has diverged: {variable.name} is not finite. The last checkpoint stays."
            )


class Checkpoints:
    """A learner's buffer is remote, and then `serve` keeps the items."""

    def __init__(
        self, root: Path, agent: TFAgent, replay: PrioritizedReplayBuffer, env: str, keep: int
    ) -> None:
        self._archive = archive.Archive(root / "checkpoints", formats.CHECKPOINT, keep)
        self._agent = agent
        self._replay = replay
        self._save_replay, self._restore_replay = replay._save, replay._restore
        if isinstance(replay, PrioritizedReverbReplayBuffer) and replay.local_server is None:
            self._save_replay = replay._save_client_state
            self._restore_replay = replay._restore_client_state
        shapes = [variable.shape.as_list() for variable in agent.trainable_variables]
        self._settings = {"env": env, "agent": type(agent).__name__, "network": shapes}
        self._settings.update(replay._settings())

    def save(self, counters: dict[str, Any]) -> None:
        require_finite(self._agent)
        with self._archive.write({"settings": self._settings, "counters": counters}) as path:
            tf.train.Checkpoint(agent=self._agent).write(str(path / "agent"))
            (path / "replay").mkdir()
            self._save_replay(path / "replay")

    def restore(self) -> dict[str, Any] | None:
        """Loads the newest intact checkpoint, and returns its counters. None if there is none."""
        if self._archive.is_empty():
            return None
        save = self._archive.newest()
        archive.require_same(save.meta["settings"], self._settings, save.path)
        counters: dict[str, Any] = save.meta["counters"]
        if counters["train_steps"]:
            self._create_optimizer_variables()
        status = tf.train.Checkpoint(agent=self._agent).read(str(save.path / "agent"))
        if counters["train_steps"]:
            status.assert_consumed()
        status.expect_partial()
        self._restore_replay(save.path / "replay")
        return counters

    def _create_optimizer_variables(self) -> None:
        """Tracing a step makes them, so that all of them are restored, and checked, at once."""
        train = tf.function(
            functools.partial(registry.adapter_for(self._agent).train, self._agent), autograph=False
        )
        outer = (2, self._replay.sequence_length)
        experience = tensor_spec.add_outer_dims_nest(self._agent.collect_data_spec, outer)
        with tf.summary.record_if(False):
            train.get_concrete_function(experience, tf.TensorSpec([2]))
