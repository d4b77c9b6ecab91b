"""TF-Agents' `Learner`, fed by a prioritized buffer."""

from __future__ import annotations

import os
from typing import Any

import gin
import tensorflow as tf
from tf_agents.agents import TFAgent
from tf_agents.agents.tf_agent import LossInfo
from tf_agents.train import learner

from per_tfagents._compat import graphs
from per_tfagents._util import checks
from per_tfagents.agents import registry
from per_tfagents.replay import updates
from per_tfagents.replay.buffer import PrioritizedReplayBuffer

_REPLACED = (
    "experience_dataset_fn",
    "use_kwargs_in_agent_train",
    "use_reverb_v2",
    "direct_sampling",
)


@gin.configurable
class PrioritizedLearner(learner.Learner):
    """A `Learner` that applies importance weights and writes back every replica's errors.

    It draws one global batch and splits it among the replicas, so the weights are normalized
    over all of it.
    """

    def __init__(
        self,
        root_dir: str,
        train_step: tf.Variable,
        agent: TFAgent,
        replay: PrioritizedReplayBuffer,
        batch_size: int = 64,
        **learner_options: Any,
    ) -> None:
        """Sets up the learner, and restores its newest checkpoint.

        Args:
          root_dir: As for `Learner`.
          train_step: As for `Learner`.
          agent: An agent that the library knows; see `register_agent`.
          replay: Either prioritized buffer. It takes the place of `experience_dataset_fn`.
          batch_size: The global batch size; the number of replicas must divide it.
          **learner_options: The other arguments of `Learner`, such as `triggers` and `strategy`.
        """
        if given := [name for name in _REPLACED if learner_options.get(name)]:
            raise ValueError(f"PrioritizedLearner draws from `replay`, so it takes no {given[0]}.")
        adapter = registry.adapter_for(agent)
        strategy = learner_options.get("strategy") or tf.distribute.get_strategy()
        if checks.integer("batch_size", batch_size) % strategy.num_replicas_in_sync:
            raise ValueError(
                f"batch_size={batch_size} cannot be split among {strategy.num_replicas_in_sync} "
                "replicas."
            )
        with strategy.scope():
            adapter.check(agent, replay)
        feed = replay._feed(batch_size)
        super().__init__(os.fspath(root_dir), train_step, agent, **learner_options)
        self._experience_iterator = feed
        self._feed = feed
        self._replay = replay
        self._adapter = adapter
        self._call: graphs.Direct | None = None
        # Beta's step and the insert priority join the learner's checkpoints.
        self._checkpointer._checkpoint.prioritization = replay._ledger

    def run(
        self, iterations: int = 1, iterator: Any = None, parallel_iterations: int = 10
    ) -> LossInfo:
        """Takes `iterations` steps in turn, so that each sees the priorities of the one before."""
        if iterator is not None:
            raise ValueError("PrioritizedLearner draws from its buffer, so run takes no iterator.")
        return super().run(checks.integer("iterations", iterations), None, parallel_iterations)

    def _train(self, iterations: tf.Tensor, iterator: Any, parallel_iterations: int) -> LossInfo:
        source = self._feed.wait_until_ready()
        if self._call is None:
            self._call = graphs.direct(self._rounds, source, iterations)
        loss_info = self._feed.run(self._call, source, iterations)
        self._feed.after_call()
        self._adapter.between_steps(self._agent, self._replay, int(iterations))
        self._replay._check_health()
        return loss_info

    def _rounds(self, source: Any, iterations: tf.Tensor) -> LossInfo:
        return super()._train(iterations, source, 1)

    def _draw(self, source: Any) -> tuple[Any, Any]:
        """A raw global batch, and each replica's part of its `(experience, info)`."""
        batch = self._feed.fetch(source)
        sample = self._feed.decode(batch)

        def part(replica: tf.distribute.experimental.ValueContext) -> Any:
            count, index = replica.num_replicas_in_sync, replica.replica_id_in_sync_group
            return tf.nest.map_structure(lambda x: tf.split(x, count)[index], sample)

        return batch, self.strategy.experimental_distribute_values_from_function(part)

    @tf.autograph.experimental.do_not_convert
    def single_train_step(self, iterator: Any) -> LossInfo:
        batch, sample = self._draw(iterator)

        def step(experience: Any, info: Any) -> tuple[LossInfo, Any]:
            loss_info, errors = self._adapter.train(self._agent, experience, info.weight)
            if self.after_train_strategy_step_fn:
                self.after_train_strategy_step_fn((experience, info), loss_info)
            eta = self._replay._ledger.eta
            return loss_info, updates.item_errors(info.key, errors, info.mask, eta)

        loss_info, errors = self.strategy.run(step, sample, options=self._strategy_run_options)
        gathered = (tf.concat(self.strategy.experimental_local_results(x), 0) for x in errors)
        self._feed.commit(iterator, self._feed.prioritize(batch, *gathered))
        return loss_info

    def loss(self, experience_and_sample_info: Any = None, *args: Any, **kwargs: Any) -> LossInfo:
        """The agent's unweighted loss on the given batch. No priority changes."""
        if experience_and_sample_info is None:
            raise ValueError("Pass a batch, such as next(iter(replay.as_uniform_dataset(64))).")
        return super().loss(experience_and_sample_info, *args, **kwargs)
