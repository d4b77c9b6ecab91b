"""A `TFEnvironment` that a run steps inside XLA."""

import functools

import gin
import gymnasium
import numpy as np
import pytest
import tensorflow as tf
from tf_agents.environments.tf_environment import TFEnvironment
from tf_agents.environments.tf_py_environment import TFPyEnvironment
from tf_agents.specs import BoundedTensorSpec
from tf_agents.trajectories import time_step

import per_tfagents as per
from examples.compiled_cartpole import CartPole
from per_tfagents.experiments.loop import Trainer

SHORT = {"initial_steps": 100, "updates_per_step": 0.1, "eval_episodes": 2}


def test_the_example_is_gymnasiums_cartpole_step_for_step():
    ours, random = per.suite_gymnasium.load(CartPole, seed=0), np.random.default_rng(0)
    theirs = [gymnasium.make("CartPole-v1") for _ in range(8)]
    now, ends = ours.reset(), set()
    for _ in range(520):
        for index in np.flatnonzero(now.is_first()):
            assert np.abs(now.observation[index]).max() < 0.05
            theirs[index].reset()
            theirs[index].unwrapped.state = ours.tf_env.state.numpy()[index]
        # Half of them balance the pole until the time limit.
        actions = np.append(now.observation[:4] @ [1, 1, 10, 3] > 0, random.integers(0, 2, 4))
        was_over, now = now.is_last(), ours.step(actions)
        np.testing.assert_array_equal(now.is_first(), was_over)
        for index in np.flatnonzero(~was_over):
            seen, reward, terminated, truncated, _ = theirs[index].step(actions[index])
            np.testing.assert_allclose(now.observation[index], seen, atol=1e-4)
            assert (now.reward[index], now.discount[index]) == (reward, not terminated)
            assert now.is_last()[index] == (terminated or truncated)
            ends.add((terminated, truncated))
        for index, env in enumerate(theirs):  # Rounding would grow, since the pole is unstable.
            env.unwrapped.state = ours.tf_env.state.numpy()[index]
    assert {(True, False), (False, True)} <= ends


class Counter(TFEnvironment):
    """Shows its step and the last action, and pays the step. An episode has three actions."""

    def __init__(self, fails_at=-1):
        seen, action = tf.TensorSpec([2]), BoundedTensorSpec([], tf.int64, 0, 4)
        super().__init__(time_step.time_step_spec(seen), action, 2)
        self._seen, self._calls, self._fails_at = (
            tf.Variable(tf.zeros([2, 2])),
            tf.Variable(0),
            fails_at,
        )

    def _current_time_step(self):
        steps = self._seen[:, 0]
        step_type = tf.cast(steps > 0, tf.int32) + tf.cast(steps == 3, tf.int32)
        reward = tf.where(self._calls == self._fails_at, np.nan, steps)
        return time_step.TimeStep(step_type, reward, tf.ones(2), self._seen.read_value())

    def _reset(self):
        self._seen.assign(tf.zeros([2, 2]))
        return self._current_time_step()

    def _step(self, action):
        self._calls.assign_add(1)
        self._seen.assign(tf.stack([(self._seen[:, 0] + 1) % 4, tf.cast(action, tf.float32)], 1))
        return self._current_time_step()


def assert_holds_each_action(run, actions):
    items = run.replay.gather_all()
    assert len(items.reward) == actions
    np.testing.assert_array_equal(items.observation[:, 1, 0], items.observation[:, 0, 0] + 1)
    np.testing.assert_array_equal(items.observation[:, 1, 1], items.action[:, 0])
    np.testing.assert_array_equal(items.reward[:, 0], items.observation[:, 1, 0])
    return items.action.numpy()[:, 0]


def test_a_compiled_run_stores_each_action_counts_its_episodes_and_resumes(tmp_path):
    experiment = functools.partial(per.Experiment, Counter, num_envs=3, **SHORT)
    with Trainer(experiment(steps=200), tmp_path) as trainer:
        trainer.train()
        assert trainer.source.collector.rounds_per_call > 1
        last = trainer.metrics[-1]
        assert (last["env_steps"], last["episodes"], last["train_return"]) == (200, 64, 6)
        assert last["train_steps"] == 8  # The initial steps earn none.
        first = assert_holds_each_action(trainer.run, 200)[:40]
        assert len({*first}) == 5
    with per.train(experiment(steps=400), tmp_path, verbose=False) as run:
        assert run.train_steps == 24
    with per.load_run(tmp_path, experiment(steps=400)) as run:
        assert (assert_holds_each_action(run, 400)[200:240] != first).any()


def test_ranks_are_sorted_between_calls_of_the_compiled_loop(tmp_path):
    scheme = per.RankBased(rerank_period=4)
    experiment = per.Experiment(Counter, steps=200, num_envs=3, prioritization=scheme, **SHORT)
    with Trainer(experiment, tmp_path) as trainer:
        trainer.train()
        assert trainer.source.collector.rounds_per_call > 1
        _, info = next(iter(trainer.run.replay.snapshot(200, 200)))
        ranks = np.sort(1 / info.priority.numpy())
        ranks = ranks[ranks > 1.5]
        assert len(ranks) > 50
        np.testing.assert_allclose(ranks, 2 + np.arange(len(ranks)), 1e-5)


