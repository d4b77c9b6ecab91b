"""One round of training: draw a batch, take a weighted gradient step, and update priorities."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tf_agents.agents import TFAgent
from tf_agents.agents.tf_agent import LossInfo
from tf_agents.trajectories import Trajectory

from per_tfagents._util import checks, limits
from per_tfagents.agents import registry
from per_tfagents.replay.batch_source import Handle, PriorityUpdate, RawBatch
from per_tfagents.replay.mixture.mixture import Replay
from per_tfagents.replay.sample_info import Sample, SampleInfo
from per_tfagents.training import laber
from per_tfagents.training.progress import Progress

# Returns the loss and the update, and then the number of steps taken if that can differ from 1.
Learn = Callable[[RawBatch], tuple[Any, ...]]


class TrainRound:
    """The traceable round that the train step and the learner repeat.

    Attributes:
        source: Where the batches come from, and where their priorities go.
        progress: The steps taken so far. It counts only where a server can break off a call.
    """

    def __init__(
        self,
        agent: TFAgent,
        replay: Replay,
        batch_size: int,
        large_batch: int | None = None,
        strategy: tf.distribute.Strategy | None = None,
    ) -> None:
        batch_size = checks.integer("batch_size", batch_size, maximum=limits.BATCH_SIZE)
        self._agent = agent
        self._replay = replay
        self._adapter = registry.adapter_for(agent)
        # An adapter's check may depend on the number of replicas.
        with strategy.scope() if strategy else contextlib.nullcontext():
            self._adapter.check(agent, replay)
        if large_batch is not None:
            most = limits.BATCH_SIZE // batch_size
            large_batch = checks.integer("large_batch", large_batch, maximum=most)
        self._large_batch = large_batch
        self.source = replay.batch_source(
            batch_size * (large_batch or 1), uniform=bool(large_batch)
        )
        self.progress = Progress()

    def __call__(self, handle: Handle, learn: Learn | None = None) -> LossInfo:
        """Adds one round to the graph. `learn` is a compiled `self.learn`, if there is one."""
        batch = self.source.fetch(handle)
        with contextlib.nullcontext() if self.source.in_graph else after(batch):
            loss_info, update = self.step(batch, learn)
        self.commit(handle, update)
        return loss_info

    def commit(self, handle: Handle, update: PriorityUpdate) -> None:
        """Writes the new priorities. LaBER keeps none."""
        if not self._large_batch:
            self.source.commit(handle, update)

    def step(self, batch: RawBatch, learn: Learn | None = None) -> tuple[LossInfo, PriorityUpdate]:
        """Learns from a batch, and counts the step, or as many as `learn` says that it took."""
        loss_info, update, *taken = (learn or self.learn)(batch)
        if not self.source.in_graph:
            self.progress.record(self._as_reported(loss_info), *taken)
        return loss_info, update

    def learn(self, batch: RawBatch) -> tuple[LossInfo, PriorityUpdate]:
        """The middle of the round. It talks to no server, so XLA can compile it."""
        loss_info, errors, has_error = self._train(*self.source.decode(batch))
        if self._large_batch:
            return loss_info, ()
        return loss_info, self.source.prioritize(batch, errors, has_error)

    def take_steps(self, call: Callable[[int], LossInfo], steps: int) -> LossInfo:
        """Takes exactly `steps` steps through `call(count)`, also if a server restarts."""
        return call(steps) if self.source.in_graph else self.progress.complete(call, steps)

    def finish_call(self) -> None:
        """Does the buffer's eager work that follows a call."""
        self.source.after_call()
        self._replay.check_health()

    def has_work_between_steps(self, steps: int) -> bool:
        """Returns whether the agent has eager work to do after a call of `steps` steps."""
        return self._adapter.has_work_between_steps(self._agent, steps)

    def work_between_steps(self, steps: int) -> None:
        """Does that work."""
        self._adapter.between_steps(self._agent, self._replay, steps)

    def _train(
        self, experience: Trajectory, info: SampleInfo
    ) -> tuple[LossInfo, tf.Tensor, tf.Tensor]:
        """Returns the step's loss, each item's absolute error, and whether the item has one."""
        return self._gradient_step(*self._select(experience, info))

    def _select(self, experience: Trajectory, info: SampleInfo) -> Sample:
        """Returns what to train on: the batch, or LaBER's choice from it."""
        if not self._large_batch:
            return experience, info
        with tf.summary.record_if(False):
            td_errors = self._adapter.td_errors(self._agent, experience)
        errors, _ = self.source.item_errors(info, td_errors)
        size, step = info.key.shape[0] // self._large_batch, self._agent.train_step_counter
        return laber.select((experience, info), errors, size, step)

    def _gradient_step(
        self, experience: Trajectory, info: SampleInfo
    ) -> tuple[LossInfo, tf.Tensor, tf.Tensor]:
        loss_info, td_errors = self._adapter.train(self._agent, experience, info.weight)
        return loss_info, *self.source.item_errors(info, td_errors)

    def _as_reported(self, loss_info: LossInfo) -> LossInfo:
        """Returns a step's loss in the form that the caller of the whole loop receives."""
        return loss_info


def after(tensors: object) -> contextlib.AbstractContextManager[object]:
    """Holds back the ops made in the block until a nest of tensors exists.

    Ops that need no data, such as the increment of a step counter, would otherwise run even though
    the draw has failed.
    """
    leaves = [leaf for leaf in tf.nest.flatten(tensors) if tf.is_tensor(leaf)]
    return tf.control_dependencies(tf.identity_n(leaves)[:1])
