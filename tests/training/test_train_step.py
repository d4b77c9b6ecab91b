import functools

import numpy as np
import pytest
import tensorflow as tf
from tf_agents.networks.encoding_network import EncodingNetwork
from tf_agents.trajectories.time_step import time_step_spec

import per_tfagents as per
from tests.episodes import SPEC, episode, priorities, stack
from tests.training import agent_zoo as zoo


def test_it_traces_once_takes_its_steps_and_outlives_a_restore(any_buffer, tmp_path):
    traces = []

    def loss(targets, predictions):
        traces.append(1)
        return tf.square(targets - predictions)

    agent = zoo.make("ddqn", 0.01, td_errors_loss_fn=loss)
    replay = any_buffer(prioritization=per.RankBased(rerank_period=1))
    replay.add_episode(stack(episode(4)))
    replay.save(tmp_path)
    train_step = per.make_train_step(agent, replay, batch_size=32, steps_per_call=8)
    first = train_step()
    replay.restore(tmp_path)
    losses = [train_step().loss for _ in range(10)]
    assert first.extra.td_error.shape == (32,)
    assert losses[-1] < first.loss
    assert (len(traces), int(agent.train_step_counter), replay.stats()["batches"]) == (1, 88, 80)
    np.testing.assert_allclose(sorted(1 / priorities(replay)), [1, 2, 3, 4])


def test_an_empty_buffer_is_an_error_and_then_it_trains(reverb_buffer, in_graph_buffer):
    for replay in (reverb_buffer(timeout=1), in_graph_buffer()):
        agent = zoo.make("dqn")
        train_step = per.make_train_step(agent, replay, batch_size=4)
        for steps in (1, 2):
            with pytest.raises((per.ReplayTimeoutError, ValueError), match="holds 0 items"):
                train_step()
            replay.add_episode(stack(episode(2)))
            train_step()
            assert agent.train_step_counter == steps
            replay.clear()


def test_divergence_is_raised_and_no_bad_priority_is_stored(any_buffer):
    replay = any_buffer()
    steps = stack(episode(2))
    replay.add_episode(steps._replace(reward=np.float32([np.nan, np.inf, 0])))
    agent = zoo.make("dqn")
    with pytest.raises(FloatingPointError, match="gradient step 1:"):
        per.make_train_step(agent, replay, batch_size=4, steps_per_call=8)()
    assert priorities(replay).tolist() == [1, 1]


def test_an_agent_that_xla_cannot_compile_runs_without_it(any_buffer, caplog):
    def loss(targets, predictions):
        return tf.square(
            tf.ensure_shape(tf.numpy_function(np.copy, [targets], tf.float32), [4]) - predictions
        )

    agent, replay = zoo.make("dqn", td_errors_loss_fn=loss), any_buffer()
    replay.add_episode(stack(episode(2)))
    train_step = per.make_train_step(agent, replay, batch_size=4, steps_per_call=2)
    train_step()
    assert (train_step.jit_compile, int(agent.train_step_counter)) == (False, 2)
    assert "without XLA" in caplog.text


def convolutional_dqn(features):
    spec = SPEC._replace(observation=tf.TensorSpec([10, 9, 2]))
    options = {"gamma": 0.9, "n_step": 1, "train_step_counter": tf.Variable(0, dtype=tf.int64)}
    specs = time_step_spec(spec.observation), spec.action
    return per.dqn_agent(*specs, features=features, optimizer="sgd", **options)


