"""The factories, and an agent from one of them without a run."""

import gymnasium
import tensorflow as tf
from gymnasium import spaces
from tf_agents.specs import tensor_spec

import per_tfagents as per

ACTOR_CRITICS = [per.sac_agent, per.td3_agent, per.ddpg_agent]
FACTORIES = [per.dqn_agent, per.c51_agent, per.bdqn_agent, *ACTOR_CRITICS, per.value_agent]


def make_agent(factory, observation_space, action_space=None, **options):
    env = gymnasium.Env()
    env.observation_space, env.action_space = observation_space, action_space or spaces.Discrete(2)
    wrapped = per.GymnasiumWrapper(env)
    specs = tensor_spec.from_spec((wrapped.time_step_spec(), wrapped.action_spec()))
    counter = tf.Variable(0, dtype=tf.int64, trainable=False)
    return factory(*specs, train_step_counter=counter, **{"gamma": 0.9, "n_step": 1} | options)
