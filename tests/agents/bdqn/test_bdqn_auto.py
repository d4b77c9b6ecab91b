"""A BDQN that finds its own value scale."""

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import per_tfagents as per
from per_tfagents.agents.bdqn import auto
from per_tfagents.agents.factories import normalizer, observations
from tests import tasks
from tests.agents.bdqn.bdqn_helpers import (
    first_steps,
    items,
    make_agent,
    mid_steps,
    one_hot,
    random_windows,
    values,
    windows,
)
from tests.support import factories

RULES = [per.ThompsonSampling, per.UpperConfidenceBound, per.InformationDirected]


def chain(last_reward, cost=0.0):
    """Action 0 leads through three states to the end, and action 1 ends the first two at once."""
    states = one_hot([[0, 1], [1, 2], [2, 3], [0, 3], [1, 3]], 4)
    rewards = [-cost, -cost, last_reward, 0, 0]
    return items(windows(states, [0, 0, 0, 1, 1], rewards, [1, 1, 0, 0, 0])).repeat(20)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("cost", [0.0, 1e-6, 1e3])
def test_until_a_reward_comes_it_pays_any_cost_to_try_what_is_new(rule, cost):
    agent = make_agent(4, value_scale="auto", gamma=0.99, exploration=rule())
    for _ in range(3):
        agent.fit_posterior(chain(0.0, cost))
    actions = agent.collect_policy.action(first_steps(one_hot([0, 1] * 20, 4))).action
    assert not np.any(np.delete(actions, np.s_[3::4]))
    if cost:
        assert np.all(actions[3::4])  # Every fourth environment collects without optimism.
        assert agent.policy.action(first_steps(one_hot([0, 1], 4))).action.numpy().all()


@pytest.mark.parametrize(("paid", "greedy"), [(0, 2), (6, 4), (12, 6)])
@pytest.mark.parametrize("goal", [0.0, 0.01])
def test_more_environments_collect_greedily_where_rewards_come_before_the_end(goal, paid, greedy):
    """Of ten episodes. At their start, action 0 ends one, and action 1 pays to see a new state."""
    agent = make_agent(3, value_scale="auto", exploration=per.EpsilonGreedy(0.0))
    states, actions = one_hot([[0, 2]] * 10 + [[0, 1]] * 10 + [[2, 2]] * 20, 3), [0, 1, 0, 1]
    actions, discounts = np.repeat(actions, 10), np.repeat([0, 1, 1, 1], 10)
    rewards = [goal] * 10 + [-0.01] * 10 + [1.0] * paid + [0.0] * (20 - paid)
    for _ in range(3):
        agent.fit_posterior(items(windows(states, actions, rewards, discounts)).repeat(20))
    taken = agent.collect_policy.action(first_steps(one_hot([0] * 8, 3))).action
    assert np.sum(taken == 0) == greedy


@pytest.mark.parametrize("rule", RULES)
def test_an_action_that_leads_nowhere_is_given_up_for_the_episode(rule):
    def play(steps, **options):
        agent = make_agent(2, value_scale="auto", gamma=0.5, exploration=rule(), **options)
        bandit = windows(one_hot([[0, 1], [0, 1]], 2), [0, 1], [1.0, 0.99], 0)
        agent.fit_posterior(items(bandit).repeat(20))
        actions, state = [], agent.collect_policy.get_initial_state(1)
        for step in steps:
            action, state, _ = agent.collect_policy.action(step(one_hot([0], 2)), state)
            actions.append(int(action[0]))
        return actions

    episode = [first_steps, *[mid_steps] * 29]
    assert not any(play(episode, repeat_penalty=0, advantage_learning=0))
    first, second = np.split(np.array(play(episode * 2, advantage_learning=0)), 2)
    assert not any([*first[:2], *second[:2]])
    assert first.any()
    assert second.any()


def test_before_any_reward_errors_of_the_fit_do_not_rule_out_a_rarely_tried_action():
    network = per.MlpFourierFeatures(tf.TensorSpec([3]), (8,), 16, seed=0)
    agent = make_agent(network=network, value_scale="auto", gamma=0.99, use_bias=True)
    starts = np.random.default_rng(0).normal(size=(2000, 2, 3)).astype(np.float32)
    experience = windows(starts, np.arange(2000) % 10 == 0, 0, 1)
    for _ in range(6):
        agent.fit_posterior(items(experience))
    steps = first_steps(starts[:400, 0])
    assert 0.4 < np.mean(agent.collect_policy.action(steps).action) < 0.7
    acting = agent._refit.acting
    often, rarely = np.mean(acting.exploring_values(acting.encode(steps.observation)[0]), 0)
    assert rarely == pytest.approx(often, rel=1e-3)


def test_the_scale_follows_the_rewards_up_and_never_falls():
    agent, scales = make_agent(4, value_scale="auto", gamma=0.9), []
    for reward in (0.0, 1e-3, 50.0, 1.0):
        for _ in range(2):
            agent.fit_posterior(chain(reward))
        scales.append(agent.value_scale)
        if reward == scales[-1]:
            mean = agent.action_statistics(one_hot([0], 4)).mean
            assert float(mean[0, 0]) == pytest.approx(0.81 * reward, rel=0.02)
    assert scales == pytest.approx([1, 1e-3, 50, 50])


