"""Collects inside a `tf.function`, with `DynamicStepDriver` and `add_batch`, on either buffer."""

import functools
from collections.abc import Callable
from typing import Any

import per_tfagents as per

import tensorflow as tf
from absl import app, flags
from tf_agents.agents.dqn.dqn_agent import DdqnAgent
from tf_agents.drivers.dynamic_step_driver import DynamicStepDriver
from tf_agents.environments.tf_py_environment import TFPyEnvironment
from tf_agents.metrics.tf_metrics import AverageReturnMetric
from tf_agents.networks.q_network import QNetwork
from tf_agents.utils import common

ITERATIONS = flags.DEFINE_integer("iterations", 1000, "Rounds of 32 steps and 8 updates.")
IN_GRAPH = flags.DEFINE_bool("in_graph", False, "Use the in-graph buffer instead of Reverb.")


def main(_: list[str]) -> None:
    env = TFPyEnvironment(per.suite_gymnasium.load("CartPole-v1", seed=0, batch_size=4))
    agent = DdqnAgent(
        env.time_step_spec(),
        env.action_spec(),
        optimizer=tf.keras.optimizers.Adam(1e-3),
        q_network=QNetwork(env.observation_spec(), env.action_spec(), fc_layer_params=(128, 128)),
        n_step_update=3,
        gamma=0.99,
        target_update_period=100,
    )
    agent.initialize()

    buffer_class: Callable[..., Any] = per.PrioritizedReverbReplayBuffer
    if IN_GRAPH.value:
        buffer_class = functools.partial(per.PrioritizedTFReplayBuffer, batch_size=env.batch_size)
    # Three-step targets need four steps, and gamma for the padding.
    replay = buffer_class(agent.collect_data_spec, capacity=100_000, sequence_length=4, gamma=0.99)

    returns = AverageReturnMetric(batch_size=4)
    driver = DynamicStepDriver(env, agent.collect_policy, [replay.add_batch, returns], num_steps=32)
    collect = common.function(driver.run)
    train_step = per.make_train_step(agent, replay, batch_size=64, steps_per_call=8)
    with replay:
        for _iteration in range(ITERATIONS.value):
            collect()
            train_step()
        priority = replay.stats()["insert_priority"]
        print(f"training return {returns.result():.1f}, insert priority {priority:.3f}")


if __name__ == "__main__":
    app.run(main)
