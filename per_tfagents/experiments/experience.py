"""Where a run's experience comes from. `distributed/learner.py` has the remote source."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable

import numpy as np
from tf_agents.agents import TFAgent
from tf_agents.environments.py_environment import PyEnvironment

from per_tfagents._compat import graphs
from per_tfagents.agents import registry
from per_tfagents.agents.factories import normalizer
from per_tfagents.environments.wrappers import TFAdapter
from per_tfagents.experiments import acting, building, evaluation, goals
from per_tfagents.experiments.compiled_acting import CompiledCollector
from per_tfagents.experiments.config.experiment import Experiment, initial_steps
from per_tfagents.experiments.folder.checkpoints import Counters
from per_tfagents.experiments.folder.metrics_file import Record
from per_tfagents.experiments.updating import Updates
from per_tfagents.replay.buffer import PrioritizedReplayBuffer

# Brings in a round of at most this many steps, inside the block.
AdvanceBeside = Callable[[int, acting.Meanwhile], None]


def make_collector(
    experiment: Experiment,
    agent: TFAgent,
    replay: PrioritizedReplayBuffer,
    env: PyEnvironment,
) -> acting.Collector:
    """Returns a collector that steps `env` and writes to `replay`."""
    td_error_fn = None
    if experiment.actor_priorities:
        td_error_fn = functools.partial(registry.adapter_for(agent).td_errors, agent)
    hindsight = experiment.hindsight and goals.hindsight_for(env, experiment.hindsight)
    observer = replay.observer(env.batch_size, td_error_fn=td_error_fn, hindsight=hindsight)
    return acting.Collector(env, agent.collect_policy, observer)


class ExperienceSource:
    """Sets the pace of a run's training. A subclass also fills the buffer; this one is offline.

    Attributes:
        replay: The buffer.
        env_steps: The actions taken so far. Offline they pass all the same, and earn updates.
        initial_steps: Those that earn none.
    """

    def __init__(self, experiment: Experiment, replay: PrioritizedReplayBuffer) -> None:
        self._experiment = experiment
        self.replay = replay
        self.env_steps, self.initial_steps = 0, experiment.initial_steps

    def advance(self, at_most: int, updates_owed: float) -> None:
        """Brings in a round of steps. A source that can stop exactly takes `at_most` that many."""
        self.env_steps += min(self._experiment.steps_per_round, at_most)

    def offer(self, updates: Updates) -> None:
        """Lets the source take the gradient steps itself, if it can compile them with its own."""

    def overlap_with(self, training: graphs.Direct) -> AdvanceBeside | None:
        """Returns a way to advance while `training` runs on another thread, if there is one."""
        return None

    def calls_to_make(self, updates_owed: float) -> int:
        """Returns how many calls of the train step follow this round."""
        return int(updates_owed // self._experiment.steps_per_call)

    def counters(self) -> Counters:
        """Returns what a checkpoint must hold for `resume`. An offline run can go on online."""
        return {"env_steps": self.env_steps, "episodes": 0}

    def resume(self, counters: Counters) -> None:
        """Goes on from a checkpoint's counters."""
        self.env_steps = counters["env_steps"]

    def cancel_waits_when(
        self, requested: Callable[[], bool]
    ) -> contextlib.AbstractContextManager[object]:
        """Inside the block, a blocked call raises `WaitCancelledError` once `requested()`."""
        return self.replay.cancel_waits_when(requested)

    def report(self) -> Record:
        """Returns the source's own metrics since the last report."""
        return {}

    def end_episodes(self) -> None:
        """Turns the steps that still wait for a window into items, before the last checkpoint."""

    def finish(self) -> None:
        """Does what is due when the run is complete."""


class LocalExperience(ExperienceSource):
    """Experience from the run's own environments, in a buffer of its own, which `stack` closes."""

    def __init__(self, experiment: Experiment, agent: TFAgent, stack: contextlib.ExitStack) -> None:
        self._policy = agent.collect_policy
        # Workers that were forked after the buffer was made would keep a copy of its memory.
        env = stack.enter_context(building.make_env(experiment))
        replay = stack.enter_context(building.make_replay(experiment, agent, env))
        super().__init__(experiment, replay)
        self.initial_steps = initial_steps(experiment, env.batch_size)
        statistics, item_format = normalizer.find(agent), self.replay.item_format
        # Only Python can relabel, rate new items, find the axis of frames, and keep items' states.
        needs_python = (
            experiment.hindsight is not None
            or experiment.actor_priorities
            or item_format.history + item_format.state_bytes > 0
        )
        is_graph = isinstance(env.prototype, TFAdapter) and not env.prototype.calls_python()
        self.collector = (
            CompiledCollector(experiment, env, self._policy, self.replay, statistics)
            if is_graph and experiment.buffer == "in_graph" and not needs_python
            else make_collector(experiment, agent, self.replay, env)
        )
        self._returns: list[float] = []
        self.collector.on_episode.append(self._returns.append)
        self._infos: list[acting.Info] = []
        if keys := experiment.log_info:
            self.collector.on_info.append(
                lambda i: self._infos.append(evaluation.info_numbers(i, keys))
            )
        if statistics is not None:
            self.collector.on_observations.append(
                functools.partial(statistics.update, relabelled=experiment.hindsight is not None)
            )

    def advance(self, at_most: int, updates_owed: float) -> None:
        """Collects one round."""
        self._collect(at_most)

    def offer(self, updates: Updates) -> None:
        """Hands them to a compiled collector."""
        if isinstance(self.collector, CompiledCollector):
            self.collector.updates = updates

    def overlap_with(self, training: graphs.Direct) -> AdvanceBeside | None:
        """Gives the collector its own copy of the weights, unless its policy writes to them."""
        may_overlap = self._experiment.overlap and not self.collector.is_compiled
        if may_overlap and self.collector.actor.detach_from(training):
            return self._collect
        return None

    def _collect(self, at_most: int, meanwhile: acting.Meanwhile | None = None) -> None:
        steps = self._experiment.steps_per_round * self.collector.rounds_per_call
        try:
            self.collector.collect(min(steps, at_most), meanwhile)
        finally:
            self.env_steps = self.collector.env_steps
        # The writes then have one size, and compile once. The training thread would also be slow at
        # this, since after each call into TensorFlow it has to wait for the GIL.
        self.replay.store.flush(wait=False)

    def end_episodes(self) -> None:
        """Ends each open episode as a time limit would."""
        self.collector.end_episodes()

    def counters(self) -> Counters:
        """Returns the counts of steps and episodes."""
        return {"env_steps": self.env_steps, "episodes": self.collector.episodes}

    def resume(self, counters: Counters) -> None:
        """Goes on from those counts, with new episodes and new noise."""
        self.env_steps = self.collector.env_steps = counters["env_steps"]
        self.collector.episodes = counters["episodes"]
        if self.env_steps:
            self.collector.env.seed(self._experiment.seed * 2**32 + self.env_steps)
            # A random op takes the global seed when it is traced.
            self.collector.actor = acting.Actor(self._policy, self.collector.env)

    def report(self) -> Record:
        """Returns the count of episodes, and the means over those since the last report."""
        mean = float(np.mean(self._returns)) if self._returns else None
        logged = evaluation.info_means("train", self._infos, self._experiment.log_info)
        self._returns.clear()
        self._infos.clear()
        return {"episodes": self.collector.episodes, "train_return": mean, **logged}
