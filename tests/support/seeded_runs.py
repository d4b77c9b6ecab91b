"""Prints whether a short run of each factory repeats, and whether its noise differs by seed."""

import functools
import hashlib
import sys

import numpy as np
import tensorflow as tf

import per_tfagents as per

ENVS = dict.fromkeys([per.dqn_agent, per.c51_agent, per.bdqn_agent, per.value_agent], "CartPole-v1")
ENVS |= dict.fromkeys([per.sac_agent, per.td3_agent, per.ddpg_agent], "Pendulum-v1")
SHORT = {"steps": 96, "initial_steps": 32, "capacity": 100, "eval_episodes": 1, "eval_max_steps": 2}


def digest(arrays):
    return hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in arrays)).hexdigest()[:16]


def exploring_noise(agent, seed):
    """Returns the actions for one time step, again and again."""
    tf.random.set_seed(seed)
    step = tf.nest.map_structure(lambda s: tf.zeros([64, *s.shape], s.dtype), agent.time_step_spec)
    state = agent.collect_policy.get_initial_state(64)
    return digest([tf.function(agent.collect_policy.action)(step, state).action])


def training_noise(run, folder, seed):
    """Returns the loss of one compiled step, from the same weights and the same batch."""
    tf.train.Checkpoint(agent=run.agent, replay=run.replay).read(folder).expect_partial()
    tf.random.set_seed(seed)
    return float(per.make_train_step(run.agent, run.replay, 8, jit_compile=True)().loss)


for factory, env in ENVS.items():
    name, features = factory.__name__, functools.partial(per.MlpFeatures, fc_layer_params=(8,))
    has_layers = factory not in (per.dqn_agent, per.bdqn_agent, per.value_agent)
    agent = functools.partial(
        factory, **{"fc_layer_params": (8,)} if has_layers else {"features": features}
    )
    experiment = per.Experiment(env=env, agent=agent, batch_size=8, updates_per_step=0.25, **SHORT)
    digests = set()
    for attempt in "ab":
        with per.train(experiment, f"{sys.argv[1]}/{name}{attempt}", verbose=False) as run:
            assert run.train_steps == 16
            items = tf.nest.flatten(run.replay.gather_all())
            digests.add(digest([*run.agent.trainable_variables, *items]))
            if attempt == "b":
                noises = [{exploring_noise(run.agent, seed) for seed in (0, 1)}]
            if attempt == "b" and factory in (per.sac_agent, per.td3_agent):
                checkpoint = tf.train.Checkpoint(agent=run.agent, replay=run.replay)
                saved = checkpoint.write(f"{sys.argv[1]}/saved")
                noises.append({training_noise(run, saved, seed) for seed in (0, 1)})
    repeats, differs = len(digests) == 1, all(len(noise) == 2 for noise in noises)
    print(f"{name}: {'repeats' if repeats else digests}, {'differs' if differs else noises}")
