"""A seed decides everything, and each seed is different."""

import functools
import random

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import per_tfagents as per
from tests import tasks
from tests.support.processes import Process

SHORT = {"initial_steps": 32, "capacity": 1000, "eval_episodes": 2, "num_envs": 2}
SOURCES = {
    "np_random": lambda env: env.np_random.random(),
    "space": lambda env: env.observation_space.sample()[0],
    "action space": lambda env: env.action_space.sample() / 1000,
    "numpy": lambda env: np.random.random(),
    "python": lambda env: random.random(),
}


class Noise(gymnasium.Env):
    """Shows and pays what `draw` gives, for three steps."""

    def __init__(self, draw):
        self.observation_space, self.action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(1000)
        self.draw, self.own = draw, np.random.default_rng(0)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.turn = 0
        return np.float32([self.draw(self)]), {}

    def step(self, action):
        self.turn += 1
        return np.float32([self.draw(self)]), self.draw(self), self.turn == 3, False, {}


def all_sources(env):
    return np.mean([draw(env) for draw in SOURCES.values()])


@pytest.mark.timeout(600)
def test_one_seed_repeats_and_two_get_different_noise_with_xla_as_it_ships(tmp_path):
    with Process("-m", "tests.support.seeded_runs", tmp_path, env={"XLA_FLAGS": ""}) as process:
        assert process.wait(580) == 0, process.output
    assert "ignore seeds" not in process.output
    verdicts = [line for line in process.output.splitlines() if "_agent: " in line]
    assert [line.partition(": ")[2] for line in verdicts] == ["repeats, differs"] * 7, verdicts


@pytest.mark.parametrize("source", ["np_random", "space", "action space"])
def test_a_batch_repeats_and_its_environments_differ(source):
    def first(seed):
        env = per.suite_gymnasium.load(Noise(SOURCES[source]), seed=seed, batch_size=4)
        return env.reset().observation.ravel().tolist()

    assert first(3) == first(3)
    assert len({*first(3), *first(4)}) == 8


def test_training_and_evaluation_repeat_whatever_the_environment_draws_from(tmp_path):
    def run(name, **settings):
        env = functools.partial(Noise, all_sources)
        experiment = per.Experiment(env=env, steps=24, **SHORT | settings)
        with per.train(experiment, tmp_path / name, verbose=False) as run:
            assert run.evaluate() == run.evaluate() == run.metrics[-1]["eval_return"]
            return run.replay.gather_all().reward.numpy().tolist(), run.evaluate()

    first, other_seed = run("a"), run("c", seed=1)
    assert first == run("b", eval_every=8)  # Nor does evaluating change what training draws.
    assert first[0] != other_seed[0]
    assert first[1] != other_seed[1]


def test_a_resumed_run_goes_on_with_new_actions_and_new_episodes(tmp_path):
    env = functools.partial(Noise, SOURCES["numpy"])
    agent = functools.partial(per.dqn_agent, epsilon=1.0)
    for steps in (12, 24):
        experiment = per.Experiment(env=env, agent=agent, steps=steps, **SHORT)
        with per.train(experiment, tmp_path, verbose=False) as run:
            items = run.replay.gather_all()
    for drawn in (items.action, items.reward):
        before, after = np.split(drawn[:, 0].numpy(), 2)
        assert (before == after).sum() <= 1


class OwnGenerator(tasks.Walk):
    def __init__(self):
        super().__init__()
        self.own = random.Random(0)

    def _reset(self):
        return super()._reset()._replace(observation=np.float32([self.own.random()]))


@pytest.mark.parametrize("make", [OwnGenerator, lambda: Noise(lambda env: env.own.random())])
def test_copies_that_would_play_one_episode_are_refused(make):
    with pytest.raises(ValueError, match="copies would all play the same episodes"):
        per.suite_gymnasium.load(make(), seed=0, batch_size=8)


def test_an_instance_that_draws_nothing_needs_no_seed():
    assert per.suite_gymnasium.load(tasks.Walk(), seed=0, batch_size=8).batch_size == 8
