"""Opens saves of format version 2, and a study of version 1. The fixtures are never regenerated.

Each buffer holds `fill`'s episode. The study is the result of `STUDY`, without its logs. The runs
are those of `RUNS`, without their policies.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from tf_agents.trajectories.time_step import restart

import per_tfagents as per
from per_tfagents.experiments.folder import metrics_file
from tests.episodes import SPEC, assert_same_stats, contents, episode, stack
from tests.support.stored import finished_study

FIXTURES = Path(__file__).parent / "fixtures/version_2"
STUDY = {
    "gin_files": ["cartpole_in_graph"],
    "bindings": [
        "Experiment.capacity = 200",
        "Experiment.initial_steps = 100",
        "Experiment.eval_episodes = 2",
        "Experiment.normalize_observations = True",
        "MlpFeatures.fc_layer_params = (4,)",
        "dqn_agent.dueling = True",
    ],
    "seeds": 1,
    "overrides": {"steps": 200},
}
# Step i observes the frames i and i + 1, along the last axis. Frame i is [10 i, 10 i + 1].
STACKS = np.float32([[[10 * i, 10 * i + 10], [10 * i + 1, 10 * i + 11]] for i in range(4)])


class PlusTotal(per.Scheme):
    """Adds to each error the sum of all errors so far."""

    alpha = 1.0

    def __init__(self):
        self.total = tf.Variable(0.0, dtype=tf.float64)

    def priorities(self, errors):
        return errors + self.total.assign_add(tf.reduce_sum(errors))


def make(any_buffer, **options):
    spec = SPEC._replace(observation=tf.TensorSpec((2, 2)))
    return any_buffer(
        spec, capacity=8, frame_stack=2, beta=0.4, prioritization=PlusTotal(), **options
    )


def items(replay):
    return contents(replay, lambda experience: experience.observation[:, 0, 0, 0])


def fill(replay):
    replay.add_episode(stack(episode(3))._replace(observation=STACKS))
    replay.update_from_td_errors(items(replay)[1].key, [1.0, 3.0, 2.0])


@pytest.mark.parametrize(
    ("name", "options"),
    [pytest.param("reverb", {}, marks=pytest.mark.reverb), ("in_graph", {"normalize": "buffer"})],
)
def test_a_buffer_with_a_schemes_state_and_square_frame_stacks(request, name, options):
    replay = make(request.getfixturevalue(f"{name}_buffer"), **options)
    replay.restore(FIXTURES / f"buffer_{name}")
    experience, info = items(replay)
    np.testing.assert_array_equal(experience.observation, np.stack([STACKS[:-1], STACKS[1:]], 1))
    assert (info.priority.tolist(), float(replay.prioritization.total)) == ([7, 9, 8], 6)
    np.testing.assert_allclose(info.weight, (7 / info.priority) ** 0.4, rtol=1e-5)


def test_a_study_whose_run_normalizes_its_observations(tmp_path):
    root, before = finished_study(FIXTURES, tmp_path, STUDY)
    policy, states = per.load_policy(root), np.random.default_rng(0).normal(size=(20, 4))
    with per.load_run(root) as run:
        assert run.evaluate() == before["eval_return"]
        assert_same_stats(run.replay.stats(), before["replay"])
        greedy = run.agent.policy.action(restart(np.float32(states), batch_size=20)).action
    assert [policy.act(state) for state in states] == greedy.numpy().tolist()
    with per.train(per.load_config(str(root / "config.gin"), steps=232), root) as run:
        assert run.train_steps == before["train_steps"] + 8


SMALL = {"initial_steps": 32, "capacity": 100, "eval_episodes": 2, "eval_max_steps": 30}
SMALL |= {"batch_size": 8, "steps": 96}
NARROW = "{}.fc_layer_params = (4,)".format
# How each was made. A gin file with dynamic registration made the last, which its folder holds.
RUNS = {
    "run_dqn_defaults": ([], [NARROW("MlpFeatures")], {}),
    "run_c51": (["cartpole_c51_per"], [NARROW("c51_agent")], {}),
    "run_ddpg": ([], [NARROW("ddpg_agent")], {"env": "Pendulum-v1", "agent": per.ddpg_agent}),
    "run_sac_normalized": (
        [],
        [NARROW("sac_agent")],
        {"env": "Pendulum-v1", "agent": per.sac_agent, "normalize_observations": True},
    ),
    "run_dynamic_registration": ([FIXTURES / "run_dynamic_registration/config.gin"], [], {}),
}


@pytest.mark.parametrize("name", RUNS)
def test_a_run_goes_on_with_the_defaults_that_it_began_with(tmp_path, name, caplog):
    root = shutil.copytree(FIXTURES / name, tmp_path / name)
    (before,) = metrics_file.read(root)
    files, bindings, settings = RUNS[name]
    with per.load_run(root) as run:
        assert run.evaluate() == pytest.approx(before["eval_return"], rel=1e-5)
        assert_same_stats(run.replay.stats(), before["replay"])
    for _ in range(1 + (name == "run_sac_normalized")):  # The second time, it has been migrated.
        with per.train(per.load_config(files, bindings, **SMALL, **settings), root) as run:
            assert run.evaluate() == pytest.approx(before["eval_return"], rel=1e-5)
    assert "changed settings" not in caplog.text
    if name == "run_c51":
        assert run.agent._support[-1] == 100
    elif name == "run_sac_normalized":
        assert (run.agent._target_update_tau, run.agent._target_update_period) == (1, 1)
        assert run.agent._train_policy.action_spec.maximum == 2  # Its critics' units.
