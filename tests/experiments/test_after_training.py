"""What a researcher does with a trained run."""

import dataclasses
import shutil

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from tf_agents.trajectories import time_step

import per_tfagents as per
from per_tfagents.experiments.report import replayed
from tests import tasks
from tests.episodes import episode, stack
from tests.support.factories import make_agent

CARDS = {"env": tasks.Cards, "action_mask": "action_mask", "initial_steps": 100}
CALL = {"called": 12, "action_mask": np.int8([0, 1, 1, 1])}


@pytest.fixture(scope="module")
def cards(tmp_path_factory):
    root = tmp_path_factory.mktemp("cards")
    settings = {"n_step": 1, "gamma": 0.01, "bindings": ["MlpFeatures.fc_layer_params = (24,)"]}
    with per.train(per.Experiment(steps=2500, **CARDS, **settings), root, verbose=False) as run:
        yield run


def test_a_policy_acts_on_a_batch_and_gives_its_values_in_the_rewards_units(cards):
    policy = per.load_policy(cards)
    calls = [{"called": card, "action_mask": np.ones(4, np.int8)} for card in (13, 10, 11)]
    assert policy.act_batch(calls).tolist() == [13, 10, 11]
    assert policy.act_batch(stack(calls)).tolist() == [policy.act(each) for each in calls]
    values = policy.q_values(CALL)
    assert values[0] == -np.inf
    assert values[2] == values.max() == pytest.approx(1, abs=0.15)
    with pytest.raises(ValueError, match="This takes a batch"):
        policy.act_batch(calls[0])
    with pytest.raises(ValueError, match="Only a BDQN"):
        policy.action_statistics(CALL)


@pytest.mark.parametrize("factory", [per.dqn_agent, per.c51_agent, per.bdqn_agent])
def test_the_other_agents_values_are_those_that_they_act_on(factory):
    agent = make_agent(factory, spaces.Box(-1, 1, (3,)), spaces.Discrete(5))
    seen = np.float32(np.random.default_rng(0).normal(size=(20, 3)))
    values = per.adapter_for(agent).exported_functions(agent)["q_values"](seen)
    step = agent.policy.action(time_step.restart(seen, 20))
    np.testing.assert_array_equal(np.argmax(values, 1), step.action)


def doubled():
    return gymnasium.wrappers.TransformReward(tasks.Cards(), lambda reward: 2 * reward)


def test_a_run_plays_a_changed_task_and_refuses_other_spaces(cards):
    assert cards.evaluate() == 4
    assert cards.evaluate(env=doubled, episodes=3, seed=1) == 8
    with pytest.raises(ValueError, match="other spaces"):
        cards.evaluate(env="CartPole-v1")


class MoreCalls(tasks.Cards):
    observation_space = spaces.Dict(
        {"called": spaces.Discrete(5, start=10), "action_mask": spaces.MultiBinary(4)}
    )


def test_a_warm_start_has_the_networks_and_settings_but_its_own_steps(cards, tmp_path):
    source = shutil.copytree(cards.root_dir, tmp_path / "source")
    experiment = per.Experiment(env=doubled, warm_start=source, steps=100)
    with per.train(experiment, tmp_path / "new", verbose=False) as run:
        assert (run.train_steps, run.metrics[0]["eval_return"]) == (0, 8)
    for other in ({"env": MoreCalls}, {"agent": per.dqn_agent}):
        with pytest.raises(ValueError, match="needs the same spaces and networks"):
            per.train(dataclasses.replace(experiment, **other), tmp_path / "other")
    shutil.rmtree(source)
    with per.train(dataclasses.replace(experiment, steps=200), tmp_path / "new") as run:
        assert int(run.agent._optimizer.iterations) == run.train_steps < 60
        assert run.metrics[-1]["eval_return"] == 8


def in_hundredths():
    env = gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), lambda r: 100 * r)
    space = spaces.Box(-np.inf, np.inf, (4,))
    return gymnasium.wrappers.TransformObservation(env, lambda seen: 100 * seen, space)


def test_a_warm_start_keeps_the_units_of_observations_and_rewards(tmp_path):
    source = per.Experiment(env=in_hundredths, steps=2500)
    tuning = dataclasses.replace(source, warm_start=tmp_path / "source", steps=8)
    states = np.float32(np.random.default_rng(0).normal(0, 5, (10, 4)))
    values = []
    for name, experiment in (("source", source), ("tuned", tuning)):
        per.train(experiment, tmp_path / name, verbose=False).close()
        values.append(list(map(per.load_policy(tmp_path / name).q_values, states)))
    assert np.min(values[0]) > 100
    np.testing.assert_allclose(*values, rtol=0.01)


def test_a_survey_has_every_item_with_its_priority_draws_age_and_place(any_buffer):
    replay = any_buffer(capacity=300, prioritization=per.Proportional(alpha=0.5))
    for first, actions in ((0, 150), (1000, 200)):
        replay.add_episode(stack(episode(actions, first)), first + np.arange(actions) + 1.0)
    table, top = replayed.survey(replay)
    assert table.priority.tolist() == [*range(1200, 1000, -1), *range(150, 50, -1)]
    assert table.age.tolist() == [*range(300)]
    assert table.episode_step[:200].tolist() == [*range(199, -1, -1)]
    assert not table.times_sampled.any()
    np.testing.assert_allclose(
        table.probability**2 / table.priority, table.probability[0] ** 2 / 1200
    )
    assert top.observation[:, 0, 0].tolist() == [*range(1199, 1191, -1)]


def test_inspect_draws_numbers_or_pictures(cli, tmp_path):
    assert cli("train", "--steps=100", "--root_dir=run")[0] == 0
    code, output = cli("inspect", "run", "--output=replay.svg")
    assert code == 0, output
    assert "(100%), and 100% of the items were never drawn" in output
    assert "<image" not in (svg := (tmp_path / "replay.svg").read_text())
    assert svg.count("PolyCollection_") == 2  # Only the draws have bands, as no item was drawn.
    experiment = per.Experiment(env=tasks.Everything, steps=100)
    per.train(experiment, "images", verbose=False).close()
    per.inspect_run("images", "replay.svg", experiment)
    assert (tmp_path / "replay.svg").read_text().count("<image") == 8
