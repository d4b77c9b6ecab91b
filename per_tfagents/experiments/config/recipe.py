"""The default recipe: the agent, its network and its pace, from the spaces and the run's length.

It is a list of bindings beneath all others, so whatever a user or a config sets wins.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from absl import logging
from tf_agents.specs import tensor_spec
from tf_agents.typing import types

from per_tfagents.agents import factories, joint_actions
from per_tfagents.agents.factories import observations
from per_tfagents.environments import spaces, suite_gymnasium
from per_tfagents.experiments.config import bindings, objects
from per_tfagents.experiments.config.bindings import Config, Source
from per_tfagents.experiments.config.experiment import (
    Experiment,
    factory_of,
    from_config,
    may_have_recipe,
)
from per_tfagents.prioritization.schemes import Proportional

Settings = dict[str, Any]

_OF_DQN = ("dqn_agent.", "DdqnAgent.", "DqnAgent.")
_TABLE = {"Experiment.n_step": 1, "MlpFeatures.fc_layer_params": (), "ValueAgent.use_bias": False}
# A gradient step takes a quarter of the Nature network's time, and sees every pixel of 84x84.
_LIGHT_NETWORK = {
    "NatureDqnFeatures.conv_layer_params": ((16, 4, 4), (32, 3, 2), (32, 4, 2)),
    "NatureDqnFeatures.fc_layer_params": (256,),
}
_EVALUATIONS = 20
_MOST_BYTES = 4 << 30  # Of the observations in a buffer.


def completed(config: Config) -> tuple[Config, list[str]]:
    """Fills in the recipe, if the config names no agent, `value_agent`, or a BDQN with "auto".

    Setting something of the stock DQN's names that one.

    Returns:
        A config that names an agent, and the names of the settings that a resumed run is to get
        from the recipe again: its choice of agent, and the lengths of its schedules.
    """
    given = from_config(config)
    factory = given.agent
    if factory is None and (named := [n for n in config.chosen() if n.startswith(_OF_DQN)]):
        logging.warning("As %s is set, the agent is dqn_agent and not the default.", min(named))
        return config + _bound({"Experiment.agent": "@dqn_agent"}), []
    is_bdqn = factory_of(given) is factories.bdqn_agent
    scale = _option(config, given, "bdqn_agent", "value_scale")
    scale = scale or config.value("BdqnAgent.value_scale")
    if not may_have_recipe(given) or (is_bdqn and scale != "auto"):
        return config, []
    with config.active(), suite_gymnasium.load(given.env, seed=None, batch_size=1) as env:
        observation, action = tensor_spec.from_spec((env.observation_spec(), env.action_spec()))
    rates: Callable[[Experiment], Settings]
    if is_recurrent := _option(config, given, "value_agent", "recurrent"):
        name, pace = "value_agent", _recurrent_pace(given, observation)
        rates = functools.partial(_value_rates, False, True)
    elif is_bdqn:
        name, pace, rates = "bdqn_agent", _value_pace(given), _bdqn_rates
    elif factory is None and not joint_actions.are_discrete(action):
        name, pace, rates = "sac_agent", _sac_pace(given, observation, action), _sac_rates
    else:
        is_table = _suits_a_table(given, observation, action) and not _shapes_network(config, given)
        name, pace = "value_agent", _value_pace(given) | (_TABLE if is_table else {})
        pace |= {"value_agent.dueling": True} if _is_motion(observation) else {}
        rates = functools.partial(_value_rates, is_table, _is_motion(observation))
    has_large_image = any(map(observations.is_large_image, tf.nest.flatten(observation)))
    if has_large_image and name != "sac_agent" and not _shapes_network(config, given):
        pace |= _LIGHT_NETWORK
    if given.hindsight is not None or given.dataset_use == "offline":
        pace["Experiment.n_step"] = 1  # The later actions were for another goal, or another policy.
    agent = _bound({"Experiment.agent": f"@{name}"} if factory is None else {})
    own = _bound(_sizes(given, observation) | pace)
    run = from_config(own + config)
    own += _bound(rates(run))
    whole = own + config + agent
    if not (is_bdqn or is_recurrent) and _may_rank(config, run):
        # A sort's time grows with the capacity, and this keeps its share of the run's.
        period = {"RankBased.rerank_period": max(run.capacity // 100, 1000)}
        whole = _bound(period) + whole + _bound({"Experiment.prioritization": "@RankBased()"})
    anew = [b for b in own.bindings if b.key.name.endswith("/LinearSchedule.steps")]
    return whole, [b.key.name for b in (*agent.bindings, *anew) if whole.in_force[b.key] is b]


def _may_rank(config: Config, run: Experiment) -> bool:
    """Actors cannot rank new items, and a dataset may be far larger than `capacity`."""
    is_named = run.prioritization or any(n.startswith("Proportional.") for n in config.chosen())
    return not (is_named or run.actor_priorities or run.dataset)


def _bound(settings: Settings) -> Config:
    return bindings.statements([f"{k} = {value}" for k, value in settings.items()], Source.RUN)


def _schedule(name: str, start: float, end: float, steps: float) -> Settings:
    schedule = f"{name.rpartition('.')[2]}/LinearSchedule"
    parts = {"start": start, "end": end, "steps": max(int(steps), 1)}
    return {name: f"@{schedule}()", **{f"{schedule}.{k}": value for k, value in parts.items()}}


def _updates(run: Experiment) -> float:
    return (run.steps - run.initial_steps) * run.updates_per_step


def _sizes(given: Experiment, observation: types.NestedTensorSpec) -> Settings:
    size = sum(x.shape.num_elements() * x.dtype.size for x in tf.nest.flatten(observation))
    fitting = _MOST_BYTES * given.frame_stack // max(size, 1)
    period = given.steps // _EVALUATIONS
    return {
        "Experiment.capacity": max(min(given.capacity, fitting), 1),
        "Experiment.eval_every": max(given.eval_every, period),
        # A checkpoint writes the whole buffer, and an Atari frame in about 1% of its step's time.
        "Experiment.checkpoint_every": max(given.checkpoint_every, period, given.capacity // 4),
    }


def _is_motion(observation: types.NestedTensorSpec) -> bool:
    """Real numbers describe a motion, which one action hardly changes, unlike a grid's state.

    So there random actions find little, and end sooner. And a dueling head learns the small
    differences between actions apart from the large ones between states.
    """
    leaves = tf.nest.flatten(observation)
    return any(x.dtype.is_floating and not observations.image_shape(x) for x in leaves)


def _pace(updates: int, given: Experiment, least: float, most: float) -> float:
    """Returns the power of 2 that comes nearest to taking that many updates in the whole run.

    A short run needs all that replay can give, and a long one gains more from new steps.
    """
    return min(max(2.0 ** round(math.log2(updates / given.steps)), least), most)


def _value_pace(given: Experiment) -> Settings:
    updates = _pace(62_500, given, 1 / 16, 1 / 2)
    return {"Experiment.n_step": 3, "Experiment.updates_per_step": updates}


def _value_rates(is_table: bool, is_motion: bool, run: Experiment) -> Settings:
    exploring = min(run.steps / (10 if is_motion else 2), 100_000) * run.updates_per_step
    return {
        **_schedule("value_agent.learning_rate", 0.03 if is_table else 1e-3, 1e-5, _updates(run)),
        **_schedule("value_agent.epsilon", 1.0, 0.02, exploring),
        "value_agent.adam_epsilon": 1e-4,
    }


def _option(config: Config, given: Experiment, factory: str, name: str) -> object:
    return getattr(given.agent, "keywords", {}).get(name, config.value(f"{factory}.{name}"))


def _recurrent_pace(given: Experiment, observation: types.NestedTensorSpec) -> Settings:
    """A batch has a quarter as many items as another agent's, each with many transitions."""
    length = given.sequence_length or 24
    steps = _sizes(given, observation)["Experiment.capacity"]
    return {
        "Experiment.n_step": 3,
        "Experiment.sequence_length": length,
        "Experiment.burn_in": length // 3,
        "Experiment.capacity": max(2 * steps // length, 1),
        "Experiment.batch_size": 16,
        "Experiment.updates_per_step": _pace(12_500, given, 1 / 64, 1 / 4),
        "value_agent.dueling": True,
        "value_agent.target_update_period": 25,
    }


def _bdqn_rates(run: Experiment) -> Settings:
    rate = _schedule("bdqn_agent.learning_rate", 1e-3, 1e-5, _updates(run))
    return rate | {"bdqn_agent.adam_epsilon": 1e-4}


def _suits_a_table(given: Experiment, observation: Any, action: types.NestedTensorSpec) -> bool:
    """Returns whether the state is one number, and the run could try each action in each state.

    A network would then only blur the states. A table also keeps the value of an untried action at
    about 0, which draws the policy to it wherever steps have a cost.
    """
    if tf.nest.is_nested(observation) or observation.shape.rank:
        return False
    if not spaces.is_categorical(observation):
        return False
    states = int(observation.maximum) - int(observation.minimum) + 1
    return states * joint_actions.JointActions(action).count <= given.steps


def _shapes_network(config: Config, given: Experiment) -> bool:
    bound = {key.parameter for key, b in config.in_force.items() if b.source is not Source.RUN}
    bound |= getattr(given.agent, "keywords", {}).keys()
    return bool(bound & {"features", "fc_layer_params", "encode_observations"})


def _sac_pace(given: Experiment, observation: Any, action: Any) -> Settings:
    has_images = any(map(observations.image_shape, tf.nest.flatten(observation)))
    entries = sum(x.shape.num_elements() for x in tf.nest.flatten(action))
    return {
        "Experiment.n_step": 2,
        "Experiment.num_envs": 4,
        # After few random steps, an agent may settle on the first gait that moves it at all.
        "Experiment.initial_steps": min(max(given.steps // 20, given.initial_steps), 10_000),
        "Experiment.steps_per_round": 16,
        "Experiment.updates_per_step": _pace(200_000, given, 1 / 2, 1 / 2 if has_images else 2),
        "Experiment.batch_size": 128,
        "sac_agent.layer_norm": True,
        "sac_agent.scale_rewards": True,
        "SacAgent.target_update_tau": 0.01,
        "SacAgent.target_entropy": -float(entries),
    }


def _sac_rates(run: Experiment) -> Settings:
    return _schedule("sac_agent.learning_rate", 1e-3, 3e-4, _updates(run))


def summary(experiment: Experiment) -> str:
    """Returns a line that says what a run has chosen."""
    scheme = type(experiment.prioritization or Proportional()).__name__
    start = f" It starts from {experiment.warm_start}." if experiment.warm_start else ""
    return (
        f"Chose {objects.short_name(experiment.agent)}, with {scheme} replay, {experiment.n_step}-"
        f"step targets and {experiment.updates_per_step:g} gradient steps on "
        f"{experiment.batch_size} items for each step.{start} config.gin has all the settings, "
        "and a binding changes one."
    )
