"""A peer's side of a whole run, in its own Python. Each input line is a number of steps to take.

The arguments are the library, the algorithm and the number of threads. DQN has the settings of the
config ddqn. SAC has those of its paper, but for the environments and rounds of our runs.
"""

import importlib
import os
import sys
from collections.abc import Callable

import gymnasium

ENV, NUM_ENVS, LAYERS, N_STEP, BATCH = "CartPole-v1", 8, [128, 128], 3, 64
CAPACITY, GAMMA, RATE, EPSILON = 100_000, 0.99, 1e-3, 0.05
ROUND_STEPS, ROUND_UPDATES, TARGET_PERIOD = 32, 8, 100
_MODULES = {"Stable-Baselines3": "stable_baselines3", "SBX": "sbx"}


def stable_baselines(library: str, algorithm: str) -> Callable[[int], object]:
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.logger import Logger

    own = {
        "DQN": {
            "batch_size": BATCH,
            "gradient_steps": ROUND_UPDATES,
            "n_steps": N_STEP,
            "target_update_interval": TARGET_PERIOD * ROUND_STEPS // ROUND_UPDATES,
            "exploration_initial_eps": EPSILON,
            "exploration_final_eps": EPSILON,
            "policy_kwargs": {"net_arch": LAYERS},
        },
        "SAC": {
            "batch_size": 256,
            "gradient_steps": ROUND_STEPS,
            "policy_kwargs": {"net_arch": [256, 256]},
        },
    }
    model = getattr(importlib.import_module(_MODULES[library]), algorithm)(
        "MlpPolicy",
        make_vec_env(ENV if algorithm == "DQN" else "Pendulum-v1", NUM_ENVS, seed=0),
        learning_rate=RATE,
        buffer_size=CAPACITY,
        learning_starts=1000,
        gamma=GAMMA,
        train_freq=ROUND_STEPS // NUM_ENVS,
        seed=0,
        device="cpu",
        **own[algorithm],
    )
    model.set_logger(Logger(None, []))
    model.learn(1024)
    return lambda steps: model.learn(steps, reset_num_timesteps=False, log_interval=None)


def rejax(library: str, *_: str) -> Callable[[int], object]:
    """It has only one-step targets, and steps gymnax's CartPole inside its compiled loop.

    Its time grows with its buffer, so "small rejax" has a tenth of the capacity.
    """
    import jax
    from rejax import DQN

    algorithm = DQN.create(
        env=ENV,
        agent_kwargs={"activation": "relu"},
        num_envs=NUM_ENVS,
        num_epochs=ROUND_UPDATES * NUM_ENVS // ROUND_STEPS,
        batch_size=BATCH,
        buffer_size=CAPACITY // (10 if library == "small rejax" else 1),
        fill_buffer=1000,
        learning_rate=RATE,
        gamma=GAMMA,
        eps_start=EPSILON,
        eps_end=EPSILON,
        target_update_freq=TARGET_PERIOD * ROUND_STEPS // ROUND_UPDATES,
    )
    algorithm = algorithm.replace(agent=algorithm.agent.clone(hidden_layer_sizes=tuple(LAYERS)))
    state = algorithm.init_state(jax.random.PRNGKey(0))
    iterate = jax.jit(
        lambda state, n: jax.lax.fori_loop(0, n, lambda _, x: algorithm.train_iteration(x), state)
    )

    def run(steps: int) -> None:
        nonlocal state
        state = jax.block_until_ready(iterate(state, steps // NUM_ENVS))

    run(1024)
    return run


def tianshou(*_: str) -> Callable[[int], object]:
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
    name, kind, threads = sys.argv[1:]
    if threads == "1" and hasattr(os, "sched_setaffinity"):  # JAX has no setting for its threads.
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    importlib.import_module("torch").set_num_threads(int(threads))
    others: dict[str, Callable[[str, str], Callable[[int], object]]]
    others = {"Tianshou": tianshou, "rejax": rejax, "small rejax": rejax}
    advance = others.get(name, stable_baselines)(name, kind)
    for line in sys.stdin:
        advance(int(line))
        print("done", flush=True)
