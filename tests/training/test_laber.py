"""Large batch experience replay."""

import numpy as np
import pytest
import tensorflow as tf

import per_tfagents as per
from per_tfagents.training import laber
from tests.episodes import assert_frequencies, priorities
from tests.training import agent_zoo as zoo


def test_rows_are_drawn_by_their_errors_and_weighted_by_the_mean():
    rows, weights = laber.draw(tf.constant([1, 0, 3, 8], tf.float64), 3000, tf.constant([1, 2]))
    assert_frequencies(np.array([0, 3, 1, 2])[rows], [1, 3, 8])
    np.testing.assert_allclose(weights, 3 / np.array([1, 0, 3, 8])[rows], 1e-5)
    rows, weights = laber.draw(tf.zeros(4, tf.float64), 400, tf.constant([1, 2]))
    assert_frequencies(rows, np.ones(4))
    assert set(weights.numpy()) == {1}


@pytest.mark.parametrize(
    ("any_buffer", "options"),
    [("in_graph", {}), ("reverb", {"uniform_view": True}), ("reverb", {})],
    indirect=["any_buffer"],
)
def test_the_expected_gradient_is_the_uniform_one(any_buffer, options):
    """At so small a rate the weights hardly move, so many steps add up gradients at one point."""
    rate, steps = 2e-6, 400
    loss = {"td_errors_loss_fn": lambda targets, values: tf.square(targets - values)}
    agent, reference = zoo.make("dqn", rate, **loss), zoo.make("dqn", 1.0, **loss)
    data = zoo.data("dqn")
    data = data._replace(reward=np.float32([1, -2, 0, 30, 0]))
    start = zoo.flat(agent.trainable_variables)
    reference.train(zoo.windows(data, range(4)))
    uniform = start - zoo.flat(reference.trainable_variables)

    replay = any_buffer(**options)
    replay.add_episode(data, [1, 2, 3, 4])  # LaBER must not follow these.
    train_step = per.make_train_step(agent, replay, 64, steps, large_batch=4)
    errors = abs(train_step().extra.td_error.numpy())
    found = (start - zoo.flat(agent.trainable_variables)) / (rate * steps)
    assert np.linalg.norm(found - uniform) < 0.04 * np.linalg.norm(uniform)
    assert np.mean(errors > 20) > 0.6  # A uniform batch would have a quarter.
    assert priorities(replay).tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("name", ["c51", "bdqn", "sac"])
def test_other_agents_train_with_it(in_graph_buffer, name):
    agent = zoo.make(name, 0.01)
    replay = in_graph_buffer(agent.collect_data_spec)
    replay.add_episode(zoo.data(name))
    before = zoo.flat(agent.trainable_variables)
    per.make_train_step(agent, replay, 4, large_batch=2, jit_compile=False)()
    assert int(agent.train_step_counter) == replay.stats()["batches"] == 1
    assert not np.allclose(zoo.flat(agent.trainable_variables), before)
    with pytest.raises(ValueError, match="large_batch must be an integer"):
        per.make_train_step(agent, replay, large_batch=0.5)
