"""What the train step and the learner share: each step draws, trains and updates exactly once."""

import concurrent.futures
import contextlib
import functools
import signal
import threading
import time

import numpy as np
import pytest
import tensorflow as tf
from tf_agents.agents import TFAgent
from tf_agents.agents.tf_agent import LossInfo

import per_tfagents as per
from per_tfagents.replay.reverb import readers
from per_tfagents.replay.reverb.readers import Reader
from per_tfagents.replay.reverb.table_client import TableClient
from tests.episodes import SPEC, episode, priorities, stack
from tests.training import agent_zoo as zoo

ITEMS = 100


class Tally(TFAgent):
    """Counts how often it trains on each item. An item's error is 2, and the loss is the step."""

    def __init__(self):
        policy, counter = zoo.make("dqn").policy, tf.Variable(0, dtype=tf.int64)
        super().__init__(zoo.TIME_STEP, SPEC.action, policy, policy, 2, train_step_counter=counter)
        self.counts = tf.Variable(tf.zeros(ITEMS))
        self.between = []

    def _train(self, experience, weights):
        ids = tf.cast(experience.observation[:, 0, 0], tf.int32)
        self.counts.assign_add(tf.reduce_sum(tf.one_hot(ids, ITEMS), 0))
        step = tf.cast(self.train_step_counter.assign_add(1), tf.float32)
        return LossInfo(step, 2 + 0 * experience.reward[:, 0])


class TallyAdapter(per.AgentAdapter):
    def train(self, agent, experience, weights):
        loss_info = agent.train(experience, weights)
        return loss_info, loss_info.extra

    def between_steps(self, agent, replay, steps_taken):
        agent.between.append(steps_taken)


per.register_agent(Tally, TallyAdapter)


@pytest.fixture(params=["xla", "no_xla", "learner"])
def trainer(request, tmp_path):
    """Makes a function that takes `steps` steps of 4 items, in each of the three ways."""

    def make(agent, replay, steps):
        if request.param != "learner":
            jit_compile = None if request.param == "xla" else False
            return per.make_train_step(agent, replay, 4, steps, jit_compile=jit_compile)
        learner = per.PrioritizedLearner(tmp_path, agent.train_step_counter, agent, replay, 4)
        return lambda: learner.run(steps)

    return make


def filled(replay):
    replay.add_episode(stack(episode(ITEMS)))
    return replay


def test_each_step_draws_its_own_batch_and_updates_its_priorities(any_buffer, trainer):
    agent, replay = Tally(), filled(any_buffer())
    assert trainer(agent, replay, 16)().loss == 16
    counts = agent.counts.numpy()
    assert (counts.sum(), agent.between) == (64, [16])
    assert np.count_nonzero(counts) > 20
    np.testing.assert_allclose(priorities(replay), np.where(counts, 2.01, 1))


