"""Runs that collect while they train."""

import threading

import gymnasium
import numpy as np
import pytest
import tensorflow as tf
from tf_agents.agents import DqnAgent
from tf_agents.networks.q_network import QNetwork
from tf_agents.policies.tf_policy import TFPolicy
from tf_agents.trajectories import PolicyStep

import per_tfagents as per

SMALL = {"initial_steps": 96, "eval_episodes": 1, "eval_max_steps": 2, "capacity": 5000}


class Endless(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, "f"), {}

    def step(self, action):
        return np.zeros(1, "f"), 1.0, False, False, {}


class Reporting(TFPolicy):
    """Stores with each step the count of updates that its weights have had."""

    def __init__(self, time_step_spec, action_spec, counter, writes):
        super().__init__(time_step_spec, action_spec, info_spec=tf.TensorSpec([], tf.int64))
        self._counter, self._writes = counter, writes

    def _action(self, time_step, policy_state, seed=None):
        zeros = tf.zeros_like(time_step.step_type, tf.int64)
        count = self._counter.assign_add(0) if self._writes else self._counter
        return PolicyStep(zeros, (), zeros + count)


def reporting_agent(writes):
    class Agent(DqnAgent):
        def _setup_policy(self, time_step_spec, action_spec, *args):
            greedy, _ = super()._setup_policy(time_step_spec, action_spec, *args)
            return greedy, Reporting(time_step_spec, action_spec, self.counter, writes)

    def make(time_step_spec, action_spec, *, gamma, n_step, train_step_counter):
        Agent.counter = train_step_counter
        network = QNetwork(time_step_spec.observation, action_spec, fc_layer_params=(2,))
        optimizer = tf.keras.optimizers.SGD(0.01)
        options = {"gamma": gamma, "train_step_counter": train_step_counter}
        return Agent(time_step_spec, action_spec, network, optimizer, **options)

    return make


@pytest.mark.parametrize(
    ("overlap", "writes", "expected"),
    [
        (True, False, [0, 8, 8, 16, 24, 32, 48, 48, 56, 64]),
        (False, False, range(0, 80, 8)),
        (True, True, range(0, 80, 8)),
    ],
    ids=["overlap", "no overlap", "a policy that writes to what it shares"],
)
def test_the_acting_weights_lack_one_round_at_most(tmp_path, overlap, writes, expected):
    experiment = per.Experiment(
        env=Endless,
        agent=reporting_agent(writes),
        buffer="in_graph",
        steps=416,
        eval_every=288,
        overlap=overlap,
        bindings=["make_train_step.jit_compile = False"],
        **SMALL,
    )
    with per.train(experiment, tmp_path, verbose=False) as run:
        counts = run.replay.gather_all().policy_info[:, 0].numpy()
        assert [record["train_steps"] for record in run.metrics] == [48, 80]
    assert counts[96:].tolist() == np.repeat(expected, 32).tolist()
    assert not [thread for thread in threading.enumerate() if "training" in thread.name]


@pytest.mark.parametrize(("refit_period", "lags"), [(8, False), (1000, True)])
def test_nothing_lags_while_each_round_brings_a_refit(tmp_path, refit_period, lags):
    def actions(overlap):
        bindings = [f"BdqnAgent.refit_period = {refit_period}", "bdqn_agent.learning_rate = 0.1"]
        settings = {"agent": per.bdqn_agent, "steps": 320, "overlap": overlap, **SMALL}
        bindings += ["MlpFeatures.fc_layer_params = (8,)", "make_train_step.jit_compile = False"]
        experiment = per.Experiment(bindings=bindings, **settings)
        with per.train(experiment, tmp_path / str(overlap), verbose=False) as run:
            return run.replay.gather_all().action.numpy().tolist()

    assert (actions(True) != actions(False)) == lags


def test_an_error_on_the_training_thread_ends_the_run(open_run, tmp_path):
    with open_run(tmp_path, "cartpole_in_graph", "Experiment.eval_every = 600") as run:

        def spoil():
            if run.train_steps == 24:
                run.agent.trainable_variables[-1].assign([np.nan] * 2)

        with pytest.raises((FloatingPointError, tf.errors.InvalidArgumentError), match=r"(?i)nan"):
            run.train(until=spoil)
        assert run.train_steps <= 25


@pytest.mark.reverb
def test_on_reverb_a_large_table_is_drawn_ahead_and_every_step_updates_it(open_run, tmp_path):
    settings = "Experiment.batch_size = 4", "make_train_step.jit_compile = None"
    settings += ("Experiment.buffer = 'reverb'",)
    with open_run(tmp_path, "cartpole_per", *settings) as run:
        sent, table = [], run.replay.store._table
        write = table.write_priorities

        def counting(keys, priorities, *more):
            counted = tf.numpy_function(lambda keys: sent.append(keys), [keys], [])
            return [counted, *write(keys, priorities, *more)]

        table.write_priorities = counting
        run.train()
        assert run.train_steps == run.replay.stats()["batches"] == 120
    assert {len(keys) for keys in sent} == {4, 32}
    assert np.count_nonzero(np.concatenate(sent)) == 120 * 4
