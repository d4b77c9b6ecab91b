"""The settings of a run, and the environment, agent and buffer that they describe."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import gin
import tensorflow as tf
from tf_agents.agents import TFAgent
from tf_agents.environments.py_environment import PyEnvironment
from tf_agents.specs import tensor_spec

from per_tfagents._util import checks, gin_names
from per_tfagents.agents.bdqn.agent import BdqnAgent
from per_tfagents.environments import suite_gymnasium
from per_tfagents.experiments import factories
from per_tfagents.prioritization import schedules, schemes
from per_tfagents.replay.buffer import PrioritizedReplayBuffer
from per_tfagents.replay.in_graph.buffer import PrioritizedTFReplayBuffer
from per_tfagents.replay.reverb_backend.buffer import PrioritizedReverbReplayBuffer

_EVALUATION_SEED_OFFSET = 1_000_003
_COUNTS = ("steps", "num_envs", "steps_per_round", "batch_size", "steps_per_call", "n_step")
_MORE_COUNTS = ("eval_every", "eval_episodes", "eval_max_steps", "checkpoint_every", "capacity")


@gin.configurable(module=gin_names.EXPERIMENT)
@dataclasses.dataclass
class Experiment:
    """One run's settings. docs/configuration.md explains each."""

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
        minimums = dict.fromkeys((*_COUNTS, *_MORE_COUNTS, "initial_steps", "sync_every"), 1)
        for name, least in {**minimums, "seed": 0, "keep_checkpoints": 2}.items():
            setattr(self, name, checks.integer(f"Experiment.{name}", getattr(self, name), least))
        checks.one_of("Experiment.buffer", self.buffer, ("reverb", "in_graph"))
        checks.number("Experiment.gamma", self.gamma, 0, 1, above=True)
        checks.positive("Experiment.updates_per_step", self.updates_per_step)
        checks.number(
            "Experiment.server_checkpoint_seconds", self.server_checkpoint_seconds, above=True
        )
        if self.target_return is not None:
            checks.number("Experiment.target_return", self.target_return, -float("inf"))
        if self.actor_lead is not None:
            enough = max(self.sync_every, int(2 * self.steps_per_call / self.updates_per_step))
            self.actor_lead = max(checks.integer("Experiment.actor_lead", self.actor_lead), enough)
        # The newest actions of each environment are not items yet.
        self.initial_steps = max(self.initial_steps, (self.n_step + 1) * self.num_envs)

    def make_env(self, seed: int | None = None) -> PyEnvironment:
        seed = self.seed if seed is None else seed
        return suite_gymnasium.load(self.env, seed=seed, batch_size=self.num_envs)

    @property
    def eval_seed(self) -> int:
        return self.seed + _EVALUATION_SEED_OFFSET

    def make_eval_env(self, episodes: int | None = None, **options: Any) -> PyEnvironment:
        """One environment for each episode."""
        return suite_gymnasium.load(self.env, batch_size=episodes or self.eval_episodes, **options)

    def make_agent(self, env: PyEnvironment) -> TFAgent:
        tf.keras.utils.set_random_seed(self.seed % 2**32)
        agent = (self.agent or factories.dqn_agent)(
            tensor_spec.from_spec(env.time_step_spec()),
            tensor_spec.from_spec(env.action_spec()),
            gamma=self.gamma,
            n_step=self.n_step,
            train_step_counter=tf.Variable(0, dtype=tf.int64, trainable=False, name="train_step"),
        )
        agent.initialize()
        return agent

    def make_replay(self, agent: TFAgent, **reverb_options: Any) -> PrioritizedReplayBuffer:
        shared: dict[str, Any] = {
            "capacity": self.capacity,
            "sequence_length": self.n_step + 1,
            "prioritization": self.prioritization or schemes.Proportional(),
            "beta": self.beta,
            "gamma": self.gamma,
            "frame_stack": self.frame_stack,
        }
        for buffer_class in (PrioritizedTFReplayBuffer, PrioritizedReverbReplayBuffer):
            factories.refuse_bindings(buffer_class, [*shared, "seed"])
        spec = agent.collect_data_spec
        if self.buffer == "in_graph":
            if reverb_options:
                raise ValueError("serve, collect and learn need Experiment.buffer = 'reverb'.")
            return PrioritizedTFReplayBuffer(spec, seed=self.seed, **shared)
        if isinstance(agent, BdqnAgent):
            reverb_options["uniform_view"] = True
        return PrioritizedReverbReplayBuffer(spec, **shared, **reverb_options)
