"""Evaluates the policy that a run has saved."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from absl import logging

from per_tfagents._util import checks, limits
from per_tfagents.experiments import acting, building, video
from per_tfagents.experiments.config import experiment as settings
from per_tfagents.experiments.config import resolving
from per_tfagents.experiments.config.audit import Audit
from per_tfagents.experiments.config.experiment import Experiment
from per_tfagents.experiments.folder import best_policy


def evaluate(
    experiment: Experiment,
    root: Path,
    episodes: int | None = None,
    seed: int | None = None,
    video_file: Path | None = None,
) -> np.ndarray:
    """Plays a run's best policy. The episodes are new, and not those on which it was selected.

    Args:
        experiment: The run's settings.
        root: The run's folder.
        episodes: Replaces `Experiment.eval_episodes`.
        seed: Replaces the seed of the evaluation.
        video_file: An .mp4 or a .gif to film the first episode into.

    Returns:
        Each episode's return.

    Raises:
        ValueError: If the run has no policy, or an argument or a binding is wrong.
    """
    if episodes is not None:
        episodes = checks.integer("episodes", episodes, 1, limits.NUM_ENVS)
    if video_file is not None:
        video.check(video_file)
    policy, resolved = best_policy.load(root).policy, resolving.resolve(experiment)
    experiment = resolved.experiment
    seed = settings.eval_seed(experiment, after_training=True) if seed is None else seed
    episodes, limit = episodes or experiment.eval_episodes, experiment.eval_max_steps
    with resolved.active():
        building.seed_globally(experiment)
        with building.make_eval_env(experiment, episodes) as env:
            Audit(resolved.config).refuse_ignored(all_built=False)
            evaluator = acting.Evaluator(env, policy, seed, limit, episodes)
            returns = evaluator.returns()
        if cut := evaluator.cut_episodes:
            logging.warning("%s episodes were cut off at eval_max_steps=%s.", cut, limit)
        if video_file is not None:
            with building.make_eval_env(experiment, 1, render_mode="rgb_array") as env:
                evaluator = acting.Evaluator(env, policy, seed, limit, 1)
                video.record(evaluator, getattr(policy, "action_statistics", None), video_file)
    return returns
