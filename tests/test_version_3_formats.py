"""Opens what 0.3.0 stores. The fixtures are never regenerated.

Each buffer is the result of `fill`, and the study that of `STUDY`, without its logs. The runs are
those of `RUNS`, without their policies.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from tf_agents.trajectories.time_step import restart

import per_tfagents as per
from per_tfagents.experiments.folder import metrics_file
from tests.episodes import assert_same_stats, contents, episode, stack
from tests.support.stored import finished_study

FIXTURES = Path(__file__).parent / "fixtures/version_3"
SMALL = {"initial_steps": 96, "capacity": 100, "eval_episodes": 2, "eval_max_steps": 30}
SMALL |= {"batch_size": 8, "steps": 384}
NARROW = "{}.fc_layer_params = (4,)".format
STUDY = {
    "gin_files": [],
    "bindings": [NARROW("MlpFeatures"), NARROW("value_agent")],
    "seeds": 1,
    "overrides": SMALL,
}
RUNS = {
    "run_sac": ([], [NARROW("sac_agent"), "Experiment.env = 'Pendulum-v1'"]),
    "run_bdqn": (
        ["bdqn"],
        [NARROW("MlpFeatures"), "RandomFeatures.count = 8"],
    ),
    "run_rainbow": (["rainbow"], STUDY["bindings"]),
    "run_r2d2": (["r2d2"], [*STUDY["bindings"], "ValueAgent.memory_units = 4"]),
}


class ByPlace(per.Scheme):
    """Gives an item its place in its episode, from 1, as its priority."""

    alpha = 1.0
    needs = ("episode_step",)

    def priorities(self, errors, episode_step):
        return episode_step + 1


def make(any_buffer):
    return any_buffer(capacity=8, beta=0.4, prioritization=ByPlace())


def fill(replay, scratch):
    """The restore gives the later items' keys a tag."""
    replay.add_episode(stack(episode(2)))
    replay.save(scratch)
    replay.restore(scratch)
    replay.add_episode(stack(episode(3, first=10)))
    replay.update_priorities(contents(replay)[1].key, [5.0, 4.0, 3.0, 2.0, 6.0])


@pytest.mark.parametrize("name", [pytest.param("reverb", marks=pytest.mark.reverb), "in_graph"])
def test_a_buffer_whose_items_know_their_place(request, name):
    replay = make(request.getfixturevalue(f"{name}_buffer"))
    replay.restore(FIXTURES / f"buffer_{name}")
    experience, info = contents(replay)
    assert experience.observation[..., 0].tolist() == [[0, 1], [1, 2], [10, 11], [11, 12], [12, 13]]
    assert info.priority.tolist() == [5, 4, 3, 2, 6]
    replay.update_from_td_errors(info.key, tf.ones(5), info=info)
    replay.flush()
    assert contents(replay)[1].priority.tolist() == [1, 2, 1, 2, 3]


def assert_same_draws(found, recorded):
    """The checkpoint also has the items that were still waiting when the metrics were taken."""
    assert found["inserts"] >= recorded["inserts"] and found["size"] >= recorded["size"]
    names = "draws", "insert_priority", "effective_sample_size", "sample_age"
    assert_same_stats([found[name] for name in names], [recorded[name] for name in names])


def test_a_study_of_the_default_recipe(tmp_path):
    root, before = finished_study(FIXTURES, tmp_path, STUDY)
    policy, states = per.load_policy(root), np.random.default_rng(0).normal(size=(20, 4))
    with per.train(per.load_config(str(root / "config.gin")), root) as run:
        assert run.evaluate() == before["eval_return"]
        assert_same_draws(run.replay.stats(), before["replay"])
        assert run.replay.prioritization == per.RankBased()
        greedy = run.agent.policy.action(restart(np.float32(states), batch_size=20)).action
    assert policy.act_batch(list(states)).tolist() == greedy.numpy().tolist()


@pytest.mark.parametrize("name", RUNS)
def test_a_run_goes_on_from_where_it_was(tmp_path, name, caplog):
    root = shutil.copytree(FIXTURES / name, tmp_path / name)
    (before,) = metrics_file.read(root)
    with per.train(per.load_config(*RUNS[name], **SMALL), root) as run:
        assert run.train_steps == before["train_steps"] > 0
        assert run.evaluate() == pytest.approx(before["eval_return"], rel=1e-4)
        assert_same_draws(run.replay.stats(), before["replay"])
    assert "changed settings" not in caplog.text
