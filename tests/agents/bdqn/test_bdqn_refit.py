import numpy as np
import pytest
import tensorflow as tf
from tf_agents.networks import sequential
from tf_agents.trajectories import time_step as ts

from per_tfagents.agents.bdqn.exploration import UpperConfidenceBound
from per_tfagents.agents.bdqn.networks import MlpFeatures
from tests.agents.bdqn.bdqn_helpers import (
    items,
    make_agent,
    one_hot,
    random_windows,
    values,
    windows,
)


def posterior(agent, observation):
    return np.array(agent.action_statistics(observation)[:2])


def test_every_form_of_dataset_gives_the_closed_form_on_the_present_features():
    network = MlpFeatures(tf.TensorSpec([3]), (6,), seed=0)
    agent = make_agent(network=network, use_bias=True, prior_variance=2.0, noise_variance=0.25)
    experience = random_windows(50, discount=0.0)
    states, action, reward = (
        experience.observation[:, 0],
        *values([experience.action[:, 0], experience.reward[:, 0]]),
    )
    bare = items(experience)
    with_info = items((experience, {"key": np.arange(50)}))

    for dataset in (bare, with_info, bare.batch(16), with_info.batch(7)):
        agent.train(experience)
        agent.fit_posterior(dataset)
        features = np.c_[network(states)[0], np.ones(50)]
        for a in range(2):
            own = features[action == a]
            covariance = np.linalg.inv(np.eye(7) / 2 + own.T @ own / 0.25)
            mean = features @ covariance @ own.T @ reward[action == a] / 0.25
            std = np.diag(features @ covariance @ features.T) ** 0.5
            np.testing.assert_allclose(posterior(agent, states)[..., a], [mean, std], atol=1e-5)


def test_the_first_sweep_fits_the_targets_of_training():
    agent = make_agent(noise_variance=1e-9, optimism=0.5, gamma=0.9, target_update_period=100)
    experience = windows(one_hot([[0, 1], [1, 2]]), [0, 1], [1.0, 2.0], 1.0)
    agent.train(experience)
    states = one_hot([0, 1])
    targets = np.diag(posterior(agent, states)[0]) + agent.loss(experience).extra.td_error
    agent.fit_posterior(items(experience))
    np.testing.assert_allclose(np.diag(posterior(agent, states)[0]), targets, rtol=1e-5)


@pytest.mark.parametrize("value_scale", [None, 1.0])
def test_new_datasets_cause_no_new_traces(value_scale):
    traces = []

    def features(observation):
        traces.append(tf.inside_function())
        return observation

    network = sequential.Sequential([tf.keras.layers.Lambda(features)])
    agent = make_agent(network=network, refit_sweeps=2, value_scale=value_scale)
    agent.fit_posterior(items(random_windows(5)))
    assert any(traces)
    traces.clear()
    for count in (9, 20):
        agent.fit_posterior(items(random_windows(count)).batch(7))
    assert not traces


@pytest.mark.parametrize(("forgetting_factor", "rows"), [(0.0, 4), (0.5, 6)])
def test_the_forgetting_factor_sets_what_old_evidence_counts(forgetting_factor, rows):
    agent = make_agent(forgetting_factor=forgetting_factor, refit_sweeps=3)
    for _ in range(2):
        agent.fit_posterior(items(windows(one_hot([[0, 0]] * 4), 0, 1.0, 0.0)))
    expected = [[rows / (rows + 1), 0], [(rows + 1) ** -0.5, 1]]
    np.testing.assert_allclose(posterior(agent, one_hot([0]))[:, 0], expected, rtol=1e-6)


def test_dependent_features_that_swamp_the_prior_still_fit():
    agent = make_agent(2)
    # In float64, 2^80 + 1 is 2^80: the precision is exactly singular.
    state = np.full((1, 2, 2), 2.0**40, np.float32)
    agent.fit_posterior(items(windows(state, 0, 1.0, 0.0)))
    assert posterior(agent, state[:, 0])[0, 0, 0] == pytest.approx(1, rel=1e-3)


def test_a_further_sweep_bootstraps_from_the_end_of_the_window():
    agent = make_agent(4, 1, n_step_update=2, gamma=0.5, refit_sweeps=2, noise_variance=1e-9)
    experience = windows(one_hot([[0, 1, 2], [2, 3, 3]], 4), 0, [[1, 2], [8, 0]], [[1, 1], [0, 0]])
    agent.fit_posterior(items(experience))
    np.testing.assert_allclose(posterior(agent, one_hot([0], 4))[0], 1 + 1 + 8 / 4, rtol=1e-6)