def test_training_on_shards(reverb_buffer, trainer):
    servers = [reverb_buffer() for _ in range(2)]
    for index, server in enumerate(servers):
        server.add_episode(stack(episode(ITEMS // 2, first=index * ITEMS // 2)))
        server.flush()
    agent, replay = Tally(), reverb_buffer(server_address=[s.server_address for s in servers])
    trainer(agent, replay, 16)()
    counts = agent.counts.numpy()
    assert counts.sum() == 64
    assert counts[: ITEMS // 2].any() and counts[ITEMS // 2 :].any()
    np.testing.assert_allclose(priorities(replay), np.where(counts, 2.01, 1))


def break_off(monkeypatch):
    """Makes chosen draws and updates fail inside the graph, as they do when a server restarts.

    Returns a list for each, of whether its next calls fail.
    """
    plans, fetch, send = {"fetch": [], "commit": []}, readers.fetch, TableClient.write_priorities

    def checked(name, tensors):
        def fail_as_planned(_):
            if plans[name] and plans[name].pop(0):
                raise StopIteration("This becomes the error of a dataset whose server is gone.")

        check = tf.numpy_function(fail_as_planned, [tf.nest.flatten(tensors)[0]], [])
        with tf.control_dependencies([check]):
            return tf.nest.map_structure(tf.identity, tensors)

    monkeypatch.setattr(readers, "fetch", lambda *given: checked("fetch", fetch(*given)))
    monkeypatch.setattr(
        TableClient,
        "write_priorities",
        lambda table, keys, *rest: send(table, checked("commit", keys), *rest),
    )
    return plans


@pytest.mark.parametrize("steps", [1, 4])
def test_an_interrupted_call_takes_exactly_its_steps(reverb_buffer, monkeypatch, steps):
    agent, replay = Tally(), filled(reverb_buffer())
    plans = break_off(monkeypatch)
    train, taken = per.make_train_step(agent, replay, 4, steps), 0
    for plan in plans.values():
        for position in range(steps):
            plan[:] = [False] * position + [True]
            taken += steps
            assert train().loss == taken
            assert not plan
            assert (agent.train_step_counter, np.sum(agent.counts)) == (taken, 4 * taken)
    assert sum(agent.between) == taken

    plans["fetch"][:] = [True] * 100
    with pytest.raises(per.ReplayTimeoutError, match="5 times in a row"):
        train()
    assert agent.train_step_counter == taken


@pytest.mark.parametrize("error", [StopIteration, ValueError])
def test_an_error_in_the_agent_is_raised_and_no_step_is_repeated(reverb_buffer, trainer, error):
    calls = []

    def fail_at_the_third(targets):
        calls.append(1)
        if len(calls) == 3:
            raise error("the agent's own error, which mentions XLA")
        return targets

    def loss(targets, predictions):
        targets = tf.numpy_function(fail_at_the_third, [targets], tf.float32)
        return tf.square(tf.ensure_shape(targets, predictions.shape) - predictions)

    train = trainer(zoo.make("dqn", td_errors_loss_fn=loss), filled(reverb_buffer()), 4)
    with pytest.raises((tf.errors.OpError, error), match="the agent's own error"):
        train()
    assert len(calls) == 3


def test_an_error_after_the_first_step_is_not_taken_for_xla_refusing(reverb_buffer, monkeypatch):
    agent, replay = Tally(), filled(reverb_buffer())
    finish = Reader.finish

    def finish_then_fail(*arguments):
        finish(*arguments)
        raise tf.errors.InvalidArgumentError(None, None, "something about XLA")

    monkeypatch.setattr(Reader, "finish", finish_then_fail)
    with pytest.raises(tf.errors.InvalidArgumentError):
        per.make_train_step(agent, replay, 4, 2)()
    assert agent.train_step_counter == 2


def test_prepare_trains_nothing_and_work_between_steps_runs_in_its_context(in_graph_buffer):
    agent = Tally()

    @contextlib.contextmanager
    def around():
        agent.between.append("enter")
        yield
        agent.between.append("exit")

    train_step = per.make_train_step(agent, filled(in_graph_buffer()), 4, 3)
    train_step.around_between_steps = around
    train_step.prepare()
    assert agent.train_step_counter == 0
    train_step()
    assert agent.between == ["enter", 3, "exit"]


def test_a_subclass_with_a_train_function_keeps_its_parents_work_between_steps(in_graph_buffer):
    class Child(Tally):
        pass

    per.register_agent(Child, functools.partial(TallyAdapter.train, None))
    train_step = per.make_train_step(agent := Child(), filled(in_graph_buffer()), 4, 3)
    train_step()
    assert agent.between == [3]
    assert train_step.for_another_program() is None


def test_each_call_lets_the_buffer_check_its_health(in_graph_buffer, trainer, monkeypatch):
    replay, checks = filled(in_graph_buffer()), []
    monkeypatch.setattr(replay, "check_health", lambda: checks.append(1))
    trainer(Tally(), replay, 2)()
    assert checks == [1]


def test_absurd_sizes_are_refused(in_graph_buffer, tmp_path):
    with pytest.raises(ValueError, match="fc_layer_params must be at most"):
        per.MlpFeatures(zoo.OBSERVATION, (1e9,))
    with pytest.raises(ValueError, match="refit_sweeps"):
        zoo.make("bdqn", refit_sweeps=1e9)
    agent, replay = Tally(), in_graph_buffer()
    for name in ("batch_size", "steps_per_call"):
        with pytest.raises(ValueError, match=f"{name} must be at most"):
            per.make_train_step(agent, replay, **{name: 1e9})
    with pytest.raises(ValueError, match="batch_size must be at most"):
        per.PrioritizedLearner(tmp_path, agent.train_step_counter, agent, replay, 1e9)
    with pytest.raises(ValueError, match="iterations must be at most"):
        per.PrioritizedLearner(tmp_path, agent.train_step_counter, agent, replay).run(1e9)


def test_a_call_outlives_its_servers_restart(reverb_buffer, trainer):
    """A limiter holds the call after a few steps, until a server without one takes the port."""
    server = filled(reverb_buffer(samples_per_insert=0.1, min_size=1))
    port = int(server.server_address.rpartition(":")[2])
    agent, replay = Tally(), reverb_buffer(server_address=server.server_address)
    train = trainer(agent, replay, 500)
    with concurrent.futures.ThreadPoolExecutor(1) as pool, replay:  # Closing ends a stuck call.
        call = pool.submit(train)
        while not (call.done() or agent.train_step_counter > 0):
            time.sleep(0.05)
        server.close()
        assert not call.done()
        filled(reverb_buffer(port=port)).flush()
        assert call.result(60).loss == 500
    assert (np.sum(agent.counts), agent.between) == (4 * 500, [500])


def test_a_train_step_that_may_lag_updates_every_item_that_it_trains_on(reverb_buffer):
    agent, replay = Tally(), filled(reverb_buffer())
    train_step = per.make_train_step(agent, replay, 1, 16)  # The table holds over 64 such batches.
    train_step.allow_lag()
    assert [train_step().loss for _ in range(2)] == [16, 32]
    np.testing.assert_allclose(priorities(replay), np.where(agent.counts.numpy(), 2.01, 1))


def test_a_learner_that_is_told_to_stop_takes_no_further_step(reverb_buffer, tmp_path):
    agent, replay = Tally(), filled(reverb_buffer())
    learner = per.PrioritizedLearner(tmp_path, agent.train_step_counter, agent, replay, 4)
    learner.run(1)

    def interrupt():
        while agent.train_step_counter < 4:
            time.sleep(0.01)
        signal.raise_signal(signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        learner.run(20_000)
    taken = int(agent.train_step_counter)
    assert taken < 20_000
    assert learner.run(2).loss == taken + 2


def test_a_train_step_goes_on_after_the_room_for_steps_has_grown(in_graph_buffer):
    replay = filled(in_graph_buffer(capacity=300, sequence_length=3, gamma=zoo.GAMMA))
    train_step = per.make_train_step(zoo.make("dqn", n_step_update=2), replay, 2048, 2)

    def trained():
        train_step()
        _, info = next(iter(replay.as_dataset(300, single_deterministic_pass=True)))
        return info.priority.numpy()

    before, items = trained(), replay.gather_all()
    for _ in range(3):
        replay.add_items(items)  # These share no steps.
    np.testing.assert_allclose(trained(), np.tile(before, 3), 1e-5)
