"""Runs that the first release made go on under the commands of that release."""

import json
import shutil

import gymnasium
import tensorflow as tf

import per_tfagents as per
from per_tfagents.experiments import report
from per_tfagents.experiments.config import bindings as gin_files
from per_tfagents.experiments.config import text as gin_text
from per_tfagents.experiments.folder import metrics_file
from tests import tasks
from tests.test_released_formats import FIXTURES

# The command that made `run_retuned`, and with --env=FrozenLake-v1 `run_discrete`, in 200 steps.
OLD_COMMAND = [
    "train",
    "--gin_file=cartpole_in_graph",
    "--gin_param=Experiment.capacity=200",
    "--gin_param=Experiment.initial_steps=100",
    "--gin_param=Experiment.eval_episodes=2",
    "--gin_param=MlpFeatures.fc_layer_params=(4,)",
]


def test_a_network_that_took_a_discrete_observation_as_one_float(tmp_path, cli, caplog):
    root = shutil.copytree(FIXTURES / "run_discrete", tmp_path / "run")
    (before,) = metrics_file.read(root)
    old_policy = per.load_policy(root)
    actions = [old_policy.act(state) for state in range(16)]
    assert cli("eval", f"--root_dir={root}", "--seed=1000003")[1].startswith(
        f"Mean return {before['eval_return']:.5g}"
    )
    assert cli(*OLD_COMMAND, "--env=FrozenLake-v1", f"--root_dir={root}", "--steps=216")[0] == 0
    assert cli("train", f"--root_dir={root}", "--steps=224")[0] == 0
    with per.load_run(root) as run:
        assert run.agent.trainable_variables[0].shape == (1, 4)
        assert (run.metrics[0], len(run.metrics)) == (before, 3)
    # The same weights have been exported again, now with a signature for observations.
    serve = tf.saved_model.load(str(root / "policy")).signatures["serving_default"]
    assert serve(observation=tf.range(16, dtype=tf.int64))["action"].numpy().tolist() == actions
    for folder in (root, FIXTURES / "run_discrete"):  # Neither is grouped with one-hot runs.
        ((reported,),) = report.load([folder]).groups.values()
        assert reported.settings["dqn_agent.encode_observations"] == "False"
    assert "midway" not in caplog.text


def test_a_run_whose_bundled_config_has_been_retuned(tmp_path, cli, monkeypatch):
    root = shutil.copytree(FIXTURES / "run_retuned", tmp_path / "run")
    retuned = shutil.copytree(gin_files.BUNDLED, tmp_path / "configs")
    with (retuned / "cartpole_per.gin").open("a") as file:
        file.write("Experiment.n_step = 1\nExperiment.gamma = 0.9\ndqn_agent.dueling = True\n")
        file.write("Experiment.prioritization = @RankBased()\nRankBased.alpha = 0.1\n")
    monkeypatch.setattr(gin_files, "BUNDLED", retuned)
    before = gin_text.read(root / "config.gin")
    assert tasks.play(gymnasium.make("CartPole-v1"), per.load_policy(root), 0) > 0
    for steps in (208, 216):  # The second time, the folder is of the present version.
        code, output = cli(*OLD_COMMAND, f"--root_dir={root}", f"--steps={steps}")
        assert (code, output[:7]) == (0, "Resumed"), output
    after = gin_text.read(root / "config.gin")
    assert {name: after.get(name) for name in before} == before | {"Experiment.steps": 216}
    assert not after["dqn_agent.dueling"]
    assert json.loads((root / "run.json").read_text())["version"] == 3
