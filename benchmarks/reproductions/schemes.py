"""Trains each scheme on each task with `per-tfagents study`, and records the learning curves.

The tasks' configs were tuned with proportional replay. So uniform replay runs twice: with the
config's settings, and with the best that a search of its own found on other seeds.
`benchmarks.reproductions.scheme_report` turns the curves into tables and figures.
"""

from __future__ import annotations

import os
import subprocess
import sys
from concurrent import futures
from pathlib import Path
from typing import Any

import numpy as np
from absl import app, flags

from benchmarks import results
from benchmarks.reproductions import scheme_scores
from benchmarks.reproductions.scheme_cases import CLASSIC, SCHEMES, TASKS, TUNED_UNIFORM, Task
from per_tfagents.experiments import report

_SEARCH_SEEDS = range(100, 102)

_TASKS = flags.DEFINE_list("tasks", list(CLASSIC), f"Any of {', '.join(TASKS)}.")
_SCHEMES = flags.DEFINE_list("schemes", list(SCHEMES), "Which to compare.")
_SEEDS = flags.DEFINE_integer("seeds", 5, "Seeds 0 to this, exclusive.")
_JOBS = flags.DEFINE_integer("jobs", 2, "Runs at a time, with one thread each.")
_ROOT = flags.DEFINE_string("root_dir", "runs/schemes", "Where the studies go, and resume from.")


def _study(name: str, task: Task, bindings: list[str], seeds: range) -> list[dict[str, Any]]:
    """Trains one setting on all seeds, and returns the curve of each."""
    root = Path(_ROOT.value) / name
    shared = [
        "Experiment.buffer = 'in_graph'",
        "Experiment.target_return = None",
        f"Experiment.eval_every = {task.steps // scheme_scores.EVALUATIONS}",
    ]
    command = [
        *(sys.executable, "-m", "per_tfagents", "study", f"--root_dir={root}"),
        *(f"--gin_file={task.config}", f"--env={task.env}", f"--steps={task.steps}"),
        *(f"--seed={seeds.start}", f"--seeds={len(seeds)}"),
        *(f"--gin_param={binding}" for binding in (*shared, *bindings)),
    ]
    one_thread = dict.fromkeys(("TF_NUM_INTRAOP_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    subprocess.run(command, check=True, env=one_thread | os.environ)
    (runs,) = report.load([root]).groups.values()
    return [
        {
            "seed": run.seed,
            "returns": [round(record["eval_return"], 1) for record in run.records],
            "seconds": [round(record["seconds"], 1) for record in run.records],
        }
        for run in runs
    ]


def _search_score(name: str, index: int, change: list[str]) -> float:
    """Returns how well uniform replay does on the search's seeds with one change."""
    bindings = SCHEMES[TUNED_UNIFORM] + change
    runs = _study(f"{name}/search_{index}", TASKS[name], bindings, _SEARCH_SEEDS)
    returns = np.array([run["returns"] for run in runs])
    outcome = {
        "whole_run": scheme_scores.whole_run(returns).round(1).tolist(),
        "last_fifth": scheme_scores.last_fifth(returns).round(1).tolist(),
    }
    results.record("schemes_search", {"task": name, "change": change}, outcome)
    return float(np.mean([outcome["whole_run"], outcome["last_fifth"]]))


def _search_for_uniform(pool: futures.Executor, name: str) -> list[str]:
    """Returns the change that suits uniform replay best, or none if the config itself does."""
    if not TASKS[name].changes:
        return []
    choices = [[], *([change] for change in TASKS[name].changes)]
    scores = [pool.submit(_search_score, name, *choice) for choice in enumerate(choices)]
    return choices[int(np.argmax([score.result() for score in scores]))]


def _compare(name: str, scheme: str, change: list[str]) -> None:
    runs = _study(f"{name}/{scheme}", TASKS[name], SCHEMES[scheme] + change, range(_SEEDS.value))
    for run in runs:
        case = {"task": name, "scheme": scheme, "seed": run["seed"]}
        results.record("schemes", case, {"change": change, **run})


def main(_: list[str]) -> None:
    with futures.ThreadPoolExecutor(_JOBS.value) as pool:
        studies = []
        for name in _TASKS.value:
            changes: dict[str, list[str]] = {scheme: [] for scheme in _SCHEMES.value}
            if TUNED_UNIFORM in changes:
                changes[TUNED_UNIFORM] = _search_for_uniform(pool, name)
            studies += [pool.submit(_compare, name, *each) for each in changes.items()]
        for study in studies:
            study.result()


if __name__ == "__main__":
    app.run(main)
