"""TF-Agents' `Learner`, fed by a prioritized buffer."""

from __future__ import annotations

import contextlib
import functools
import os
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gin
import numpy as np
import tensorflow as tf
from tf_agents.agents import TFAgent
from tf_agents.agents.tf_agent import LossInfo
from tf_agents.trajectories import Trajectory

from per_tfagents._compat import graphs, stock_learner
from per_tfagents._util import checks, limits, paths
from per_tfagents.agents import weighting
from per_tfagents.replay.draws import Learned, after
from per_tfagents.replay.mixture.mixture import Replay
from per_tfagents.replay.sample_info import Sample, SampleInfo
from per_tfagents.training.train_round import TrainRound

# The arguments of `Learner` that say where batches come from.
_REPLACED = (
    "experience_dataset_fn",
    "use_kwargs_in_agent_train",
    "use_reverb_v2",
    "direct_sampling",
)


class _ReplicatedRound(TrainRound):
    """A train round that splits its batch among the replicas of a strategy."""

    def __init__(
        self,
        agent: TFAgent,
        replay: Replay,
        batch_size: int,
        large_batch: int | None,
        strategy: tf.distribute.Strategy,
        run_options: tf.distribute.RunOptions | None,
        after_step: Callable[[Sample, LossInfo], None],
    ) -> None:
        super().__init__(agent, replay, batch_size, large_batch, strategy)
        if batch_size % strategy.num_replicas_in_sync:
            raise ValueError(
                f"batch_size={batch_size} cannot be split among {strategy.num_replicas_in_sync} "
                "replicas."
            )
        self._strategy = strategy
        self._run_options = run_options
        self._after_step = after_step

    def _train(self, experience: Trajectory, info: SampleInfo) -> Learned:
        strategy = self._strategy

        def share(replica: tf.distribute.experimental.ValueContext) -> Sample:
            count, index = replica.num_replicas_in_sync, replica.replica_id_in_sync_group
            return tf.nest.map_structure(lambda x: tf.split(x, count)[index], (experience, info))

        @tf.autograph.experimental.do_not_convert
        def step(experience: Trajectory, info: SampleInfo) -> Learned:
            with after(info.weight):  # A replica's thread does not inherit control dependencies.
                experience, info = self._select(experience, info)
                learned = self._gradient_step(experience, info)
                self._after_step((experience, info), learned[0])
            return learned

        shares = strategy.experimental_distribute_values_from_function(share)
        loss_info, *per_replica = strategy.run(step, shares, options=self._run_options)
        errors, has_error, signals = tf.nest.map_structure(
            lambda x: tf.concat(strategy.experimental_local_results(x), 0), per_replica
        )
        return loss_info, errors, has_error, signals


