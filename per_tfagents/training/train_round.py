"""One round of training: draw a batch, take a weighted gradient step, and update priorities."""

from __future__ import annotations

import contextlib
import functools

import tensorflow as tf
from tf_agents.agents import TFAgent
from tf_agents.specs import tensor_spec
from tf_agents.trajectories import Trajectory

from per_tfagents._compat import graphs
from per_tfagents._util import checks, limits
from per_tfagents.agents import registry
from per_tfagents.agents.adapter import AgentAdapter
from per_tfagents.replay import updates
from per_tfagents.replay.draws import Learned
from per_tfagents.replay.mixture.mixture import Replay
from per_tfagents.replay.sample_info import Sample, SampleInfo
from per_tfagents.training import laber


class TrainRound:
    """What the train step and the learner do between a draw and its update.

    Attributes:
        draws: Where the batches come from and their errors go. It traces and repeats the rounds.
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
        size = replay.checked_batch_size("batch_size", batch_size * (large_batch or 1))
        self._eta = replay.priority_state.eta
        self._needs = () if large_batch else replay.priority_state.needs
        self._asks_agent = bool({*self._needs} - {*updates.FROM_THE_DRAW, "experience"})
        if self._asks_agent:
            self._require_signals()
        self.draws = replay.draws(size, uniform=bool(large_batch), training=True)

    def _require_signals(self) -> None:
        shape = [1, self._replay.sequence_length]
        windows = tensor_spec.add_outer_dims_nest(self._replay.data_spec, shape)
        signals = functools.partial(self._adapter.signals, self._agent)
        offered = [*updates.BUILT_IN, *graphs.traced(signals, windows).structured_outputs]
        for name in sorted({*self._needs} - {*offered}):
            raise ValueError(
                f"The scheme needs the signal {name!r}, which this {type(self._agent).__name__} "
                f"does not give. {checks.suggestion(name, offered)} AgentAdapter.signals adds more."
            )

    def learn(self, sample: Sample) -> Learned:
        """Traces a gradient step on a drawn batch."""
        return self._train(*self._replay.item_format.fields.decode_strings(sample))

    def check_health(self) -> None:
        """Lets the buffer count a call, and now and then warn of skewed draws."""
        self._replay.check_health()

    def may_have_work_between_steps(self) -> bool:
        """Returns whether the agent ever has eager work to do."""
        return AgentAdapter.has_work_between_steps(self._adapter, self._agent, 0)

    def has_work_between_steps(self, steps: int) -> bool:
        """Returns whether the agent has eager work to do after a call of `steps` steps."""
        return self._adapter.has_work_between_steps(self._agent, steps)

    def work_between_steps(self, steps: int) -> None:
        """Does that work."""
        self._adapter.between_steps(self._agent, self._replay, steps)

    def _train(self, experience: Trajectory, info: SampleInfo) -> Learned:
        return self._gradient_step(*self._select(experience, info))

    def _select(self, experience: Trajectory, info: SampleInfo) -> Sample:
        """Returns what to train on: the batch, or LaBER's choice from it."""
        if not self._large_batch:
            return experience, info
        with tf.summary.record_if(False):
            td_errors = self._adapter.td_errors(self._agent, experience)
        errors, _ = updates.item_errors(info.key, td_errors, info.mask, self._eta)
        size, step = info.key.shape[0] // self._large_batch, self._agent.train_step_counter
        return laber.select((experience, info), errors, size, step)

    def _gradient_step(self, experience: Trajectory, info: SampleInfo) -> Learned:
        given = self._adapter.signals(self._agent, experience) if self._asks_agent else {}
        loss_info, td_errors = self._adapter.train(self._agent, experience, info.weight)
        given = {"experience": experience, **given}
        signals = updates.signals_for(self._needs, td_errors, info.mask, info, given)
        return loss_info, *updates.item_errors(info.key, td_errors, info.mask, self._eta), signals
