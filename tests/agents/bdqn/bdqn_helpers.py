"""Small agents and hand-made experience."""

import numpy as np
import tensorflow as tf
from tf_agents.networks import sequential
from tf_agents.specs import tensor_spec
from tf_agents.trajectories import time_step as ts
from tf_agents.trajectories import trajectory

from per_tfagents.agents.bdqn.agent import BdqnAgent
from per_tfagents.agents.bdqn.exploration import ThompsonSampling


def make_agent(size=3, num_actions=2, *, network=None, masked=False, **kwargs):
    """By default the features are the observation, so one-hot states make the agent a table."""
    spec = tf.TensorSpec([size], tf.float32)
    if network is None:
        layer = tf.keras.layers.Dense(size, use_bias=False, kernel_initializer="identity")
        network = sequential.Sequential([layer])
    if masked:
        spec = {"state": spec, "mask": tf.TensorSpec([num_actions], tf.int32)}
        kwargs["observation_and_action_constraint_splitter"] = lambda o: (o["state"], o["mask"])
    defaults = {
        "time_step_spec": ts.time_step_spec(spec),
        "action_spec": tensor_spec.BoundedTensorSpec((), tf.int64, 0, num_actions - 1),
        "optimizer": tf.keras.optimizers.SGD(0.1),
        "exploration": ThompsonSampling(),
        "use_bias": False,
        "train_step_counter": tf.Variable(0, dtype=tf.int64),
        "seed": 0,
    }
    agent = BdqnAgent(feature_network=network, **{**defaults, **kwargs})
    agent.initialize()
    return agent


def windows(observation, action, reward, discount, step_type=ts.StepType.MID):
    """Windows [B, T]. The other fields have T - 1 columns, or are broadcast to them."""
    observation = tf.nest.map_structure(tf.constant, observation)
    count, length = tf.nest.flatten(observation)[0].shape[:2]

    def field(values, dtype):
        values = np.broadcast_to(np.atleast_2d(np.transpose(values)).T, (count, length - 1))
        return tf.constant(np.pad(values, [(0, 0), (0, 1)]), dtype)

    return trajectory.Trajectory(
        step_type=field(step_type, tf.int32),
        observation=observation,
        action=field(action, tf.int64),
        policy_info=(),
        next_step_type=field(ts.StepType.MID, tf.int32),
        reward=field(reward, tf.float32),
        discount=field(discount, tf.float32),
    )


def one_hot(states, size=3):
    return np.eye(size, dtype=np.float32)[np.array(states)]


def random_windows(count=32, size=3, num_actions=2, discount=1.0):
    rng = np.random.default_rng(0)
    observation = rng.normal(size=(count, 2, size)).astype(np.float32)
    return windows(
        observation, rng.integers(num_actions, size=count), rng.normal(size=count), discount
    )


def items(experience):
    return tf.data.Dataset.from_tensor_slices(experience)


def values(variables):
    return [variable.numpy() for variable in variables]


def first_steps(observation):
    observation = tf.nest.map_structure(tf.constant, observation)
    count = len(tf.nest.flatten(observation)[0])
    return ts.TimeStep(tf.zeros(count, tf.int32), tf.zeros(count), tf.ones(count), observation)


def mid_steps(observation):
    steps = first_steps(observation)
    return steps._replace(step_type=steps.step_type + ts.StepType.MID)
