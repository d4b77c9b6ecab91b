"""The default recipe, given only an environment, its steps and a seed, and with parts changed.

A run's score is the mean return of the policy that it ends with, on 100 new episodes.
"""

from __future__ import annotations

import functools
import importlib.metadata
import json
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

from absl import app, flags

from benchmarks.reproductions import pool

TASKS = {
    "cartpole": ("CartPole-v1", 50_000),
    "acrobot": ("Acrobot-v1", 100_000),
    "mountain_car": ("MountainCar-v0", 120_000),
    "lunar_lander": ("LunarLander-v3", 150_000),
    "taxi": ("Taxi-v4", 50_000),
    "door_key": ("MiniGrid-DoorKey-5x5-v0", 50_000),
    "pendulum": ("Pendulum-v1", 15_000),
    "inverted_pendulum": ("InvertedPendulum-v5", 30_000),
    "hopper": ("Hopper-v5", 100_000),
    "half_cheetah": ("HalfCheetah-v5", 100_000),
    "breakout": ("MinAtar/Breakout-v1", 1_000_000),
    "space_invaders": ("MinAtar/SpaceInvaders-v1", 1_000_000),
    "asterix": ("MinAtar/Asterix-v1", 1_000_000),
    "freeway": ("MinAtar/Freeway-v1", 1_000_000),
    # These had no part in choosing the recipe.
    "seaquest": ("MinAtar/Seaquest-v1", 1_000_000),
    "frozen_lake": ("FrozenLake-v1", 50_000),
    "walker": ("Walker2d-v5", 100_000),
}
_PARTS = {
    "no table": "MlpFeatures.fc_layer_params = (128, 128)",
    "short exploration": "epsilon/LinearSchedule.steps = 2500",
    "no dueling": "value_agent.dueling = False",
    "no Munchausen": "value_agent.munchausen = False",
    "no layer norm": "value_agent.layer_norm = False",
    "SAC without layer norm": "sac_agent.layer_norm = False",
    "one step": "Experiment.n_step = 1",
    "constant rate": "value_agent.learning_rate = 0.001",
}
_PROPORTIONAL = "Experiment.prioritization = @Proportional()"  # The parts were chosen with it.
VARIANTS: dict[str, list[str]] = {
    "default": [],
    "units x1000": [],
    "units x0.001": [],
    "proportional": [_PROPORTIONAL],
    **{name: [_PROPORTIONAL, binding] for name, binding in _PARTS.items()},
}
PEER = "Stable-Baselines3"
EPISODES = 100

_TASKS = flags.DEFINE_list("tasks", list(TASKS), "Which to run.")
_VARIANTS = flags.DEFINE_list("variants", ["default"], f"Any of {', '.join(VARIANTS)}, {PEER}.")
_PEERS_PYTHON = flags.DEFINE_string("peers_python", ".venv-peers/bin/python", f"One with {PEER}.")


def _in_other_units(env_id: str, factor: float) -> Any:
    import gymnasium
    from gymnasium import wrappers

    env = gymnasium.make(env_id)
    space: Any = env.observation_space
    space = gymnasium.spaces.Box(space.low * factor, space.high * factor)
    env = wrappers.TransformObservation(env, lambda seen: seen * factor, space)
    return wrappers.TransformReward(env, lambda reward: float(reward) * factor)


def train(case: dict[str, Any], bindings: list[str], python: str = "") -> dict[str, Any]:
    if case["variant"] == PEER:
        script = Path(__file__).with_name("stable_baselines.py")
        arguments = (
            python,
            script,
            "stable_baselines3",
            *TASKS[case["task"]],
            case["seed"],
            EPISODES,
        )
        output = subprocess.check_output([*map(str, arguments)], text=True)
        return dict(json.loads(output.splitlines()[-1]))

    import per_tfagents as per
    from per_tfagents.experiments import building, evaluation
    from per_tfagents.experiments.config.experiment import eval_seed

    env, steps = TASKS[case["task"]]
    factor = float(case["variant"].partition("units x")[2] or 1)
    source = env if factor == 1 else functools.partial(_in_other_units, env, factor)
    bindings = [*VARIANTS[case["variant"]], *bindings]
    experiment = per.Experiment(env=source, steps=steps, seed=case["seed"], bindings=bindings)
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as root, per.train(experiment, root, verbose=False) as run:
        minutes = (time.monotonic() - start) / 60
        policy = per.adapter_for(run.agent).greedy_policy(run.agent)
        seed = eval_seed(experiment, after_training=True)
        with building.make_eval_env(experiment, EPISODES) as envs:
            returns = evaluation.Evaluator(envs, policy, seed, experiment.eval_max_steps).returns()
    return {
        "final": round(float(returns.mean()) / factor, 2),
        "minutes": round(minutes, 1),
        "tensorflow": importlib.metadata.version("tensorflow"),
        "curve": [round(record["eval_return"] / factor, 2) for record in run.metrics],
    }


def main(_: list[str]) -> None:
    cases = [{"task": task, "variant": each} for each in _VARIANTS.value for task in _TASKS.value]
    pool.record_all("defaults", functools.partial(train, python=_PEERS_PYTHON.value), cases)


if __name__ == "__main__":
    app.run(main)
