"""A peer's side of `whole_runs`, in its own Python. Each input line is a number of steps to take.

The settings are those of the config ddqn. The arguments are the library and its threads.
"""

import sys
from collections.abc import Callable

import gymnasium
import torch

ENV, NUM_ENVS, LAYERS, N_STEP, BATCH = "CartPole-v1", 8, [128, 128], 3, 64
CAPACITY, GAMMA, RATE, EPSILON = 100_000, 0.99, 1e-3, 0.05
ROUND_STEPS, ROUND_UPDATES, TARGET_PERIOD = 32, 8, 100


def stable_baselines3() -> Callable[[int], object]:
    from stable_baselines3 import DQN
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.logger import Logger

    model = DQN(
        "MlpPolicy",
        make_vec_env(ENV, NUM_ENVS, seed=0),
        learning_rate=RATE,
        buffer_size=CAPACITY,
        learning_starts=1000,
        batch_size=BATCH,
        gamma=GAMMA,
        train_freq=ROUND_STEPS // NUM_ENVS,
        gradient_steps=ROUND_UPDATES,
        n_steps=N_STEP,
        target_update_interval=TARGET_PERIOD * ROUND_STEPS // ROUND_UPDATES,
        exploration_initial_eps=EPSILON,
        exploration_final_eps=EPSILON,
        policy_kwargs={"net_arch": LAYERS},
        seed=0,
        device="cpu",
    )
    model.set_logger(Logger(None, []))
    model.learn(1024)
    return lambda steps: model.learn(steps, reset_num_timesteps=False, log_interval=None)


def tianshou() -> Callable[[int], object]:
    from tianshou.algorithm.modelfree.dqn import DQN, DiscreteQLearningPolicy
    from tianshou.algorithm.optim import AdamOptimizerFactory
    from tianshou.data import Collector, PrioritizedVectorReplayBuffer
    from tianshou.env import DummyVectorEnv
    from tianshou.utils.net.common import Net
    from tianshou.utils.torch_utils import policy_within_training_step

    policy = DiscreteQLearningPolicy(
        model=Net(state_shape=4, action_shape=2, hidden_sizes=LAYERS),
        action_space=gymnasium.make(ENV).action_space,
        eps_training=EPSILON,
    )
    algorithm = DQN(
        policy=policy,
        optim=AdamOptimizerFactory(lr=RATE),
        gamma=GAMMA,
        n_step_return_horizon=N_STEP,
        target_update_freq=TARGET_PERIOD,
    )
    replay = PrioritizedVectorReplayBuffer(CAPACITY, NUM_ENVS, alpha=0.6, beta=0.4)
    envs = DummyVectorEnv([lambda: gymnasium.make(ENV)] * NUM_ENVS)
    collector = Collector(algorithm, envs, replay, exploration_noise=True)
    collector.collect(n_step=1024, reset_before_collect=True)

    def run(steps: int) -> None:
        with policy_within_training_step(policy):
            for _ in range(steps // ROUND_STEPS):
                collector.collect(n_step=ROUND_STEPS)
                for _ in range(ROUND_UPDATES):
                    algorithm.update(replay, BATCH)

    return run


if __name__ == "__main__":
    torch.set_num_threads(int(sys.argv[2]))
    advance = {"Stable-Baselines3": stable_baselines3, "Tianshou": tianshou}[sys.argv[1]]()
    for line in sys.stdin:
        advance(int(line))
        print("done", flush=True)
