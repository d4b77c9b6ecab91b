"""Gymnasium's vector environments, in each autoreset mode."""

import functools

import gymnasium
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from tf_agents.environments.tf_environment import TFEnvironment
from tf_agents.specs import BoundedTensorSpec
from tf_agents.trajectories import time_step

import per_tfagents as per
from per_tfagents.experiments import api

load = per.suite_gymnasium.load


class Steps(gymnasium.Env):
    """Action 2 adds two to a count, and 1 adds one. It terminates at 4, and is cut off at 3."""

    observation_space = spaces.Dict(count=spaces.Discrete(6, start=-1), half=spaces.Box(0, 9, (1,)))
    action_space = spaces.Discrete(2, start=1)

    def look(self):
        return {"count": self.count, "half": np.float32([self.count / 2])}

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return self.look(), {"new": True}

    def step(self, action):
        assert self.action_space.contains(action)
        assert self.count < 3
        self.count += int(action)
        info = {"count": self.count} | ({"end": {"even": True}} if self.count == 4 else {})
        return self.look(), float(self.count), self.count == 4, self.count == 3, info


def play(env):
    with env:
        actions = np.random.default_rng(0).integers(0, 2, (40, env.batch_size))
        return [(env.reset(), env.get_info())] + [(env.step(a), env.get_info()) for a in actions]


def assert_same(ours, theirs):
    same = functools.partial(np.testing.assert_array_equal, strict=True)
    for (step, info), (expected_step, expected_info) in zip(ours, theirs, strict=True):
        tf.nest.map_structure(same, step, expected_step)
        assert info == expected_info


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
def test_every_mode_gives_the_steps_and_infos_of_single_environments(kind, mode):
    vector = kind([Steps] * 3, autoreset_mode=mode, copy=False)
    SyncVectorEnv([Steps])  # It may change the mode in the first one's metadata.
    assert_same(play(load(vector, 0.5)), play(load(Steps, 0.5, batch_size=3)))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_batch_has_as_many_vector_environments_as_it_needs(workers):
    batch = load(SyncVectorEnv([Steps] * 2), batch_size=5, workers=workers)
    assert_same(play(batch), play(load(Steps, batch_size=6)))


def test_a_seed_repeats_and_reaches_each_environment():
    def starts(seed):
        env = load(lambda: gymnasium.make_vec("CartPole-v1", 2), seed=seed, batch_size=4)
        return env.reset().observation[:, 0].tolist()

    assert starts(0) == starts(0)
    assert len({*starts(0), *starts(1)}) == 8


class IgnoresTheMask(gymnasium.vector.VectorWrapper):
    def reset(self, *, seed=None, options=None):
        return self.env.reset(seed=seed)


def test_what_cannot_work_is_refused():
    with pytest.raises(ValueError, match="other environments than those in reset_mask"):
        play(load(IgnoresTheMask(SyncVectorEnv([Steps] * 3, autoreset_mode="SameStep"))))
    with pytest.raises(ValueError, match="where it is made"):
        load(SyncVectorEnv([Steps]), max_episode_steps=5)
    vector = AsyncVectorEnv([Steps])
    with pytest.raises(ValueError, match=r"it has processes.* Pass a function"):
        load(vector, batch_size=2)
    vector.close()


def test_a_run_trains_on_every_environment_and_evaluates_as_many_as_asked(tmp_path):
    experiment = per.Experiment(
        lambda: SyncVectorEnv([Steps] * 3, autoreset_mode="SameStep"),
        steps=60,
        num_envs=2,
        eval_episodes=4,
        log_info=["count"],
    )
    with per.train(experiment, tmp_path, verbose=False) as run:
        items = run.replay.gather_all()
        assert run.metrics[-1]["eval_count"] in (3, 4)
    counts = items.observation["count"].numpy()
    assert (counts[:, 1] - counts[:, 0]).tolist() == (items.action[:, 0] + 1).numpy().tolist()
    assert per.load_policy(tmp_path).act(Steps().reset()[0]) in (1, 2)
    assert len(api.evaluate(experiment, tmp_path)) == 4


@pytest.mark.parametrize("wrap", [lambda pool: pool, gymnasium.wrappers.vector.ClipReward])
def test_an_envpool_follows_its_seed_and_trains(wrap, tmp_path):
    envpool = pytest.importorskip("envpool")  # It takes almost a gigabyte, so no extra has it.

    def make():
        pool = envpool.make_gymnasium("CartPole-v1", num_envs=4)
        return wrap(pool, 0, 1) if isinstance(wrap, type) else pool

    first, again, other = (load(make, seed=s, batch_size=8).reset().observation for s in (1, 1, 2))
    np.testing.assert_array_equal(first, again)
    assert len(np.unique([*first, *other], axis=0)) == 16
    with per.train(per.Experiment(env=make, steps=10_000), tmp_path) as run:
        assert run.evaluate() == run.metrics[-1]["eval_return"] > 100


class Match(TFEnvironment):
    """Shows 0 or 1, and pays for repeating it. An episode has one action."""

    def __init__(self, batch_size=1):
        seen, action = tf.TensorSpec([1]), BoundedTensorSpec([], tf.int32, 0, 1)
        super().__init__(time_step.time_step_spec(seen), action, batch_size)
        self._shape = [batch_size]
        self._shown, self._is_over = tf.Variable(tf.zeros(self._shape)), tf.Variable(False)

    def _current_time_step(self):
        return self._with(0, 0.0, 1.0)

    def _with(self, step_type, reward, discount):
        fields = (tf.broadcast_to(x, self._shape) for x in (step_type, reward, discount))
        return time_step.TimeStep(*fields, self._shown[..., None])

    def _reset(self):
        self._shown.assign(tf.round(tf.random.uniform(self._shape)))
        self._is_over.assign(False)
        return self._current_time_step()

    def _step(self, action):
        if self._is_over:
            return self._reset()
        self._is_over.assign(True)
        return self._with(2, 1 - tf.abs(self._shown - tf.cast(action, tf.float32)), 0.0)


def test_the_copies_of_a_tensorflow_environment_play_other_episodes_which_a_seed_repeats():
    tf.random.set_seed(0)
    env = per.suite_gymnasium.load(Match, batch_size=3)

    def shown(seed):
        env.seed(seed)
        return np.hstack([env.reset().observation for _ in range(30)]).tolist()

    assert shown(1) == shown(1) != shown(2)
    assert len({*map(tuple, shown(1))}) == 3


def test_a_tensorflow_environment_trains(tmp_path):
    experiment = per.Experiment(
        env=lambda: Match(4), steps=600, initial_steps=100, eval_episodes=30
    )
    with per.train(experiment, tmp_path, verbose=False) as run:
        assert run.metrics[-1]["eval_return"] == run.evaluate(env=Match, episodes=3) == 1
    assert per.load_policy(tmp_path).act_batch([[1.0], [0.0]]).tolist() == [1, 0]
