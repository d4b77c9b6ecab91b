"""Tunes a bundled config with Optuna, and prunes poor trials through a callback. Needs `optuna`."""

import tempfile
from typing import Any

import per_tfagents as per

import optuna
from absl import app, flags

TRIALS = flags.DEFINE_integer("trials", 20, "The number of settings to try.")
STEPS = flags.DEFINE_integer("steps", 20_000, "Environment steps in a trial.")


def objective(trial: optuna.Trial) -> float:
    learning_rate = trial.suggest_float("learning_rate", 1e-4, 1e-2, log=True)
    experiment = per.load_config(
        "cartpole_per",
        bindings=[
            f"dqn_agent.learning_rate = {learning_rate}",
            f"Proportional.alpha = {trial.suggest_float('alpha', 0.0, 1.0)}",
        ],
        n_step=trial.suggest_int("n_step", 1, 5),
        steps=STEPS.value,
        target_return=None,
        seed=trial.number,
    )

    def report(run: per.Run, record: dict[str, Any]) -> None:
        trial.report(record["eval_return"], len(run.metrics))
        if trial.should_prune():
            raise optuna.TrialPruned

    with (
        tempfile.TemporaryDirectory() as root,
        per.train(experiment, root, callbacks=[report], verbose=False) as run,
    ):
        last = run.metrics[-3:]  # One evaluation alone would reward luck.
        return sum(record["eval_return"] for record in last) / len(last)


def main(_: list[str]) -> None:
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0))
    study.optimize(objective, n_trials=TRIALS.value)
    print(f"best return {study.best_value:.1f} with {study.best_params}")


if __name__ == "__main__":
    app.run(main)
