"""The config `r2d2` on tasks that need memory, beside the default agent and with parts changed.

A run's score is the mean return of the policy that it ends with, on 100 new episodes. POPGym's task
needs `pip install popgym`.
"""

from __future__ import annotations

import tempfile
from typing import Any

import gymnasium
import numpy as np
from absl import app, flags

from benchmarks.reproductions import pool


def _cartpole_without_velocities() -> gymnasium.Env[Any, Any]:
    space = gymnasium.spaces.Box(-5, 5, (2,))
    env = gymnasium.make("CartPole-v1")
    return gymnasium.wrappers.TransformObservation(env, lambda seen: seen[::2], space)


class _MemoryLength(gymnasium.Env[np.ndarray, Any]):
    """Bsuite's own `memory_len` at 20. It pays 1 or -1."""

    observation_space = gymnasium.spaces.Box(-1, 1, (3,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        from bsuite.environments import memory_chain

        super().reset(seed=seed)
        self._env = memory_chain.MemoryChain(20, seed=int(self.np_random.integers(2**31)))
        return self._env.reset().observation[0], {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        step = self._env.step(action)
        return step.observation[0], step.reward, step.last(), False, {}


TASKS: dict[str, tuple[Any, int]] = {
    "cartpole": (_cartpole_without_velocities, 100_000),
    "memory_len": (_MemoryLength, 50_000),
    "repeat_previous": ("popgym:popgym-RepeatPreviousEasy-v0", 100_000),
}
VARIANTS = {
    "r2d2": [],
    "stored state": ["Experiment.burn_in = 0"],
    "zero state": ["Experiment.burn_in = 0", "ValueAgent.stored_state = False"],
    "default agent": ["Experiment.prioritization = @Proportional()"],  # As `r2d2` has.
}

_TASKS = flags.DEFINE_list("tasks", list(TASKS), "Which to run.")
_VARIANTS = flags.DEFINE_list("variants", ["r2d2"], f"Any of {', '.join(VARIANTS)}.")


def train(case: dict[str, Any], bindings: list[str]) -> dict[str, Any]:
    import per_tfagents as per

    env, steps = TASKS[case["task"]]
    config = [] if case["variant"] == "default agent" else ["r2d2"]
    bindings = [*VARIANTS[case["variant"]], *bindings]
    experiment = per.load_config(config, bindings, env=env, steps=steps, seed=case["seed"])
    with tempfile.TemporaryDirectory() as root, per.train(experiment, root, verbose=False) as run:
        return {
            "final": round(run.evaluate(episodes=100, seed=case["seed"] + 1000), 2),
            "minutes": round(run.metrics[-1]["seconds"] / 60, 1),
            "curve": [round(record["eval_return"], 2) for record in run.metrics],
        }


def main(_: list[str]) -> None:
    cases = [{"task": task, "variant": each} for each in _VARIANTS.value for task in _TASKS.value]
    pool.record_all("memory", train, cases)


if __name__ == "__main__":
    app.run(main)