def test_work_between_steps_is_done_after_each_round(tmp_path):
    settings = SHORT | {"env": Counter, "steps": 200, "num_envs": 2}
    with Trainer(per.load_config("cartpole_bdqn_ts", **settings), tmp_path) as trainer:
        trainer.train()
        collector = trainer.source.collector
        assert (collector.is_compiled, collector.rounds_per_call, trainer.train_steps) == (1, 1, 8)
        assert_holds_each_action(trainer.run, 200)


def test_a_round_of_very_many_gradient_steps_is_trained_outside_the_compiled_loop(tmp_path):
    settings = SHORT | {"steps": 102, "num_envs": 2, "updates_per_step": 16}
    with Trainer(per.load_config("ddqn", env=Counter, **settings), tmp_path) as trainer:
        trainer.train()
        collector = trainer.source.collector
        assert (collector.is_compiled, collector.rounds_per_call, trainer.train_steps) == (1, 1, 32)


def test_an_agent_outside_xla_writes_its_summaries_beside_a_compiled_environment(tmp_path):
    bindings = ["make_train_step.jit_compile = False"]
    per.train(per.load_config("ddqn", bindings, env=Counter, steps=200, **SHORT), tmp_path).close()
    files = (tmp_path / "tensorboard").iterdir()
    events = [event for file in files for event in tf.compat.v1.train.summary_iterator(str(file))]
    assert any("td_loss" in value.tag for event in events for value in event.summary.value)


def test_a_loss_that_xla_refuses_leaves_a_random_environment_compiled(tmp_path):
    def loss(targets, values):
        one = tf.numpy_function(np.ones_like, [tf.stop_gradient(targets)], tf.float32)
        return tf.reshape(one, tf.shape(targets)) * (targets - values) ** 2

    gin.register("numpy_loss")(loss)
    bindings = ["DdqnAgent.td_errors_loss_fn = @numpy_loss"]
    experiment = per.load_config("ddqn", bindings, env=CartPole, steps=200, **SHORT)
    with Trainer(experiment, tmp_path) as trainer:
        trainer.train()
        collector = trainer.source.collector
        assert (collector.is_compiled, collector.rounds_per_call, trainer.train_steps) == (1, 1, 8)


def test_a_reward_that_is_not_finite_is_named_and_nothing_of_its_step_is_stored(tmp_path):
    experiment = per.Experiment(functools.partial(Counter, 31), num_envs=2, **SHORT)
    with Trainer(experiment, tmp_path) as trainer:
        with pytest.raises(ValueError, match=r"Counter returned a step that .* reward has nan"):
            trainer.train()
        assert trainer.source.collector.is_compiled
        assert_holds_each_action(trainer.run, trainer.source.env_steps)
        assert trainer.source.env_steps == 44


class NeverResets(Counter):
    def _step(self, action):
        self._seen.assign(tf.minimum(self._seen + 1, 3))
        return self._current_time_step()


@pytest.mark.parametrize("is_compiled", [True, False])
def test_an_environment_that_does_not_reset_itself_is_refused(tmp_path, is_compiled):
    with Trainer(per.Experiment(NeverResets, num_envs=2, **SHORT), tmp_path) as trainer:
        trainer.source.collector.is_compiled = is_compiled
        with pytest.raises(ValueError, match="must reset itself"):
            trainer.train()
        assert trainer.source.collector.is_compiled == is_compiled


class Prints(Counter):
    def _step(self, action):
        tf.print(action, output_stream=tf.compat.v1.logging.info)
        return super()._step(action)


def test_an_environment_that_xla_refuses_is_stepped_from_python(tmp_path, caplog):
    experiment = per.Experiment(Prints, steps=200, num_envs=2, **SHORT)
    with per.train(experiment, tmp_path, verbose=False) as run:
        assert_holds_each_action(run, 200)
    assert "stepped from Python" in caplog.text


def test_a_python_environment_in_tensorflows_wrapper_takes_no_more_memory(tmp_path, caplog):
    def wide():
        space = gymnasium.spaces.Box(-np.inf, np.inf, (2000,))
        env = gymnasium.make("CartPole-v1")
        return gymnasium.wrappers.TransformObservation(env, lambda x: x.repeat(500), space)

    sizes = []
    for make in (wide, lambda: TFPyEnvironment(per.suite_gymnasium.load(wide))):
        experiment = per.Experiment(make, steps=100, num_envs=2, capacity=5000, eval_episodes=1)
        with per.train(experiment, tmp_path / str(len(sizes)), verbose=False) as run:
            assert run.replay.num_frames() == run.metrics[-1]["env_steps"]
            sizes.append(max(each.numpy().nbytes for each in run.replay.variables))
    assert sizes[1] < 1.01 * sizes[0]
    assert "XLA" not in caplog.text


@pytest.mark.parametrize(
    "make", [lambda: CartPole(512), lambda: gymnasium.make_vec("CartPole-v1", 512)]
)
def test_a_batch_larger_than_num_envs_gives_items_before_training_starts(tmp_path, make):
    experiment = per.Experiment(make, steps=4096, n_step=3, **SHORT)
    with per.train(experiment, tmp_path, verbose=False) as run:
        owed = 0.1 * (run.metrics[-1]["env_steps"] - 4 * 512)
        assert owed - experiment.steps_per_call < run.train_steps <= owed
