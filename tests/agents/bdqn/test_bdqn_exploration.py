import functools
import itertools

import numpy as np
import pytest
import tensorflow as tf
from tf_agents.drivers import dynamic_step_driver, py_driver
from tf_agents.environments import suite_gym, tf_py_environment
from tf_agents.policies import policy_saver, py_tf_eager_policy
from tf_agents.trajectories import time_step as ts

from per_tfagents.agents.bdqn.exploration import (
    EpsilonGreedy,
    InformationDirected,
    ThompsonSampling,
    UpperConfidenceBound,
)
from per_tfagents.agents.bdqn.networks import MlpFeatures
from tests.agents.bdqn.bdqn_helpers import (
    first_steps,
    items,
    make_agent,
    mid_steps,
    one_hot,
    random_windows,
    windows,
)

RULES = [ThompsonSampling, UpperConfidenceBound, InformationDirected, EpsilonGreedy]
MEAN, STD = np.array([1.0, 0.8, 0.0]), np.array([0.1, 0.5, 1.0])


def observe(count=1, mask=(1, 1, 1)):
    return {"state": np.ones((count, 1), np.float32), "mask": np.tile(np.int32(mask), (count, 1))}


@functools.cache
def fitted():
    """One state whose three actions have the posterior MEAN and STD: 99, 3 and 0 rows."""
    agent = make_agent(1, 3, masked=True)
    action = np.repeat([0, 1], [99, 3])
    observation = {key: np.stack([value] * 2, 1) for key, value in observe(102).items()}
    reward = np.array([100 / 99, 0.8 * 4 / 3])[action]
    agent.fit_posterior(items(windows(observation, action, reward, 0.0)))
    return agent


def bandit(exploration, **kwargs):
    """An agent that has copied that posterior, as an actor does."""
    agent = make_agent(1, 3, masked=True, exploration=exploration, **kwargs)
    agent.collect_policy.update(fitted().collect_policy)
    return agent


def shares(policy, mask=(1, 1, 1)):
    actions = policy.action(first_steps(observe(20_000, mask))).action
    return np.bincount(actions, minlength=3) / 20_000


def test_statistics_by_hand():
    statistics = bandit(InformationDirected(1.0, rho=0.5)).action_statistics(observe())
    regret, gain = np.array([0.4, 1.0, 2.3]), np.log([1.04, 2, 5]) + 1e-5
    expected = [MEAN, STD, regret, gain, regret**2 / gain]
    np.testing.assert_allclose(np.concatenate(statistics), expected, rtol=1e-5)


def test_regret_is_against_allowed_actions_only():
    statistics = bandit(InformationDirected(1.0)).action_statistics(observe(mask=(1, 0, 1)))
    np.testing.assert_allclose(statistics.regret[0, ::2], [0.2, 2.1], rtol=1e-5)


def test_noise_joins_the_variance_only_on_request():
    statistics = bandit(UpperConfidenceBound(), include_noise=True).action_statistics(observe())
    np.testing.assert_allclose(statistics.std[0] ** 2, STD**2 + 1, rtol=1e-5)


@pytest.mark.parametrize(
    ("rule", "action"),
    [
        (UpperConfidenceBound(0.4), 0),  # 1.04, 1.0, 0.4
        (UpperConfidenceBound(0.6), 1),  # 1.06, 1.1, 0.6; with variances it would be 0
        (UpperConfidenceBound(2.0), 2),  # 1.2, 1.8, 2.0
        (InformationDirected(0.1, rho=1.0), 0),  # 0.04, 0.30, 1.78
        (InformationDirected(1.0, rho=0.5), 1),  # 4.08, 1.44, 3.29
        (InformationDirected(1.0, rho=0.01), 0),  # 0.03, 0.13, 0.57
        (EpsilonGreedy(0.0), 0),
    ],
)
def test_rules_by_hand(rule, action):
    assert shares(bandit(rule).collect_policy)[action] == 1


