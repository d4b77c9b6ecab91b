"""Whole runs, in this process."""

import json
import shutil

import gin
import imageio.v2 as imageio
import numpy as np
import pytest
import tensorflow as tf

from per_tfagents.experiments import best_policy, evaluation, folder, gin_files, report
from per_tfagents.experiments.experiment import Experiment
from tests.support import contents


def train(open_run, *arguments):
    with open_run(*arguments) as run:
        run.train()
    return run


def without_times(root):
    return [{**record, "seconds": None} for record in folder.read_metrics(root)]


def test_one_seed_gives_one_run_on_the_in_graph_buffer(open_run, tmp_path):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        train(open_run, tmp_path / name, "cartpole_in_graph", f"Experiment.seed = {seed}")
    first, again, other = (without_times(tmp_path / name) for name in "abc")
    assert first == again != other
    assert first[-1]["train_steps"] == 120

    (tmp_path / "c" / folder.METRICS).write_text(
        json.dumps(other[0] | {"seconds": 1}) + '\n{"env_st'
    )
    groups = report.load([tmp_path / name for name in "abc"])
    assert [len(run) for run in groups["CartPole-v1"]] == [3, 3, 1]
    mean = np.mean([run[-1]["eval_return"] for run in groups["CartPole-v1"]])
    assert f"{mean:.1f} +-" in report.table(groups)
    for suffix, start in ((".png", b"\x89PNG"), (".svg", b"<?xml"), (".pdf", b"%PDF")):
        report.draw(groups, tmp_path / f"report{suffix}")
        assert (tmp_path / f"report{suffix}").read_bytes().startswith(start)
    with pytest.raises(ValueError, match=f"{tmp_path} is not a run folder"):
        report.load([tmp_path / "a", tmp_path])


def state(run):
    variables = [*run.agent.variables, *run.agent._optimizer.variables]
    return contents.digest(run.replay), run.replay.stats(), [v.numpy().tobytes() for v in variables]


