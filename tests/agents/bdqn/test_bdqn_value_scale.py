"""A BDQN that is given only the size of its values, and one that estimates its noise."""

import numpy as np
import pytest
import tensorflow as tf

import per_tfagents as per
from per_tfagents.agents.bdqn import optimistic, table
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


def chain(rewards, ends=True, **options):
    """An agent that has only ever taken action 0, which leads from each state to the next."""
    count = len(rewards)
    agent = make_agent(count + 1, gamma=0.9, **{"refit_sweeps": 2 * count} | options)
    states = one_hot([[state, state + 1] for state in range(count)], count + 1)
    return agent, windows(states, 0, rewards, [1] * (count - 1) + [not ends])


def explored(agent, states):
    """What the collect policy does when its draws are all but zero."""
    return agent.collect_policy.action(first_steps(states)).action.numpy().tolist()


@pytest.mark.parametrize(("width", "size"), [(4, 1e-3), (300, 1e3)])
def test_the_prior_is_about_values_whatever_the_features(width, size):
    network = per.MlpFeatures(tf.TensorSpec([3]), (width,), seed=0)
    agent = make_agent(network=network, value_scale=7.0, use_bias=True)
    statistics = agent.action_statistics(size * np.random.default_rng(0).normal(size=(20, 3)))
    np.testing.assert_allclose(statistics.std, 7.0, rtol=1e-4)
    np.testing.assert_array_equal(statistics.mean, 0)


def test_scaling_the_rewards_with_value_scale_changes_nothing():
    outcomes, experience = [], random_windows(64, discount=0.9)
    for scale in (0.01, 100.0):
        network = per.MlpFourierFeatures(tf.TensorSpec([3]), (8,), 16, seed=0)
        agent = make_agent(network=network, value_scale=2 * scale, use_bias=True)
        scaled, states = experience._replace(reward=experience.reward * scale), np.eye(3, dtype="f")
        for _ in range(2):
            errors = agent.train(scaled).extra.td_error
            agent.fit_posterior(items(scaled))
        mean, std = agent.action_statistics(states)[:2]
        noise = agent.noise_variance / scale**2
        outcomes.append([errors, mean / scale, std / scale, noise, explored(agent, states)])
    for small, large in zip(*outcomes, strict=True):
        np.testing.assert_allclose(small, large, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("value_scale", "noise_std"), [(10.0, 0.2), (10.0, 4.0), (None, 0.2)])
