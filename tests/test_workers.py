"""Environments in worker processes."""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import subprocess
import threading
import time
from concurrent import futures

import gin
import gymnasium
import numpy as np
import psutil
import pytest
import tensorflow as tf

import per_tfagents as per
from tests import tasks

load = per.suite_gymnasium.load
POINTER = ctypes.pointer(ctypes.c_int())


class Faulty(gymnasium.Wrapper):
    """CartPole that does `fault` when it is given the action 1."""

    def __init__(self, fault=bool):
        super().__init__(gymnasium.make("CartPole-v1"))
        self._fault = fault

    def step(self, action):
        if action:
            self._fault()
        *step, _ = self.env.step(action)
        return *step, {"noise": np.random.rand(), "lock": threading.Lock(), "pointer": POINTER}


def play(env, steps=30):
    random, spec = np.random.default_rng(0), env.action_spec()
    actions = random.integers(0, 2, (steps, env.batch_size)).astype(spec.dtype)
    return [env.reset(), *map(env.step, actions)]


@pytest.mark.parametrize("source", ["CartPole-v1", "Blackjack-v1", tasks.Walk])
def test_workers_give_the_same_steps_as_none_and_leave_no_process(source):
    before = psutil.Process().children()
    with load(source, seed=3, batch_size=5, workers=2) as shared:
        ours = play(shared)
        shared.seed(4)
        again = play(shared)
    with load(source, seed=3, batch_size=5) as plain:
        tf.nest.map_structure(np.testing.assert_array_equal, ours, play(plain))
        plain.seed(4)
        tf.nest.map_structure(np.testing.assert_array_equal, again, play(plain))
    assert not [
        p
        for p in psutil.Process().children()
        if p not in before and "track" not in str(p.cmdline())
    ]


def test_each_worker_has_its_own_global_generator_and_ignores_ctrl_c():
    def noises():
        with load(
            lambda: Faulty(lambda: signal.raise_signal(signal.SIGINT)),
            seed=0,
            batch_size=2,
            workers=2,
        ) as env:
            env.reset()
            env.step(np.array([1, 0]))
            return env.get_info()

    first, second = noises()
    assert first.keys() == {"noise"}
    assert first != second
    assert noises() == [first, second]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "died of SIGKILL"),
        (lambda: os.kill(os.getpid(), 40), "died of signal 40"),
        (lambda: os._exit(3), "died with exit code 3"),
        (lambda: time.sleep(600), "has not finished step in 2 s"),
        (lambda: 1 / 0, "failed in step:\n(.|\n)*ZeroDivisionError"),
    ],
    ids=["killed", "nameless_signal", "exits", "hangs", "raises"],
)
def test_a_worker_that_fails_is_named(fault, message):
    before = set(multiprocessing.active_children())
    with load(lambda: Faulty(fault), batch_size=4, workers=2, worker_timeout=2) as env:
        env.reset()
        with pytest.raises(RuntimeError, match=r"worker 1 \(.* environments 2 to 3\) " + message):
            env.step(np.array([0, 0, 0, 1]))
        assert set(multiprocessing.active_children()) <= before
        with pytest.raises(RuntimeError, match="have ended"):
            env.reset()


@pytest.mark.parametrize("holds_the_gil", [False, True])
def test_workers_end_when_their_parent_is_killed_even_if_one_hangs(holds_the_gil):
    hanging, started = multiprocessing.Pipe()

    def hang():
        started.send(os.getpid())
        (ctypes.PyDLL(None) if holds_the_gil else time).sleep(120)

    def work():
        env = load(lambda: Faulty(hang), batch_size=2, workers=2)
        env.reset()
        env.step(np.array([0, 1]))

    def parent():  # Workers watch a parent in another way if its main thread did not start them.
        work() if holds_the_gil else futures.ThreadPoolExecutor().submit(work).result()

    process = multiprocessing.get_context("fork").Process(target=parent)
    process.start()
    assert hanging.poll(60)
    workers = psutil.Process(process.pid).children()
    process.kill()
    process.join(0.5)
    deadline = time.monotonic() + 20
    while any(map(is_working, workers)):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    assert len(workers) == 2


def is_working(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


@gin.configurable
def paying(env, amount=0.0, factor=0.0):
    return gymnasium.wrappers.TransformReward(env, lambda _: np.sum(amount) * factor)


def test_a_spawned_worker_knows_the_registered_id_and_every_binding():
    gymnasium.register(
        "Short-v0", "gymnasium.envs.classic_control:CartPoleEnv", max_episode_steps=2
    )
    options = {"batch_size": 2, "workers": 1, "worker_start_method": "spawn"}
    gin.parse_config("FACTOR = 2\npaying.factor = %FACTOR")
    for unsendable in (threading.Lock(), [gin.config.parse_value("%FACTOR"), np.ones(1)]):
        gin.bind_parameter("paying.amount", unsendable)
        with pytest.raises(ValueError, match=r"paying\.amount cannot be sent to a worker"):
            load("Short-v0", **options)
    gin.bind_parameter("paying.amount", np.arange(4))
    with load("Short-v0", gym_env_wrappers=[paying], **options) as env:
        steps = [(step.step_type[0], step.reward[0]) for step in play(env, 3)]
    assert steps == [(0, 0), (1, 12), (2, 12), (0, 0)]


def test_mistakes_are_refused():
    with pytest.raises(ValueError, match="need batch_size"):
        load("CartPole-v1", workers=2)
    with pytest.raises(ValueError, match="worker_start_method must be one of"):
        load("CartPole-v1", batch_size=2, workers=2, worker_start_method="thread")
    with load("CartPole-v1", batch_size=2, workers=9) as env:
        env.reset()
        with pytest.raises(ValueError, match="3 actions for 2 environments"):
            env.step(np.zeros(3, int))


class Simulated(gymnasium.Wrapper):
    """CartPole with a process of its own, whose end a worker reports as an error."""

    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1"))
        self._simulator = subprocess.Popen(["sleep", "20"])

    def close(self):
        self._simulator.terminate()
        code = self._simulator.wait()
        if multiprocessing.parent_process():
            raise RuntimeError(f"The simulator ended with {code}.")


def test_a_workers_environment_can_end_its_simulator_and_a_failed_close_is_logged(caplog):
    load(Simulated, batch_size=1, workers=1).close()
    assert "Environment worker 0" in caplog.text
    assert f"The simulator ended with {-signal.SIGTERM}." in caplog.text