def test_xla_is_chosen_by_the_kind_of_convolution_and_gives_the_same_step(
    in_graph_buffer, tmp_path
):
    def steps(features, jit_compile):
        tf.keras.utils.set_random_seed(0)
        agent = convolutional_dqn(features)
        replay.restore(tmp_path)
        train_step = per.make_train_step(agent, replay, 8, 2, jit_compile=jit_compile)
        train_step()
        return train_step.jit_compile, agent.trainable_variables[0].numpy()

    def stock_convolution(spec):
        return EncodingNetwork(spec, conv_layer_params=[(2, 3, 1)])

    images = np.random.default_rng(0).random((5, 10, 9, 2), np.float32)
    replay = in_graph_buffer(convolutional_dqn(per.MinAtarFeatures).collect_data_spec)
    replay.add_episode(stack(episode(4))._replace(observation=images))
    replay.save(tmp_path)
    compiled, kernel = steps(per.MinAtarFeatures, None)
    assert compiled
    np.testing.assert_allclose(kernel, steps(per.MinAtarFeatures, False)[1], atol=1e-6)
    assert steps(stock_convolution, None)[0] == (not tf.__version__.startswith("2.15"))


@pytest.mark.parametrize(
    ("layers", "batch_size", "is_wide"), [(4, 255, False), (3, 256, False), (4, 256, True)]
)
def test_wide_products_leave_xla_where_it_is_slow(in_graph_buffer, layers, batch_size, is_wide):
    options = {"gamma": 0.9, "n_step": 1, "train_step_counter": tf.Variable(0, dtype=tf.int64)}
    features = functools.partial(per.MlpFeatures, fc_layer_params=[256] * layers)
    specs = time_step_spec(SPEC.observation), SPEC.action
    agent, replay = per.dqn_agent(*specs, features=features, **options), in_graph_buffer()
    replay.add_episode(stack(episode(4)))
    train_step = per.make_train_step(agent, replay, batch_size)
    train_step.prepare()
    assert train_step.jit_compile != (is_wide and tf.__version__.startswith("2.15"))


def test_a_buffer_on_another_device(in_graph_buffer):
    agent, replay = zoo.make("dqn"), in_graph_buffer(device="CPU:1")
    observer = replay.observer()
    for step in episode(4):
        observer(step)
    per.make_train_step(agent, replay)()
    np.testing.assert_allclose(
        priorities(replay), zoo.errors("dqn", agent, zoo.data("dqn")) + 0.01, 1e-4
    )


def test_bdqn_is_refitted_on_schedule(any_buffer):
    agent, replay = zoo.make("bdqn", refit_period=5), any_buffer(uniform_view=True)
    replay.add_episode(stack(episode(20)))
    train_step = per.make_train_step(agent, replay, batch_size=4, steps_per_call=3)
    spreads = []
    for _ in range(3):
        spreads.append(float(agent.action_statistics(np.float32([[9]])).std[0, 0]))
        train_step()
    assert spreads[0] == spreads[1] > 2 * spreads[2]


def test_mismatches_are_refused_at_set_up(reverb_buffer):
    for name, options, message in [
        ("dqn", {"sequence_length": 3, "gamma": zoo.GAMMA}, "trains on 2 steps.*sequence_length=3"),
        ("dqn", {"gamma": 0.5}, "gamma=0.9.*gamma=0.5"),
        ("bdqn", {}, "uniform_view=True"),
    ]:
        with pytest.raises(ValueError, match=message):
            per.make_train_step(zoo.make(name), reverb_buffer(**options))


@pytest.mark.parametrize(
    ("any_buffer", "options", "expected"),
    [
        ("in_graph", {}, 100),
        ("reverb", {}, 100),
        ("reverb", {"refit_items": 90}, 90),
        ("reverb", {"refit_coverage": 0.5}, 50),
    ],
    indirect=["any_buffer"],
)
def test_a_refit_covers_the_buffer(any_buffer, options, expected):
    """At the observation 0 the only feature is the bias, whose precision counts the items."""
    agent, replay = zoo.make("bdqn", refit_period=1, **options), any_buffer(uniform_view=True)
    steps = stack(episode(100))
    replay.add_episode(steps._replace(observation=0 * steps.observation))
    per.make_train_step(agent, replay, batch_size=4, jit_compile=False)()
    precisions = agent.action_statistics(np.float32([[0]])).std.numpy() ** -2
    assert np.sum(precisions - 1) == pytest.approx(expected, abs=0.01)
