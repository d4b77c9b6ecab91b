"""Importance weights reach each sample's loss, whatever the agent and its loss function."""

import functools

import numpy as np
import pytest
import tensorflow as tf
from tf_agents.agents import DqnAgent
from tf_agents.networks import q_rnn_network
from tf_agents.trajectories import Trajectory
from tf_agents.utils import common

import per_tfagents as per
from tests.episodes import FIRST, LAST, SPEC, priorities
from tests.training import agent_zoo as zoo

WEIGHTS = [1.0, 0.1, 0.0, 0.5]
V1_HUBER = tf.compat.v1.losses.huber_loss


def one_state_items(agent, rewards, first_step=FIRST):
    """One-step episodes from the observation 0 with the action 0."""
    count, action = len(rewards), agent.action_spec
    types = np.tile(np.int32([first_step, LAST - first_step]), (count, 1))
    zeros = np.zeros((count, 2), np.float32)
    actions = np.zeros((count, 2, *action.shape), action.dtype.name)
    reward = np.stack([rewards, zeros[:, 0]], 1).astype(np.float32)
    return Trajectory(types, zeros[..., None], actions, (), types[:, ::-1], reward, zeros)


def value(name, agent):
    state = tf.zeros([1, 1])
    if name == "bdqn":
        return agent.action_statistics(state).mean[0, 0]
    if name == "value":
        return agent.q_values(state)[0, 0]
    if name == "c51":
        return tf.tensordot(tf.nn.softmax(agent._q_network(state)[0][0, 0]), agent._support, 1)
    if name in zoo.DISCRETE_NAMES:
        return agent._q_network(state)[0][0, 0]
    critic = agent._critic_network if name == "ddpg" else agent._critic_network_1
    return critic((state, tf.zeros([1, 2])))[0][0]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("dqn", {"td_errors_loss_fn": tf.keras.losses.Huber(reduction="none")}),
        ("ddqn", {}),
        ("value", {}),
        ("c51", {"min_q_value": 0, "max_q_value": 1, "learning_rate": 2.0}),
        ("bdqn", {"activation": "linear", "refit_period": 10**6, "td_errors_loss_fn": V1_HUBER}),
        ("sac", {}),
        ("td3", {}),
        ("ddpg", {"td_errors_loss_fn": V1_HUBER}),
    ],
)
def test_training_on_a_skewed_buffer_reaches_the_unskewed_value(in_graph_buffer, name, options):
    """A tenth of the items pay 1. Without weights, their priority drags the value above 0.2."""
    agent = zoo.make(name, **{"learning_rate": 0.05, **options})
    agent.initialize()
    replay = in_graph_buffer(
        agent.collect_data_spec, beta=1.0, prioritization=per.Proportional(1.0)
    )
    replay.add_items(one_state_items(agent, np.arange(100) < 10))
    train_step = per.make_train_step(agent, replay, batch_size=64, steps_per_call=2000)
    train_step()
    assert float(value(name, agent)) == pytest.approx(0.1, abs=0.02)
    assert train_step.jit_compile


def test_the_weights_are_applied_on_reverb_too(reverb_buffer):
    agent = zoo.make("dqn", 0.1)
    replay = reverb_buffer(beta=1.0, prioritization=per.Proportional(1.0))
    replay.add_items(one_state_items(agent, np.arange(100) < 10))
    train_step = per.make_train_step(agent, replay, batch_size=64, steps_per_call=50)
    values = [(train_step(), value("dqn", agent))[1] for _ in range(12)]
    assert np.mean(values[6:]) == pytest.approx(0.1, abs=0.04)


@pytest.mark.parametrize("name", ["sac", "td3", "ddpg"])
def test_an_item_that_starts_on_a_boundary_trains_nothing(in_graph_buffer, name):
    agent = zoo.make(name, 0.1)
    replay = in_graph_buffer(agent.collect_data_spec)
    replay.add_items(one_state_items(agent, [5.0, 7.0], first_step=LAST))
    before = zoo.flat(zoo.critic_variables(agent))
    per.make_train_step(agent, replay, batch_size=4, jit_compile=False)()
    np.testing.assert_array_equal(zoo.flat(zoo.critic_variables(agent)), before)
    np.testing.assert_allclose(priorities(replay), 0.01)


