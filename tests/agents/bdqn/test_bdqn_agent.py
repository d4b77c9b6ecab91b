import numpy as np
import pytest
import tensorflow as tf
from tf_agents.networks import sequential
from tf_agents.specs import tensor_spec
from tf_agents.trajectories import time_step as ts
from tf_agents.utils import common

from per_tfagents.agents.bdqn.exploration import ThompsonSampling
from per_tfagents.agents.bdqn.networks import MlpFeatures
from tests.agents.bdqn.bdqn_helpers import (
    first_steps,
    items,
    make_agent,
    one_hot,
    random_windows,
    values,
    windows,
)

STATES = one_hot([0, 1, 2])


def table(agent):
    return agent.action_statistics(STATES).mean.numpy()


def teach(agent, q):
    """With unit variances, one terminal row of reward 2 q gives the mean q and the variance 1/2."""
    observation = one_hot([[s, s] for s in (0, 0, 1, 1, 2, 2)])
    agent.fit_posterior(items(windows(observation, [0, 1] * 3, 2 * np.ravel(q), 0.0)))


def mlp_agent(**kwargs):
    return make_agent(network=MlpFeatures(tf.TensorSpec([3]), (8,), seed=0), **kwargs)


def test_the_online_heads_choose_and_the_target_heads_evaluate():
    agent = make_agent(gamma=0.5, reward_scale_factor=1.0, target_update_period=100)
    teach(agent, [[0, 0], [10, 4], [0, 0]])
    agent.initialize()
    teach(agent, [[1, 0], [2, 3], [0, 0]])
    experience = windows(one_hot([[0, 1]] * 2), 0, 5.0, [1.0, 0.0])
    loss = agent.loss(experience)
    np.testing.assert_allclose(loss.extra.td_error, [5 + 0.5 * 4 - 1, 5 - 1], rtol=1e-6)
    np.testing.assert_allclose(loss.extra.td_loss, [5.5, 3.5], rtol=1e-6)
    np.testing.assert_allclose(agent.train(experience).extra, loss.extra)


def test_n_step_targets_on_whole_truncated_and_terminated_windows():
    agent = make_agent(gamma=0.5, n_step_update=2, reward_scale_factor=10.0)
    q = table(agent)
    experience = windows(
        one_hot([[0, 1, 2], [0, 1, 1], [0, 1, 1]]),
        action=1,
        reward=[[1, 2], [1, 0], [1, 0]],
        discount=[[1, 1], [1, 2], [0, 2]],
        step_type=[[ts.StepType.MID, last] for last in (1, ts.StepType.LAST, ts.StepType.LAST)],
    )
    targets = [20 + 0.25 * q[2].max(), 10 + 0.5 * q[1].max(), 10]
    np.testing.assert_allclose(agent.loss(experience).extra.td_error, targets - q[0, 1], rtol=1e-6)


def test_optimism_takes_part_in_both_the_choice_and_the_value():
    agent = make_agent(optimism=4.0, gamma=0.5)
    agent.fit_posterior(items(windows(one_hot([[1, 1]] * 3), 0, 4 / 3, 0.0)))
    agent.initialize()
    # In state 1, action 0 is worth 1 + 4 * 0.5 and the untried action 0 + 4 * 1.
    loss = agent.loss(windows(one_hot([[0, 1]] * 2), 0, 0.0, [1.0, 0.0]))
    np.testing.assert_allclose(loss.extra.td_error, [2, 0], atol=1e-6)


def test_targets_never_bootstrap_from_a_masked_action():
    agent = make_agent(masked=True)
    q = agent.action_statistics({"state": STATES, "mask": np.ones((3, 2))}).mean.numpy()
    mask = np.int32([[[1, 1], [1, 0]], [[1, 1], [0, 1]], [[1, 1], [0, 0]]])
    experience = windows({"state": one_hot([[0, 1]] * 3), "mask": mask}, 0, 0.0, [1.0, 1.0, 0.0])
    expected = np.r_[q[1], 0] - q[0, 0]
    np.testing.assert_allclose(agent.loss(experience).extra.td_error, expected, rtol=1e-5)


def test_weights_scale_the_loss_and_not_the_errors():
    agent = make_agent(td_errors_loss_fn=common.element_wise_squared_loss)
    experience, weights = random_windows(4), np.array([0, 1, 2, 0.5])
    errors = agent.loss(experience).extra.td_error
    loss = agent.train(experience, weights=weights)
    np.testing.assert_array_equal(loss.extra.td_error, errors)
    np.testing.assert_allclose(loss.loss, np.mean(weights * errors**2), rtol=1e-6)
    with pytest.raises(ValueError, match=r"weights must have shape \[B\]"):
        agent.train(experience, weights=weights[:, None])