def test_the_rewards_units_change_nothing():
    outcomes, experience = [], random_windows(64, discount=0.9)
    for scale in (1e-3, 1e3):
        network = per.MlpFourierFeatures(tf.TensorSpec([3]), (8,), 16, seed=0)
        rule = per.InformationDirected()
        agent = make_agent(network=network, value_scale="auto", use_bias=True, exploration=rule)
        scaled, states = experience._replace(reward=experience.reward * scale), np.eye(3, dtype="f")
        for _ in range(2):
            errors = agent.train(scaled).extra.td_error
            agent.fit_posterior(items(scaled))
        mean, std, _, gain, _ = agent.action_statistics(states)
        outcomes.append([errors, mean / scale, std / scale, gain, agent.value_scale / scale])
    for small, large in zip(*outcomes, strict=True):
        np.testing.assert_allclose(small, large, rtol=2e-3, atol=1e-4)


def test_its_errors_are_a_value_agents_and_with_many_states_so_are_its_greedy_values():
    with observations.normalizing(None):
        agent = factories.make_agent(per.bdqn_agent, spaces.Box(-9, 9, (3,)), value_scale="auto")
    agent.initialize()
    experience = random_windows(400, discount=0.9)
    starts, ends = tf.unstack(experience.observation, axis=1)
    normalizer.find(agent).update(starts)
    for _ in range(3):
        agent.train(experience)
    agent._refit.before_step(experience, tf.constant(0))  # The lagged network catches up.

    def network(states):
        return agent._online.values(agent._online.encode(states)[0]).numpy().astype(float)

    def soft(values):
        return 0.03 * np.logaddexp(*(values.T / 0.03))

    own, unit = network(starts)[range(400), experience.action[:, 0]], float(agent.reward_unit())
    bonus = 0.9 * np.clip(own - soft(network(starts)), -1, 0)
    expected = experience.reward[:, 0] / unit + bonus + 0.81 * soft(network(ends)) - own
    np.testing.assert_allclose(agent.loss(experience).extra.td_error, expected, atol=1e-4)

    agent.fit_posterior(items(experience))
    before = agent.action_statistics(starts)
    np.testing.assert_allclose(before.mean, unit * network(starts), atol=1e-4)
    normalizer.find(agent).update(starts + 5)  # The policies keep the statistics of the refit.
    np.testing.assert_array_equal(agent.action_statistics(starts).std, before.std)


def test_a_refit_asks_for_as_many_items_as_hold_its_limit_of_states_and_counts_the_rest():
    agent = make_agent(value_scale="auto")
    assert agent.refit_items == auto._MOST_STATES // 2
    agent.fit_posterior(items(random_windows(10)).repeat(50))
    assert agent.refit_items == 25 * auto._MOST_STATES
    deviations = []
    for total in (2000, 200_000):
        agent.fit_posterior(items(random_windows(2000)), total)
        deviations.append(agent.refit_metrics["std_replayed"] / agent.refit_metrics["noise_std"])
    assert agent.refit_items == auto._MOST_STATES // 2
    assert deviations[0] / deviations[1] == pytest.approx(10, rel=0.01)
    assert agent.refit_period == 24 * 8


def test_a_refit_asks_for_fewer_large_observations():
    network = per.MlpFeatures(tf.TensorSpec([2**16]), (2,))
    agent = make_agent(2**16, network=network, value_scale="auto")
    assert agent.refit_items * 2 * 4 * 2**16 == 512 << 20


def test_refits_are_rarer_with_more_actions():
    agent = make_agent(num_actions=6, value_scale="auto")
    agent.fit_posterior(items(random_windows(2000)))
    assert agent.refit_period == 24 * 16


def test_a_rare_state_that_pays_again_and_again_raises_the_scale_to_its_value():
    agent = make_agent(2, value_scale="auto", gamma=0.95)
    states = one_hot([[0, 0]] * 1000 + [[1, 1]] * 6, 2)
    experience = items(windows(states, np.arange(1006) % 2, states[:, 0, 1], 1))
    for _ in range(12):
        agent.fit_posterior(experience)
    np.testing.assert_allclose(agent.action_statistics(one_hot([1], 2)).mean, 20, rtol=0.02)


def test_with_fixed_features_it_keeps_a_reward_that_the_refits_sample_lacks():
    features = per.MlpFeatures(tf.TensorSpec([3]), ())
    options = {"use_bias": True, "optimizer": tf.keras.optimizers.Adam(0.01)}
    agent = make_agent(network=features, value_scale="auto", **options)
    unpaid = random_windows(100, discount=0.0)
    unpaid = unpaid._replace(reward=0 * unpaid.reward)
    for _ in range(20):
        agent.train(unpaid._replace(reward=tf.cast(unpaid.action, tf.float32)))
    agent.fit_posterior(items(unpaid))
    assert agent.policy.action(first_steps(unpaid.observation[:, 0])).action.numpy().all()


@pytest.mark.reverb
def test_it_takes_a_mask_and_a_dict_on_reverb_and_resumes(tmp_path):
    settings = {"env": tasks.Cards, "action_mask": "action_mask", "buffer": "reverb"}
    bindings = ["make_train_step.jit_compile = False", "Experiment.gamma = 0.1"]
    with per.train(per.load_config("bdqn", bindings, steps=400, **settings), tmp_path) as run:
        assert run.metrics[-1]["eval_return"] == 4
    with per.load_run(tmp_path, run.experiment) as loaded:
        np.testing.assert_equal(values(loaded.agent.variables), values(run.agent.variables))
