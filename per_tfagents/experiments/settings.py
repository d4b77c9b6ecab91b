"""The settings of a run, and the environment, agent and buffer that they describe."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import gin
import tensorflow as tf
from tf_agents.agents import TFAgent
from tf_agents.environments.py_environment import PyEnvironment
from tf_agents.specs import tensor_spec

from per_tfagents._util import checks, gin_names, limits
from per_tfagents.agents import registry
from per_tfagents.environments import suite_gymnasium
from per_tfagents.experiments import factories, gin_files
from per_tfagents.prioritization import schedules, schemes
from per_tfagents.replay.buffer import PrioritizedReplayBuffer
from per_tfagents.replay.in_graph.buffer import PrioritizedTFReplayBuffer
from per_tfagents.replay.reverb_backend.buffer import PrioritizedReverbReplayBuffer

_EVALUATION_SEED_OFFSET = 1_000_003
_INT64_MAX = 2**63 - 1
# The least and the greatest value of each whole number.
_RANGES = {
    "steps": (1, _INT64_MAX),
    "seed": (0, _INT64_MAX),
    "n_step": (1, limits.SEQUENCE_LENGTH - 1),
    "capacity": (1, _INT64_MAX),
    "frame_stack": (1, limits.FRAME_STACK),
    "num_envs": (1, limits.NUM_ENVS),
    "steps_per_round": (1, _INT64_MAX),
    "initial_steps": (1, _INT64_MAX),
    "batch_size": (1, limits.BATCH_SIZE),
    "steps_per_call": (1, limits.STEPS_PER_CALL),
    "eval_every": (1, math.inf),
    "eval_episodes": (1, limits.NUM_ENVS),
    "eval_max_steps": (1, math.inf),
    "checkpoint_every": (1, math.inf),
    "keep_checkpoints": (2, math.inf),
    "sync_every": (1, math.inf),
}


@gin.configurable(module=gin_names.EXPERIMENT)
@dataclasses.dataclass
class Experiment:
    """One run's settings. docs/configuration.md explains each.

    Raises:
        ValueError: If a setting has the wrong type or is out of range. It names the setting.
    """

    env: str = "CartPole-v1"
    steps: int = 100_000
    seed: int = 0
    name: str | None = None
    agent: Callable[..., TFAgent] | None = None
    gamma: float = 0.99
    n_step: int = 1

    buffer: str = "reverb"
    capacity: int = 100_000
    prioritization: schemes.Scheme | None = None
    beta: schedules.Beta = 0.4
    frame_stack: int = 1

    num_envs: int = 8
    steps_per_round: int = 32
    initial_steps: int = 1000
    updates_per_step: float = 0.25
    batch_size: int = 64
    steps_per_call: int = 8

    eval_every: int = 5000
    eval_episodes: int = 10
    eval_max_steps: int = 27_000
    target_return: float | None = None
    checkpoint_every: int = 50_000
    keep_checkpoints: int = 2

    actor_priorities: bool = False
    actor_lead: int | None = 1000
    sync_every: int = 256
    server_checkpoint_seconds: float = 300.0

    def __post_init__(self) -> None:
        self._check_types()
        self._check_numbers()
        if self.actor_lead is not None:
            two_calls = min(2 * self.steps_per_call / self.updates_per_step, _INT64_MAX)
            self.actor_lead = max(self.actor_lead, self.sync_every, int(two_calls))
        # The newest actions of each environment are not items yet.
        self.initial_steps = max(self.initial_steps, (self.n_step + 1) * self.num_envs)

    def _check_types(self) -> None:
        expectations = {
            "env": (isinstance(self.env, str) and self.env, "an id in quotes, like 'CartPole-v1'"),
            "name": (isinstance(self.name, str | None), "text in quotes"),
            "agent": (self.agent is None or callable(self.agent), "a factory, like @dqn_agent"),
            "prioritization": (
                self.prioritization is None or isinstance(self.prioritization, schemes.Scheme),
                "a scheme, like @Proportional()",
            ),
        }
        for name, (is_met, expected) in expectations.items():
            if not is_met:
                value = getattr(self, name)
                raise ValueError(f"Experiment.{name} must be {expected}, got {value!r}.")
        checks.one_of("Experiment.buffer", self.buffer, ("reverb", "in_graph"))
        self.actor_priorities = checks.boolean("Experiment.actor_priorities", self.actor_priorities)

    def _check_numbers(self) -> None:
        for name, bounds in _RANGES.items():
            setattr(self, name, checks.integer(f"Experiment.{name}", getattr(self, name), *bounds))
        self.gamma = checks.number("Experiment.gamma", self.gamma, 0, 1, above=True)
        checks.number(
            "Experiment.updates_per_step",
            self.updates_per_step,
            high=limits.UPDATES_PER_STEP,
            above=True,
        )
        checks.positive("Experiment.server_checkpoint_seconds", self.server_checkpoint_seconds)
        if not isinstance(self.beta, schedules.LinearSchedule):
            checks.fraction("Experiment.beta", self.beta)
        if self.target_return is not None:
            checks.number("Experiment.target_return", self.target_return, -math.inf)
        if self.actor_lead is not None:
            self.actor_lead = checks.integer("Experiment.actor_lead", self.actor_lead)

    @property
    def first_update_at(self) -> float:
        """The environment step by which the first call of the train step is owed."""
        return self.initial_steps + self.steps_per_call / self.updates_per_step

    @property
    def eval_seed(self) -> int:
        """The seed of every evaluation."""
        return self.seed + _EVALUATION_SEED_OFFSET

    def make_env(self) -> PyEnvironment:
        """Returns the batch of environments that training collects from."""
        return suite_gymnasium.load(self.env, seed=self.seed, batch_size=self.num_envs)

    def make_eval_env(self, episodes: int | None = None, **options: Any) -> PyEnvironment:
        """Returns a batch with one environment for each episode. The evaluator seeds it."""
        batch_size = episodes or self.eval_episodes
        return suite_gymnasium.load(self.env, seed=None, batch_size=batch_size, **options)

    def make_agent(self, env: PyEnvironment) -> TFAgent:
        """Seeds TensorFlow, NumPy and Python, and returns a new agent for `env`."""
        tf.keras.utils.set_random_seed(self.seed % 2**32)
        agent = (self.agent or factories.dqn_agent)(
            tensor_spec.from_spec(env.time_step_spec()),
            tensor_spec.from_spec(env.action_spec()),
            gamma=self.gamma,
            n_step=self.n_step,
            train_step_counter=tf.Variable(0, dtype=tf.int64, trainable=False, name="train_step"),
        )
        if not isinstance(agent, TFAgent):
            raise ValueError(f"Experiment.agent must return a TFAgent, got {agent!r}.")
        agent.initialize()
        return agent

    def make_replay(self, agent: TFAgent) -> PrioritizedReplayBuffer:
        """Returns a new buffer for `agent`, of the kind that `buffer` names."""
        if self.buffer == "reverb":
            return self.make_reverb_replay(agent)
        options = self._replay_options()
        return PrioritizedTFReplayBuffer(agent.collect_data_spec, seed=self.seed, **options)

    def make_reverb_replay(self, agent: TFAgent, **options: Any) -> PrioritizedReverbReplayBuffer:
        """Returns a Reverb buffer for `agent`, with further arguments for its constructor."""
        if self.buffer != "reverb":
            raise ValueError("serve, collect and learn need Experiment.buffer = 'reverb'.")
        bound = gin.get_bindings(PrioritizedReverbReplayBuffer, resolve_references=False)
        if registry.adapter_for(agent).needs_uniform_view and not bound.get("uniform_view"):
            options["uniform_view"] = True
        return PrioritizedReverbReplayBuffer(
            agent.collect_data_spec, **self._replay_options(), **options
        )

    def _replay_options(self) -> dict[str, Any]:
        return {
            "capacity": self.capacity,
            "sequence_length": self.n_step + 1,
            "prioritization": self.prioritization or schemes.Proportional(),
            "beta": self.beta,
            "gamma": self.gamma,
            "frame_stack": self.frame_stack,
        }


def load(
    files: Sequence[str],
    bindings: Sequence[str] = (),
    overrides: Mapping[str, object] | None = None,
) -> Experiment:
    """Parses settings into gin's config, and returns their experiment.

    Args:
        files: Paths, or names of bundled configs. By default they name the experiment.
        bindings: Gin statements, which win over the files.
        overrides: Settings of `Experiment`, which win over both. A None changes nothing.

    Raises:
        ValueError: If a file is missing, or a setting is wrong.
    """
    gin_files.parse(files, bindings)
    for name, value in (overrides or {}).items():
        if value is not None:
            gin.bind_parameter(f"Experiment.{name}", value)
    if gin.get_bindings(Experiment, resolve_references=False).get("name") in (None, ""):
        gin.bind_parameter("Experiment.name", "+".join(Path(file).stem for file in files))
    return Experiment()
