import functools

import numpy as np
import pytest
import tensorflow as tf
from tf_agents import agents as stock
from tf_agents.agents.tf_agent import LossInfo
from tf_agents.networks import q_rnn_network

import per_tfagents as per
from tests.episodes import SPEC, contents, episode, priorities, stack
from tests.training import agent_zoo as zoo


@pytest.mark.parametrize("name", [name for name in zoo.NAMES if name != "own_c51"])
def test_the_stored_priority_is_the_unweighted_error_at_any_beta(any_buffer, name):
    """The errors come from before the gradient step, and a rate of 0 keeps them comparable."""
    agent, steps = zoo.make(name), zoo.data(name)
    if name == "bdqn":
        agent.initialize()
    agent.train = tf.function(agent.train, autograph=False)  # As stock scripts do.
    beta = per.LinearSchedule(1.0, 0.0, steps=1)
    replay = any_buffer(agent.collect_data_spec, beta=beta, uniform_view=True)
    replay.add_episode(steps, priorities=[1, 2, 3, 4])
    keys = contents(replay)[1].key
    replay.priority_state.batches.assign(0)
    train_step = per.make_train_step(agent, replay, batch_size=256)
    for expected_beta in (1, 0):
        assert replay.stats()["beta"] == expected_beta
        train_step()
        np.testing.assert_allclose(
            priorities(replay), zoo.errors(name, agent, steps) + 0.01, rtol=1e-4
        )
        replay.update_priorities(keys, [1.0, 2.0, 3.0, 4.0])
    assert train_step.jit_compile


@pytest.mark.parametrize("name", zoo.NAMES)
def test_weights_reach_the_critic_and_a_zero_weight_adds_no_gradient(name):
    agent, steps = zoo.make(name, learning_rate=0.01), zoo.data(name)
    train = tf.function(functools.partial(per.adapter_for(agent).train, agent), autograph=False)
    # SAC's actor samples, so only its critics repeat. The others' actors are checked too.
    watched = zoo.critic_variables(agent) if name == "sac" else agent.trainable_variables
    start = [(variable, variable.numpy()) for variable in agent.variables]

    def change(starts, weights):
        for variable, value in start:
            variable.assign(value)
        before = np.concatenate([v.numpy().ravel() for v in watched])
        train(zoo.windows(steps, starts), tf.constant(weights))
        return np.concatenate([v.numpy().ravel() for v in watched]) - before

    alone = change([1, 2], [1.0, 0.0])
    np.testing.assert_allclose(change([1, 3], [1.0, 0.0]), alone, atol=1e-7)
    assert abs(change([1, 3], [1.0, 1.0]) - alone).max() > 1e-4


@pytest.mark.parametrize("name", zoo.NAMES)
def test_actors_compute_the_same_errors_without_training(name):
    agent, steps = zoo.make(name, learning_rate=0.1), zoo.data(name)
    if name == "bdqn":
        agent.initialize()
    found = per.adapter_for(agent).td_errors(agent, zoo.windows(steps, range(4)))
    np.testing.assert_allclose(abs(found), zoo.errors(name, agent, steps), rtol=1e-4)
    assert agent.train_step_counter == 0


def test_our_c51_loss_equals_the_stock_one_unweighted_and_the_stock_agent_is_left_alone(
    in_graph_buffer,
):
    agent = zoo.make("c51", n_step_update=3)
    replay = in_graph_buffer(sequence_length=4, gamma=zoo.GAMMA)
    replay.add_episode(stack(episode(5, end="truncated")))
    experience = replay.gather_all()
    ours, _ = per.adapter_for(agent).train(agent, experience, tf.ones(5))
    theirs = agent.train(experience)
    assert theirs.extra.td_error == ()
    assert float(ours.loss) == pytest.approx(float(theirs.loss), rel=1e-5)


def test_recurrent_dqn_mixes_max_and_mean_over_real_steps(any_buffer):
    network = q_rnn_network.QRnnNetwork(
        zoo.OBSERVATION,
        SPEC.action,
        input_fc_layer_params=(4,),
        lstm_size=(4,),
        output_fc_layer_params=(4,),
    )
    agent = stock.DqnAgent(
        zoo.TIME_STEP,
        SPEC.action,
        network,
        tf.keras.optimizers.SGD(0.0),
        gamma=zoo.GAMMA,
        target_update_period=1000,
        train_step_counter=tf.Variable(0, dtype=tf.int64),
    )
    replay = any_buffer(sequence_length=5, stride=4, gamma=zoo.GAMMA)
    replay.add_episode(stack(episode(6)))
    per.make_train_step(agent, replay, batch_size=64)()
    experience, info = contents(replay)
    errors = abs(
        agent.loss(tf.nest.map_structure(tf.constant, experience), gamma=zoo.GAMMA).extra.td_error
    )
    expected = [
        0.9 * np.max(real) + 0.1 * np.mean(real) + 0.01 for real in (errors[0], errors[1, :2])
    ]
    np.testing.assert_allclose(info.priority, expected, rtol=1e-4)
    assert not np.any(errors[1, 2:])


class MeanReward(stock.TFAgent):
    def __init__(self):
        policy = zoo.make("dqn").policy
        super().__init__(zoo.TIME_STEP, SPEC.action, policy, policy, train_sequence_length=2)
        self.mean = tf.Variable(0.0)

    def _train(self, experience, weights):
        errors = experience.reward[:, 0] - self.mean
        self.mean.assign_add(0.1 * tf.reduce_mean(weights * errors))
        return LossInfo(tf.reduce_mean(errors**2), {"errors": errors, "nothing": None})


def test_an_unknown_agent_is_refused_until_it_is_registered(in_graph_buffer):
    agent, replay = MeanReward(), in_graph_buffer()
    replay.add_episode(stack(episode(3)))
    with pytest.raises(TypeError, match=r"register_agent\(MeanReward"):
        per.make_train_step(agent, replay)

    def train(agent, experience, weights):
        loss_info = agent.train(experience, weights)
        return loss_info, loss_info.extra["errors"]

    per.register_agent(MeanReward, train)
    assert per.make_train_step(agent, replay)().extra["nothing"] is None
    np.testing.assert_allclose(priorities(replay), [1.01, 2.01, 3.01])
