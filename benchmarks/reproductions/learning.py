"""Trains bundled configs on several seeds with `per-tfagents train`, and reports on the runs."""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path

import numpy as np
from absl import app, flags

from benchmarks import results
from per_tfagents.experiments import metrics_file, report

_CONFIGS = flags.DEFINE_list(
    "configs", ["minatar_uniform", "minatar_per", "minatar_bdqn"], "To train."
)
_SEEDS = flags.DEFINE_integer("seeds", 3, "Seeds 0 to this, exclusive.")
_RUNS = flags.DEFINE_string("runs_dir", "runs", "Runs in here are resumed, or reused if finished.")
_PLOT = flags.DEFINE_string("plot", "minatar.png", "The plot's name.")


def main(_: list[str]) -> None:
    roots = []
    for config in _CONFIGS.value:
        for seed in range(_SEEDS.value):
            roots.append(Path(_RUNS.value) / config / f"seed_{seed}")
            arguments = [f"--gin_file={config}", f"--seed={seed}", f"--root_dir={roots[-1]}"]
            subprocess.run([sys.executable, "-m", "per_tfagents", "train", *arguments], check=True)
            metrics = metrics_file.read(roots[-1])
            outcome = {name: metrics[-1][name] for name in ("env_steps", "eval_return", "seconds")}
            outcome["train_return"] = round(np.mean([m["train_return"] for m in metrics[-2:]]), 2)
            results.record("learning", {"config": config, "seed": seed}, outcome)
    groups = report.load(roots)
    report.draw(groups, results.path(_PLOT.value))
    print(report.table(groups))


if __name__ == "__main__":
    app.run(main)
