"""Opens what earlier releases stored. The fixtures are never regenerated.

The buffers hold one four-action episode of `episodes.episode`, in windows of three steps, with
the errors 1, 3, 2 and 4 ranked. The runs are 200 steps of their `config.gin`.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import per_tfagents as per
from per_tfagents.experiments import broadcast, evaluation, folder, gin_files, loop, report
from per_tfagents.experiments.experiment import Experiment
from tests.episodes import contents

FIXTURES = Path(__file__).parent / "fixtures/version_1"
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


@pytest.mark.parametrize("name", ["run_ddqn_reverb", "run_bdqn_in_graph"])
def test_a_run_evaluates_reports_and_resumes(tmp_path, name):
    root = shutil.copytree(FIXTURES / name, tmp_path / name)
    gin_files.parse([str(root / folder.CONFIG)])
    (before,) = folder.read_metrics(root)
    assert evaluation.evaluate(Experiment(), root).mean() == before["eval_return"]
    assert f"{before['eval_return']:.1f}" in report.table(report.load([root]))
    with loop.Run(Experiment(steps=400), root) as run:
        assert run.replay.stats() == before["replay"]
        assert run.evaluate() == before["eval_return"]
        run.train()
    assert [record["env_steps"] // 100 for record in folder.read_metrics(root)] == [2, 4]


def test_a_servers_folder():
    gin_files.parse([str(FIXTURES / "server" / folder.CONFIG)])
    experiment = Experiment()
    agent = experiment.make_agent(experiment.make_env())
    tables, saves = [broadcast.make_table(agent)], FIXTURES / "server/replay"
    with experiment.make_replay(agent, extra_tables=tables, restore_from=saves) as replay:
        assert len(contents(replay)[1].key) > 100
