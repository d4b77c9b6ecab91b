"""Subclasses of the known agents, and agents that a user registers."""

import numpy as np
import pytest
import tensorflow as tf
from tf_agents.trajectories import time_step as ts

import per_tfagents as per
from tests.episodes import episode, priorities
from tests.training import agent_zoo as zoo


def overriding(method, body):
    """Makes subclasses whose `method` is `body(inherited, *args, **kwargs)`."""

    def subclass(parent):
        def override(self, *args, **kwargs):
            return body(getattr(super(Custom, self), method), *args, **kwargs)

        Custom = type("Custom", (parent,), {method: override})
        return Custom

    return subclass


def without_weights(inherited, *args, **kwargs):
    return inherited(*args, **{**kwargs, "weights": None})


def with_the_mean_weight(inherited, *args, weights, **kwargs):
    return inherited(*args, weights=tf.reduce_mean(weights), **kwargs)


def with_a_column_of_weights(inherited, *args, weights, **kwargs):
    info = inherited(*args, **kwargs)
    return info._replace(loss=tf.reduce_mean(weights[:, None] * info.extra.td_loss))


def with_standardized_rewards(inherited, experience, weights):
    reward = experience.reward - tf.reduce_mean(experience.reward)
    return inherited(experience._replace(reward=reward / (tf.math.reduce_std(reward) + 1)), weights)


def with_a_reward_model(inherited, experience, weights):
    info = inherited(experience, weights)
    return info._replace(loss=info.loss + tf.reduce_mean(experience.reward**2))


def with_a_fixed_batch_size(inherited, experience, weights):
    return inherited(experience, tf.reshape(weights, [16]))


def with_doubled_rewards(inherited, experience, weights):
    return inherited(experience._replace(reward=2 * experience.reward), weights)


@pytest.fixture
def train_step_for(in_graph_buffer):
    def make(name, agent):
        replay = in_graph_buffer(agent.collect_data_spec)
        replay.add_episode(zoo.data(name))
        return per.make_train_step(agent, replay, batch_size=16, jit_compile=False), replay

    return make


@pytest.mark.parametrize(
    ("name", "method", "body"),
    [
        ("dqn", "_loss", with_a_column_of_weights),
        ("c51", "_train", without_weights),
        ("c51", "_loss", lambda inherited, *args, **kwargs: inherited(*args, **kwargs)),
        ("sac", "critic_loss", without_weights),
        ("td3", "critic_loss", with_the_mean_weight),
    ],
)
def test_a_subclass_that_loses_the_weights_is_refused(train_step_for, name, method, body):
    agent = zoo.make(name, 0.01, subclass=overriding(method, body))
    with pytest.raises(TypeError, match=r"Custom .*weights.*register_agent\(Custom"):
        train_step_for(name, agent)
    assert agent.train_step_counter == 0


def test_a_loss_that_a_subclass_passes_to_dqn_must_be_element_wise(train_step_for):
    def prepare(loss_fn):
        def body(inherited, *args, **kwargs):
            return inherited(*args, **{**kwargs, "td_errors_loss_fn": loss_fn})

        train_step_for("ddqn", zoo.make("ddqn", subclass=overriding("_loss", body)))[0].prepare()

    prepare(tf.math.squared_difference)
    with pytest.raises(ValueError, match="Huber, which the agent passes to its own _loss, reduces"):
        prepare(tf.keras.losses.Huber())


@pytest.mark.parametrize(
    ("name", "method", "body", "warns"),
    [
        ("ddpg", "actor_loss", without_weights, True),
        ("own_c51", "_train", with_a_reward_model, True),
        ("sac", "_train", with_standardized_rewards, False),
        ("dqn", "_train", with_a_fixed_batch_size, False),
    ],
)
def test_only_a_term_without_weights_gets_a_warning(
    train_step_for, caplog, name, method, body, warns
):
    train_step_for(name, zoo.make(name, subclass=overriding(method, body)))
    assert ("Part of Custom's loss is not scaled" in caplog.text) == warns


