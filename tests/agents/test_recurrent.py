"""Recurrent agents: against NumPy from their own policy's steps, and in runs."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from scipy import special
from tf_agents.agents import DqnAgent
from tf_agents.networks import lstm_encoding_network, q_rnn_network
from tf_agents.trajectories import TimeStep

import per_tfagents as per
from tests import tasks
from tests.episodes import LAST, contents, episode, stack
from tests.support.factories import make_agent

N, GAMMA = 3, 0.9
SHORT = {"env": tasks.Cue, "initial_steps": 200, "eval_episodes": 40}


def values(network, observations):
    """Q at each step of an episode, and the state before each."""
    inputs, recurrent, bias = (np.float64(each) for each in network.memory.weights)
    output = cell = np.zeros(len(recurrent))
    for features in np.float64(network.features(observations)):
        before = np.concatenate([output, cell])
        admit, keep, new, show = np.split(features @ inputs + output @ recurrent + bias, 4)
        cell = special.expit(keep) * cell + special.expit(admit) * np.tanh(new)
        output = special.expit(show) * np.tanh(cell)
        normal = (output - output.mean()) / (output.var() + 1e-6) ** 0.5
        yield np.asarray(network(np.float32([[*features, *normal]])))[0, :, 0], before


def test_states_and_errors_match_whole_episodes_that_numpy_unrolls(in_graph_buffer):
    options = {"recurrent": True, "munchausen": False, "gamma": GAMMA, "n_step": N}
    agent = make_agent(per.value_agent, spaces.Box(0, 1, (1,)), **options)
    lengths = {"sequence_length": 7, "burn_in": 2, "stride": 2}
    replay = in_graph_buffer(agent.collect_data_spec, gamma=GAMMA, **lengths)
    episodes = [episode(2), episode(6, 10, "truncated"), episode(11, 20)]
    state, observer = agent.collect_policy.get_initial_state(1), replay.observer()
    for step in (step for steps in episodes for step in steps):
        now = stack([TimeStep(step.step_type, step.reward, step.discount, step.observation)])
        _, state, info = agent.collect_policy.action(now, state)
        observer(step._replace(policy_info={"item_state": info["item_state"][0].numpy()}))
    items, _ = contents(replay)
    errors = agent.loss(items).extra.td_error.numpy()
    sizes = np.abs(items.reward[:, :-1])
    unit = (sizes**2).sum() / sizes.sum()
    assert len(errors) == 8
    for item, first in enumerate(items.observation[:, 0, 0].astype(int)):
        steps, start = stack(episodes[min(first // 10, 2)]), first - min(first // 10, 2) * 10
        q, states = zip(*values(agent._network, steps.observation), strict=True)
        np.testing.assert_allclose(items.policy_info["item_state"][item, 0], states[start], 0, 1e-4)
        expected, end_of_item = np.zeros(6), min(start + 6, len(q) - 1)
        for t in range(start and start + 2, end_of_item):
            end = min(t + N, end_of_item)
            target = q[end].max()
            for k in reversed(range(t, end)):
                target = steps.reward[k] / unit + GAMMA * steps.discount[k] * target
            expected[t - start] = target - q[t][steps.action[t]]
        np.testing.assert_allclose(errors[item], expected, atol=2e-4)

    seen = tf.constant(items.observation)
    with tf.GradientTape() as tape:
        tape.watch(seen)
        loss = agent.loss(items._replace(observation=seen)).loss
    reached = tape.gradient(loss, seen).numpy()[:, :, 0] != 0
    np.testing.assert_array_equal(reached[:, :-1], items.step_type[:, :-1] != LAST)


def test_r2d2_learns_a_task_that_needs_memory_resumes_and_exports(tmp_path):
    experiment = per.load_config("r2d2", steps=1000, sequence_length=4, **SHORT)
    per.train(experiment, tmp_path, verbose=False).close()
    with per.train(dataclasses.replace(experiment, steps=4000), tmp_path, verbose=False) as run:
        assert run.metrics[-1]["eval_return"] == 1
        assert run.replay.stats()["inserts"] < 4000 / 1.9
    policy = per.load_policy(tmp_path)
    assert [tasks.play(tasks.Cue(), policy, seed) for seed in range(8)] == [1] * 8
    policy.reset()
    for observations in ([0, 0], [2, 1], [2, 2], [3, 2]):
        policy.reset([False, observations[1] == 1])
        actions = policy.act_batch(observations)
    actions[1] = policy.act_batch([0, 3])[1]
    assert actions.tolist() == [0, 1]
    with pytest.raises(ValueError, match="unless it is recurrent"):
        policy.q_values(0)


def stock_recurrent(time_step_spec, action_spec, *, gamma, n_step, train_step_counter):
    network = q_rnn_network.QRnnNetwork(
        time_step_spec.observation,
        action_spec,
        preprocessing_layers=tf.keras.layers.Embedding(4, 8),
        input_fc_layer_params=None,
        lstm_size=(16,),
        output_fc_layer_params=(16,),
    )
    options = {"gamma": gamma, "train_step_counter": train_step_counter, "epsilon_greedy": 0.3}
    return DqnAgent(time_step_spec, action_spec, network, tf.keras.optimizers.Adam(0.01), **options)


def test_a_stock_recurrent_agent_learns_it_too(tmp_path):
    lengths = {"sequence_length": 2, "burn_in": 3, "batch_size": 32}
    experiment = per.Experiment(agent=stock_recurrent, steps=3000, **lengths, **SHORT)
    with per.train(experiment, tmp_path, verbose=False) as run:
        assert run.metrics[-1]["eval_return"] == 1


def test_features_with_a_state_are_refused_with_advice_that_works():
    def features(spec):
        return lstm_encoding_network.LSTMEncodingNetwork(spec, lstm_size=(4,))

    with pytest.raises(ValueError, match="Set recurrent=True instead"):
        make_agent(per.value_agent, spaces.Box(0, 1, (1,)), features=features)
    agent = make_agent(per.value_agent, spaces.Box(0, 1, (1,)), recurrent=True)
    assert agent.policy.policy_state_spec.shape == [128]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sequence_length": 8}, "Leave them out, or use the config r2d2"),
        ({"agent": stock_recurrent, "burn_in": 2}, "needs Experiment.sequence_length too"),
        ({"sequence_length": 0}, "Experiment.sequence_length must be"),
    ],
)
def test_lengths_that_cannot_work_are_refused(tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        per.train(per.Experiment(**SHORT, **settings), tmp_path)
