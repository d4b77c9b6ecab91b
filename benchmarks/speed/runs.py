"""Whole runs: against the stock loop, against peers, and with our own options on and off."""

from __future__ import annotations

import contextlib
import functools
import os
import tempfile
import time
from typing import Any

import gymnasium
import numpy as np
import tensorflow as tf

import per_tfagents as per
from benchmarks.speed import peer_process, stock
from benchmarks.speed.harness import Side, compare, race
from benchmarks.speed.workloads import CAPACITY, CARTPOLE, STEPS_PER_UPDATE, Workload
from examples import compiled_cartpole
from per_tfagents.experiments import acting, loop
from per_tfagents.experiments.config.experiment import load_config
from per_tfagents.replay.reverb import library

_BUFFERS = {"in-graph": "in_graph", **({"Reverb": "reverb"} if library.is_available() else {})}
_THREADS = "TF_NUM_INTRAOP_THREADS"
_STACK = f"on TensorFlow {tf.__version__}"
_STACK += f", {_THREADS}={os.environ[_THREADS]}" if _THREADS in os.environ else ""
_TURN_STEPS = 1024
_WARM_UP_STEPS = 4500  # By then a run on Reverb has compiled the loop that draws ahead.
_SLOW_STEP_SECONDS = 0.004


def _run(
    stack: contextlib.ExitStack,
    steps: int,
    files: list[str],
    *bindings: str,
    warm_up: int = _WARM_UP_STEPS,
    **settings: Any,
) -> Side:
    """`steps` environment steps of the loop that `train` runs, without evaluation."""
    never: dict[str, Any] = dict.fromkeys(("steps", "eval_every", "checkpoint_every"), 10**9)
    root = stack.enter_context(tempfile.TemporaryDirectory())
    # The other sides do not normalize.
    experiment = load_config(files, bindings, normalize_observations=False, **never, **settings)
    run = stack.enter_context(loop.Trainer(experiment, root))
    target = run.experiment.initial_steps

    def advance() -> None:
        nonlocal target
        target += steps
        while run.source.env_steps < target:
            run._round()

    while run.source.env_steps < warm_up:
        advance()
    return Side(advance, steps)


def against_stock(workload: Workload) -> None:
    agent = workload.agent()
    baseline = stock.StockReverb(workload, agent.collect_data_spec)
    sides = {"stock": Side(baseline.round(workload, agent, STEPS_PER_UPDATE), STEPS_PER_UPDATE)}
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
                updates_per_step=1 / STEPS_PER_UPDATE,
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


def _against(
    stack: contextlib.ExitStack, algorithm: str, ours: dict[str, Side], pairs: dict[str, list[str]]
) -> dict[str, np.ndarray]:
    """Races our sides against the peers that `pairs` names, each at its best number of threads."""
    steps, theirs = int(min(side.units for side in ours.values())), {}
    for name in pairs if peer_process.PYTHON.value else ():
        for threads in {1, 2, os.cpu_count() or 1}:
            request = stack.enter_context(
                peer_process.started("run_peer.py", name, algorithm, threads)
            )
            theirs[f"{name}, threads={threads}"] = Side(functools.partial(request, steps), steps)
    times = race(ours | theirs)
    for name in pairs if theirs else ():
        best = min(
            (side for side in theirs if side.startswith(f"{name},")),
            key=lambda side: np.median(times[side]),
        )
        print(f"The best of {name} is {best}.")
        for own in pairs[name]:
            compare(f"{algorithm} run {_STACK}", times | {name: times[best]}, name, own)
    return times


def dqn_against_peers() -> None:
    """The runs of the config ddqn, of which rejax's and our compiled ones have one-step targets."""
    with contextlib.ExitStack() as stack:
        run = functools.partial(_run, stack, _TURN_STEPS, ["ddqn"])
        ours = {
            name + suffix: run(buffer=buffer, overlap=not suffix)
            for name, buffer in _BUFFERS.items()
            for suffix in ("", ", no overlap")
        }
        ours["one step"] = run(buffer="in_graph", n_step=1)
        for name, capacity in {"compiled": CAPACITY, "compiled, small": 10_000}.items():
            ours[name] = run(env=compiled_cartpole.CartPole, n_step=1, capacity=capacity)
        pairs = {name: [*_BUFFERS] for name in ("SBX", "Stable-Baselines3", "Tianshou")}
        pairs |= {"rejax": ["compiled"], "small rejax": ["compiled, small"]}
        times = _against(stack, "DQN", ours, pairs)
    for own in _BUFFERS:
        compare(f"DQN run {_STACK}", times, f"{own}, no overlap", own)
    compare(f"DQN run {_STACK}", times, "one step", "compiled")


def sac_against_peers() -> None:
    """SAC on Pendulum, with 256x256 networks, batches of 256 and an update for each step."""
    agent = functools.partial(per.sac_agent, fc_layer_params=(256, 256))
    settings: dict[str, Any] = {"env": "Pendulum-v1", "batch_size": 256, "updates_per_step": 1}
    with contextlib.ExitStack() as stack:
        run = functools.partial(_run, stack, 64, [], warm_up=1100, agent=agent, **settings)
        ours = {"in-graph": run()}
        for name, jit_compile in {"no XLA": False, "XLA": True}.items():
            ours[name] = run(f"make_train_step.jit_compile = {jit_compile}")
        pairs = {name: ["in-graph"] for name in ("SBX", "Stable-Baselines3")}
        square = np.random.default_rng(0).standard_normal((256, 256), np.float32) / 16
        # An update has at least 16 products of that size.
        products = functools.partial(functools.reduce, np.matmul, [square] * 17)
        ours["its products in NumPy"] = Side(lambda: [products() for _ in range(64)], 64)
        times = _against(stack, "SAC", ours, pairs)
    compare(f"SAC run {_STACK}", times, "in-graph", "its products in NumPy")
    compare(f"SAC run {_STACK}", times, "no XLA", "XLA")


class _Slow(gymnasium.Wrapper[Any, Any, Any, Any]):
    def step(self, action: Any) -> Any:
        until = time.process_time() + _SLOW_STEP_SECONDS
        while time.process_time() < until:
            sum(range(200))
        return self.env.step(action)


def workers() -> None:
    """Collects from CartPole with 4 ms of computation added to each step."""
    agent, sides = CARTPOLE.agent(), {}
    with contextlib.ExitStack() as stack:
        for name, count in {"no workers": 0, "2 workers": 2}.items():
            env = per.suite_gymnasium.load(
                CARTPOLE.env_id, gym_env_wrappers=[_Slow], seed=0, batch_size=8, workers=count
            )
            replay = per.PrioritizedTFReplayBuffer(agent.collect_data_spec, capacity=CAPACITY)
            observer = replay.observer(8)
            collector = acting.Collector(stack.enter_context(env), agent.collect_policy, observer)
            sides[name] = Side(functools.partial(collector.collect, 128), 128)
        compare("Collecting at 4 ms a step", race(sides, 2), *sides)
