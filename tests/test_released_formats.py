"""Opens what earlier releases stored. The fixtures are never regenerated.

The buffers hold one four-action episode of `episodes.episode`, in windows of three steps, with
the errors 1, 3, 2 and 4 ranked. The runs are one evaluation of their `config.gin`.
"""

import contextlib
import functools
import shutil
from pathlib import Path

import numpy as np
import portpicker
import pytest
import tensorflow as tf

import per_tfagents as per
from per_tfagents.experiments import api, building, experience, folder, loop, report
from per_tfagents.experiments.config.experiment import config_of, load_config
from per_tfagents.experiments.distributed import server
from per_tfagents.experiments.distributed.link import Link, earlier_defaults
from per_tfagents.experiments.folder import metrics_file
from tests.conftest import CAN_HAVE_REVERB
from tests.episodes import assert_same_stats, contents

FIXTURES = Path(__file__).parent / "fixtures/version_1"
TRAININGS_SEED = 1_000_003  # That of the evaluations of a run with seed 0.
OPTIONS = {"capacity": 8, "sequence_length": 3, "gamma": 0.5, "prioritization": per.RankBased()}


def check_buffer(replay):
    experience, info = contents(replay)
    assert experience.observation[..., 0].tolist() == [[0, 1, 2], [1, 2, 3], [2, 3, 4], [3, 4, 4]]
    assert experience.discount[3].tolist() == [0, 2, 2]
    np.testing.assert_allclose(1 / info.priority, [4, 2, 3, 1])
    replay.update_from_td_errors(info.key[:1], [9.0])
    replay.rerank()
    np.testing.assert_allclose(1 / contents(replay)[1].priority, [1, 3, 4, 2])


def test_a_saved_buffer(any_buffer):
    replay = any_buffer(**OPTIONS)
    in_graph = isinstance(replay, per.PrioritizedTFReplayBuffer)
    replay.restore(FIXTURES / ("buffer_in_graph" if in_graph else "buffer_reverb"))
    check_buffer(replay)


def test_a_buffer_in_a_tf_checkpoint(in_graph_buffer):
    replay = in_graph_buffer(**OPTIONS)
    tf.train.Checkpoint(replay=replay).read(str(FIXTURES / "tf_checkpoint/saved")).assert_consumed()
    check_buffer(replay)


@pytest.mark.parametrize(
    "name", [pytest.param("run_ddqn_reverb", marks=pytest.mark.reverb), "run_bdqn_in_graph"]
)
def test_a_run_evaluates_reports_and_resumes(tmp_path, name):
    root = shutil.copytree(FIXTURES / name, tmp_path / name)
    saved = functools.partial(load_config, root / folder.CONFIG)
    (before,) = metrics_file.read(root)
    assert api.evaluate(saved(), root, seed=TRAININGS_SEED).mean() == before["eval_return"]
    assert f"{before['eval_return']:.1f}" in report.table(report.load([root]))
    with pytest.raises(ValueError, match="seed was 0 and is now 1"):
        loop.Trainer(saved(seed=1), root)
    with loop.Trainer(saved(steps=400), root) as run:
        assert_same_stats(run.replay.stats(), before["replay"])
        assert run.evaluate() == before["eval_return"]
        run.train()
    assert [record["env_steps"] // 100 for record in metrics_file.read(root)] == [2, 4]


def test_a_reverb_run_is_loaded_on_either_stack():
    root = FIXTURES / "run_ddqn_reverb"
    with per.load_run(root) as run:
        assert run.evaluate() == run.metrics[0]["eval_return"]
        if CAN_HAVE_REVERB:
            assert_same_stats(run.replay.stats(), run.metrics[0]["replay"])
        else:
            with pytest.raises(RuntimeError, match="it needs Reverb"):
                run.replay.stats()
    assert per.load_policy(root).act(np.zeros(4)) in (0, 1)


def test_a_sac_run_is_evaluated_greedily_and_exported_so_on_resuming(tmp_path):
    root = shutil.copytree(FIXTURES / "run_sac_in_graph", tmp_path / "run")
    saved = functools.partial(load_config, root / folder.CONFIG)
    evaluated = api.evaluate(saved(), root, seed=TRAININGS_SEED).mean()
    with loop.Trainer(saved(), root) as run:
        assert run.evaluate() == pytest.approx(evaluated, rel=1e-5)
        run.train()
    start = building.make_env(saved()).reset()
    exported = tf.saved_model.load(str(root / "policy"))
    np.testing.assert_array_equal(exported.action(start).action, exported.action(start).action)
    assert api.evaluate(saved(), root, seed=TRAININGS_SEED).mean() == pytest.approx(
        evaluated, rel=1e-5
    )


@pytest.mark.reverb
def test_a_servers_folder(tmp_path, capsys):
    root = shutil.copytree(FIXTURES / "server", tmp_path / "server")
    saved = functools.partial(load_config, root / folder.CONFIG)
    experiment = saved()
    with config_of(experiment).active():
        agent = building.make_agent(experiment, building.make_env(experiment))
        with server.host(experiment, agent, saves=root / "replay") as replay:
            count = len(contents(replay)[1].key)
    assert count > 100
    server.serve(experiment, root, portpicker.pick_unused_port(), until=lambda: True)
    assert f"Serving {count} items" in capsys.readouterr().out


@pytest.mark.reverb
def test_a_learners_folder_resumes_on_a_released_server(tmp_path):
    root = shutil.copytree(FIXTURES / "learner_ddqn", tmp_path / "learner")
    saved = functools.partial(load_config, root / folder.CONFIG)
    (before,) = metrics_file.read(root)
    experiment = saved(steps=400)
    assert api.evaluate(experiment, root, seed=TRAININGS_SEED).mean() == before["eval_return"]
    with config_of(experiment).active(), contextlib.ExitStack() as stack:
        actor = building.make_agent(experiment, building.make_env(experiment))
        host = stack.enter_context(server.host(experiment, actor, saves=FIXTURES / "server/replay"))
        run = stack.enter_context(loop.Trainer(experiment, root, [host.server_address]))
        assert (run.train_steps, run.evaluate()) == (before["train_steps"], before["eval_return"])
        for name in ("batches", "beta", "insert_priority"):
            assert run.replay.stats()[name] == before["replay"][name]
        defaults = earlier_defaults(experiment, host.server_address)
        assert defaults == folder.read_stamp(FIXTURES / "server")["defaults"] != []
        link = Link(experiment, actor, [host.server_address], stack)
        experience.make_collector(
            experiment, actor, link.replay, building.make_env(experiment)
        ).collect(400)
        link.replay.flush()
        run.train()
    first, second = metrics_file.read(root)
    assert first == before
    assert second["env_steps"] >= 400
    assert second["train_steps"] > before["train_steps"]
