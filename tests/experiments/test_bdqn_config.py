"""The config `bdqn`, through the commands, on a task that needs deep exploration."""

import pytest

import per_tfagents as per
from per_tfagents.experiments import report

# The goal is 15 moves away along the only path, and most wrong moves end the episode.
MAZE = ["SFFFFF", "HHHHHF", "FFFFFF", "FHHHHH", "GHHHHH"]


@pytest.mark.timeout(240)
def test_it_finds_a_distant_goal_and_the_run_resumes_reports_and_exports(cli, tmp_path):
    task = f"suite_gymnasium.load.gym_kwargs = {{'desc': {MAZE}, 'is_slippery': False}}"
    bindings = [task, "Experiment.eval_every = 300"]
    bindings.append("make_train_step.jit_compile = False")  # Compiling would outlast this run.
    flags = ["--gin_file=bdqn", "--env=FrozenLake-v1", *(f"--gin_param={b}" for b in bindings)]
    assert cli("train", *flags, "--steps=300", "--root_dir=run")[0] == 0
    assert cli("train", "--steps=1500", "--root_dir=run")[0] == 0
    with per.load_run(tmp_path / "run") as run:
        first, *_, last = run.metrics
    assert last["eval_return"] == 1
    assert first["bonus_share"] > 0.5 > last["bonus_share"]
    policy = per.load_policy(tmp_path / "run")
    assert policy.act(0) == policy.action_statistics(0).mean.argmax() == 2
    assert policy.q_values(0)[2] == pytest.approx(0.99**16, abs=0.05)
    figure = report.draw(report.load([tmp_path / "run"]), tmp_path / "report.png")
    assert "Posterior deviation, new" in [axes.get_ylabel() for axes in figure.axes]