@pytest.mark.parametrize("name", ["dqn", "c51", "bdqn", "ddpg"])
def test_a_subclass_that_passes_the_weights_on_reports_its_own_errors(train_step_for, caplog, name):
    agent = zoo.make(name, 0.1, subclass=overriding("_train", with_doubled_rewards))
    agent.initialize()
    steps = zoo.data(name)
    expected = zoo.errors(name, agent, steps._replace(reward=2 * steps.reward))
    found = per.adapter_for(agent).td_errors(agent, zoo.windows(steps, range(4)))
    np.testing.assert_allclose(abs(found), expected, rtol=1e-4)
    train_step, replay = train_step_for(name, agent)
    train_step()
    np.testing.assert_allclose(priorities(replay), expected + 0.01, rtol=1e-4)
    assert "not scaled" not in caplog.text


def doubled_errors(agent, experience, weights):
    loss_info = agent.train(experience, weights)
    return loss_info, 2 * loss_info.extra.td_error


def registered(name, train_fn, **options):
    agent = zoo.make(name, 0.1, subclass=lambda parent: type("Mine", (parent,), {}), **options)
    per.register_agent(agent_class=type(agent), train_fn=train_fn)
    agent.initialize()
    return agent


def test_a_train_of_the_users_own_lifts_the_refusal(train_step_for):
    class Own(per.AgentAdapter):
        def train(self, agent, experience, weights):
            return doubled_errors(agent, experience, weights)

    for train_fn in (doubled_errors, Own):
        agent = zoo.make("dqn", subclass=overriding("_train", without_weights))
        per.register_agent(type(agent), train_fn)
        train_step_for("dqn", agent)


def test_a_registered_function_gives_actor_priorities_and_leaves_the_agent_alone(in_graph_buffer):
    agent, replay = registered("dqn", doubled_errors), in_graph_buffer()
    agent.train = tf.function(agent.train, autograph=False)
    adapter = per.adapter_for(agent)
    observer = replay.observer(td_error_fn=lambda windows: adapter.td_errors(agent, windows))
    for _ in range(2):
        agent.train(zoo.windows(zoo.data("dqn"), range(4)))
        before = zoo.flat(agent.variables)
        replay.clear()
        for step in episode(4):
            observer(step)
        replay.flush()
        expected = 2 * zoo.errors("dqn", agent, zoo.data("dqn")) + 0.01
        np.testing.assert_allclose(priorities(replay), expected, rtol=1e-4)
        np.testing.assert_array_equal(zoo.flat(agent.variables), before)


def test_a_registered_subclass_of_bdqn_keeps_its_refit(train_step_for):
    agent = registered("bdqn", doubled_errors, refit_period=1)
    spread = lambda: agent.action_statistics(np.float32([[2]])).std[0, 0]  # noqa: E731
    before = spread()
    train_step_for("bdqn", agent)[0]()
    assert spread() < before / 2
    assert "action_statistics" in per.adapter_for(agent).exported_functions(agent)
    assert per.adapter_for(agent).metrics(agent)["std_replayed"] > 0
    with pytest.raises(TypeError, match="never refit Mine"):
        per.register_agent(type(agent), per.AgentAdapter)


@pytest.mark.parametrize("arguments", [(int, doubled_errors), (per.BdqnAgent, "train")])
def test_register_agent_checks_its_arguments(arguments):
    with pytest.raises(TypeError, match="got"):
        per.register_agent(*arguments)


@pytest.mark.parametrize("name", zoo.NAMES)
def test_the_greedy_policy_is_deterministic(name):
    agent = zoo.make(name)
    policy = per.adapter_for(agent).greedy_policy(agent)
    actions = policy.action(ts.restart(tf.ones([50, 1]), batch_size=50)).action.numpy()
    np.testing.assert_allclose(actions, np.broadcast_to(actions[0], actions.shape), atol=1e-6)