def test_a_registered_function_keeps_the_weighting_of_its_parent_class():
    def train(agent, experience, weights):
        return agent.train(experience, weights), tf.ones_like(weights)

    def changes(agent):
        experience = zoo.windows(zoo.data("ddpg"), range(4))
        types = tf.constant([[LAST, FIRST]] + [[FIRST, LAST]] * 3)
        per.adapter_for(agent).train(
            agent, experience._replace(step_type=types), tf.constant(WEIGHTS)
        )
        return zoo.flat(agent.trainable_variables)

    expected = changes(zoo.make("ddpg", 0.1))
    mine = zoo.make("ddpg", 0.1, subclass=lambda parent: type("Mine", (parent,), {}))
    per.register_agent(type(mine), train)
    np.testing.assert_allclose(changes(mine), expected, atol=1e-7)


def critic_step(agent, experience, train=None):
    """The change of the critics in one step under `WEIGHTS`."""
    train = train or functools.partial(per.adapter_for(agent).train, agent)
    before = zoo.flat(zoo.critic_variables(agent))
    tf.function(train, autograph=False)(experience, tf.constant(WEIGHTS))
    change = zoo.flat(zoo.critic_variables(agent)) - before
    assert abs(change).max() > 1e-3
    return change


@functools.cache
def step_with(name, loss):
    agent = zoo.make(name, 0.1, td_errors_loss_fn=loss)
    # A BDQN needs no adapter for this.
    train = agent.train if name == "bdqn" else None
    return critic_step(agent, zoo.windows(zoo.data(name), range(4)), train)


def huber_with_a_last_axis(targets, predictions):
    return common.element_wise_huber_loss(targets, predictions)[..., None]


def summed_huber(targets, predictions):
    return tf.reduce_sum(common.element_wise_huber_loss(targets, predictions), keepdims=True)


@pytest.mark.parametrize(
    ("name", "loss"),
    [
        ("dqn", tf.keras.losses.Huber()),
        ("dqn", tf.keras.losses.Huber(reduction="sum")),
        ("dqn", tf.keras.losses.huber),
        ("dqn", V1_HUBER),
        ("dqn", huber_with_a_last_axis),
        ("dqn", summed_huber),
        ("bdqn", tf.keras.losses.Huber()),
        ("sac", V1_HUBER),
        ("td3", tf.keras.losses.Huber()),
    ],
)
def test_a_loss_that_reduces_takes_the_same_step_as_its_element_wise_form(name, loss):
    expected = step_with(name, common.element_wise_huber_loss)
    np.testing.assert_allclose(step_with(name, loss), expected, atol=1e-6)


def test_a_recurrent_dqn_splits_its_loss_by_step():
    def step(loss):
        tf.keras.utils.set_random_seed(0)
        network = q_rnn_network.QRnnNetwork(
            zoo.OBSERVATION, SPEC.action, None, None, None, (4,), (4,), (4,)
        )
        optimizer, counter = tf.keras.optimizers.SGD(0.1), tf.Variable(0, dtype=tf.int64)
        agent = DqnAgent(
            zoo.TIME_STEP,
            SPEC.action,
            network,
            optimizer,
            td_errors_loss_fn=loss,
            train_step_counter=counter,
        )
        # With as many transitions as items, a loss for each item would broadcast without an error.
        return critic_step(agent, zoo.windows(zoo.data("dqn", 8), range(4), length=5))

    expected = step(common.element_wise_huber_loss)
    np.testing.assert_allclose(step(tf.keras.losses.huber), expected, atol=1e-6)


def test_pal_loss_still_sees_the_whole_batch():
    experience = zoo.windows(zoo.data("dqn"), range(4))
    stock = zoo.make("dqn", 0.1, td_errors_loss_fn=per.pal_loss)
    expected = critic_step(stock, experience, stock.train)
    np.testing.assert_allclose(step_with("dqn", per.pal_loss), expected, atol=1e-6)


def root_mean_square(targets, predictions):
    return tf.sqrt(tf.reduce_mean(tf.square(targets - predictions)))


def mean_pal(targets, predictions):
    return tf.reduce_mean(per.pal_loss(targets, predictions))


@pytest.mark.parametrize(("name", "loss"), [("dqn", root_mean_square), ("bdqn", mean_pal)])
def test_a_loss_that_cannot_be_split_by_sample_is_refused(in_graph_buffer, name, loss):
    agent, replay = zoo.make(name, td_errors_loss_fn=loss), in_graph_buffer()
    replay.add_episode(zoo.data(name))
    with pytest.raises(ValueError, match=f"{loss.__name__} reduces over the batch"):
        per.make_train_step(agent, replay)()
    assert agent.train_step_counter == 0
