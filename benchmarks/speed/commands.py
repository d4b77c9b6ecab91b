"""Seconds in new processes: to the first update, for an import of data, and to a solved task."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import tensorflow as tf
from absl import flags

from benchmarks import results
from benchmarks.speed import harness, peer_process

_HERE = Path(__file__).parent
_EARLIER = flags.DEFINE_string("earlier", None, "A checkout of 0.2.0, to compare `cold` with.")
# The steps, and the mean return of ten episodes at which a task counts as solved.
_TASKS = {"CartPole-v1": (50_000, 475), "LunarLander-v3": (150_000, 200)}
_TASKS["Pendulum-v1"] = 15_000, -200


def _output(*command: object, **options: object) -> str:
    words = [*map(str, command)]
    return str(subprocess.check_output(words, text=True, stderr=subprocess.DEVNULL, **options))  # type: ignore[call-overload]


def cold() -> None:
    checkouts = {"0.2.0": _EARLIER.value or _HERE.parents[1], "now": _HERE.parents[1]}
    for measure, turns in {"first_update": 3, "importing": 1}.items():
        times: dict[str, list[float]] = {name: [] for name in checkouts}
        for name in [*checkouts] * turns:
            env = os.environ | {"PYTHONPATH": str(checkouts[name])}
            times[name].append(float(_output(sys.executable, _HERE / "cold.py", measure, env=env)))
        sides = {name: np.array(each) for name, each in times.items()}
        top = "0.2.0" if _EARLIER.value else "now"
        harness.compare(f"{measure} on TensorFlow {tf.__version__}", sides, top, "now")


def _ours(env: str, steps: int, target: int) -> float:
    with tempfile.TemporaryDirectory() as root:
        settings = f"target_return={target}", f"eval_every={steps // 20}"
        flags = f"--env={env}", f"--steps={steps}", f"--root_dir={root}"
        bindings = (f"--gin_param=Experiment.{each}" for each in settings)
        _output(sys.executable, "-m", "per_tfagents", "train", *flags, *bindings)
        lines = (Path(root) / "metrics.jsonl").read_text().splitlines()
    return float(max(json.loads(line)["eval_return"] for line in lines))


def _theirs(module: str, env: str, steps: int, target: int) -> float:
    script = _HERE.parent / "reproductions/stable_baselines.py"
    output = _output(peer_process.PYTHON.value, script, module, env, steps, 0, 10, target)
    return float(json.loads(output.splitlines()[-1])["final"])


def solving() -> None:
    """Each library has its defaults, seed 0 and the same most steps, and evaluates twenty times."""
    for env, (steps, target) in _TASKS.items():
        for module in (
            "per_tfagents",
            *["sbx", "stable_baselines3"] * bool(peer_process.PYTHON.value),
        ):
            started, task = time.perf_counter(), (env, steps, target)
            best = _ours(*task) if module == "per_tfagents" else _theirs(module, *task)
            seconds = round(time.perf_counter() - started)
            outcome = {"seconds": seconds, "best": round(best), "solved": best >= target}
            results.record("solving", {"env": env, "library": module}, outcome)
