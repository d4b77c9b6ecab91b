"""Adopts an existing `ReverbReplayBuffer`. Its server, table and observer stay as they are."""

import per_tfagents as per

import reverb
import tensorflow as tf
from absl import app, flags
from tf_agents.agents.dqn.dqn_agent import DdqnAgent
from tf_agents.drivers.py_driver import PyDriver
from tf_agents.networks.q_network import QNetwork
from tf_agents.policies.py_tf_eager_policy import PyTFEagerPolicy
from tf_agents.replay_buffers import reverb_replay_buffer, reverb_utils

ITERATIONS = flags.DEFINE_integer("iterations", 500, "Rounds of 32 steps and 8 updates.")


def main(_: list[str]) -> None:
    env = per.suite_gymnasium.load("CartPole-v1", seed=0)
    network = QNetwork(env.observation_spec(), env.action_spec(), fc_layer_params=(128, 128))
    specs, optimizer = (env.time_step_spec(), env.action_spec()), tf.keras.optimizers.Adam(1e-3)
    agent = DdqnAgent(*specs, network, optimizer, gamma=0.99, target_update_period=100)
    agent.initialize()

    # What you have today. The table's sampler must be prioritized; it sets alpha.
    table = reverb.Table(
        "replay",
        sampler=reverb.selectors.Prioritized(0.6),
        remover=reverb.selectors.Fifo(),
        max_size=100_000,
        rate_limiter=reverb.rate_limiters.MinSize(1),
    )
    server = reverb.Server([table])
    stock = reverb_replay_buffer.ReverbReplayBuffer(
        agent.collect_data_spec, "replay", sequence_length=2, local_server=server
    )
    # It writes at a constant priority. `replay.observer()` would write at the largest so far.
    observer = reverb_utils.ReverbAddTrajectoryObserver(stock.py_client, "replay", 2)

    replay = per.PrioritizedReverbReplayBuffer.wrap(stock, beta=0.5)
    train_step = per.make_train_step(agent, replay, batch_size=64, steps_per_call=8)

    policy = PyTFEagerPolicy(agent.collect_policy, use_tf_function=True)
    driver = PyDriver(env, policy, [observer], max_steps=32)
    time_step = env.reset()
    for _iteration in range(ITERATIONS.value):
        time_step, _ = driver.run(time_step)
        loss_info = train_step()
    print(f"loss {loss_info.loss:.3f}, insert priority {replay.stats()['insert_priority']:.3f}")
    observer.close()
    replay.close()


if __name__ == "__main__":
    app.run(main)
