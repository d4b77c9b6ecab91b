"""Schemes that see more than the error."""

import functools
import runpy

import numpy as np
import pytest
import tensorflow as tf
from absl.testing import flagsaver

import per_tfagents as per
from tests.episodes import (
    ITEM_SPEC,
    SPEC,
    add_ids,
    assert_frequencies,
    contents,
    draw,
    episode,
    ids_of,
    priorities,
    stack,
)
from tests.training import agent_zoo as zoo


def showing(name, read=lambda signal: signal):
    """Returns a scheme whose priority is 100 more than one signal."""

    class Showing(per.Scheme):
        alpha, needs = 0.1, (name,)

        def priorities(self, errors, **signals):
            return 100 + tf.cast(read(signals[name]), tf.float64)

    return Showing()


def write(replay, how):
    """Writes episodes of 3 and 4 actions, whose observations are 0 to 2 and 10 to 13."""
    observer = replay.observer() if how == "observer" else None
    for steps in (episode(3), episode(4, first=10, end="truncated")):
        if how == "add_episode":
            replay.add_episode(stack(steps))
        for step in steps if how != "add_episode" else ():
            observer(step) if observer else replay.add_batch(stack([step]))
    replay.flush()


@pytest.mark.parametrize("how", ["observer", "add_batch", "add_episode"])
def test_a_draw_has_each_items_place_in_its_episode_also_after_a_restore(any_buffer, how, tmp_path):
    make = functools.partial(any_buffer, sequence_length=3, gamma=0.9)
    replay = make(prioritization=showing("episode_step"))
    write(replay, how)
    replay.save(tmp_path)
    restored = make(prioritization=showing("episode_step"))
    restored.restore(tmp_path)
    for each in (replay, restored):
        experience, info = contents(each)
        np.testing.assert_array_equal(info.episode_step, [0, 1, 2, 0, 1, 2, 3])
        each.update_from_td_errors(info.key, np.ones(7), info=info)
        np.testing.assert_array_equal(priorities(each), 100 + ids_of(experience) % 10)


def test_large_items_on_reverb_have_their_places_too(reverb_buffer):
    spec = SPEC._replace(observation=tf.TensorSpec([500]))
    replay = reverb_buffer(
        spec, sequence_length=3, gamma=0.9, prioritization=showing("episode_step")
    )
    steps = stack(episode(5))
    replay.add_episode(steps._replace(observation=np.tile(steps.observation, 500)))
    np.testing.assert_array_equal(contents(replay)[1].episode_step, range(5))


@pytest.mark.parametrize("traced", [False, True])
def test_a_loop_of_ones_own_supplies_each_kind_of_signal(any_buffer, traced):
    class Everything(per.Scheme):
        alpha = 0.0
        needs = ("signed_error", "priority", "age", "times_sampled", "experience", "mine")

        def priorities(self, errors, signed_error, priority, age, times_sampled, experience, mine):
            digits = (
                errors + signed_error,
                priority,
                age,
                mine,
                tf.cast(experience["id"], tf.float64),
            )
            return sum(10**i * digit for i, digit in enumerate(digits)) + 1 / times_sampled

    replay = any_buffer(ITEM_SPEC, prioritization=Everything())
    add_ids(replay, [1, 2, 3], [7, 8, 9])
    items, info = tf.nest.map_structure(tf.constant, contents(replay))
    update = functools.partial(replay.update_from_td_errors, info.key, [-1.0, 2.0, np.nan])
    with pytest.raises(ValueError, match=r"needs 'priority'.*info="):
        update()
    with pytest.raises(ValueError, match=r"needs 'mine'.*signals="):
        update(info=info, signals={"experience": items})
    with pytest.raises(ValueError, match="mine must have shape"):
        update(info=info, signals={"experience": items, "mine": [1, 2]})
    call = functools.partial(update, info=info, signals={"experience": items, "mine": [5, 6, 7]})
    (tf.function(lambda: call(), autograph=False) if traced else call)()
    expected = np.array([15270, 26184]) + 1 / info.times_sampled.numpy()[:2]
    np.testing.assert_allclose(priorities(replay), [*expected, 9])


@pytest.mark.parametrize("name", ["value", "dqn", "td3"])
def test_the_train_step_gives_the_target_networks_error(any_buffer, name):
    agent, steps = zoo.make(name), zoo.data(name)
    agent.initialize()
    expected = zoo.errors(name, agent, steps)  # The two networks are still the same.
    trained = agent._network.weights() if name == "value" else zoo.critic_variables(agent)
    trained[-1].assign_add(tf.fill(trained[-1].shape, 50.0))
    replay = any_buffer(agent.collect_data_spec, prioritization=showing("target_error"))
    replay.add_episode(steps)
    train_step = per.make_train_step(agent, replay, 256)
    train_step()
    assert train_step.jit_compile
    np.testing.assert_allclose(priorities(replay) - 100, expected, rtol=1e-3)


@pytest.mark.parametrize("head", ["scalar", "categorical"])
def test_signals_are_in_the_unit_of_the_steps_own_errors_when_a_large_reward_first_comes(head):
    agent = zoo.make("value", scale_rewards=True, head=head)
    items = zoo.windows(zoo.data("value"), range(4))
    agent.train(items)
    items = items._replace(reward=-100 * items.reward, discount=0 * items.discount)
    signals, errors = (
        per.adapter_for(agent).signals(agent, items),
        agent.train(items).extra.td_error,
    )
    np.testing.assert_allclose(signals["target_error"], abs(errors), rtol=1e-4)
    values = tf.gather(agent.q_values(items.observation[:, 0]), items.action[:, 0], batch_dims=1)
    expected = (items.reward[:, 0] - values) / agent.reward_unit()
    np.testing.assert_allclose(signals["signed_error"], expected, rtol=1e-3)