def test_the_noise_is_estimated_and_the_intervals_cover_the_truth(value_scale, noise_std):
    random, cells = np.random.default_rng(0), np.arange(600).repeat(6)
    truth, states = random.normal(0, 10, (60, 10)), one_hot(range(60), 60)
    rewards = random.normal(truth.ravel()[cells], noise_std)
    options = {"value_scale": value_scale} if value_scale else {"prior_variance": 100.0}
    agent = make_agent(60, 10, noise_variance="auto", **options)
    agent.fit_posterior(
        items(windows(states[cells // 10, None].repeat(2, 1), cells % 10, rewards, 0))
    )
    assert agent.noise_variance**0.5 == pytest.approx(noise_std, rel=0.07)
    mean, std = agent.action_statistics(states)[:2]
    # Of 600 intervals, the share has a standard deviation of 0.009.
    assert np.mean(np.abs(mean - truth) < 1.96 * std) == pytest.approx(0.95, abs=0.03)
    metrics = agent.refit_metrics
    assert metrics["noise_std"] == pytest.approx(agent.noise_variance**0.5)
    expected = [(count / agent.noise_variance + 1 / 100) ** -0.5 for count in (6, 5)]
    assert [metrics["std_replayed"], metrics["std_new"]] == pytest.approx(expected, rel=1e-3)


def test_optimism_leads_to_the_untried_and_leaves_the_greedy_values_alone():
    rule = per.UpperConfidenceBound(0.0)
    agent, experience = chain([-0.1, -0.1, 0.5], value_scale=2.0, exploration=rule)
    giving_up = windows(one_hot([[0, 3], [1, 3]], 4), 1, [0.3, 0.3], 0)
    agent.fit_posterior(items(experience).concatenate(items(giving_up)))
    states = one_hot([0, 1, 2], 4)
    mean = agent.action_statistics(states).mean
    np.testing.assert_allclose(mean, [[0.215, 0.3], [0.35, 0.3], [0.5, 0]], atol=0.01)
    assert agent.policy.action(first_steps(states)).action.numpy().tolist() == [1, 0, 0]
    # Action 1 is untried in state 2, and so is promised value_scale and no more.
    assert explored(agent, states[:2]) == [0, 0]
    hoped = 2.0 * agent._target.exploring_values(states)[:2, 0]
    np.testing.assert_allclose(hoped, [-0.1 + 0.9 * 1.7, -0.1 + 0.9 * 2.0], atol=0.08)


def test_advantage_learning_widens_small_gaps_and_keeps_the_best_value():
    agent = make_agent(1, 3, value_scale=10.0, advantage_learning=0.5, refit_sweeps=20)
    experience = windows(one_hot([[0, 0]] * 3, 1), [0, 1, 2], [10.0, 9.8, 0.0], 0)
    for _ in range(2):
        agent.fit_posterior(items(experience).repeat(50))
    mean = agent.action_statistics(one_hot([0], 1)).mean
    # A gap g settles at g / (1 - 0.5). Of a wide gap, only a tenth of the value scale counts.
    np.testing.assert_allclose(mean, [[10.0, 9.6, -0.5]], atol=0.01)


def test_a_masked_action_earns_no_bonus():
    agent, experience = chain([0.0, 0.5], value_scale=2.0, masked=True)
    mask = np.broadcast_to(np.int32([1, 0]), (2, 2, 2))
    experience = experience._replace(observation={"state": experience.observation, "mask": mask})
    for _ in range(2):
        agent.fit_posterior(items(experience))
    assert agent.refit_metrics["bonus_share"] < 0.02


def test_a_window_is_cut_at_an_exploring_action_and_at_the_end_of_its_episode():
    acts = np.array([[True] * 3] * 3 + [[True, False, False]])
    actions = np.array([[1, 0, 0], [1, 0, 1], [1, 1, 0], [1, 0, 0]])
    rows = table.Windows(
        np.tile(np.arange(4), (4, 1)), actions, np.tile([1.0, 2, 3], (4, 1)), acts * 0 + 0.5, acts
    )
    state_values = np.array([0.0, 10, 20, 40])
    action_values = state_values[:, None] - [0.1, 1.0]
    returns = optimistic.window_returns(rows, action_values, state_values, np.full((4, 2), 0.2))
    assert returns.tolist() == [1 + 1 + 0.75 + 5, 1 + 1 + 5, 1 + 5, 1 + 5]


def test_gradient_steps_change_no_value_until_the_next_refit_and_a_bad_refit_changes_nothing():
    network = per.MlpFourierFeatures(tf.TensorSpec([3]), (8,), 8, seed=0)
    agent, experience = make_agent(network=network, value_scale=1.0), random_windows()
    agent.fit_posterior(items(experience))
    before = values(agent.collect_policy.variables())
    losses = [agent.train(experience).loss for _ in range(3)]
    assert losses[-1] < losses[0]
    with pytest.raises(ValueError, match="not finite"):
        agent.fit_posterior(items(experience._replace(reward=experience.reward * np.nan)))
    np.testing.assert_equal(values(agent.collect_policy.variables()), before)
    agent.fit_posterior(items(experience))
    np.testing.assert_equal(values(agent._target.network.variables), values(network.variables))


def test_the_refit_period_grows_with_the_distinct_states():
    agent = make_agent(value_scale=1.0, refit_period=10, max_refit_period=50)
    few = items(random_windows(10)).repeat(500)
    periods = []
    for dataset in (few, items(random_windows(1100)), items(random_windows(4100))):
        agent.fit_posterior(dataset)
        periods.append(agent.refit_period)
    assert periods == [10, 20, 50]


@pytest.mark.parametrize(
    ("rewards", "message"),
    [([0.0] * 4, "exploration has died"), ([3.0] * 4, "outgrown value_scale=1")],
)
def test_each_warning_comes_once(rewards, message, recwarn):
    agent = make_agent(2, value_scale=1.0)
    experience = windows(one_hot([[0, 1], [0, 1], [1, 0], [1, 0]], 2), [0, 1, 0, 1], rewards, 0)
    for _ in range(2):
        agent.fit_posterior(items(experience).repeat(3))
    assert not recwarn.list
    for _ in range(4):
        agent.fit_posterior(items(experience).repeat(3))
    assert [message in str(warning.message) for warning in recwarn.list] == [True]


def test_thompson_sampling_draws_again_in_a_loop_and_only_there():
    agent = make_agent(8, exploration=per.ThompsonSampling(resample_in_loops=True))

    def draws(path):
        state, found = agent.collect_policy.get_initial_state(1), []
        for index, cell in enumerate(path):
            step = (mid_steps if index else first_steps)(one_hot([cell], 8))
            state = agent.collect_policy.action(step, state).state
            found.append(float(state[0][0, 0, 0]))
        return len(set(found))

    assert draws(range(8)) == 1
    assert draws([0] * 5) == 5
    assert draws([0, 1, 2, 3, 4, 2, 3, 4]) == 2


def test_thompson_targets_choose_the_next_action_under_a_draw():
    shares = []
    for thompson_targets in (False, True):
        agent = make_agent(2, thompson_targets=thompson_targets)
        agent._online.mean.assign([[0, 1.0], [0, 0]])  # Both have a standard deviation of 1.
        agent._target.mean.assign([[0, 0], [0, 1.0]])
        errors = agent.loss(windows(one_hot([[0, 1]] * 4000, 2), 0, 0, 1)).extra.td_error
        shares.append(float(np.mean(errors)))
    assert shares == pytest.approx([0, 0.24], abs=0.03)  # P(N(0, 2) > 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"value_scale": -70}, "value_scale must be a finite number above 0"),
        ({"noise_variance": "automatic"}, "a number or 'auto'"),
        ({"value_scale": 1, "thompson_targets": True}, "need value_scale=None"),
        ({"advantage_learning": 0.5}, "advantage_learning needs value_scale"),
        ({"max_refit_period": 5000}, "needs value_scale"),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        make_agent(**options)


def test_a_given_noise_wins_over_a_restored_estimate(tmp_path):
    saved, agent = make_agent(value_scale=2.0), make_agent(value_scale=2.0, noise_variance=9.0)
    path = tf.train.Checkpoint(agent=saved).write(str(tmp_path / "agent"))
    tf.train.Checkpoint(agent=agent).read(path).assert_consumed()
    agent.fit_posterior(items(random_windows()))
    assert agent.noise_variance == pytest.approx(9.0)
