"""Gives a run its dataset: as a prefill, as a protected share of each batch, or as all it has."""

from __future__ import annotations

import contextlib
import dataclasses

import gymnasium
from tf_agents.agents import TFAgent
from tf_agents.environments.py_environment import PyEnvironment

from per_tfagents._util import console
from per_tfagents.agents.factories import normalizer
from per_tfagents.environments import wrappers
from per_tfagents.experiments import acting, building, goals
from per_tfagents.experiments.config.experiment import Experiment, stride
from per_tfagents.experiments.experience import ExperienceSource
from per_tfagents.experiments.logged import reading
from per_tfagents.prioritization.schedules import LinearSchedule, Scheduled
from per_tfagents.replay.buffer import PrioritizedReplayBuffer
from per_tfagents.replay.mixture.mixture import Replay, ReplayMixture


class RunDataset:
    """An experiment's dataset, opened and checked against its environment.

    Attributes:
        protected: The buffer that only the dataset is written to, if it has a share.
    """

    def __init__(
        self,
        experiment: Experiment,
        agent: TFAgent,
        env: PyEnvironment,
        remote: bool,
        resumes: bool,
    ) -> None:
        if remote and experiment.dataset_use != "share":
            raise ValueError("With remote actors, Experiment.dataset_use must be 'share'.")
        self._experiment = experiment
        self._agent = agent
        self._dataset = dataset = reading.load(experiment.dataset)
        reading.require_same_spaces(dataset, agent.collect_data_spec)
        if not dataset.total_steps:
            raise ValueError(f"The dataset {dataset.id} has no steps.")
        layers = wrappers.layers(env.prototype)
        if not resumes and (gym := next((x for x in layers if isinstance(x, gymnasium.Env)), None)):
            reading.require_same_task(dataset, gym)
        self._discount = next((x.discount for x in layers if isinstance(x, wrappers.Adapter)), 1.0)
        self._hindsight = experiment.hindsight and goals.hindsight_for(env, experiment.hindsight)
        items = dataset.total_steps * building.items_per_step(experiment) // stride(experiment)
        if experiment.dataset_use == "offline" and items > experiment.capacity:
            raise ValueError(
                f"The dataset {dataset.id} makes {items:,} items. Raise Experiment.capacity "
                "to that, or the oldest would never be trained on."
            )
        self.protected: PrioritizedReplayBuffer | None = None
        if experiment.dataset_use == "share":
            rows = dataset.total_steps + dataset.total_episodes * experiment.frame_stack
            if stride(experiment) > 1:  # Each episode may end in a short item.
                items += dataset.total_episodes
            self.protected = building.make_protected_replay(experiment, agent, items, rows)

    def mixed_with(self, replay: PrioritizedReplayBuffer) -> Replay:
        """Returns what the run trains on, given its own buffer."""
        if self.protected is None:
            return replay
        share = self._experiment.dataset_share
        if isinstance(share, LinearSchedule):
            share = dataclasses.replace(share, step_counter=self._agent.train_step_counter)
            rest: Scheduled = dataclasses.replace(share, start=1 - share.start, end=1 - share.end)
        else:
            rest = 1 - share
        normalize = replay.priority_state.normalize
        if normalize == "buffer":
            raise ValueError("With a dataset's share, normalize must be 'batch' or None.")
        return ReplayMixture([self.protected, replay], [share, rest], normalize=normalize)

    def fill(self, replay: PrioritizedReplayBuffer, is_new_run: bool) -> None:
        """Writes the dataset where it belongs, unless a checkpoint has brought it back."""
        target = replay if self.protected is None else self.protected
        if not is_new_run and (self.protected is None or int(target.num_frames())):
            return
        console.say(f"Reading {self._dataset.total_steps:,} steps of {self._dataset.id}.")
        reading.add_minari_dataset(
            target,
            self._dataset,
            discount=self._discount,
            hindsight=self._hindsight,
            verbose=console.is_verbose(),
        )
        target.flush()
        kept, items = target.counts()
        if self._experiment.dataset_use == "offline" and kept < items:
            raise ValueError(
                f"The buffer has steps for only {kept:,} of the dataset's {items:,} items. "
                "Raise Experiment.capacity, or PrioritizedTFReplayBuffer.step_capacity."
            )
        if is_new_run and (statistics := normalizer.find(self._agent)) is not None:
            for group in reading.groups(self._dataset):
                statistics.update(group["observations"], self._hindsight is not None)


class OfflineExperience(ExperienceSource):
    """No experience but the dataset. Steps pass all the same, and earn the usual updates."""

    def __init__(
        self,
        experiment: Experiment,
        agent: TFAgent,
        env: PyEnvironment,
        stack: contextlib.ExitStack,
    ) -> None:
        acting.Actor(agent.collect_policy, env)  # DDPG makes its noise variable when it first acts.
        replay = stack.enter_context(building.make_replay(experiment, agent, env))
        super().__init__(experiment, replay)
