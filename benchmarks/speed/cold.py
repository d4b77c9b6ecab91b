"""What is timed in a new process. It is a script, so that it also runs on an earlier checkout.

The argument is "first_update" or "importing", and it prints the seconds.
"""

import sys
import tempfile
import time

import numpy as np


def first_update() -> float:
    """From the end of `import tensorflow`, on the config ddqn."""
    import tensorflow  # noqa: F401

    started = time.perf_counter()
    import per_tfagents as per
    from per_tfagents.experiments.loop import Trainer

    experiment = per.load_config("ddqn", buffer="in_graph", normalize_observations=False)
    with tempfile.TemporaryDirectory() as root, Trainer(experiment, root) as trainer:
        while not trainer.train_steps:
            trainer._round()
        return time.perf_counter() - started


def importing() -> float:
    """A million CartPole-sized transitions into an in-graph buffer that has compiled its write."""
    import per_tfagents as per

    from tf_agents.trajectories import trajectory  # isort: skip

    env, random, count = per.suite_gymnasium.load("CartPole-v1"), np.random.default_rng(0), 10**6
    step = env.time_step_spec()
    spec = trajectory.Trajectory(*step[::3], env.action_spec(), (), *step[:3])
    states, ends = random.random((count + 1, 4)), random.random(count) < 0.01
    log = states[:-1], random.integers(0, 2, count), np.ones(count), states[1:], ends, 0 * ends
    replay = per.PrioritizedTFReplayBuffer(spec, capacity=count)
    replay.add_transitions(*(column[:10_000] for column in log))
    replay.clear()
    started = time.perf_counter()
    replay.add_transitions(*log, verbose=False)
    replay.flush()
    return time.perf_counter() - started


if __name__ == "__main__":
    print({"first_update": first_update, "importing": importing}[sys.argv[1]]())
