import numpy as np
import pytest
import tensorflow as tf
from tf_agents.train import interval_trigger

import per_tfagents as per
from tests.episodes import SPEC, priorities
from tests.training import agent_zoo as zoo


@pytest.fixture(scope="session")
def strategy():
    """One for the process: a second would reuse the first one's collective keys."""
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


@pytest.mark.parametrize(
    ("any_buffer", "name"), [("reverb", "ddqn"), ("in_graph", "sac")], indirect=["any_buffer"]
)
def test_two_replicas_write_all_priorities_and_share_one_normalization(
    any_buffer, tmp_path, strategy, name
):
    with strategy.scope():
        agent = zoo.make(name)
        replay = any_buffer(agent.collect_data_spec, beta=1.0, prioritization=per.Proportional(1.0))
        seen = tf.Variable(
            tf.zeros([3, 4], tf.float64), synchronization=tf.VariableSynchronization.ON_READ
        )

    def note(sample, _):
        experience, info = sample
        seen.assign(
            tf.stack(
                [
                    tf.cast(x, tf.float64)
                    for x in (experience.observation[:, 0, 0], info.priority, info.weight)
                ]
            )
        )

    steps, first = zoo.data(name, 40), np.arange(1.0, 41.0)
    replay.add_episode(steps, first)
    learner = per.PrioritizedLearner(
        tmp_path,
        agent.train_step_counter,
        agent,
        replay,
        8,
        strategy=strategy,
        after_train_strategy_step_fn=note,
    )
    learner.run(1)
    ids, drawn, weights = np.concatenate(strategy.experimental_local_results(seen), 1)
    np.testing.assert_allclose(weights, drawn.min() / drawn, rtol=1e-5)
    ids = ids.astype(int)
    first[ids] = zoo.errors(name, agent, steps)[ids] + 0.01
    replay_priorities = priorities(replay)
    np.testing.assert_allclose(replay_priorities, first, rtol=1e-3)


def test_weights_reach_the_loss_and_triggers_and_checkpoints_work(any_buffer, tmp_path):
    root = tmp_path / "run[1]"  # TensorFlow would take this name for a pattern.

    def build(**options):
        agent = zoo.make("dqn", 0.01)
        replay = any_buffer(beta=per.LinearSchedule(0.5, 1, 10))
        replay.add_episode(zoo.data("dqn"), [1, 1, 1, 30])
        learner = per.PrioritizedLearner(
            root, agent.train_step_counter, agent, replay, 32, checkpoint_interval=4, **options
        )
        return agent, replay, learner

    fired = []
    agent, _, learner = build(
        triggers=[interval_trigger.IntervalTrigger(3, lambda: fired.append(1))]
    )
    loss_info = learner.run(1)
    assert loss_info.loss < 0.8 * loss_info.extra.td_loss / 32  # The second is an unweighted sum.
    learner.run(4)
    assert len(fired) == 1
    resumed, replay, learner = build()
    assert (learner.train_step_numpy, replay.stats()["beta"]) == (5, 0.75)
    for ours, theirs in zip(resumed.trainable_variables, agent.trainable_variables, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_an_empty_table_times_out(reverb_buffer, tmp_path):
    agent = zoo.make("dqn")
    learner = per.PrioritizedLearner(
        tmp_path, agent.train_step_counter, agent, reverb_buffer(timeout=0.5)
    )
    with pytest.raises(per.ReplayTimeoutError, match="holds 0 items"):
        learner.run()


def test_replicas_weight_each_sample_of_a_keras_loss(in_graph_buffer, tmp_path, strategy):
    with strategy.scope():
        agent = zoo.make("dqn", td_errors_loss_fn=tf.keras.losses.MeanSquaredError())
    replay = in_graph_buffer(beta=1.0, prioritization=per.Proportional(1.0))
    replay.add_episode(zoo.data("dqn"), [1, 1, 2, 4])
    learner = per.PrioritizedLearner(
        tmp_path, agent.train_step_counter, agent, replay, 8, strategy=strategy
    )
    # A stratified batch of 8 holds the items 1, 1, 2 and 4 times, and their weights undo that.
    expected = np.sum(zoo.errors("dqn", agent, zoo.data("dqn")) ** 2) / 8
    assert float(learner.run().loss) == pytest.approx(expected, rel=1e-4)


def test_td3_is_refused_on_two_replicas(in_graph_buffer, tmp_path, strategy):
    agent = zoo.make("td3")
    replay = in_graph_buffer(agent.collect_data_spec)
    with pytest.raises(ValueError, match="several replicas"):
        per.PrioritizedLearner(tmp_path, agent.train_step_counter, agent, replay, strategy=strategy)


def test_a_subclass_is_checked_and_trains_on_two_replicas(in_graph_buffer, tmp_path, strategy):
    def subclass(parent):
        return type("Mine", (parent,), {"_train": lambda *a, **kw: parent._train(*a, **kw)})

    with strategy.scope():
        agent = zoo.make("dqn", 0.1, subclass)
    before, replay = zoo.flat(agent.policy.variables()), in_graph_buffer()
    replay.add_episode(zoo.data("dqn"))
    counter = agent.train_step_counter
    learner = per.PrioritizedLearner(tmp_path, counter, agent, replay, 8, strategy=strategy)
    np.testing.assert_array_equal(zoo.flat(agent.policy.variables()), before)
    assert learner.run(1).loss > 0


def test_a_value_agent_with_every_part_trains_on_two_replicas(in_graph_buffer, tmp_path, strategy):
    parts = {"head": "categorical", "noisy": True, "dueling": True, "munchausen": True}
    with strategy.scope():
        agent = zoo.make("value", 0.1, scale_rewards=True, support=(0, 0.1), **parts)
        replay = in_graph_buffer()
    steps, before = zoo.data("value"), zoo.flat(agent.trainable_variables)
    replay.add_episode(steps._replace(reward=np.full_like(steps.reward, 7)))
    counter = agent.train_step_counter
    per.PrioritizedLearner(tmp_path, counter, agent, replay, 8, strategy=strategy).run(3)
    assert (counter, agent.reward_unit()) == (3, 7)
    assert not np.array_equal(zoo.flat(agent.trainable_variables), before)
    for variable in agent.variables:
        np.testing.assert_array_equal(*strategy.experimental_local_results(variable))


def test_a_bdqn_with_a_value_scale_refits_on_two_replicas(in_graph_buffer, tmp_path, strategy):
    with strategy.scope():
        counter = tf.Variable(
            0, dtype=tf.int64, aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA
        )
        agent = per.BdqnAgent(
            zoo.TIME_STEP,
            SPEC.action,
            per.MlpFourierFeatures(zoo.OBSERVATION, (8,), 8),
            tf.keras.optimizers.SGD(),
            exploration=per.ThompsonSampling(),
            value_scale=10.0,
            refit_period=2,
            max_refit_period=4,
            train_step_counter=counter,
        )
        replay = in_graph_buffer(agent.collect_data_spec)
    replay.add_episode(zoo.data("bdqn", 40))
    per.PrioritizedLearner(tmp_path, counter, agent, replay, 8, strategy=strategy).run(2)
    assert agent.refit_metrics["noise_std"] == pytest.approx(agent.noise_variance**0.5)
    sent = per.adapter_for(agent).error_variables(agent)
    assert set(map(id, agent.feature_network.variables)) <= set(map(id, sent))
