"""Builds the environments, the agent and the buffer that an experiment describes.

Everything here reads gin's bindings, so the experiment's own config must be active.
"""

from __future__ import annotations

import copy
import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import gin
import numpy as np
import tensorflow as tf
from tf_agents.agents import TFAgent
from tf_agents.environments.py_environment import PyEnvironment
from tf_agents.specs import tensor_spec

from per_tfagents._compat import gin_state
from per_tfagents._util import checks
from per_tfagents.agents import registry
from per_tfagents.agents.factories import normalizer, observations, options
from per_tfagents.environments import interface, spaces, suite_gymnasium, wrappers
from per_tfagents.experiments import folder, masks
from per_tfagents.experiments.config import objects
from per_tfagents.experiments.config.experiment import Experiment, item_length, stride
from per_tfagents.experiments.folder.checkpoints import Checkpoints
from per_tfagents.prioritization import schedules, schemes
from per_tfagents.replay.buffer import PrioritizedReplayBuffer
from per_tfagents.replay.in_graph.buffer import PrioritizedTFReplayBuffer
from per_tfagents.replay.reverb.buffer import PrioritizedReverbReplayBuffer


def seed_globally(experiment: Experiment, env_steps: int = 0) -> None:
    """Seeds the global generators of TensorFlow, NumPy and Python, for a start at `env_steps`."""
    entropy = np.random.SeedSequence([experiment.seed, env_steps]).generate_state(1)
    tf.keras.utils.set_random_seed(int(entropy[0]) if env_steps else experiment.seed % 2**32)


def make_env(experiment: Experiment) -> PyEnvironment:
    """Returns the batch of environments that training collects from."""
    env = _load(experiment, experiment.seed, experiment.num_envs)
    if obstacle := interface.obstacle_to_export(env.prototype):
        env.close()
        raise ValueError(obstacle)
    return env


def make_eval_env(
    experiment: Experiment, episodes: int | None = None, **more: Any
) -> PyEnvironment:
    """Returns a batch with one environment for each episode. The evaluator seeds it."""
    return _load(experiment, None, episodes or experiment.eval_episodes, **more)


def _load(
    experiment: Experiment, seed: int | None, batch_size: int, source: Any = None, **more: Any
) -> PyEnvironment:
    if experiment.env_workers:
        more["workers"] = experiment.env_workers
    source = experiment.env if source is None else source
    return suite_gymnasium.load(source, seed=seed, batch_size=batch_size, **more)


def require_same_spaces(agent: TFAgent, env: PyEnvironment) -> None:
    """Raises `ValueError` unless the agent fits `env`. A Box observation's bounds are free."""

    def layout(spec: Any) -> str:
        is_bound = spaces.is_categorical(spec) or any(spec is x for x in actions)
        bounds = f" from {spec.minimum} to {spec.maximum}" if is_bound else ""
        return f"{spec.dtype.name}{list(spec.shape)}{bounds}"

    ours = agent.time_step_spec.observation, agent.action_spec
    theirs = tensor_spec.from_spec((env.observation_spec(), env.action_spec()))
    actions = tf.nest.flatten([ours[1], theirs[1]])
    ours, theirs = (tf.nest.map_structure(layout, each) for each in (ours, theirs))
    if ours != theirs:
        raise ValueError(
            f"The environment has other spaces than the run's: its observation and action are "
            f"{theirs}, and the run's are {ours}."
        )


def make_agent(experiment: Experiment, env: PyEnvironment, *, seeded: bool = True) -> TFAgent:
    """Returns a new agent for `env`. With `seeded`, it calls `seed_globally` first."""
    factory = experiment.agent
    assert factory is not None, "The experiment is not resolved."
    time_step_spec, action_spec = tensor_spec.from_spec((env.time_step_spec(), env.action_spec()))
    wishes: dict[str, Any] = {}
    if experiment.action_mask is not None:
        splitter = masks.splitter(experiment.action_mask, time_step_spec.observation, action_spec)
        wishes |= _argument(factory, "action_mask", options.SPLITTER, splitter)
    normalize = experiment.normalize_observations
    if normalize:
        wishes |= _argument(factory, "normalize_observations", "normalize_observations", True)
    if seeded:
        seed_globally(experiment)
    with observations.normalizing(normalize):
        agent = factory(
            time_step_spec,
            action_spec,
            gamma=experiment.gamma,
            n_step=experiment.n_step,
            train_step_counter=tf.Variable(0, dtype=tf.int64, trainable=False, name="train_step"),
            **wishes,
        )
    if not isinstance(agent, TFAgent):
        raise ValueError(f"Experiment.agent must return a TFAgent, got {agent!r}.")
    if options.SPLITTER in wishes and masks.legality(agent.collect_policy) is None:
        raise ValueError(f"Experiment.agent ignored its {options.SPLITTER}, and so the mask.")
    if experiment.normalize_observations and normalizer.find(agent) is None:
        raise ValueError(
            "normalize_observations has nothing to scale, or Experiment.agent ignored it. Flags "
            "and discrete values are left out, and the observation is "
            f"{time_step_spec.observation}."
        )
    _check_sequences(experiment, agent)
    agent.initialize()
    return agent


def warm_start(experiment: Experiment, agent: TFAgent, env: PyEnvironment) -> None:
    """Gives a new agent the networks of `experiment.warm_start`. All else of it stays new.

    Raises:
        ValueError: If that run has no checkpoint, or has other spaces or networks.
    """
    root = folder.path_of(experiment.warm_start or "")
    if not Checkpoints.exist(root):
        raise ValueError(f"Experiment.warm_start is {root}, which has no checkpoint.")
    trained = make_agent(experiment, env, seeded=False)
    Checkpoints(root, experiment, trained, None).restore_networks()
    for variable, value in zip(agent.variables, trained.variables, strict=True):
        if variable is not agent.train_step_counter:
            variable.assign(value)


