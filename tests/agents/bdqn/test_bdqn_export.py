"""Actors load the policies and checkpoints that TF-Agents' own trigger writes."""

import numpy as np
import tensorflow as tf
from tf_agents.policies import policy_loader
from tf_agents.train import triggers
from tf_agents.trajectories import time_step as ts

import per_tfagents as per
from tests.episodes import SPEC
from tests.training import agent_zoo as zoo


class Biased(per.Exploration):
    """Has both kinds of state that the greedy policy lacks: a variable and random draws."""

    def __init__(self):
        super().__init__()
        self.bias = tf.Variable([0.0, 0.0], trainable=False)

    def scores(self, belief, state, next_seed):
        noise = tf.random.stateless_uniform(tf.shape(belief.mean), next_seed(), maxval=1e-6)
        return belief.mean + self.bias + noise, state


def test_exported_policies_load_the_triggers_checkpoint(tmp_path):
    rule, step = Biased(), tf.Variable(0, dtype=tf.int64)
    features, optimizer = per.MlpFeatures(zoo.OBSERVATION, (8,), seed=0), tf.keras.optimizers.SGD()
    agent = per.BdqnAgent(
        zoo.TIME_STEP,
        SPEC.action,
        features,
        optimizer,
        exploration=rule,
        train_step_counter=step,
        value_scale=5.0,
        include_noise=True,
    )
    trigger = triggers.PolicySavedModelTrigger(str(tmp_path), agent, step, interval=1)
    agent.fit_posterior(tf.data.Dataset.from_tensors(zoo.windows(zoo.data("bdqn"), range(4))))
    states = ts.restart(tf.linspace([-9.0], [9.0], 40), batch_size=40)
    greedy = agent.policy.action(states).action.numpy()
    rule.bias.assign(1e3 * tf.one_hot(1 - greedy[-1], 2))
    step.assign(5)
    trigger(5)
    (checkpoint,) = (tmp_path / "checkpoints").iterdir()
    for name, expected in [("collect_policy", 1 - greedy[-1]), ("greedy_policy", greedy)]:
        policy = policy_loader.load(str(tmp_path / name), str(checkpoint))
        actions = [policy.action(ts.restart(x)).action for x in states.observation.numpy()]
        np.testing.assert_array_equal(actions, expected)
        np.testing.assert_array_equal(
            zoo.flat(policy.variables())[: zoo.flat(agent.policy.variables()).size],
            zoo.flat(agent.policy.variables()),
        )


def test_the_greedy_policy_stores_nothing_of_the_collect_policy(tmp_path):
    """So it still matches, whole, the checkpoints that the first release made of it."""
    path = tf.train.Checkpoint(policy=zoo.make("bdqn").policy).write(str(tmp_path / "policy"))
    stored = {name.split("/")[1] for name, _ in tf.train.list_variables(path) if "/" in name}
    assert stored == {"_q"}


def test_a_run_exports_statistics_that_include_the_estimated_noise(tmp_path):
    bindings = ["BdqnAgent.include_noise = True", "bdqn_agent.value_scale = 100"]
    bindings += ["bdqn_agent.features = @MlpFeatures", "make_train_step.jit_compile = False"]
    short = {"steps": 192, "eval_every": 192, "eval_episodes": 1}
    experiment = per.load_config("bdqn", bindings=bindings, env="CartPole-v1", **short)
    states = tf.zeros([1, 4])
    with per.train(experiment, tmp_path) as run:
        std = run.agent.action_statistics(states).std
        assert run.metrics[-1]["noise_std"] < np.min(std)
    exported = tf.saved_model.load(str(tmp_path / "policy"))
    np.testing.assert_allclose(exported.action_statistics(states)["std"], std, rtol=1e-5)
