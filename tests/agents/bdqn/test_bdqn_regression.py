import numpy as np
import pytest
import tensorflow as tf

from per_tfagents.agents.bdqn.regression import BayesianLinearRegression

PRIOR, NOISE = 2.0, 0.25


def rows(count=60, size=4, heads=3):
    rng = np.random.default_rng(0)
    return rng.normal(size=(count, size)), rng.integers(heads, size=count), rng.normal(size=count)


def closed_form(features, targets, weights=1.0):
    weighted = features.T * weights
    covariance = np.linalg.inv(np.eye(features.shape[1]) / PRIOR + weighted @ features / NOISE)
    return covariance @ weighted @ targets / NOISE, covariance


def state(model):
    return [variable.numpy() for variable in model.variables]


def test_one_row_by_hand():
    # precision = 1 + 2 * 2 = 5, mean = 2 * 3 / 5
    model = BayesianLinearRegression(1, 2, 1.0, 1.0)
    model.update([[2.0]], [0], [3.0])
    mean, variance = model.predict([[10.0]])
    np.testing.assert_allclose(mean, [[12, 0]], rtol=1e-6)
    np.testing.assert_allclose(variance, [[20, 100]], rtol=1e-6)
    np.testing.assert_allclose(model.predict([[10.0]], include_noise=True)[1], [[21, 101]])


@pytest.mark.parametrize(
    ("batches", "compiled", "use_bias"), [(1, False, False), (7, False, True), (3, True, True)]
)
def test_equals_the_closed_form(batches, compiled, use_bias):
    features, heads, targets = rows()
    model = BayesianLinearRegression(4, 3, PRIOR, NOISE, use_bias=use_bias)
    update = tf.function(model.update, autograph=False) if compiled else model.update
    for part in np.array_split(np.arange(60), batches):
        update(features[part], heads[part], targets[part])

    mean, variance = model.predict(features)
    design = np.c_[features, np.ones(60)] if use_bias else features
    for head in range(3):
        weights, covariance = closed_form(design[heads == head], targets[heads == head])
        np.testing.assert_allclose(mean[:, head], design @ weights, rtol=1e-9)
        np.testing.assert_allclose(variance[:, head], np.diag(design @ covariance @ design.T))


def test_forgetting_discounts_old_rows_and_not_the_prior():
    features, heads, targets = rows(heads=1)
    model = BayesianLinearRegression(4, 1, PRIOR, NOISE, forgetting_factor=0.5)
    for part in np.split(np.arange(60), 3):
        model.update(features[part], heads[part], targets[part])
    expected, _ = closed_form(features, targets, np.repeat([0.25, 0.5, 1], 20))
    np.testing.assert_allclose(model.mean[0], expected)


def test_draws_have_the_posterior_mean_and_covariance():
    features, heads, targets = rows(count=8, size=3, heads=2)
    features[:, 1] += 2 * features[:, 0]  # Correlated, so that a transposed factor would show.
    model = BayesianLinearRegression(3, 2, PRIOR, NOISE, seed=0)
    model.update(features, heads, targets)
    draw = tf.function(
        lambda: tf.map_fn(lambda _: model.sample_weights(), tf.zeros(5000), parallel_iterations=1)
    )
    draws = draw().numpy()

    standardized = []
    for head in range(2):
        mean, covariance = closed_form(features[heads == head], targets[heads == head])
        standardized.append(
            np.linalg.solve(np.linalg.cholesky(covariance), (draws[:, head] - mean).T)
        )
    # Standard errors are 0.014 to 0.02. The heads must be independent of each other, too.
    np.testing.assert_allclose(np.mean(np.vstack(standardized), axis=1), 0, atol=0.07)
    np.testing.assert_allclose(np.cov(np.vstack(standardized)), np.eye(6), atol=0.1)


def test_an_update_under_xla_skips_bad_rows():
    model = BayesianLinearRegression(1, 2, 1.0, 1.0)
    update = tf.function(model.update, jit_compile=True, autograph=False)
    for target in (3.0, np.nan):
        update(tf.constant([[2.0], [0.0]]), tf.constant([0, 1]), tf.constant([target, 0.0]))
        np.testing.assert_allclose(model.mean, [[1.2], [0]])