@pytest.mark.parametrize(
    ("weights", "step_type"),
    [([1.0, 0.0], 1), (None, [1, ts.StepType.LAST])],
    ids=["zero", "boundary"],
)
def test_a_zero_weight_or_boundary_sample_adds_no_gradient(weights, step_type):
    results = []
    for state, reward in ((1, 100.0), (2, -100.0)):
        agent = mlp_agent()
        before = values(agent.trainable_variables)
        agent.train(windows(one_hot([[0, 1], [state, 0]]), 0, [1, reward], 1.0, step_type), weights)
        results.append(values(agent.trainable_variables))
    np.testing.assert_equal(*results)
    assert not np.array_equal(results[0][0], before[0])


def test_gradients_train_only_the_features_and_are_clipped():
    agent = make_agent(gradient_clipping=0.01)
    before = values(agent.policy.variables())
    agent.train(random_windows())
    for variable, old in zip(agent.policy.variables(), before, strict=True):
        step = 0.1 * 0.01 if variable.trainable else 0
        assert np.linalg.norm(variable - old) == pytest.approx(step, rel=1e-3)


@pytest.mark.parametrize(
    ("tau", "value"), [(1.0, 8 + 0.5**0.5), (0.25, 2 + 0.75 + 0.25 * 0.5**0.5)]
)
def test_target_heads_follow_on_schedule(tau, value):
    agent = make_agent(target_update_period=2, target_update_tau=tau, optimism=1.0)
    agent.fit_posterior(items(windows(one_hot([[2, 2]]), 0, 0.0, 0.0)))
    agent.initialize()
    teach(agent, [[0, 0], [8, 0], [0, 0]])
    experience = windows(one_hot([[0, 1]]), 0, 0.0, 1.0)
    errors = [agent.train(experience, weights=0.0).extra.td_error[0] for _ in range(3)]
    np.testing.assert_allclose(errors, [1, 1, value], rtol=1e-6)


def test_training_in_an_xla_loop_equals_eager_training():
    options = {"optimism": 1.0, "target_update_period": 2, "gradient_clipping": 1.0}
    eager, compiled = mlp_agent(**options), mlp_agent(**options)
    experience = random_windows()

    def step(left):
        compiled.train(experience)
        return [left - 1]

    @tf.function(jit_compile=True, autograph=False)
    def train(steps):
        tf.while_loop(lambda left: left > 0, step, [steps])

    for _ in range(2):
        train(tf.constant(3))
        for _ in range(3):
            eager.train(experience)
        for agent in (eager, compiled):
            agent.fit_posterior(items(experience))
    assert compiled.train_step_counter.numpy() == 6
    np.testing.assert_allclose(table(compiled), table(eager), atol=1e-4)


def test_a_checkpoint_resumes_exactly(tmp_path):
    def make(seed):
        optimizer = tf.keras.optimizers.Adam(0.01)
        options = {"optimism": 1.0, "forgetting_factor": 0.5, "target_update_period": 2}
        return mlp_agent(optimizer=optimizer, seed=seed, **options)

    def advance(agent):
        for _ in range(3):
            agent.train(random_windows())
        agent.fit_posterior(items(random_windows()))
        actions = agent.collect_policy.action(first_steps(one_hot([0] * 50))).action
        return values([actions, *agent.action_statistics(STATES), agent.train_step_counter])

    original, restored = make(1), make(2)
    advance(original)
    path = tf.train.Checkpoint(agent=original).save(str(tmp_path / "agent"))
    tf.train.Checkpoint(agent=restored).restore(path)
    np.testing.assert_equal(advance(restored), advance(original))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("action_spec", tensor_spec.BoundedTensorSpec((), tf.float32, 0, 1), "discrete"),
        ("action_spec", tensor_spec.BoundedTensorSpec((2,), tf.int32, 0, 1), "scalar"),
        ("action_spec", tensor_spec.BoundedTensorSpec((), tf.int32, 1, 2), "minimum 0"),
        ("action_spec", tf.TensorSpec((), tf.int32), "bounded"),
        ("network", sequential.Sequential([tf.keras.layers.Reshape((3, 1))]), r"\[B, D\]"),
        ("network", sequential.Sequential([tf.keras.layers.GRUCell(2)]), "recurrent"),
        ("network", tf.keras.layers.Dense(2), "TF-Agents Network"),
        ("exploration", ThompsonSampling, "instance"),
        ("observation_and_action_constraint_splitter", lambda o: (o, o), "mask must have shape"),
        ("prior_variance", 0.0, None),
        ("noise_variance", -1.0, None),
        ("optimism", -1.0, None),
        ("gamma", 1.5, None),
        ("n_step_update", 0, None),
        ("refit_period", 0, None),
        ("refit_items", 10.5, None),
        ("refit_sweeps", 0, None),
        ("forgetting_factor", 2.0, None),
        ("target_update_tau", 2.0, None),
        ("gradient_clipping", 0.0, None),
    ],
)
def test_bad_arguments_are_named(name, value, message):
    with pytest.raises((ValueError, TypeError), match=message or name):
        make_agent(**{name: value})