@pytest.mark.parametrize("name", ["value", "bdqn"])
def test_the_uncertainty_is_the_agents_own_deviation(name):
    agent = zoo.make(name, **{"head": "quantile"} if name == "value" else {})
    items = zoo.windows(zoo.data(name), range(4))
    seen, taken = items.observation[:, 0], (range(4), items.action[:, 0].numpy())
    spread = (
        np.std(agent._network(agent._network.features(seen)), 2)
        if name == "value"
        else agent.action_statistics(seen).std
    )
    found = per.adapter_for(agent).signals(agent, items)["uncertainty"]
    np.testing.assert_allclose(found, np.asarray(spread)[taken], rtol=1e-4)


def test_each_buffer_of_a_mixture_gets_its_own_signals_on_two_replicas(
    any_buffer, in_graph_buffer, tmp_path
):
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    with strategy.scope():
        agent = zoo.make("value")
    first_reward = showing("experience", lambda items: items.reward[:, 0])
    buffers = (
        any_buffer(prioritization=showing("age")),
        in_graph_buffer(prioritization=first_reward),
    )
    for replay in buffers:
        replay.add_episode(zoo.data("value"))
    mixture, counter = per.ReplayMixture(buffers), agent.train_step_counter
    per.PrioritizedLearner(tmp_path, counter, agent, mixture, 512, strategy=strategy).run(1)
    assert [(priorities(each) - 100).tolist() for each in buffers] == [[3, 2, 1, 0], [1, 2, 3, 4]]

    items, info = mixture.get_next(512, 2)
    items = items._replace(reward=2 * items.reward)
    mixture.update_from_td_errors(info.key, tf.ones(512), info=info, signals={"experience": items})
    assert [(priorities(each) - 100).tolist() for each in buffers] == [[3, 2, 1, 0], [2, 4, 6, 8]]


def test_an_adapter_adds_a_signal_of_its_own_to_a_compiled_step(in_graph_buffer):
    class Mine(per.ValueAgent):
        pass

    class Adapter(type(per.adapter_for(per.ValueAgent))):
        def signals(self, agent, experience):
            return {"twice": 2 * experience.reward[:, 0]}

    per.register_agent(Mine, Adapter)
    replay = in_graph_buffer(prioritization=showing("twice"))
    replay.add_episode(zoo.data("value"))
    per.make_train_step(zoo.make("value", subclass=lambda _: Mine), replay, 256, 4)()
    assert priorities(replay).tolist() == [102, 104, 106, 108]


def test_what_cannot_be_given_is_refused_before_training(in_graph_buffer, tmp_path):
    replay = in_graph_buffer(prioritization=showing("uncertainty"))
    with pytest.raises(ValueError, match="'uncertainty', which this ValueAgent does not give"):
        per.make_train_step(zoo.make("value"), replay)
    with pytest.raises(ValueError, match="new items lack"):
        replay.observer(td_error_fn=lambda items: items.reward[:, 0])
    with pytest.raises(ValueError, match="with strings"):
        in_graph_buffer({"s": tf.TensorSpec([], tf.string)}, prioritization=showing("experience"))
    ranked, misspelt = showing("age"), per.Proportional
    ranked.rerank_period = 10
    with pytest.raises(ValueError, match="both needs and ranks"):
        in_graph_buffer(prioritization=ranked)
    with pytest.raises(TypeError, match="must take what"):
        in_graph_buffer(prioritization=type("Mine", (misspelt,), {"needs": ("age",)})())


def test_the_column_layout_has_no_ages(reverb_buffer):
    with pytest.raises(ValueError, match="only the packed layout"):
        reverb_buffer(layout="columns", prioritization=showing("age"))


def laws(errors, signal):
    """The priorities that each example should give to the errors, in NumPy."""
    means = np.bincount(np.int64(signal), errors) / (np.bincount(np.int64(signal)) + 10)
    return {
        "Recency": np.maximum(1 - signal / 50_000, 0.1),
        "ReducibleLoss": np.maximum(errors**2 - signal**2, 0) + 1e-5,
        "Learnable": np.log(1 + errors**2 / (signal + 0.1) ** 2) + 0.01,
        "Reliable": (errors + 0.01) ** 0.4
        * (means.cumsum() / means.sum())[np.int64(signal)] ** 0.2,
    }


@pytest.mark.parametrize("name", ["Recency", "ReducibleLoss", "Learnable", "Reliable"])
def test_an_example_schemes_draws_follow_its_law(in_graph_buffer, name):
    with flagsaver.flagsaver():
        scheme = runpy.run_module("examples.signal_schemes")[name]()
    replay = in_graph_buffer(ITEM_SPEC, prioritization=scheme, stratified=False)
    add_ids(replay, range(5))
    errors, signal = np.array([3.0, 0.5, 2.0, 4.0, 1.0]), np.array([0.0, 1, 1, 2, 3])
    signal *= 20_000 if name == "Recency" else 1
    replay.update_from_td_errors(
        contents(replay)[1].key, -errors, signals={scheme.needs[0]: signal}
    )
    expected = laws(errors, signal)[name]
    experience, info = draw(replay, batches=8)
    np.testing.assert_allclose(info.priority, expected[ids_of(experience)], rtol=1e-6)
    assert_frequencies(ids_of(experience), expected**scheme.alpha)
