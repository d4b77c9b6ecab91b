"""Runs from Python: `train`, callbacks, `load_run`, and each experiment's own gin config."""

import argparse
import concurrent.futures
import copy
import dataclasses
import functools
import json
import pathlib
import pickle
import signal

import gin
import gymnasium
import numpy as np
import pytest
import tensorflow as tf
from absl import logging
from gymnasium.wrappers import ClipReward

import per_tfagents as per
from per_tfagents.experiments import report
from per_tfagents.experiments.config import identity, objects, resolving
from per_tfagents.experiments.config import text as gin_text
from per_tfagents.experiments.folder import metrics_file
from tests import tasks
from tests.experiments.conftest import SMALL

# These end before their first update, which saves compiling the train step.
BRIEF = {"steps": 64, "eval_every": 32, "buffer": "in_graph", "capacity": 100, "eval_episodes": 1}


def files_of(root):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in root.rglob("*")}


@pytest.mark.parametrize(
    ("target", "callbacks", "last_line"),
    [
        (1, [], "Reached the target return at"),
        (501, [], "without reaching the target return of 501. The best evaluation was"),
        (501, [lambda *_: True], "step "),
    ],
)
def test_a_finished_run_says_whether_it_reached_its_target(
    tmp_path, capsys, target, callbacks, last_line
):
    per.train(per.load_config("ddqn", target_return=target, **BRIEF), tmp_path, callbacks).close()
    assert last_line in capsys.readouterr().out.splitlines()[-1]


