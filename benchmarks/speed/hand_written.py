"""The README's loop on the in-graph buffer, against the same loop on `TFUniformReplayBuffer`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tf_agents.drivers.py_driver import PyDriver
from tf_agents.policies.py_tf_eager_policy import PyTFEagerPolicy
from tf_agents.replay_buffers.tf_uniform_replay_buffer import TFUniformReplayBuffer
from tf_agents.utils import common, nest_utils

import per_tfagents as per
from benchmarks.speed.harness import Side, compare, race
from benchmarks.speed.workloads import CAPACITY, CARTPOLE, STEPS_PER_UPDATE

_WARM_UP_ITERATIONS = 200  # Enough for rounds that end an episode to have been compiled too.


def _loop(agent: Any, observer: Any, learn: Callable[[], object]) -> tuple[Side, Side]:
    """Returns the whole loop, and the same without its steps and writes."""
    env, policy = CARTPOLE.env(), PyTFEagerPolicy(agent.collect_policy, use_tf_function=True)
    driver = PyDriver(env, policy, [observer], max_steps=STEPS_PER_UPDATE)
    time_step = env.reset()
    for step in CARTPOLE.steps:
        observer(step)

    def iteration() -> None:
        nonlocal time_step
        time_step, _ = driver.run(time_step)
        learn()

    for _ in range(_WARM_UP_ITERATIONS):
        iteration()
    return Side(iteration), Side(learn)


def _uniform() -> tuple[Side, Side]:
    agent = CARTPOLE.agent()
    replay = TFUniformReplayBuffer(agent.collect_data_spec, 1, CAPACITY)

    @common.function
    def add(step: Any) -> None:
        replay.add_batch(nest_utils.batch_nested_tensors(step))

    train, batches = common.function(agent.train), None

    def learn() -> None:
        nonlocal batches
        if batches is None:  # It prefetches, so the buffer has to be filled first.
            dataset = replay.as_dataset(CARTPOLE.batch_size, 2, num_parallel_calls=3)
            batches = iter(dataset.prefetch(3))
        train(next(batches)[0])

    return _loop(agent, add, learn)


def _prioritized(prefetch: bool) -> tuple[Side, Side]:
    agent = CARTPOLE.agent()
    replay = per.PrioritizedTFReplayBuffer(agent.collect_data_spec, capacity=CAPACITY)
    observer = CARTPOLE.fill(replay.observer())
    dataset = replay.as_dataset(CARTPOLE.batch_size, 2)
    train, batches = (
        common.function(agent.train),
        iter(dataset.prefetch(3) if prefetch else dataset),
    )

    def learn() -> None:
        experience, info = next(batches)
        loss = train(experience, weights=info.weight)
        replay.update_from_td_errors(info.key, loss.extra.td_error)

    return _loop(agent, observer, learn)


def _no_replay() -> Side:
    """The training alone, which is the limit of a loop with no writes."""
    agent = CARTPOLE.agent()
    replay = per.PrioritizedTFReplayBuffer(agent.collect_data_spec, capacity=CAPACITY)
    CARTPOLE.fill(replay.observer())
    experience, info = replay.get_next(CARTPOLE.batch_size, 2)
    return Side(functools.partial(common.function(agent.train), experience, weights=info.weight))


def against_uniform() -> None:
    ours = {"in-graph": _prioritized(False), "in-graph, prefetching": _prioritized(True)}
    loops = {"TFUniformReplayBuffer": _uniform(), **ours}
    for index, kind in enumerate(("hand-written loop", "hand-written loop with no writes")):
        sides = {name: both[index] for name, both in loops.items()}
        times = race(sides | ({"no replay": _no_replay()} if index else {}))
        for name in [*times][1:]:
            measure = f"CartPole: {kind} on TensorFlow {tf.__version__}"
            compare(measure, times, "TFUniformReplayBuffer", name)
