"""Ends a training process at aimed moments, and checks that the next one has all that was saved.

An aim is a kind and a number. "checkpoint", "export" and "pruning" are a SIGKILL before the line of
that number, counting the lines that our code for a run's folder executes in that work. "moment" is
one after that many milliseconds. "environment" is an exception, and "worker" the death of a worker,
at that step of an environment.
"""

from __future__ import annotations

import hashlib
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Sequence
from pathlib import Path

import gymnasium
import numpy as np

import per_tfagents as per
from per_tfagents.experiments import loop
from per_tfagents.experiments.folder import best_policy, metrics_file
from tests.support import contents

FAILURES = ("environment", "worker")
_TIMEOUT = 300
_aim = {"kind": "", "number": 0, "since": time.time()}


class Rising(gymnasium.Wrapper):
    """CartPole with rewards that rise with the clock, so that each evaluation is the best."""

    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps == _aim["number"] and _aim["kind"] == "worker":
            os._exit(1)
        if self.steps == _aim["number"] and _aim["kind"] == "environment":
            raise ConnectionError("The simulator has gone.")
        observation, _, *rest = self.env.step(action)
        return observation, (time.time() - _aim["since"]) / 100, *rest


def _digest(arrays):
    return hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in arrays)).hexdigest()[:16]


def _trace(frame, event, _):
    if not any(part in frame.f_code.co_filename for part in ("/folder/", "/archive.py")):
        return None
    names = {each.f_code.co_name for each, _ in traceback.walk_stack(frame)}
    kind = "pruning" if "_prune" in names else "export" if "export" in names else "checkpoint"
    if event == "line" and kind == _aim["kind"]:
        _aim["number"] -= 1
        if _aim["number"] <= 0:
            os.kill(os.getpid(), signal.SIGKILL)
    return _trace


class Victim(loop.Trainer):
    def state(self):
        optimizer = self.agent._optimizer.variables if self.train_steps else []
        buffers = [self.replay, *([self._dataset.protected] if self._dataset else [])]
        best = self._best.best
        return {
            "env_steps": self.source.env_steps,
            "updates_owed": self._updates.owed,
            "items": [*map(contents.digest, buffers), self.replay.stats()["beta"]],
            "weights": _digest([*self.agent.variables, *optimizer]),
            "best": best and (best.eval_return, _digest(best.weights)),
        }

    def save(self):
        self.pipe.send(self.state())
        sys.settrace(_trace)
        try:
            super().save()
        finally:
            sys.settrace(None)


def _live(pipe, root, buffer, bindings, aim):
    """Sends its state when it starts and before each save, and its steps when it fails."""
    os.environ["TMPDIR"] = tempfile.tempdir = str(root)
    sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    _aim.update(aim)
    view = ["PrioritizedReverbReplayBuffer.uniform_view = True"] * (buffer == "reverb")
    settings = {"capacity": 1000, "initial_steps": 100, "checkpoint_every": 128, "eval_every": 128}
    settings |= {"eval_max_steps": 5, "env_workers": int(aim["kind"] == "worker"), "steps": 10**9}
    experiment = per.load_config(
        "cartpole_rank", [*view, *bindings], env=Rising, buffer=buffer, **settings
    )
    with Victim(experiment, root / "run") as run:
        run.pipe, state = pipe, run.state()
        if state["best"]:  # From here on, it stands for what a user can load.
            run._best.export()
            policy, _, meta, *_ = best_policy.load(root / "run")
            weights = _digest([*policy.model_variables, policy.train_step])
            state["best"] = meta["eval_return"], weights
        pipe.send(state)
        if aim["kind"] == "moment":
            run.train(until=lambda: run.source.env_steps > state["env_steps"] + 128)
            threading.Timer(aim["number"] / 1000, os.kill, (os.getpid(), signal.SIGKILL)).start()
        try:
            run.train(until=lambda: not aim["kind"] and bool(run.metrics))
        except (ConnectionError, RuntimeError):
            pipe.send(run.source.env_steps)


def _messages(root, buffer, bindings, aim):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])  # So TensorFlow is imported only once.
    ours, theirs = context.Pipe()
    victim = context.Process(target=_live, args=(theirs, root, buffer, bindings, aim))
    victim.start()
    theirs.close()
    messages = []
    try:
        while ours.poll(_TIMEOUT):
            messages.append(ours.recv())
        raise TimeoutError(f"The victim of {aim} hangs.")
    except EOFError:
        victim.join(_TIMEOUT)
    finally:
        victim.kill()
    is_killed = aim["kind"] not in ("", *FAILURES)
    assert victim.exitcode == -signal.SIGKILL * is_killed, (aim, victim.exitcode)
    return messages


def kill_and_resume(
    root: Path, buffer: str, aims: Sequence[tuple[str, int]], bindings: Sequence[str] = ()
) -> None:
    """Ends a run in each of those ways in turn. Raises if a resume lacks anything."""
    since, possible = time.time(), []
    for kind, number in [("", 0), *aims, ("", 0)]:
        aim = {"kind": kind, "number": number, "since": since}
        states = _messages(root, buffer, bindings, aim)
        assert not possible or states[0] in possible, f"Resumed with {states[0]}, not {possible}."
        if kind in FAILURES:
            assert states.pop() == states[-1]["env_steps"], "The failure lost steps."
        # Only a kill that comes before a checkpoint is complete may lose that one.
        possible = states[-2:] if kind in ("checkpoint", "moment") else states[-1:]
    steps = [record["env_steps"] for record in metrics_file.read(root / "run")]
    assert steps == sorted(set(steps)), "metrics.jsonl repeats steps."
