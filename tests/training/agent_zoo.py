"""A tiny agent of each kind, data for it, and its TD errors worked out apart from the library."""

import numpy as np
import tensorflow as tf
from tf_agents import agents
from tf_agents.agents.ddpg import actor_network, critic_network
from tf_agents.agents.dqn.dqn_agent import DdqnAgent
from tf_agents.networks import actor_distribution_network, categorical_q_network, q_network
from tf_agents.specs import BoundedTensorSpec
from tf_agents.trajectories import time_step as ts

import per_tfagents as per
from tests.episodes import SPEC, episode, stack

GAMMA = 0.9
OBSERVATION = SPEC.observation
TIME_STEP = ts.time_step_spec(OBSERVATION)
CONTINUOUS = BoundedTensorSpec((2,), tf.float32, -1, 1)
DISCRETE_NAMES = ["dqn", "ddqn", "c51", "own_c51", "bdqn", "value"]
NAMES = [*DISCRETE_NAMES, "sac", "td3", "ddpg"]


def make(name, learning_rate=0.0, subclass=lambda kind: kind, **options):
    """`subclass` maps the stock class to the one to make."""
    tf.keras.utils.set_random_seed(0)
    counter = tf.Variable(0, dtype=tf.int64, trainable=False)
    options |= {"gamma": GAMMA, "train_step_counter": counter, "target_update_period": 1000}

    def sgd():
        return tf.keras.optimizers.SGD(learning_rate)

    if name in ("dqn", "ddqn"):
        network = q_network.QNetwork(OBSERVATION, SPEC.action, fc_layer_params=(8,))
        kind = agents.DqnAgent if name == "dqn" else DdqnAgent
        return subclass(kind)(TIME_STEP, SPEC.action, network, sgd(), **options)
    if name in ("c51", "own_c51"):
        network = categorical_q_network.CategoricalQNetwork(
            OBSERVATION, SPEC.action, 11, fc_layer_params=(8,)
        )
        kind = agents.CategoricalDqnAgent if name == "c51" else per.PrioritizedCategoricalDqnAgent
        return subclass(kind)(TIME_STEP, SPEC.action, network, sgd(), **options)
    if name == "bdqn":
        features = per.MlpFeatures(OBSERVATION, (8,), options.pop("activation", "relu"))
        return subclass(per.BdqnAgent)(
            TIME_STEP, SPEC.action, features, sgd(), exploration=per.ThompsonSampling(), **options
        )
    if name == "value":
        options = {"munchausen": False, "scale_rewards": False, "gradient_clipping": None} | options
        torso = per.MlpFeatures(OBSERVATION, (8,))
        return subclass(per.ValueAgent)(TIME_STEP, SPEC.action, torso, sgd(), **options)
    critic = critic_network.CriticNetwork(
        (OBSERVATION, CONTINUOUS),
        joint_fc_layer_params=(8,),
        last_kernel_initializer="glorot_uniform",
    )
    if name == "sac":
        actor = actor_distribution_network.ActorDistributionNetwork(
            OBSERVATION, CONTINUOUS, fc_layer_params=(8,)
        )
        return subclass(agents.SacAgent)(
            TIME_STEP, CONTINUOUS, critic, actor, sgd(), sgd(), sgd(), **options
        )
    actor = actor_network.ActorNetwork(OBSERVATION, CONTINUOUS, (8,))
    if name == "td3":
        return subclass(agents.Td3Agent)(
            TIME_STEP, CONTINUOUS, actor, critic, sgd(), sgd(), target_policy_noise=0.0, **options
        )
    return subclass(agents.DdpgAgent)(TIME_STEP, CONTINUOUS, actor, critic, sgd(), sgd(), **options)


def data(name, actions=4):
    """One episode. SAC's targets are random, so there every discount is 0."""
    steps = stack(episode(actions))
    if name not in DISCRETE_NAMES:
        steps = steps._replace(action=np.linspace(-1, 1, 2 * actions + 2, dtype="f").reshape(-1, 2))
    return steps._replace(discount=0 * steps.discount) if name == "sac" else steps


def windows(steps, starts, length=2):
    return tf.nest.map_structure(
        lambda x: tf.constant([x[i : i + length] for i in starts], x.dtype), steps
    )


def flat(variables):
    return np.concatenate([np.ravel(variable.numpy()) for variable in variables])


def critic_variables(agent):
    names = ("_q_network", "_critic_network", "_critic_network_1", "_critic_network_2")
    networks = [getattr(agent, name) for name in names if hasattr(agent, name)] or [agent]
    return [variable for network in networks for variable in network.trainable_variables]


def _cross_entropy(agent, now, action, reward, discount, after):
    atoms, rows = agent._support.numpy(), np.arange(len(action))
    future = tf.nn.softmax(agent._target_q_network(after)[0]).numpy()
    future = future[rows, (future @ atoms).argmax(1)]
    moved = np.clip(reward[:, None] + discount[:, None] * atoms, atoms[0], atoms[-1])
    nearness = np.maximum(1 - abs(moved[:, :, None] - atoms) / (atoms[1] - atoms[0]), 0)
    log_chance = tf.nn.log_softmax(agent._q_network(now)[0]).numpy()[rows, action]
    return -(np.einsum("bi,bij->bj", future, nearness) * log_chance).sum(1)


def errors(name, agent, steps):
    """The absolute error of each action of `steps`."""
    now, after = tf.constant(steps.observation[:-1]), tf.constant(steps.observation[1:])
    action, reward, discount = steps.action[:-1], steps.reward[:-1], GAMMA * steps.discount[:-1]
    rows = np.arange(len(action))
    if name in ("c51", "own_c51"):
        return _cross_entropy(agent, now, action, reward, discount, after)
    if name in DISCRETE_NAMES:
        if name == "bdqn":
            online = target = lambda x: agent.action_statistics(x).mean.numpy()
        elif name == "value":
            online = target = lambda x: agent.q_values(x).numpy()
        else:
            online, target = [
                lambda x, net=net: net(x)[0].numpy()
                for net in (agent._q_network, agent._target_q_network)
            ]
        best = (target if name == "dqn" else online)(after).argmax(1)
        return abs(reward + discount * target(after)[rows, best] - online(now)[rows, action])
    suffixes = [""] if name == "ddpg" else ["_1", "_2"]
    future = 0
    if name != "sac":
        inputs = (after, agent._target_actor_network(after)[0])
        future = np.min(
            [getattr(agent, f"_target_critic_network{s}")(inputs)[0] for s in suffixes], 0
        )
    values = [
        getattr(agent, f"_critic_network{s}")((now, tf.constant(action)))[0] for s in suffixes
    ]
    return np.max(abs(reward + discount * future - np.array(values)), 0)
