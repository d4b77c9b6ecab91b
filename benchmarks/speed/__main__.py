"""`make bench`: our loops against the stock ones and against peers. Run it on an idle machine."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from absl import app, flags

import per_tfagents as per
from benchmarks.speed import (
    commands,
    footprint,
    hand_written,
    harness,
    peers,
    runs,
    stock,
)
from benchmarks.speed.harness import Side, compare, race
from benchmarks.speed.workloads import ATARI, CAPACITY, CARTPOLE, MINATAR, Workload
from per_tfagents._compat import graphs
from per_tfagents.replay.reverb import library

_STEPS_PER_CALL = 8
_BUFFERS = {"Reverb": per.PrioritizedReverbReplayBuffer, "in-graph": per.PrioritizedTFReplayBuffer}


def _writer(workload: Workload, observer: Any, stored: Callable[[], object] = bool) -> Side:
    steps = itertools.cycle(workload.steps)
    for count in (4, 40, 400):  # The in-graph buffer compiles a write for each of these sizes.
        for step in itertools.islice(steps, count):
            observer(step)
        stored()

    def finish() -> None:
        observer.flush()
        stored()

    return Side(lambda: observer(next(steps)), finish=finish)


def write_and_read(workload: Workload) -> None:
    spec = workload.agent().collect_data_spec
    baseline = stock.StockReverb(workload, spec)
    writers = {"stock": _writer(workload, baseline.observer)}
    readers = {"stock": Side(functools.partial(next, baseline.batches))}
    with contextlib.ExitStack() as stack:
        for name, buffer_class in _BUFFERS.items():
            replay = buffer_class(spec, capacity=CAPACITY, frame_stack=workload.frames)
            observer = workload.fill(stack.enter_context(replay).observer())
            writers[name] = _writer(workload, observer, replay.flush)
            batches = iter(replay.as_dataset(workload.batch_size, 2))
            readers[name] = Side(functools.partial(next, batches))
        for action, sides in (("write a step", writers), ("read a batch", readers)):
            times = race(sides)
            for name in _BUFFERS:
                compare(f"{workload.name}: {action}", times, "stock", name)
    baseline.close()


def _fixed_batch(agent: Any, replay: Any, batch_size: int) -> Side:
    """The same compiled loop, called the same way, with no replay in it."""
    experience, info = replay.get_next(batch_size, 2)
    arguments = tf.nest.flatten((experience, info.weight))
    train = tf.function(agent.train, autograph=False)
    train.get_concrete_function(experience, info.weight)

    @tf.function(jit_compile=True, autograph=False)
    def steps(experience: Any, weights: tf.Tensor) -> tf.Tensor:
        def one(step: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            return step + 1, train(experience, weights).loss

        return tf.while_loop(lambda step, _: step < _STEPS_PER_CALL, one, (0, 0.0))[1]

    call = graphs.Direct(steps.get_concrete_function(experience, info.weight))
    return Side(lambda: call(*arguments), _STEPS_PER_CALL)


def train(workload: Workload) -> None:
    spec = workload.agent().collect_data_spec
    baseline = stock.StockReverb(workload, spec)

    def ours(replay: Any, jit_compile: bool) -> Side:
        step = per.make_train_step(
            workload.agent(), replay, workload.batch_size, _STEPS_PER_CALL, jit_compile=jit_compile
        )
        step()
        return Side(step, _STEPS_PER_CALL)

    with contextlib.ExitStack() as stack:
        sides = {
            "stock": Side(baseline.train_step(workload.agent())),
            "stock with XLA": Side(baseline.train_step(workload.agent(), jit_compile=True)),
        }
        for name, buffer_class in _BUFFERS.items():
            replay = stack.enter_context(buffer_class(spec, capacity=CAPACITY))
            workload.fill(replay.observer())
            sides[name], sides[f"{name}, no XLA"] = ours(replay, True), ours(replay, False)
        sides["fixed batch"] = _fixed_batch(workload.agent(), replay, workload.batch_size)
        times = race(sides)
    baseline.close()
    measure = f"{workload.name}: sample, train, update"
    for name in ("Reverb", "Reverb, no XLA", "stock with XLA", "in-graph", "in-graph, no XLA"):
        compare(measure, times, "stock", name)
    if workload is CARTPOLE:  # A convolution would slow the fixed batch's loop, and flatter us.
        compare(measure, times, "in-graph", "fixed batch")


def shards() -> None:
    spec, sides = CARTPOLE.agent().collect_data_spec, {}
    with contextlib.ExitStack() as stack:

        def opened(**options: Any) -> Any:
            return stack.enter_context(_BUFFERS["Reverb"](spec, capacity=CAPACITY, **options))

        for name, count in {"one server": 1, "two shards": 2}.items():
            replay = opened(server_address=[opened().server_address for _ in range(count)])
            CARTPOLE.fill(replay.observer())
            sides[name] = Side(iter(replay.as_dataset(CARTPOLE.batch_size, 2)).__next__)
        compare("CartPole: read a batch", race(sides), *sides)


def in_graph_step() -> None:
    """Needs no Reverb, so it runs on both stacks. Each has its own baseline."""
    for workload in (CARTPOLE, MINATAR):
        agent = workload.agent()
        replay = per.PrioritizedTFReplayBuffer(agent.collect_data_spec, capacity=CAPACITY)
        workload.fill(replay.observer())
        step = per.make_train_step(agent, replay, workload.batch_size, _STEPS_PER_CALL)
        uniform = {
            name: Side(stock.uniform_train_step(workload, workload.agent(), "XLA" in name))
            for name in ("TFUniformReplayBuffer", "TFUniformReplayBuffer with XLA")
        }
        measure = f"{workload.name}: train step on TensorFlow {tf.__version__}"
        times = race(uniform | {"in-graph": Side(step, _STEPS_PER_CALL)})
        for name in uniform:
            compare(measure, times, name, "in-graph")


def xla() -> None:
    """The in-graph train step with XLA and without, which is what the default rule rests on."""
    for workload in (CARTPOLE, MINATAR, ATARI):
        spec, sides = workload.agent().collect_data_spec, {}
        replay = per.PrioritizedTFReplayBuffer(spec, capacity=5000, frame_stack=workload.frames)
        workload.fill(replay.observer())
        for name, jit_compile in {"no XLA": False, "XLA": True}.items():
            step = per.make_train_step(
                workload.agent(), replay, workload.batch_size, 8, jit_compile=jit_compile
            )
            sides[name] = Side(step, 8)
        compare(f"{workload.name}: XLA on TensorFlow {tf.__version__}", race(sides), *sides)


MEASURES: dict[str, Callable[[], None]] = {
    "cartpole_io": lambda: write_and_read(CARTPOLE),
    "cartpole_train": lambda: train(CARTPOLE),
    "cartpole_run": lambda: runs.against_stock(CARTPOLE),
    "minatar_io": lambda: write_and_read(MINATAR),
    "minatar_train": lambda: train(MINATAR),
    "minatar_run": lambda: runs.against_stock(MINATAR),
    "atari_io": lambda: write_and_read(ATARI),
    "bdqn": runs.bdqn,
    "hand_written": hand_written.against_uniform,
    "dqn_peers": runs.dqn_against_peers,
    "sac_peers": runs.sac_against_peers,
    "workers": runs.workers,
    "xla": xla,
    "cold": commands.cold,
    "shards": shards,
    "peers": peers.against_peers,
    "scaling": peers.scaling,
    "memory": footprint.memory,
    "equal_buffers": footprint.equal_buffers,
    "in_graph_step": in_graph_step,
    "solving": commands.solving,
}
_WITHOUT_REVERB = ["in_graph_step", "hand_written", "dqn_peers", "sac_peers", "xla"]
_WITHOUT_REVERB += ["cold", "equal_buffers", "solving"]
_POSSIBLE = list(MEASURES) if library.is_available() else _WITHOUT_REVERB
_ONLY = flags.DEFINE_list("only", _POSSIBLE, "The measures to take. Most need Reverb.")


def main(_: list[str]) -> None:
    for name in _ONLY.value:
        MEASURES[name]()
    print(f"\n{harness.table()}\n\n{footprint.table()}")


if __name__ == "__main__":
    app.run(main)