def _check_sequences(experiment: Experiment, agent: TFAgent) -> None:
    if experiment.sequence_length is None and not experiment.burn_in:
        return
    if agent.train_sequence_length is not None:
        raise ValueError(
            "Experiment.sequence_length and burn_in are for a recurrent agent, and this "
            f"{type(agent).__name__} is none. Leave them out, or use the config r2d2."
        )
    if experiment.sequence_length is None:
        raise ValueError("Experiment.burn_in needs Experiment.sequence_length too.")
    if experiment.hindsight is not None:
        raise ValueError("A memory of one goal cannot serve another: drop Experiment.hindsight.")


def _argument(
    factory: Callable[..., TFAgent], setting: str, name: str, value: Any
) -> dict[str, Any]:
    """Returns the keyword argument through which a factory honours a setting."""
    try:
        inspect.signature(factory).bind_partial(**{name: value})
    except TypeError:
        raise ValueError(
            f"Experiment.{setting} needs an agent factory that takes {name}, and "
            f"{objects.short_name(factory)} does not."
        ) from None
    return {name: value}


def make_replay(
    experiment: Experiment, agent: TFAgent, env: PyEnvironment
) -> PrioritizedReplayBuffer:
    """Returns a new buffer for `agent` on any batch of `env`, of the experiment's resolved kind."""
    if experiment.buffer == "reverb":
        return make_reverb_replay(experiment, agent)
    checks.one_of("A resolved Experiment.buffer", experiment.buffer, ("reverb", "in_graph"))
    arguments = _replay_arguments(experiment)
    if isinstance(env.prototype, wrappers.TFAdapter):  # It may write through `add_batch`.
        arguments["batch_size"] = (
            experiment.num_envs + -experiment.num_envs % env.prototype.batch_size
        )
    bound = gin.get_bindings(PrioritizedTFReplayBuffer, resolve_references=False)
    if experiment.hindsight is not None and bound.get("step_capacity") is None:
        # A relabelled item shares no steps with others.
        arguments["step_capacity"] = experiment.capacity * _rows(experiment)
    return PrioritizedTFReplayBuffer(agent.collect_data_spec, seed=experiment.seed, **arguments)


def make_protected_replay(
    experiment: Experiment, agent: TFAgent, items: int, steps: int
) -> PrioritizedTFReplayBuffer:
    """Returns a buffer that just holds a dataset's items, given its own number of steps."""
    relabelled = items - items // items_per_step(experiment)
    arguments: dict[str, Any] = _replay_arguments(experiment) | {
        "capacity": items,
        "step_capacity": steps + (relabelled + 2) * _rows(experiment),
    }
    on_reverb = gin.get_bindings(PrioritizedReverbReplayBuffer)
    arguments |= {n: on_reverb[n] for n in ("stride", "eta", "frame_axis") if n in on_reverb}
    return PrioritizedTFReplayBuffer(agent.collect_data_spec, seed=experiment.seed + 1, **arguments)


def _rows(experiment: Experiment) -> int:
    return item_length(experiment) - 1 + experiment.frame_stack


def items_per_step(experiment: Experiment) -> int:
    """Returns how many items an action makes."""
    return 1 + (0 if experiment.hindsight is None else experiment.hindsight.goals)


def make_reverb_replay(
    experiment: Experiment, agent: TFAgent, **more: Any
) -> PrioritizedReverbReplayBuffer:
    """Returns a Reverb buffer for `agent`, with further arguments for its constructor."""
    if experiment.buffer not in ("auto", "reverb"):
        raise ValueError("serve, collect and learn need Experiment.buffer = 'reverb' or 'auto'.")
    bound = gin.get_bindings(PrioritizedReverbReplayBuffer, resolve_references=False)
    # A learner sees no observations but those in the buffer, from which it has to normalize.
    is_shared = more.keys() & {"server_address", "extra_tables"}
    needs_view = registry.adapter_for(agent).needs_uniform_view or (
        is_shared and normalizer.find(agent) is not None
    )
    if needs_view and not bound.get("uniform_view"):
        more["uniform_view"] = True
    arguments = _replay_arguments(experiment)
    return PrioritizedReverbReplayBuffer(agent.collect_data_spec, **arguments, **more)


def _beta(experiment: Experiment) -> schedules.Beta:
    """Returns the experiment's beta, which by default reaches 1 at the run's last gradient step."""
    if experiment.beta is not None:
        return experiment.beta
    updates = (experiment.steps - experiment.initial_steps) * experiment.updates_per_step
    with gin_state.empty():
        return dataclasses.replace(schedules.DEFAULT_BETA, steps=max(int(updates), 1))


def _replay_arguments(experiment: Experiment) -> dict[str, Any]:
    scheme = experiment.prioritization or schemes.Proportional()
    if schemes.variables_of(scheme):  # Other runs of the experiment must not share its state.
        scheme = copy.deepcopy(scheme)
    sequences = {"stride": stride(experiment), "burn_in": experiment.burn_in}
    return {
        **({} if experiment.sequence_length is None else sequences),
        "capacity": experiment.capacity,
        "sequence_length": item_length(experiment),
        "prioritization": scheme,
        "beta": _beta(experiment),
        "gamma": experiment.gamma,
        "frame_stack": experiment.frame_stack,
    }
