"""A plain TF-Agents DQN script, moved to prioritized replay. The five changes are marked."""

import per_tfagents as per

import tensorflow as tf
from absl import app, flags
from tf_agents.agents.dqn.dqn_agent import DdqnAgent
from tf_agents.drivers.py_driver import PyDriver
from tf_agents.metrics.py_metrics import AverageReturnMetric
from tf_agents.networks.q_network import QNetwork
from tf_agents.policies.py_tf_eager_policy import PyTFEagerPolicy
from tf_agents.utils import common

ITERATIONS = flags.DEFINE_integer("iterations", 5000, "Gradient steps.")


def main(_: list[str]) -> None:
    env = per.suite_gymnasium.load("CartPole-v1", seed=0)
    agent = DdqnAgent(
        env.time_step_spec(),
        env.action_spec(),
        QNetwork(env.observation_spec(), env.action_spec(), fc_layer_params=(128, 128)),
        tf.keras.optimizers.Adam(1e-3),
        gamma=0.99,
        target_update_period=100,
    )
    agent.initialize()
    agent.train = common.function(agent.train)

    # 1. This replaces the table, the server and the ReverbReplayBuffer.
    replay = per.PrioritizedReverbReplayBuffer(agent.collect_data_spec, capacity=100_000)
    observer = replay.observer()  # 2. This replaces ReverbAddTrajectoryObserver.

    returns = AverageReturnMetric()
    policy = PyTFEagerPolicy(agent.collect_policy, use_tf_function=True)
    driver = PyDriver(env, policy, [observer, returns], max_steps=4)
    batches = iter(replay.as_dataset(sample_batch_size=64, num_steps=2))

    time_step = env.reset()
    for iteration in range(1, ITERATIONS.value + 1):
        time_step, _ = driver.run(time_step)
        experience, info = next(batches)  # 3. Keep the info.
        loss = agent.train(experience, weights=info.weight)  # 4. Weigh the loss.
        replay.update_from_td_errors(info.key, loss.extra.td_error)  # 5. Report the errors.
        if iteration % 500 == 0 or iteration == ITERATIONS.value:
            print(f"iteration {iteration}: training return {returns.result():.1f}")
    print(f"insert priority {replay.stats()['insert_priority']:.3f}")
    replay.close()


if __name__ == "__main__":
    app.run(main)
