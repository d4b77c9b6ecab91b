"""Every pair of driver, buffer and way of training, through the entry points that users call."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
from tf_agents.agents import DqnAgent
from tf_agents.drivers.dynamic_episode_driver import DynamicEpisodeDriver
from tf_agents.drivers.dynamic_step_driver import DynamicStepDriver
from tf_agents.drivers.py_driver import PyDriver
from tf_agents.environments.py_environment import PyEnvironment
from tf_agents.environments.tf_py_environment import TFPyEnvironment
from tf_agents.networks.sequential import Sequential
from tf_agents.policies.random_py_policy import RandomPyPolicy
from tf_agents.policies.random_tf_policy import RandomTFPolicy
from tf_agents.replay_buffers.reverb_replay_buffer import ReverbReplayBuffer
from tf_agents.specs import ArraySpec, BoundedArraySpec
from tf_agents.train import actor
from tf_agents.trajectories import time_step as ts
from tf_agents.utils import common

import per_tfagents as per
from tests.episodes import SPEC, contents

EPISODES, ACTIONS, BATCH = 2, 3, 128


class Corridor(PyEnvironment):
    """Observes its position, and pays 1, 2 and 3 for its three actions."""

    def __init__(self):
        super().__init__(handle_auto_reset=True)

    def observation_spec(self):
        return ArraySpec((1,), np.float32)

    def action_spec(self):
        return BoundedArraySpec((), np.int64, 0, 1)

    def _reset(self):
        self._position = 0
        return ts.restart(np.float32([0]))

    def _step(self, action):
        self._position += 1
        make = ts.termination if self._position == ACTIONS else ts.transition
        return make(np.float32([self._position]), float(self._position))


def python_parts():
    env = Corridor()
    return env, RandomPyPolicy(env.time_step_spec(), env.action_spec())


def py_driver(replay, _):
    env, policy = python_parts()
    PyDriver(env, policy, [replay.observer()], max_episodes=EPISODES).run(env.reset())


def train_actor(replay, _):
    step = tf.Variable(0, dtype=tf.int64)
    actor.Actor(
        *python_parts(), step, episodes_per_run=EPISODES, observers=[replay.observer()]
    ).run()


def dynamic(driver_class, traced):
    def collect(replay, use_observer):
        env = TFPyEnvironment(Corridor())
        policy = RandomTFPolicy(env.time_step_spec(), env.action_spec())
        observer = replay.observer(batch_size=1) if use_observer else replay.add_batch
        amount = {"num_episodes": EPISODES}
        if driver_class is DynamicStepDriver:  # The step after the last brings its boundary.
            amount = {"num_steps": EPISODES * ACTIONS + 1}
        run = driver_class(env, policy, [observer], **amount).run
        (common.function(run) if traced else run)()

    return collect


DRIVERS = {
    "PyDriver": py_driver,
    "Actor": train_actor,
    "steps": dynamic(DynamicStepDriver, traced=False),
    "traced steps": dynamic(DynamicStepDriver, traced=True),
    "episodes": dynamic(DynamicEpisodeDriver, traced=False),
    "traced episodes": dynamic(DynamicEpisodeDriver, traced=True),
}
BUFFERS = ["in_graph", "embedded", "remote", "sharded", "wrapped"]


def make_buffer(request, kind):
    if kind == "in_graph":
        return request.getfixturevalue("in_graph_buffer")()
    make = request.getfixturevalue("reverb_buffer")
    if kind == "embedded":
        return make()
    if kind == "wrapped":
        host = make(layout="columns")
        stock = ReverbReplayBuffer(SPEC, host.table_name, 2, local_server=host.local_server)
        replay = per.PrioritizedReverbReplayBuffer.wrap(stock)
        request.addfinalizer(replay.close)
        return replay
    addresses = [make().server_address for _ in range(2 if kind == "sharded" else 1)]
    return make(server_address=addresses)


def by_hand(agent, replay, _):
    experience, info = next(iter(replay.as_dataset(BATCH, 2)))
    loss = agent.train(experience, weights=info.weight)
    replay.update_from_td_errors(info.key, loss.extra.td_error)
    return 1


def by_train_step(steps):
    def train(agent, replay, _):
        per.make_train_step(agent, replay, BATCH, steps)()
        return steps

    return train


def by_learner(agent, replay, folder):
    per.PrioritizedLearner(folder, agent.train_step_counter, agent, replay, BATCH).run(2)
    return 2


TRAINING = {
    "by hand": by_hand,
    "1 step a call": by_train_step(1),
    "8 steps a call": by_train_step(8),
    "learner": by_learner,
}
CASES = [
    (driver, buffer, list(TRAINING)[(row + column) % len(TRAINING)], (row + column) % 3 == 0)
    for row, driver in enumerate(DRIVERS)
    for column, buffer in enumerate(BUFFERS)
]


def test_the_cases_cover_every_pair():
    choices = (DRIVERS, BUFFERS, TRAINING)
    for first, second in itertools.combinations(range(3), 2):
        pairs = {(case[first], case[second]) for case in CASES}
        assert pairs == set(itertools.product(choices[first], choices[second]))


@pytest.mark.parametrize(
    ("driver", "buffer", "training", "use_observer"),
    [pytest.param(*case, marks=[pytest.mark.reverb] * (case[1] != "in_graph")) for case in CASES],
)
def test_collecting_and_training(request, tmp_path, driver, buffer, training, use_observer):
    """Every value is 1 and stays so, which makes an action's error its reward, or 1 less."""
    values = tf.keras.layers.Dense(2, kernel_initializer="zeros", bias_initializer="ones")
    agent = DqnAgent(
        ts.time_step_spec(SPEC.observation),
        SPEC.action,
        Sequential([values]),
        tf.keras.optimizers.SGD(0.0),
        train_step_counter=tf.Variable(0, dtype=tf.int64),
    )
    agent.initialize()
    replay = make_buffer(request, buffer)
    DRIVERS[driver](replay, use_observer)
    steps = TRAINING[training](agent, replay, tmp_path)
    assert (agent.train_step_counter, replay.stats()["batches"]) == (steps, steps)
    experience, info = contents(replay)
    assert experience.observation[..., 0].tolist() == sorted([[0, 1], [1, 2], [2, 3]] * EPISODES)
    np.testing.assert_allclose(info.priority, np.repeat([1.01, 2.01, 2.01], EPISODES))
