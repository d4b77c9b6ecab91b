"""Soft actor-critic on Pendulum, with TF-Agents' `Actor` and a `PrioritizedLearner`."""

import tempfile

import per_tfagents as per

import tensorflow as tf
from absl import app, flags
from tf_agents.agents import SacAgent
from tf_agents.agents.ddpg.critic_network import CriticNetwork
from tf_agents.agents.sac.tanh_normal_projection_network import TanhNormalProjectionNetwork
from tf_agents.networks.actor_distribution_network import ActorDistributionNetwork
from tf_agents.policies.py_tf_eager_policy import PyTFEagerPolicy
from tf_agents.train import actor, triggers
from tf_agents.train.utils import spec_utils, train_utils

ITERATIONS = flags.DEFINE_integer("iterations", 400, "Rounds of 20 steps and 20 updates.")
ROOT_DIR = flags.DEFINE_string("root_dir", None, "For checkpoints and summaries.")


def train(root_dir: str) -> None:
    env = per.suite_gymnasium.load("Pendulum-v1", seed=0)
    observation_spec, action_spec, time_step_spec = spec_utils.get_tensor_specs(env)
    train_step = train_utils.create_train_step()
    agent = SacAgent(
        time_step_spec,
        action_spec,
        CriticNetwork((observation_spec, action_spec), joint_fc_layer_params=(128, 128)),
        ActorDistributionNetwork(
            observation_spec,
            action_spec,
            fc_layer_params=(128, 128),
            continuous_projection_net=TanhNormalProjectionNetwork,
        ),
        *(tf.keras.optimizers.Adam(1e-3) for _ in ("actor", "critic", "alpha")),
        target_update_tau=0.005,
        gamma=0.99,
        train_step_counter=train_step,
    )

    beta = per.LinearSchedule(0.4, 1.0, steps=20 * ITERATIONS.value, step_counter=train_step)
    replay = per.PrioritizedReverbReplayBuffer(agent.collect_data_spec, capacity=100_000, beta=beta)
    collector = actor.Actor(
        env,
        PyTFEagerPolicy(agent.collect_policy, use_tf_function=True),
        train_step,
        steps_per_run=20,
        observers=[replay.observer()],
        metrics=actor.eval_metrics(buffer_size=5),
    )
    # The buffer takes the place of experience_dataset_fn. Everything else is Learner's.
    speed_log = triggers.StepPerSecondLogTrigger(train_step, interval=1000)
    learner = per.PrioritizedLearner(root_dir, train_step, agent, replay, 64, triggers=[speed_log])

    with replay:
        for _iteration in range(ITERATIONS.value):
            collector.run()
            learner.run(iterations=20)
        priority = replay.stats()["insert_priority"]
        print(
            f"training return {collector.metrics[0].result():.0f}, insert priority {priority:.3f}"
        )


def main(_: list[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        train(ROOT_DIR.value or scratch)


if __name__ == "__main__":
    app.run(main)
