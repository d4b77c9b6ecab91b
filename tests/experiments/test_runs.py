"""Whole runs, in this process."""

import json
import shutil
import signal

import imageio.v2 as imageio
import numpy as np
import pytest
import tensorflow as tf
from tf_agents.policies.fixed_policy import FixedPolicy
from tf_agents.specs import tensor_spec

from per_tfagents.experiments import api, building, evaluation, folder, report
from per_tfagents.experiments.config.experiment import config_of, load_config
from per_tfagents.experiments.folder import best_policy, metrics_file
from tests.support import contents


def train(open_run, *arguments):
    with open_run(*arguments) as run:
        run.train()
    return run


def without_times(root):
    return [{**record, "seconds": None} for record in metrics_file.read(root)]


def test_one_seed_gives_one_run_on_the_in_graph_buffer(open_run, tmp_path):
    for name, seed, workers in (("a", 1, 0), ("b", 1, 2), ("c", 2, 0)):
        settings = f"Experiment.seed = {seed}", "make_train_step.jit_compile = None"
        settings += (f"Experiment.env_workers = {workers}",)
        train(open_run, tmp_path / name, "cartpole_in_graph", *settings)
    first, again, other = (without_times(tmp_path / name) for name in "abc")
    assert first == again != other
    assert first[-1]["train_steps"] == 120

    (tmp_path / "c" / folder.METRICS).write_text(
        json.dumps(other[0] | {"seconds": 1}) + '\n{"env_st'
    )
    results = report.load([tmp_path / name for name in "abc"])
    (runs,) = results.groups.values()
    assert [(run.seed, len(run.records)) for run in runs] == [(1, 3), (2, 1)]
    mean = np.mean([run.records[-1]["eval_return"] for run in runs])
    assert f"{mean:.1f} +-" in report.table(results)
    for suffix, start in ((".png", b"\x89PNG"), (".svg", b"<?xml"), (".pdf", b"%PDF")):
        report.draw(results, tmp_path / f"report{suffix}", "eval_return")
        assert (tmp_path / f"report{suffix}").read_bytes().startswith(start)
    with pytest.raises(ValueError, match="is not a run folder"):
        report.load([tmp_path / "a", tmp_path / "d"])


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
        assert run.source.env_steps // 100 == 4
        run.train()
    assert f"{newest} is damaged" in caplog.text
    assert "changed settings: Experiment.steps = 800" in caplog.text
    assert [r["env_steps"] // 100 for r in metrics_file.read(tmp_path)] == [2, 4, 6, 8]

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
    saved = tmp_path / "config.gin"
    returns = api.evaluate(load_config(saved, eval_max_steps=12), tmp_path, video_file=video)
    frames = imageio.mimread(video)
    assert (len(frames), frames[0].shape) == (returns[0] + 1, (480, 720 + 400, 3))
    assert (
        api.evaluate(load_config(saved), tmp_path, seed=1_000_003).mean()
        == best_policy.load(tmp_path).meta["eval_return"]
    )


def test_atari_bdqn_trains_on_pong_frames(open_run, tmp_path):
    settings = [
        "Experiment.steps = 136",
        "Experiment.eval_max_steps = 2",
        "Experiment.num_envs = 1",
    ]
    settings += [
        "Experiment.eval_episodes = 1",
        "Experiment.batch_size = 4",
        "Experiment.updates_per_step = 0.25",
        "BdqnAgent.refit_period = 8",
    ]
    run = train(open_run, tmp_path, "atari_bdqn", *settings)
    assert run.metrics[-1]["train_steps"] == 8
    assert run.metrics[-1]["loss"] >= 0


def test_atari_is_evaluated_for_the_games_own_score(tmp_path):
    """In Assault, each hit scores 21, and a policy that only fires hits within these steps."""
    experiment = load_config("atari_bdqn", env="ALE/Assault-v5")
    with config_of(experiment).active(), building.make_eval_env(experiment, 1) as env:
        specs = tensor_spec.from_spec((env.time_step_spec(), env.action_spec()))
        fire = FixedPolicy(np.array(2, specs[1].dtype.as_numpy_dtype), *specs)
        steps = list(evaluation.Evaluator(env, fire, 0, 300).play())
    hits = sum(step.reward[0] for step, _ in steps)
    assert steps[-1][1] == 21 * hits > 0


def test_sac_is_evaluated_and_exported_greedily_and_a_target_ends_the_run(open_run, tmp_path):
    settings = "Experiment.target_return = -5000", "sac_agent.fc_layer_params = (8,)"
    with open_run(tmp_path, "pendulum_sac_per", *settings) as run:
        run.train()
        (record,) = run.metrics
        assert record["env_steps"] == 200
        assert run.evaluate() == run.evaluate() == record["eval_return"]
        start = building.make_env(run.experiment).reset()
        mode = run.agent.policy.distribution(start).action.mode()
    exported = tf.saved_model.load(str(tmp_path / "policy"))
    np.testing.assert_allclose(exported.action(start).action, mode, rtol=1e-5)


def test_a_run_that_ends_without_an_update_says_so(open_run, tmp_path, caplog):
    train(open_run, tmp_path / "a", "cartpole_in_graph", "Experiment.updates_per_step = 1e-9")
    assert "will end without a gradient step: it has 600 steps" in caplog.text
    early = "Experiment.target_return = 0", "Experiment.eval_every = 50"
    assert train(open_run, tmp_path / "b", "cartpole_in_graph", *early).train_steps == 0
    assert "ended before its first gradient step" in caplog.text


def test_a_signal_during_a_refit_keeps_the_count_of_updates_and_restores_the_handler(
    open_run, tmp_path
):
    handler = signal.getsignal(signal.SIGINT)
    settings = "cartpole_bdqn_ts", "Experiment.buffer = 'in_graph'", "BdqnAgent.refit_period = 8"
    with open_run(tmp_path, *settings) as run:
        run.agent.fit_posterior = lambda *_, **__: signal.raise_signal(signal.SIGINT)
        run.train()
        assert (run.stop.signal, run.train_steps) == (signal.SIGINT, 8)
    assert signal.getsignal(signal.SIGINT) is handler
    (manifest,) = tmp_path.glob("checkpoints/*/manifest.json")
    counters = json.loads(manifest.read_text())["meta"]["counters"]
    assert counters["train_steps"] + counters["updates_owed"] == (counters["env_steps"] - 100) / 4
