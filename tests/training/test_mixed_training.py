"""Training on a mixture, and on items with strings."""

import numpy as np
import pytest
import tensorflow as tf
from tf_agents.agents import DqnAgent
from tf_agents.networks.sequential import Sequential
from tf_agents.trajectories.time_step import time_step_spec

import per_tfagents as per
from tests.episodes import episode, priorities, stack
from tests.training import agent_zoo as zoo


def two_buffers(make_demos, make_fresh, **options):
    demos, fresh = make_demos(**options), make_fresh(**options)
    steps = stack(episode(2))
    data = steps._replace(reward=50 * steps.reward), stack(episode(3, 10))
    demos.add_episode(data[0])
    fresh.add_episode(data[1])
    return demos, fresh, data


def assert_updated(agent, name, buffers, data):
    for replay, steps in zip(buffers, data, strict=True):
        expected = zoo.errors(name, agent, steps) + 0.01
        np.testing.assert_allclose(priorities(replay), expected, 1e-4)
        assert replay.stats()["insert_priority"] == pytest.approx(max(1, *expected), 1e-4)


def test_a_train_step_updates_each_buffer_with_its_own_errors(any_buffer):
    demos, fresh, data = two_buffers(any_buffer, any_buffer)
    agent = zoo.make("ddqn")
    shares = [per.LinearSchedule(0.75, 0.25, 2), per.LinearSchedule(0.25, 0.75, 2)]
    train_step = per.make_train_step(agent, per.ReplayMixture([demos, fresh], shares), 128, 3)
    errors = abs(train_step().extra.td_error.numpy())
    assert (errors > 40).tolist() == [True] * 32 + [False] * 96
    assert_updated(agent, "ddqn", (demos, fresh), data)


def test_a_buffer_that_is_empty_is_named_by_its_own_error(in_graph_buffer, reverb_buffer):
    demos, fresh = in_graph_buffer(), reverb_buffer(timeout=1)
    demos.add_episode(stack(episode(2)))
    mixture = per.ReplayMixture([demos, fresh])
    train_step = per.make_train_step(zoo.make("dqn"), mixture, 4, jit_compile=False)
    for _ in range(2):
        with pytest.raises(per.ReplayTimeoutError, match="holds 0 items"):
            train_step()
        fresh.add_episode(stack(episode(2)))
        train_step()
        fresh.clear()


def test_the_learner_refits_a_bdqn_on_both_buffers(any_buffer, in_graph_buffer, tmp_path):
    """At the observation 0 the only feature is the bias, whose precision counts the items."""
    demos, fresh = in_graph_buffer(), any_buffer(uniform_view=True)
    for replay, actions in ((demos, 3), (fresh, 20)):
        steps = stack(episode(actions))
        replay.add_episode(steps._replace(observation=0 * steps.observation))
    agent = zoo.make("bdqn", refit_period=2)
    mixture = per.ReplayMixture([demos, fresh], [0.25, 0.75])
    options = {"batch_size": 8, "large_batch": 2 if any_buffer is in_graph_buffer else None}
    per.PrioritizedLearner(tmp_path, agent.train_step_counter, agent, mixture, **options).run(2)
    precisions = agent.action_statistics(np.float32([[0]])).std.numpy() ** -2
    assert np.sum(precisions - 1) == pytest.approx(23, abs=0.01)
    assert mixture.stats()["batches"] == 2


def test_an_agent_can_read_strings(any_buffer):
    spec = {"size": zoo.OBSERVATION, "order": tf.TensorSpec([], tf.string)}

    def length(observation):
        return tf.cast(tf.strings.length(observation["order"]), tf.float32)[:, None]

    dense = tf.keras.layers.Dense(2, kernel_initializer="ones")
    network = Sequential([tf.keras.layers.Lambda(length), dense], input_spec=spec)
    agent = DqnAgent(time_step_spec(spec), zoo.SPEC.action, network, tf.keras.optimizers.SGD(0.0))
    replay, steps = any_buffer(agent.collect_data_spec), episode(1)
    observer = replay.observer()
    for step, order in zip(steps, ["pick it up", "stop"], strict=True):
        observer(step._replace(observation={"size": step.observation, "order": order}))
    per.make_train_step(agent, replay, 2)()
    assert priorities(replay, lambda items: items.reward[:, 0]) == pytest.approx([10 - 1 + 0.01])