@gin.configurable
class PrioritizedLearner(stock_learner.OpenLearner):
    """A `Learner` that applies importance weights and writes back every replica's errors.

    It draws one global batch and splits it among the replicas, so the weights are normalized
    over all of it. It restores its newest checkpoint when it is made.

    Args:
        root_dir: The folder for checkpoints and summaries, as for `Learner`.
        train_step: The variable that counts the agent's steps, as for `Learner`.
        agent: An agent that the library knows; see `register_agent`.
        replay: Either prioritized buffer, or a `ReplayMixture`.
            It takes the place of `experience_dataset_fn`.
        batch_size: The global batch size, at most 1,000,000. The number of replicas must divide it.
        large_batch: As for `make_train_step`. Each replica chooses from its own part.
        **learner_options: The other arguments of `Learner`, such as `triggers` and `strategy`.

    Raises:
        TypeError: If the agent is unknown, or `replay` is not a prioritized buffer.
        ValueError: If an option names another source of batches, `batch_size` is out of range, or
            the agent does not fit the buffer or the strategy.
    """

    def __init__(
        self,
        root_dir: str | os.PathLike[str],
        train_step: tf.Variable,
        agent: TFAgent,
        replay: Replay,
        batch_size: int = 64,
        *,
        large_batch: int | None = None,
        **learner_options: Any,
    ) -> None:
        if given := [name for name in _REPLACED if learner_options.get(name)]:
            raise ValueError(f"PrioritizedLearner draws from `replay`, so it takes no {given[0]}.")
        strategy = learner_options.get("strategy") or tf.distribute.get_strategy()
        run_options = learner_options.get("strategy_run_options")
        self._round = _ReplicatedRound(
            agent, replay, batch_size, large_batch, strategy, run_options, self._after_step
        )
        self._call: graphs.Direct | None = None
        with stock_learner.training_inside(agent, lambda: weighting.td_loss_per_sample(agent)):
            super().__init__(self._plain(root_dir), train_step, agent, **learner_options)
        # This holds beta's step and the insert priority.
        self._add_to_checkpoints("prioritization", replay.priority_state)

    def _plain(self, root_dir: str | os.PathLike[str]) -> str:
        """Returns a path to the folder that TensorFlow will not take for a pattern."""
        name = os.fspath(root_dir)
        if "://" in name or paths.is_plain(Path(name)):
            return name
        os.makedirs(name, exist_ok=True)
        alias = contextlib.ExitStack()
        weakref.finalize(self, alias.close)
        return str(alias.enter_context(paths.plain_alias(Path(name))))

    def run(
        self, iterations: int = 1, iterator: None = None, parallel_iterations: int = 10
    ) -> LossInfo:
        """Takes gradient steps, does the agent's work between steps, and fires the triggers.

        If a server restarts meanwhile, it waits for the server and takes the steps that remain.

        Args:
            iterations: The number of steps, at most 100,000,000.
            iterator: Must be None, since the batches come from the buffer.
            parallel_iterations: Ignored. Each step sees the priorities of the one before.

        Returns:
            The last step's `LossInfo`, each part summed over the batch and the replicas.

        Raises:
            ReplayTimeoutError: If a Reverb buffer blocks for longer than its time-out.
            ValueError: If an argument is out of range, or an in-graph buffer is empty.
        """
        if iterator is not None:
            raise ValueError("PrioritizedLearner draws from its buffer, so run takes no iterator.")
        iterations = checks.integer("iterations", iterations, 1, limits.LEARNER_ITERATIONS)
        return super().run(iterations, None, parallel_iterations)

    @tf.autograph.experimental.do_not_convert
    def single_train_step(self, iterator: object) -> LossInfo:
        """Adds one train round to the graph of `run`.

        Args:
            iterator: Ignored, since the batches come from the buffer.

        Returns:
            Each replica's `LossInfo`.
        """
        return self._round.draws.round(self._round.learn)

    def loss(
        self, experience_and_sample_info: Sample | None = None, *args: Any, **kwargs: Any
    ) -> LossInfo:
        """Computes the agent's unweighted loss on a batch. No priority changes.

        Args:
            experience_and_sample_info: The batch, as a buffer's datasets yield it.
            *args: As for `Learner.loss`.
            **kwargs: As for `Learner.loss`.

        Returns:
            The `LossInfo`, reduced over the replicas.

        Raises:
            ValueError: If no batch is given.
        """
        if experience_and_sample_info is None:
            raise ValueError("Pass a batch, such as next(iter(replay.as_uniform_dataset(64))).")
        return super().loss(experience_and_sample_info, *args, **kwargs)

    def _after_step(self, sample: Sample, loss_info: LossInfo) -> None:
        if self.after_train_strategy_step_fn:
            self.after_train_strategy_step_fn(sample, loss_info)

    def _take_steps(self, iterations: int) -> LossInfo:
        count = graphs.tensor(np.int32(iterations))
        self._call = self._call or graphs.direct(self._stock_loop, (), count)
        loss_info = self._round.draws.run(functools.partial(self._call, count))
        self._round.check_health()
        if self._round.has_work_between_steps(iterations):
            self._round.work_between_steps(iterations)
        return loss_info