def test_boundary_steps_are_not_evidence():
    agent = make_agent()
    agent.fit_posterior(
        items(windows(one_hot([[0, 0]] * 2), [0, 1], 2.0, 0.0, [1, ts.StepType.LAST]))
    )
    np.testing.assert_allclose(posterior(agent, one_hot([0]))[:, 0], [[1, 0], [0.5**0.5, 1]], 1e-6)


@pytest.mark.parametrize(("optimism", "allowed", "value"), [(0, 1, 0), (2, 1, 0.25), (2, 0, 0)])
def test_sweeps_carry_distant_uncertainty_back(optimism, allowed, value):
    # A chain 0, 1, 2, 3 without rewards, in which only action 1 of state 3 is untried.
    agent = make_agent(
        4, masked=True, optimism=optimism, gamma=0.5, refit_sweeps=5, noise_variance=1e-10
    )
    states = one_hot([[0, 1], [1, 2], [2, 3]] * 2 + [[3, 3]], 4)
    mask = np.where(states[..., 3:], np.int32([1, allowed]), 1)
    experience = windows({"state": states, "mask": mask}, [0, 0, 0, 1, 1, 1, 0], 0.0, [1] * 6 + [0])
    agent.fit_posterior(items(experience).batch(3))
    start = {"state": states[:1, 0], "mask": mask[:1, 0]}
    np.testing.assert_allclose(posterior(agent, start)[0], value, atol=1e-4)
    np.testing.assert_allclose(agent.loss(experience).extra.td_error, 0, atol=1e-4)


def test_optimism_explores_deep_sea():
    deep_sea = pytest.importorskip("bsuite.environments.deep_sea")
    size = 9
    env = deep_sea.DeepSea(size, mapping_seed=0)
    agent = make_agent(
        size**2,
        exploration=UpperConfidenceBound(),
        optimism=1.0,
        refit_sweeps=size,
        noise_variance=1e-4,
        prior_variance=4.0,
    )
    states = np.eye(size**2, dtype=np.float32)
    cells = ts.restart(tf.constant(states), batch_size=size**2)
    rows = []

    def play(policy):
        actions = policy.action(cells).action.numpy()
        step = env.reset()
        while not step.last():
            observation = step.observation.ravel()
            action = actions[observation.argmax()]
            step = env.step(action)
            rows.append(
                ([observation, step.observation.ravel()], action, step.reward, step.discount)
            )
        return step.reward > 0.5

    for _ in range(70):
        play(agent.collect_policy)
        agent.fit_posterior(items(windows(*map(np.array, zip(*rows, strict=True)))).batch(1024))
    assert play(agent.policy)


GOOD = random_windows()


@pytest.fixture(scope="module")
def fitted():
    agent = make_agent(refit_sweeps=4, forgetting_factor=0.5)
    agent.fit_posterior(items(GOOD))
    return agent


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (
            items(GOOD).concatenate(items(GOOD._replace(reward=GOOD.reward * np.nan))).batch(32),
            "not finite",
        ),
        (items(GOOD._replace(observation=GOOD.observation * np.inf)), "not finite"),
        (items(GOOD._replace(discount=GOOD.discount * 1e20)), "diverged"),
        (items(GOOD._replace(action=GOOD.action + 1)), "outside the action spec"),
        (items(GOOD._replace(observation=GOOD.observation[..., :2])), "observation does not fit"),
        (items(GOOD).take(0), "no transitions"),
        (items(GOOD._replace(step_type=GOOD.step_type * 0 + ts.StepType.LAST)), "no transitions"),
        (items(GOOD).repeat(), "never ends"),
        (items(GOOD).unbatch(), r"n_step_update \+ 1 = 2"),
        (items(windows(one_hot([[0, 1, 2]]), 0, 0.0, 1.0)), r"n_step_update \+ 1 = 2"),
        (items(GOOD.observation), "must yield Trajectory"),
        (GOOD, "tf.data.Dataset"),
    ],
)
def test_a_bad_dataset_raises_and_changes_nothing(fitted, dataset, message):
    before = values(fitted.variables)
    with pytest.raises((ValueError, TypeError), match=message):
        fitted.fit_posterior(dataset)
    np.testing.assert_equal(values(fitted.variables), before)


def test_a_refit_writes_a_histogram_for_each_statistic_and_action(tmp_path):
    agent = make_agent()
    agent.train(GOOD)
    writer = tf.summary.create_file_writer(str(tmp_path))
    with writer.as_default():
        agent.fit_posterior(items(GOOD))
    writer.close()
    events = tf.compat.v1.train.summary_iterator(str(next(tmp_path.iterdir())))
    written = {(value.tag, event.step) for event in events for value in event.summary.value}
    names = ("mean", "std", "regret", "information_gain", "ids_score")
    assert written == {(f"Posterior/{name}/action_{a}", 1) for name in names for a in (0, 1)}
