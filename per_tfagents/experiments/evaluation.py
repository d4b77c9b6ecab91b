"""Plays a policy's episodes, and averages what the environment reports at their ends."""

from __future__ import annotations

import contextlib
import difflib
from collections.abc import Callable, Generator, Iterator, Sequence

import numpy as np
from absl import logging
from tf_agents.environments.py_environment import PyEnvironment
from tf_agents.policies.tf_policy import TFPolicy
from tf_agents.trajectories import StepType, TimeStep
from typing_extensions import Self

from per_tfagents.environments import families, seeding
from per_tfagents.experiments.acting import Actor, Info
from per_tfagents.experiments.config.experiment import Experiment, eval_seed

# With "train_" or "eval_" before them, these are the names of other metrics.
_TAKEN = ("return", "return_std", "steps", "cut_episodes")


class Evaluator:
    """Plays one episode in each environment of a batch, always from the same seeds.

    An episode is cut off after `max_steps` actions. Only the first `episodes` count, if that is
    given, since a batch of vector environments may be larger than was asked for.

    Attributes:
        last_infos: The last `info` of each episode of the latest play.
        cut_episodes: How many of those were cut off.
    """

    def __init__(
        self,
        env: PyEnvironment,
        policy: TFPolicy,
        seed: int,
        max_steps: int,
        episodes: int | None = None,
    ) -> None:
        self._counts = np.arange(env.batch_size) < (episodes or env.batch_size)
        self.env = env
        self._actor = Actor(policy, env)
        self._seed = seed
        self._max_steps = max_steps
        self.last_infos: list[Info] = []
        self.cut_episodes = 0

    @classmethod
    def of(cls, experiment: Experiment, env: PyEnvironment, policy: TFPolicy) -> Self:
        """Returns the evaluator of a run."""
        seed = eval_seed(experiment)
        return cls(env, policy, seed, experiment.eval_max_steps, experiment.eval_episodes)

    def play(self) -> Generator[tuple[TimeStep, np.ndarray], None, None]:
        """Yields each time step, with the returns so far."""
        with seeding.own_global_generators(self._seed):
            yield from self._play()

    def _play(self) -> Iterator[tuple[TimeStep, np.ndarray]]:
        self.env.seed(self._seed)
        self._actor.reset()
        time_step = self.env.reset()
        returns, playing = np.zeros(self.env.batch_size), self._counts.copy()
        yield time_step, returns[self._counts]
        self.last_infos, self.cut_episodes = [], 0
        for step in range(self._max_steps):
            time_step = self.env.step(self._actor(time_step, step, "an evaluation")[0])
            returns += playing * time_step.reward
            ended = playing & (time_step.step_type == StepType.LAST)
            if step == self._max_steps - 1:
                self.cut_episodes, ended = int((playing & ~ended).sum()), playing.copy()
            if ended.any():
                infos = self.env.get_info()
                for index in np.flatnonzero(ended):
                    self.last_infos.append(dict(infos[index]))
                    returns[index] = infos[index].get(families.GAME_SCORE, returns[index])
                playing &= ~ended
            yield time_step, returns[self._counts]
            if not playing.any():
                return

    def returns(self, cancelled: Callable[[], bool] = bool) -> np.ndarray:
        """Returns each episode's return, which is incomplete if `cancelled()` became true."""
        with contextlib.closing(self.play()) as steps:
            for _, returns in steps:  # noqa: B007
                if cancelled():
                    break
        return returns

    def returns_for_a_user(self) -> np.ndarray:
        """Does the same, and warns of episodes that were cut off, which no metric counts here."""
        returns = self.returns()
        if cut := self.cut_episodes:
            logging.warning("%s episodes were cut off at eval_max_steps=%s.", cut, self._max_steps)
        return returns


def info_numbers(info: Info, keys: Sequence[str]) -> dict[str, float]:
    """Returns those of `keys` that `info` has.

    Raises:
        ValueError: If one is not a single number.
    """
    found = {}
    for key in keys:
        if key in info:
            value = np.asarray(info[key])
            if value.size != 1 or value.dtype.kind not in "biuf":
                raise ValueError(
                    f"Experiment.log_info needs a number, but info[{key!r}] is {info[key]!r}."
                )
            found[key] = float(value.item())
    return found


def info_means(prefix: str, infos: Sequence[Info], keys: Sequence[str]) -> dict[str, float | None]:
    """Returns each key's mean over all the episodes. One that lacks the key counts as 0."""
    found = [info_numbers(info, keys) for info in infos]
    return {
        f"{prefix}_{key}": float(np.mean([each.get(key, 0) for each in found])) if found else None
        for key in keys
    }


def check_info_keys(infos: Sequence[Info], keys: Sequence[str]) -> None:
    """Refuses keys that cannot be logged, given the last `info` of some episodes."""
    reported = {str(key) for info in infos for key in info}
    for key in keys:
        if key in _TAKEN:
            raise ValueError(f"Experiment.log_info cannot log {key!r}: a metric has that name.")
        if key not in reported:  # It may appear only on success, unless it looks misspelt.
            absent = f"Experiment.log_info has {key!r}, which no info had at the end of an episode."
            if near := difflib.get_close_matches(key, reported - set(keys), cutoff=0.85):
                raise ValueError(f"{absent} Did you mean {near[0]!r}?")
            logging.warning("%s It counts as 0 until one does.", absent)
    info_means("", infos, keys)
