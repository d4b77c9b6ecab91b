"""Episodes to solve bsuite's Deep Sea, by bsuite's rule: under 90% of all episodes are bad.

Each seed also gives the environment another action mapping.
"""

from __future__ import annotations

import tempfile
import time
from typing import Any

from absl import app, flags

from benchmarks import results, training
from per_tfagents.experiments import experience, loop
from per_tfagents.experiments.config.experiment import load_config

RULES = {
    "thompson": [],
    "ucb": ["bdqn_agent.exploration = @UpperConfidenceBound()"],
    "ids": ["bdqn_agent.exploration = @InformationDirected()", "InformationDirected.rho = 0.03"],
    "published": ["BdqnAgent.optimism = 0.0", "BdqnAgent.refit_sweeps = 1"],
    "ddqn": [  # With the settings that suit it: a gradient step for each action, at a higher rate.
        "Experiment.agent = @dqn_agent",
        "Experiment.updates_per_step = 1.0",
        "Experiment.steps_per_round = 20",
        "Experiment.steps_per_call = 20",
        "Experiment.batch_size = 32",
        "MlpFeatures.fc_layer_params = (64, 64)",
        "dqn_agent.learning_rate = 0.001",
        "dqn_agent.epsilon = 0.05",
        "DdqnAgent.target_update_period = 4",
    ],
}

_RULES = flags.DEFINE_list("rules", list(RULES), "Which to run.")
_SIZES = flags.DEFINE_list("sizes", ["10", "20"], "Grid sizes.")
_SEEDS = flags.DEFINE_list("seeds", ["0", "1", "2"], "Seeds.")
_CAP = flags.DEFINE_integer("cap", 1000, "Episodes after which a run has failed.")
_BINDINGS = flags.DEFINE_multi_string("gin_bindings", [], "Further bindings.")


def solve(rule: str, size: int, seed: int, cap: int) -> dict[str, Any]:
    own = [f"suite_gymnasium.load.gym_kwargs = {{'size': {size}, 'mapping_seed': {seed}}}"]
    steps = size * cap
    experiment = load_config(
        "deep_sea_bdqn",
        [*own, *RULES[rule], *_BINDINGS.value],
        seed=seed,
        steps=steps,
        eval_every=steps,
        checkpoint_every=steps,
        target_return=None,
    )
    solved: list[int] = []
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as root, loop.Trainer(experiment, root) as run:
        assert isinstance(run.source, experience.LocalExperience)
        collector = run.source.collector

        def check(_: float) -> None:
            bad = sum(info["total_bad_episodes"] for info in collector.env.get_info())
            if bad / collector.episodes < 0.9:
                solved.append(collector.episodes)

        collector.on_episode.append(check)
        training.train_quietly(run, until=lambda: bool(solved))
        greedy_return = run.evaluate()
    return {
        "episodes": solved[0] if solved else None,
        "cap": cap,
        "greedy_return": round(greedy_return, 3),
        "seconds": round(time.monotonic() - started),
    }


def main(_: list[str]) -> None:
    for rule in _RULES.value:
        for size in map(int, _SIZES.value):
            for seed in map(int, _SEEDS.value):
                outcome = solve(rule, size, seed, _CAP.value)
                results.record("deep_sea", {"rule": rule, "size": size, "seed": seed}, outcome)


if __name__ == "__main__":
    app.run(main)
