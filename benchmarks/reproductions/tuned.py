"""The tuned configs, judged by the policy that each run ends with, on 100 new episodes.

The run folders are kept, so that `per-tfagents report` can draw their curves.
"""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import numpy as np
from absl import app, flags

from benchmarks.reproductions import pool

STEPS = {
    "cartpole_per": 50_000,
    "cartpole_uniform": 50_000,
    "acrobot_per": 100_000,
    "mountain_car_per": 120_000,
    "lunar_lander_per": 100_000,
    "pendulum_sac_per": 20_000,
}
_EVALUATIONS = 20
_FINAL_EPISODES = 100
_NEW_EPISODES = 1_000_000  # Added to the seed of the episodes that training evaluates.

_CONFIGS = flags.DEFINE_list("configs", list(STEPS), "Which to run.")
_ROOT = flags.DEFINE_string("root_dir", "runs/tuned", "Where the run folders go.")


def _train(root: Path, case: dict[str, Any], bindings: list[str]) -> dict[str, Any]:
    import per_tfagents as per
    from per_tfagents.agents import registry
    from per_tfagents.experiments import building, evaluation
    from per_tfagents.experiments.config.experiment import eval_seed

    config, seed = case["config"], case["seed"]
    length = {"steps": STEPS[config], "eval_every": STEPS[config] // _EVALUATIONS}
    experiment = per.load_config(config, bindings, seed=seed, target_return=None, **length)
    with (
        per.train(experiment, root / config / f"seed_{seed}", verbose=False) as run,
        building.make_eval_env(experiment, _FINAL_EPISODES) as env,
    ):
        new_seed = eval_seed(experiment) + _NEW_EPISODES
        policy = registry.adapter_for(run.agent).greedy_policy(run.agent)
        returns = evaluation.Evaluator(env, policy, new_seed, experiment.eval_max_steps).returns()
        curve = [round(record["eval_return"], 1) for record in run.metrics]
        return {
            "buffer": run.experiment.buffer,
            "final": round(float(returns.mean()), 1),
            "last_fifth": round(float(np.mean(curve[-_EVALUATIONS // 5 :])), 1),
            "curve": curve,
        }


def main(_: list[str]) -> None:
    train = functools.partial(_train, Path(_ROOT.value))
    pool.record_all("tuned", train, [{"config": config} for config in _CONFIGS.value])


if __name__ == "__main__":
    app.run(main)