def test_thompson_sampling_picks_each_action_as_often_as_it_is_best():
    agent = bandit(ThompsonSampling())
    best = np.random.default_rng(0).normal(MEAN, STD, (400_000, 3)).argmax(1)
    np.testing.assert_allclose(shares(agent.collect_policy), np.bincount(best) / 4e5, atol=0.015)
    assert shares(agent.policy)[0] == 1


def test_thompson_draws_have_the_posterior_covariance():
    # With correlated weights, P(action 0) must still be Phi((m_0 - m_1) / sqrt(v_0 + v_1)).
    agent = make_agent(2)
    observation = np.float32([[[1, 0.9]] * 2, [[3, 3.1]] * 2])
    agent.fit_posterior(items(windows(observation, [0, 1], [2.0, -2.0], 0.0)))
    for state in np.float32([[1, 0], [0, 1], [1, -0.5]]):
        mean, std = (x[0].numpy() for x in agent.action_statistics(state[None])[:2])
        expected = 0.5 + 0.5 * tf.math.erf((mean[0] - mean[1]) / np.sqrt(2 * np.sum(std**2)))
        actions = agent.collect_policy.action(first_steps(np.tile(state, (20_000, 1)))).action
        assert np.mean(actions == 0) == pytest.approx(float(expected), abs=0.015)


def test_epsilon_greedy_is_uniform_over_allowed_actions_and_follows_a_schedule():
    epsilon = tf.Variable(0.3)
    policy = bandit(EpsilonGreedy(lambda: epsilon)).collect_policy
    np.testing.assert_allclose(shares(policy), [0.8, 0.1, 0.1], atol=0.015)
    epsilon.assign(1.0)
    np.testing.assert_allclose(shares(policy, (0, 1, 1)), [0, 0.5, 0.5], atol=0.015)


@pytest.mark.parametrize("rule", RULES)
def test_masked_actions_are_never_picked_under_xla(rule):
    agent = bandit(rule())
    masks = np.int32([[0, 0, 1], [0, 1, 0], [0, 1, 1], [1, 0, 1], [1, 0, 0], [0, 1, 1]] * 100)
    observation = {**observe(600), "mask": masks}
    observation["state"][::7] = np.nan
    for policy in (agent.collect_policy, agent.policy):
        act = tf.function(policy.action, jit_compile=True, autograph=False)
        actions = act(first_steps(observation), policy.get_initial_state(600)).action
        assert masks[np.arange(600), actions].all()


def test_a_draw_lasts_until_its_own_episode_ends():
    policy = bandit(ThompsonSampling()).collect_policy
    start = policy.action(first_steps(observe(200)))
    restarted = np.arange(200) < 100
    step_type = tf.where(restarted, ts.StepType.FIRST, ts.StepType.MID)
    step = policy.action(mid_steps(observe(200))._replace(step_type=step_type), start.state)
    changed = (step.action != start.action).numpy()
    assert changed[restarted].sum() > 30 and not changed[~restarted].any()


def test_a_draw_is_renewed_every_k_steps():
    policy = bandit(ThompsonSampling(resample_period=3)).collect_policy
    state, actions = (), []
    for _ in range(7):
        action, state, _ = policy.action(mid_steps(observe(100)), state)
        actions.append(action)
    assert np.diff(actions, axis=0).any(axis=1).tolist() == [False, False, True] * 2


@pytest.mark.parametrize("jit_compile", [False, True])
def test_seeded_policies_repeat_and_others_differ(jit_compile):
    def actions(global_seed=None, **kwargs):
        tf.random.set_seed(global_seed)
        policy = make_agent(exploration=EpsilonGreedy(1.0), **kwargs).collect_policy
        act = tf.function(policy.action, jit_compile=jit_compile, autograph=False)
        return [act(first_steps(one_hot([0] * 50))).action.numpy().tolist() for _ in range(2)]

    seeded = actions(seed=1)
    assert seeded[0] != seeded[1]
    assert seeded == actions(seed=1)
    assert actions(5, seed=None) == actions(5, seed=None) != actions(seed=None)


def test_actors_that_copy_the_variables_keep_their_own_draws():
    actors = [bandit(ThompsonSampling(), seed=seed) for seed in (1, 2)]
    a, b = (actor.collect_policy.action(first_steps(observe(100))).action for actor in actors)
    assert np.any(a != b)


