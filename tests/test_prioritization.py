import numpy as np
import pytest
import tensorflow as tf

import per_tfagents as per
from per_tfagents.prioritization import schemes, weights


@pytest.fixture(params=["eager", "compiled"])
def run(request):
    return lambda f, *a: (f if request.param == "eager" else tf.function(f, jit_compile=True))(*a)


def test_importance_weights(run):
    chance, size = tf.constant([0.5, 0.125], tf.float64), tf.constant([8, 8])
    least = tf.constant(1 / 32, tf.float64)
    for normalize, expected in ((None, [0.5, 1]), ("batch", [0.5, 1]), ("buffer", [0.25, 0.5])):
        found = run(weights.importance_weights, chance, size, 0.5, normalize, least)
        np.testing.assert_allclose(found, expected, rtol=1e-6)
    np.testing.assert_allclose(
        run(weights.importance_weights, chance, size * 2, 1.0, None), [1 / 8, 1 / 2]
    )
    assert run(weights.effective_sample_share, tf.constant([1.0, 0, 0, 0])) == 0.25


def test_sequence_error(run):
    errors, mask = tf.constant([[1.0, -3.0, 50.0]]), tf.constant([[True, True, False]])
    assert run(schemes.sequence_error, errors, mask, 0.5).numpy() == 2.5


def test_a_schedule_stops_at_its_end_and_can_follow_a_counter(run):
    schedule = per.LinearSchedule(0.4, 1.0, steps=10)
    assert [float(run(schedule.__call__, tf.constant(t))) for t in (0, 5, 99)] == [0.4, 0.7, 1.0]
    counter = tf.Variable(5)
    assert per.LinearSchedule(1.0, 0.0, 20, step_counter=counter)() == 0.75


@pytest.mark.parametrize("threshold", [1.0, 0.5])
def test_pal_under_uniform_replay_has_the_gradient_of_huber_under_lap(run, threshold):
    errors = np.float32([0.2, -0.7, 3.0, -8.0])

    def gradient(predictions):
        with tf.GradientTape() as tape:
            tape.watch(predictions)
            loss = tf.reduce_mean(per.pal_loss(tf.zeros(4), predictions, 0.4, threshold))
        return tape.gradient(loss, predictions)

    mass = np.maximum(abs(errors), threshold) ** 0.4
    expected = mass / mass.sum() * np.clip(errors, -threshold, threshold)
    np.testing.assert_allclose(run(gradient, tf.constant(errors)), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: per.Proportional(alpha=-0.1), "alpha"),
        (lambda: per.Proportional(epsilon=-1), "epsilon"),
        (lambda: per.RankBased(alpha=np.nan), "alpha"),
        (lambda: per.RankBased(rerank_period=0), "rerank_period"),
        (lambda: per.LossAdjusted(threshold=0), "threshold"),
        (lambda: per.LinearSchedule(0.4, 1, 0), "steps"),
    ],
)
def test_bad_settings_are_named(make, name):
    with pytest.raises(ValueError, match=name):
        make()