def test_callbacks_add_metrics_and_end_a_run_that_then_loads_and_resumes(tmp_path):
    def stop_early(run, record):
        assert record not in run.metrics
        record["weight"] = tf.reduce_sum(run.agent.trainable_variables[0])
        return np.bool_(record["env_steps"] >= 400)

    experiment = per.load_config("cartpole_per", SMALL)
    run = per.train(experiment, tmp_path, [lambda _, record: record["env_steps"], stop_early])
    assert [record["env_steps"] // 100 for record in run.metrics] == [2, 4]
    assert metrics_file.read(tmp_path) == run.metrics
    (events,) = (tmp_path / "tensorboard").iterdir()
    assert b"Run/weight" in events.read_bytes()

    before = files_of(tmp_path)
    with per.load_run(tmp_path) as loaded:
        assert (type(loaded), loaded.root_dir, loaded.metrics) == (per.Run, tmp_path, run.metrics)
        assert float(tf.reduce_sum(loaded.agent.trainable_variables[0])) == run.metrics[1]["weight"]
        assert loaded.replay.stats() == run.replay.stats()
        assert loaded.evaluate() == run.metrics[-1]["eval_return"]
    assert files_of(tmp_path) == before

    with per.train(experiment, tmp_path) as resumed:  # The first is still open, as in a notebook.
        assert [record["env_steps"] // 100 for record in resumed.metrics] == [2, 4, 6]
    run.close()


def test_a_callback_that_raises_leaves_a_checkpoint_and_its_traceback(tmp_path):
    def broken(run, record):
        record["half"] = 1 / 0

    experiment = per.Experiment(**BRIEF)
    with pytest.raises(ZeroDivisionError) as raised:
        per.train(experiment, tmp_path, [broken])
    assert raised.traceback[-1].name == "broken"
    (manifest,) = tmp_path.glob("checkpoints/*/manifest.json")
    (record,) = metrics_file.read(tmp_path)
    assert json.loads(manifest.read_text())["meta"]["counters"]["env_steps"] == record["env_steps"]
    with pytest.raises(ValueError, match=r"record\['run'\] holds <Run"):
        per.train(experiment, tmp_path, [lambda run, record: record.update(run=run)])
    assert len(metrics_file.read(tmp_path)) == 2


def test_ctrl_c_saves_and_then_interrupts_the_program(tmp_path):
    interrupt = [lambda *_: signal.raise_signal(signal.SIGINT)]
    with pytest.raises(KeyboardInterrupt):
        per.train(per.Experiment(**BRIEF), tmp_path, interrupt)
    assert len(list(tmp_path.glob("checkpoints/*"))) == len(metrics_file.read(tmp_path)) == 1


def test_experiments_on_threads_see_neither_each_others_bindings_nor_the_programs(tmp_path, capfd):
    gin.bind_parameter("MlpFeatures.fc_layer_params", (99,))
    gin.finalize()
    before, verbosity = (gin.config_str(), gin.operative_config_str()), logging.get_verbosity()

    def check(run, record):
        assert gin.query_parameter("MlpFeatures.fc_layer_params") == (99,)

    def width(units):
        binding = f"MlpFeatures.fc_layer_params = ({units},)"
        experiment = per.load_config("cartpole_per", [binding], **BRIEF)
        with per.train(experiment, tmp_path / str(units), [check], verbose=False) as run:
            return run.agent.trainable_variables[0].shape[1]

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert list(pool.map(width, [3, 5])) == [3, 5]
    assert (gin.config_str(), gin.operative_config_str()) == before
    assert gin.config_is_locked()
    assert logging.get_verbosity() == verbosity
    assert capfd.readouterr().out == ""


def test_python_values_are_written_down_so_that_the_folder_alone_loads(tmp_path):
    gin.bind_parameter("SacAgent.gamma", 0.5)  # It is for some other part of the program.
    gin.bind_parameter("DdqnAgent.gradient_clipping", 3.0)
    experiment = per.Experiment(
        agent=functools.partial(
            per.dqn_agent,
            features=functools.partial(per.MlpFeatures, fc_layer_params=(7,)),
            epsilon=per.LinearSchedule(1.0, 0.5, 10),
        ),
        prioritization=per.RankBased(alpha=0.25),
        beta=per.LinearSchedule(0.1, 1.0, 20),
        bindings=["DdqnAgent.target_update_period = 5", "Experiment.n_step = 2"],
        **BRIEF,
    )
    gin.clear_config()
    variant = pickle.loads(pickle.dumps(copy.deepcopy(dataclasses.replace(experiment, seed=4))))
    per.train(variant, tmp_path).close()
    saved = gin_text.read(tmp_path / "config.gin")
    assert (saved["DdqnAgent.gradient_clipping"], saved["DdqnAgent.target_update_period"]) == (3, 5)
    with per.load_run(tmp_path) as run:
        assert run.agent.trainable_variables[0].shape == (4, 7)
        assert run.replay.prioritization == per.RankBased(alpha=0.25)
        assert (run.experiment.seed, run.replay.sequence_length) == (4, 3)
        assert run.replay.stats()["beta"] == pytest.approx(0.1)


def test_a_run_made_from_objects_needs_its_experiment_and_is_told_apart_by_them(tmp_path, cli):
    def make(stuck_after):
        env = functools.partial(tasks.Cards, stuck_after=stuck_after)
        return per.Experiment(env=env, action_mask="action_mask", **BRIEF)

    for stuck_after in (8, 9):
        per.train(make(stuck_after), tmp_path / str(stuck_after)).close()
    root, missing = tmp_path / "8", r"Experiment.env = Cards\(stuck_after=8\). Pass its experiment"
    with pytest.raises(ValueError, match=missing):
        per.load_run(root)
    with pytest.raises(ValueError, match=missing):
        per.train(per.Experiment(**BRIEF), root)
    assert "Pass its experiment" in cli("train", f"--root_dir={root}")[1]
    with pytest.raises(ValueError, match=r"env was 'Cards\(stuck_after=8\)' and is now"):
        per.train(make(9), root)
    with per.load_run(root, make(8)) as run:
        assert run.replay.num_frames() == run.metrics[-1]["env_steps"]
    assert len(report.load([tmp_path]).groups) == 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: per.Experiment(n_steps=3), "no setting 'n_steps'. Did you mean 'n_step'"),
        (lambda: per.load_config("cartpole_per", gama=0.9), "Did you mean 'gamma'"),
        (lambda: per.load_config("cartpole_per", "dqn_agent.duelling = True"), "mean 'dueling'"),
        (lambda: per.load_config("cartpole_per", "DdqnAgnet.gamma = 1"), "mean 'DdqnAgent'"),
        (lambda: per.Experiment(bindings=["Experiment.agent = @td4_agent"]), "mean 'td3_agent'"),
        (lambda: per.Experiment(log_info="is_success"), "log_info must be a list of keys"),
        (lambda: per.train("cartpole_per", "anywhere"), "Expected an Experiment"),
    ],
)
def test_an_unknown_name_is_refused_with_the_nearest(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_a_bundled_target_and_environment_options_stay_with_their_environment(tmp_path):
    assert per.load_config("cartpole_per", env="CartPole-v1").target_return == 475
    assert per.load_config("cartpole_per", env="Acrobot-v1").target_return is None
    mine = ["Experiment.env = 'Acrobot-v1'", "Experiment.target_return = -90"]
    assert per.load_config("cartpole_per", mine).target_return == -90
    assert per.load_config("atari_bdqn", env="ALE/Breakout-v5").frame_stack == 4
    assert per.load_config("atari_bdqn", env="CartPole-v1").frame_stack == 1
    deep_sea = per.load_config("deep_sea_bdqn", "MlpFeatures.fc_layer_params = (4,)", **BRIEF)
    with per.train(dataclasses.replace(deep_sea, env="FrozenLake-v1"), tmp_path) as run:
        assert run.agent.trainable_variables[0].shape == (16, 4)  # It was not given `size`.


def test_a_second_environment_gets_a_default_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for env, folder in (("CartPole-v1", "cartpole_per"), ("Acrobot-v1", "cartpole_per-Acrobot-v1")):
        with per.train(per.load_config("cartpole_per", env=env, eval_max_steps=3, **BRIEF)) as run:
            assert run.root_dir.parts == ("runs", folder, "seed_0")


def test_a_run_keeps_its_buffer_and_its_settings_when_the_bundled_config_changes(
    tmp_path, monkeypatch, caplog
):
    bundled = tmp_path / "bundled"
    bundled.mkdir()
    monkeypatch.setattr("per_tfagents.experiments.config.bindings.BUNDLED", bundled)
    text = "Experiment.eval_every = 32\nExperiment.eval_episodes = 1\nExperiment.steps = 64\n"
    (bundled / "tuned.gin").write_text(text + "Experiment.capacity = 50")
    (bundled / "other.gin").write_text(text + "Experiment.capacity = 40")
    per.train(per.load_config("tuned", steps=32), tmp_path / "run").close()
    assert json.loads((tmp_path / "run/run.json").read_text())["buffer"] == "in_graph"

    (bundled / "base.gin").write_text(text + "Experiment.capacity = 70")
    (bundled / "tuned.gin").write_text("include 'base.gin'\ndqn_agent.dueling = True")
    with per.train(per.load_config("tuned"), tmp_path / "run") as run:
        assert (type(run.replay), run.replay.capacity) == (per.PrioritizedTFReplayBuffer, 50)
        assert len(run.metrics) == 2  # The number of steps had been the user's, and is no longer.
    assert "keeps its own settings over the config's: " in caplog.text
    assert "Experiment.capacity = 50" in caplog.text
    for other in (per.load_config("other"), per.load_config("tuned", capacity=30)):
        with pytest.raises(ValueError, match="capacity was 50"):
            per.train(other, tmp_path / "run")


def test_replacing_the_bindings_keeps_the_config_and_replaces_the_statements():
    config = per.load_config("cartpole_c51_per", ["GAME = 'CartPole-v1'", "Experiment.env = %GAME"])
    assert config.target_return == 475
    first = dataclasses.replace(config, seed=2, bindings=["Experiment.n_step = 5"])
    second = dataclasses.replace(first, bindings=["Proportional.alpha = 0.25"])
    assert (first.n_step, second.n_step, second.seed, second.prioritization.alpha) == (
        5,
        3,
        2,
        0.25,
    )
    with resolving.resolve(second).active():
        assert gin.query_parameter("DdqnAgent.target_update_period") == 100


def lake(slippery):
    return lambda: gymnasium.make("FrozenLake-v1", is_slippery=slippery)


def sized(size):
    args = argparse.Namespace(size=size)
    return lambda: tasks.Cards(args.size)


@dataclasses.dataclass
class Builder:
    size: int

    def make(self):
        return tasks.Cards(self.size)


@pytest.mark.parametrize("kind", [list, np.array])
def test_a_long_map_that_a_function_reads_tells_runs_apart(kind):
    def described(last):
        rows = kind(["SFFF"] * 300 + [last])
        return objects.describe(lambda: gymnasium.make("FrozenLake-v1", desc=rows))

    assert described("FFFG") == described("FFFG") != described("FFHG")
    assert len(described("FFFG")) < 200


@pytest.mark.parametrize(
    "make",
    [
        lake,
        sized,
        lambda flag: Builder(flag).make,
        lambda flag: tasks.Cards(stuck_after=flag),
        lambda flag: functools.partial(tasks.Cards, per.Proportional(float(flag))),
        lambda flag: functools.partial(tasks.Cards, pathlib.Path(str(flag))),
        lambda flag: ClipReward(tasks.Cards(), 0, 1) if flag else tasks.Cards(),
        lambda flag: (lambda: tasks.Cards(1)) if flag else (lambda: tasks.Cards(2)),
    ],
)
def test_environments_that_differ_are_different_tasks(make):
    one, again, other = (identity.task(per.Experiment(make(flag))) for flag in (1, 1, 0))
    assert one == again != other


class Counting(per.Scheme):
    alpha = 1.0

    def __init__(self):
        self.calls = tf.Variable(0)

    def priorities(self, errors):
        return errors + tf.cast(self.calls.assign_add(1), tf.float64)


def test_a_run_has_its_own_scheme_and_its_exploration_follows_its_steps(tmp_path):
    scheme, rule = Counting(), per.EpsilonGreedy(per.LinearSchedule(1.0, 0.0, 16))
    experiment = per.Experiment(
        agent=functools.partial(per.bdqn_agent, exploration=rule),
        prioritization=scheme,
        initial_steps=32,
        bindings=["make_train_step.jit_compile = False"],
        **BRIEF,
    )
    with per.train(experiment, tmp_path) as run:
        assert (run.replay.prioritization.calls, scheme.calls) == (8, 0)
        assert run.agent.collect_policy._exploration._epsilon() == 0.5
