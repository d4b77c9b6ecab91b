"""Evaluates the policy that a run has saved."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from per_tfagents._util import checks
from per_tfagents.experiments import acting, best_policy, video
from per_tfagents.experiments.experiment import Experiment


def evaluate(
    experiment: Experiment,
    root: Path,
    episodes: int | None = None,
    seed: int | None = None,
    video_file: Path | None = None,
) -> np.ndarray:
    """Returns each episode's return. By default they are the episodes that training evaluates."""
    if episodes is not None:
        checks.integer("episodes", episodes)
    if video_file is not None:
        video.check(video_file)
    policy, _ = best_policy.load(root)
    seed = experiment.eval_seed if seed is None else seed
    with experiment.make_eval_env(episodes) as env:
        returns = acting.Evaluator(env, policy, seed, experiment.eval_max_steps).returns()
    if video_file is not None:
        with experiment.make_eval_env(1, render_mode="rgb_array") as env:
            evaluator = acting.Evaluator(env, policy, seed, experiment.eval_max_steps)
            video.record(evaluator, getattr(policy, "action_statistics", None), video_file)
    assert returns is not None
    return returns