def test_statistics_are_policy_info_only_on_request():
    assert make_agent().collect_data_spec.policy_info == ()
    agent = bandit(ThompsonSampling(), emit_action_statistics=True)
    info = agent.collect_policy.action(first_steps(observe())).info
    np.testing.assert_allclose(info, agent.action_statistics(observe()))
    assert agent.collect_data_spec.policy_info.ids_score.shape == [3]


def test_traced_and_exported_policies_act_like_the_live_ones(tmp_path):
    agent = make_agent(network=MlpFeatures(tf.TensorSpec([3]), (8,), seed=0), use_bias=True)
    steps = mid_steps(random_windows(200).observation[:, 0])
    cases = []
    for name in ("policy", "collect_policy"):
        policy = getattr(agent, name)
        saver = policy_saver.PolicySaver(policy)
        saver.save(str(tmp_path / name))
        loaded = py_tf_eager_policy.SavedModelPyTFEagerPolicy(
            str(tmp_path / name), load_specs_from_pbtxt=True, batch_time_steps=False
        )
        state = policy.action(steps).state
        traced = tf.function(policy.action, autograph=False)
        before = traced(steps, state).action
        np.testing.assert_array_equal(loaded.action(steps, state).action, before)
        cases.append((policy, saver, loaded, state, traced, before))

    agent.train(random_windows())
    agent.fit_posterior(items(random_windows()))
    for policy, saver, loaded, state, traced, before in cases:
        after = policy.action(steps, state).action
        assert np.any(after != before)
        np.testing.assert_array_equal(traced(steps, state).action, after)
        saver.save_checkpoint(str(tmp_path / "checkpoint"))
        loaded.update_from_checkpoint(str(tmp_path / "checkpoint"))
        np.testing.assert_array_equal(loaded.action(steps, state).action, after)

    # Loading a checkpoint must not rewind an exported collect policy to draws it has used.
    draws = []
    for _ in range(2):
        loaded.update_from_checkpoint(str(tmp_path / "checkpoint"))
        draws.append(loaded.action(first_steps(steps.observation), state).action)
    assert np.any(draws[0] != draws[1])


def test_stock_drivers_collect_what_the_agent_trains_on():
    env = suite_gym.load("CartPole-v1")
    tf_env = tf_py_environment.TFPyEnvironment(suite_gym.load("CartPole-v1"))
    agent = make_agent(4, time_step_spec=tf_env.time_step_spec(), emit_action_statistics=True)
    steps = []
    policy = py_tf_eager_policy.PyTFEagerPolicy(agent.collect_policy, use_tf_function=True)
    driver = py_driver.PyDriver(env, policy, [steps.append], max_episodes=3)
    driver.run(env.reset())
    driver.run(env.reset(), policy.get_initial_state(None))
    pairs = [tf.nest.map_structure(lambda *x: np.stack(x), *p) for p in itertools.pairwise(steps)]
    experience = tf.nest.map_structure(lambda *x: tf.constant(np.stack(x)), *pairs)
    assert np.isfinite(agent.train(experience).loss)
    agent.fit_posterior(items(experience))

    run = dynamic_step_driver.DynamicStepDriver(tf_env, agent.collect_policy, num_steps=5).run
    _, (noise, _) = tf.function(run, autograph=False)()
    assert np.all(noise != 0)


def test_policies_take_a_time_step_without_a_batch_axis():
    agent = make_agent()
    step = ts.restart(tf.ones(3))
    assert agent.collect_policy.action(step).action.shape == []
    assert agent.policy.distribution(step).action.mode() == agent.policy.action(step).action


@pytest.mark.parametrize(
    ("rule", "name", "value"),
    [
        (ThompsonSampling, "resample_period", 0),
        (UpperConfidenceBound, "n_stds", -1.0),
        (InformationDirected, "n_stds", np.nan),
        (InformationDirected, "rho", 0.0),
        (EpsilonGreedy, "epsilon", 1.5),
    ],
)
def test_bad_arguments_are_named(rule, name, value):
    with pytest.raises(ValueError, match=name):
        rule(**{name: value})