def test_a_bdqn_run_resumes_whole_and_falls_back_from_a_damaged_checkpoint(
    open_run, tmp_path, caplog
):
    settings = (
        "cartpole_bdqn_ids",
        "Experiment.checkpoint_every = 400",
        "BdqnAgent.refit_period = 32",
    )
    with open_run(tmp_path, *settings) as run:
        run.train()
        saved = state(run)
        with pytest.raises(RuntimeError, match="in use by another run"):
            open_run(tmp_path, *settings)
    with open_run(tmp_path, *settings) as run:
        assert state(run) == saved
    for change in (
        "Experiment.capacity = 500",
        "Proportional.alpha = 0.1",
        "Experiment.env = 'Acrobot-v1'",
    ):
        with pytest.raises(ValueError, match=change.split()[0].partition(".")[2] + " was"):
            open_run(tmp_path, *settings, change)

    newest = max((tmp_path / "checkpoints").iterdir())
    shutil.rmtree(newest / "replay")
    with open_run(tmp_path, *settings, "Experiment.steps = 800") as run:
        assert run.supply.env_steps // 100 == 4
        run.train()
    assert f"{newest} is damaged" in caplog.text
    assert "changed settings: Experiment.steps = 800" in caplog.text
    assert [r["env_steps"] // 100 for r in folder.read_metrics(tmp_path)] == [2, 4, 6, 8]

    events = [
        tf.compat.v1.train.summary_iterator(str(f)) for f in (tmp_path / "tensorboard").iterdir()
    ]
    tags = {value.tag for file in events for event in file for value in event.summary.value}
    assert {
        "Run/eval_return",
        "Replay/sample_age",
        "Replay/priorities_stored",
        "Posterior/std/action_1",
    } <= tags

    video = tmp_path / "episode.mp4"
    returns = evaluation.evaluate(Experiment(eval_max_steps=12), tmp_path, video_file=video)
    frames = imageio.mimread(video)
    assert (len(frames), frames[0].shape) == (returns[0] + 1, (480, 720 + 400, 3))
    assert (
        evaluation.evaluate(Experiment(), tmp_path).mean()
        == best_policy.load(tmp_path)[1]["eval_return"]
    )


def test_a_diverged_model_or_a_failing_disk_never_replaces_a_checkpoint(open_run, tmp_path, caplog):
    with open_run(tmp_path, "cartpole_in_graph", "Experiment.checkpoint_every = 200") as run:
        run.train(until=lambda: run.supply.env_steps > 100)
        before = sorted(tmp_path.glob("checkpoints/*"))
        run._checkpoints._save_replay = lambda path: open("/dev/full", "wb", 0).write(b"x")  # noqa: SIM115
        with pytest.raises(OSError, match="No space"):
            run.train()
        assert run.finished()  # It trained on through the failed saves on the way.
        assert "Saving failed" in caplog.text
        weights = run.agent.trainable_variables[0]
        weights.assign(weights * np.nan)
        with pytest.raises(FloatingPointError, match="diverged"):
            run.save()
    assert sorted(tmp_path.glob("checkpoints/*")) == before


def test_a_target_return_ends_the_run(open_run, tmp_path):
    run = train(open_run, tmp_path, "pendulum_sac_per", "Experiment.target_return = -5000")
    assert [record["env_steps"] for record in run.metrics] == [200]


def test_atari_bdqn_trains_on_pong_frames(open_run, tmp_path):
    settings = [
        "Experiment.steps = 136",
        "Experiment.eval_max_steps = 2",
        "Experiment.num_envs = 1",
    ]
    settings += [
        "Experiment.eval_episodes = 1",
        "Experiment.batch_size = 4",
        "BdqnAgent.refit_period = 8",
    ]
    run = train(open_run, tmp_path, "atari_bdqn", *settings)
    assert run.metrics[-1]["train_steps"] == 8
    assert run.metrics[-1]["loss"] >= 0


@pytest.mark.parametrize("config", gin_files.bundled_names().split(", "))
def test_every_bundled_config_builds_its_agent(config):
    gin_files.parse([config])
    experiment = Experiment(capacity=100, num_envs=1)
    agent = experiment.make_agent(experiment.make_env())
    with experiment.make_replay(agent) as replay:
        assert replay.sequence_length == agent.train_sequence_length


@pytest.mark.parametrize(
    ("bindings", "message"),
    [
        (["Experiment.env = 'Pendulum-v1'"], "DQN needs a Discrete action space.*continuous"),
        (["Experiment.stepz = 3"], "stepz"),
        (["Nothing.here = 3"], "Nothing"),
        (["Experiment.steps = ("], "Cannot parse"),
        (["Experiment.buffer = 'disk'"], "Experiment.buffer"),
        (["Proportional.alpha = -1"], "alpha"),
        (["PrioritizedReverbReplayBuffer.capacity = 5"], "Set Experiment.capacity instead"),
        (["DdqnAgent.gamma = 0.5"], "Set Experiment.gamma instead"),
    ],
)
def test_bad_settings_are_named(open_run, tmp_path, bindings, message):
    with pytest.raises(ValueError, match=message):
        open_run(tmp_path, "cartpole_per", *bindings)


def test_a_folder_with_someone_elses_files_is_refused(open_run, tmp_path):
    (tmp_path / "config.gin").write_text("mine")
    with pytest.raises(ValueError, match="would overwrite"):
        open_run(tmp_path, "cartpole_per")
    assert (tmp_path / "config.gin").read_text() == "mine"


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]
)
def test_gin_files_from_other_editors_read_like_clean_ones(tmp_path, encoding, newline):
    (tmp_path / "base.gin").write_text(
        "Experiment.steps = \\\n  7  # é\nExperiment.seed = 1", encoding, newline=newline
    )
    text = "include 'cartpole_rank'\ninclude 'base.gin'\nExperiment.seed = 2\n"
    (tmp_path / "mine.gin").write_text(text, encoding, newline=newline)
    gin_files.parse([str(tmp_path / "mine.gin")])
    assert (
        Experiment().steps,
        Experiment().seed,
        gin.query_parameter("RankBased.rerank_period"),
    ) == (7, 2, 250)


def test_an_empty_gin_file_is_refused(tmp_path):
    (tmp_path / "empty.gin").touch()
    with pytest.raises(ValueError, match="is empty"):
        gin_files.parse([str(tmp_path / "empty.gin")])
