"""`make bench`: our loops against the stock ones and against peers. Run it on an idle machine."""

from __future__ import annotations

import contextlib
import functools
import itertools
import tempfile
from collections.abc import Callable
from typing import Any
from unittest import mock

import gin
import tensorflow as tf
from absl import app, flags

import per_tfagents as per
from benchmarks.speed import footprint, harness, peers, private_api, stock
from benchmarks.speed.harness import Side, compare, race
from benchmarks.speed.workloads import ATARI, CAPACITY, CARTPOLE, MINATAR, Workload
from per_tfagents._compat import graphs
from per_tfagents.experiments import gin_files, loop
from per_tfagents.experiments.settings import Experiment
from per_tfagents.prioritization.diagnostics import Diagnostics
from per_tfagents.replay.reverb_backend import library

_STEPS_PER_CALL = 8
_STEPS_PER_UPDATE = 4
_BUFFERS = {"Reverb": per.PrioritizedReverbReplayBuffer, "in-graph": per.PrioritizedTFReplayBuffer}


def _writer(workload: Workload, observer: Any) -> Side:
    steps = itertools.cycle(workload.steps)
    return Side(lambda: observer(next(steps)), finish=observer.flush)


def write_and_read(workload: Workload) -> None:
    spec = workload.agent().collect_data_spec
    baseline = stock.StockReverb(workload, spec)
    writers = {"stock": _writer(workload, baseline.observer)}
    readers = {"stock": Side(functools.partial(next, baseline.batches))}
    with contextlib.ExitStack() as stack:
        for name, buffer_class in _BUFFERS.items():
            replay = buffer_class(
                spec, capacity=CAPACITY, frame_stack=4 if workload is ATARI else 1
            )
            writers[name] = _writer(workload, workload.fill(stack.enter_context(replay).observer()))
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
            "TFUniformReplayBuffer": Side(stock.uniform_train_step(workload, workload.agent())),
        }
        for name, buffer_class in _BUFFERS.items():
            replay = stack.enter_context(buffer_class(spec, capacity=CAPACITY))
            workload.fill(replay.observer())
            sides[name], sides[f"{name}, no XLA"] = ours(replay, True), ours(replay, False)
        sides["fixed batch"] = _fixed_batch(workload.agent(), replay, workload.batch_size)
        with mock.patch.object(Diagnostics, "record", lambda *_: None):
            plain = per.PrioritizedTFReplayBuffer(spec, capacity=CAPACITY)
            workload.fill(plain.observer())
            sides["in-graph, no diagnostics"] = ours(plain, True)
        times = race(sides)
    baseline.close()
    measure = f"{workload.name}: sample, train, update"
    for name in ("Reverb", "Reverb, no XLA", "stock with XLA", "in-graph", "in-graph, no XLA"):
        compare(measure, times, "stock", name)
    compare(measure, times, "TFUniformReplayBuffer", "in-graph")
    if workload is CARTPOLE:  # A convolution would slow the fixed batch's loop, and flatter us.
        compare(measure, times, "in-graph", "fixed batch")
        compare(measure, times, "in-graph", "in-graph, no diagnostics")


def in_graph_step() -> None:
    """Needs no Reverb, so it runs on both stacks. Each has its own baseline."""
    for workload in (CARTPOLE, MINATAR):
        agent = workload.agent()
        replay = per.PrioritizedTFReplayBuffer(agent.collect_data_spec, capacity=CAPACITY)
        workload.fill(replay.observer())
        step = per.make_train_step(agent, replay, workload.batch_size, _STEPS_PER_CALL)
        sides = {
            "TFUniformReplayBuffer": Side(stock.uniform_train_step(workload, workload.agent())),
            "in-graph": Side(step, _STEPS_PER_CALL),
        }
        measure = f"{workload.name}: train step on TensorFlow {tf.__version__}"
        compare(measure, race(sides), *sides)


def _run(
    stack: contextlib.ExitStack, steps: int, files: list[str], *bindings: str, **settings: Any
) -> Side:
    """`steps` environment steps of the loop that `train` runs, without evaluation."""
    gin.clear_config()
    gin_files.parse(files, bindings)
    never: dict[str, Any] = dict.fromkeys(("steps", "eval_every", "checkpoint_every"), 10**9)
    root = stack.enter_context(tempfile.TemporaryDirectory())
    run = stack.enter_context(loop.Trainer(Experiment(**never, **settings), root))
    gin.clear_config()
    target = run.experiment.initial_steps

    def advance() -> None:
        nonlocal target
        target += steps
        while run.source.env_steps < target:
            run._round()

    advance()
    return Side(advance, steps)


def whole_run(workload: Workload) -> None:
    agent = workload.agent()
    baseline = stock.StockReverb(workload, agent.collect_data_spec)
    sides = {"stock": Side(baseline.round(workload, agent, _STEPS_PER_UPDATE), _STEPS_PER_UPDATE)}
    variants = {
        "Reverb, 1 environment, no XLA": ("reverb", 1, False),
        "Reverb, 1 environment": ("reverb", 1, True),
        "Reverb": ("reverb", 8, True),
        "in-graph": ("in_graph", 8, True),
    }
    with contextlib.ExitStack() as stack:
        for name, (buffer, num_envs, jit_compile) in variants.items():
            sides[name] = _run(
                stack,
                128,
                [],
                f"make_train_step.jit_compile = {jit_compile}",
                env=workload.env_id,
                agent=workload.make_agent,
                buffer=buffer,
                num_envs=num_envs,
                batch_size=workload.batch_size,
                updates_per_step=1 / _STEPS_PER_UPDATE,
            )
        times = race(sides)
    baseline.close()
    for name in variants:
        compare(f"{workload.name}: whole run, one step", times, "stock", name)


def bdqn() -> None:
    """Each turn is 4,096 steps, which is two refit periods."""
    for buffer in ("reverb", "in_graph"):
        with contextlib.ExitStack() as stack:
            files = ["cartpole_bdqn_ts"]
            as_ddqn = ("Experiment.agent = @dqn_agent", "DdqnAgent.target_update_period = 100")
            sides = {
                "BDQN": _run(stack, 4096, files, buffer=buffer),
                "DDQN": _run(stack, 4096, files, *as_ddqn, buffer=buffer),
            }
            compare(f"CartPole: whole run, {buffer}", race(sides, 0), "BDQN", "DDQN")


MEASURES: dict[str, Callable[[], None]] = {
    "cartpole_io": lambda: write_and_read(CARTPOLE),
    "cartpole_train": lambda: train(CARTPOLE),
    "cartpole_run": lambda: whole_run(CARTPOLE),
    "minatar_io": lambda: write_and_read(MINATAR),
    "minatar_train": lambda: train(MINATAR),
    "minatar_run": lambda: whole_run(MINATAR),
    "atari_io": lambda: write_and_read(ATARI),
    "bdqn": bdqn,
    "peers": peers.against_peers,
    "scaling": peers.scaling,
    "memory": footprint.memory,
    "start_up": footprint.start_up,
    "in_graph_step": in_graph_step,
    "private_api": private_api.costs,
}
_POSSIBLE = list(MEASURES) if library.is_available() else ["in_graph_step"]
_ONLY = flags.DEFINE_list("only", _POSSIBLE, "The measures to take. Most need Reverb.")


def main(_: list[str]) -> None:
    for name in _ONLY.value:
        MEASURES[name]()
    print(f"\n{harness.table()}\n\n{footprint.table()}")


if __name__ == "__main__":
    app.run(main)