def test_a_seed_repeats_the_draws():
    a, b, c = (BayesianLinearRegression(3, 2, seed=s).sample_weights() for s in (1, 1, 2))
    np.testing.assert_array_equal(a, b)
    assert not np.allclose(a, c)


def test_stays_finite_after_100_000_ill_conditioned_rows():
    rng = np.random.default_rng(0)
    model = BayesianLinearRegression(6, 2, prior_variance=1e6, noise_variance=1e-6)
    for _ in range(10):
        x, other = rng.normal(size=(2, 10_000))
        features = np.stack([1e4 * x, 1e4 * x, 3e4 * x + 1e-7 * other, 0 * x, 1e-6 * other, x], 1)
        model.update(features.astype(np.float32), rng.integers(2, size=10_000), 3 * x)

    mean, variance = model.predict(features)
    np.testing.assert_allclose(mean[:, 0], 3 * x, atol=1e-3)
    assert np.isfinite(variance).all() and (variance.numpy() >= 0).all()
    assert np.isfinite(model.sample_weights()).all()


def test_jitter_goes_only_to_the_head_that_needs_it():
    model = BayesianLinearRegression(2, 2, 1.0, 1.0)
    # In float64, 2^80 + 1 is 2^80: the first head's precision is exactly singular.
    model.update([[2.0**40, 2.0**40], [2.0**20, 0.0]], [0, 1], [1.0, 0.0])
    assert float(model.predict([[2.0**40, 2.0**40]])[0][0, 0]) == pytest.approx(1)
    assert float(model.predict(np.array([[0.0, 1.0]]))[1][0, 1]) == 1


def test_a_head_without_data_keeps_its_prior_and_reset_restores_it():
    features, _, targets = rows()
    model = BayesianLinearRegression(4, 2, PRIOR, NOISE)
    prior = state(model)
    model.update(features, np.zeros(60, int), targets)
    mean, variance = model.predict(features)
    np.testing.assert_array_equal(mean[:, 1], 0)
    np.testing.assert_allclose(variance[:, 1], PRIOR * (features**2).sum(1))
    model.reset()
    np.testing.assert_equal(state(model), prior)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("features", "heads", "targets", "message"),
    [
        ([[np.nan, 0.0]], [0], [1.0], "finite"),
        ([[0.0, 0.0]], [0], [np.inf], "finite"),
        ([[1e200, 0.0]], [0], [1.0], "finite"),
        ([[1.0, 0.0]], [2], [1.0], r"heads must be in \[0, 1\]"),
        ([[1.0, 0.0]], [-1], [1.0], r"heads must be in \[0, 1\]"),
        ([[1.0, 0.0]], [0.5], [1.0], "integers"),
        ([1.0, 0.0], [0], [1.0], r"\[B, 2\]"),
        ([[1.0, 0.0, 0.0]], [0], [1.0], r"\[B, 2\]"),
        ([[1.0, 0.0]], [0], [[1.0]], "targets must have shape"),
    ],
)
def test_bad_rows_raise_and_change_nothing(features, heads, targets, message, compiled):
    model = BayesianLinearRegression(2, 2)
    model.update([[1.0, 2.0]], [0], [1.0])
    before = state(model)
    update = tf.function(model.update, autograph=False) if compiled else model.update
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match=message):
        update(np.array(features), np.array(heads), np.array(targets))
    np.testing.assert_equal(state(model), before)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("prior_variance", 0.0),
        ("prior_variance", np.inf),
        ("noise_variance", -1.0),
        ("noise_variance", np.nan),
        ("num_features", 0),
        ("num_heads", 1.5),
        ("forgetting_factor", 1.1),
    ],
)
def test_bad_arguments_are_named(name, value):
    with pytest.raises(ValueError, match=name):
        BayesianLinearRegression(**{"num_features": 2, "num_heads": 2, name: value})
