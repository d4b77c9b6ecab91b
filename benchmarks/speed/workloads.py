"""The environments, agents and recorded steps that both sides of a benchmark share."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tf_agents.drivers.py_driver import PyDriver
from tf_agents.policies.random_py_policy import RandomPyPolicy
from tf_agents.specs import tensor_spec

import per_tfagents as per
from per_tfagents.agents import factories
from per_tfagents.environments import families

CAPACITY = 100_000
GAMMA = 0.99
STEPS_PER_UPDATE = 4


@dataclasses.dataclass(frozen=True, eq=False)
class Workload:
    name: str
    env_id: str
    features: Callable[..., Any]
    batch_size: int
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    frames: int = 1

    def env(self, batch_size: int | None = None) -> Any:
        return per.suite_gymnasium.load(self.env_id, seed=0, batch_size=batch_size, **self.options)

    def make_agent(self, time_step_spec: Any, action_spec: Any, **options: Any) -> Any:
        """A stock `DdqnAgent`; also an agent factory for `Experiment`."""
        return factories.dqn_agent(time_step_spec, action_spec, features=self.features, **options)

    def agent(self) -> Any:
        env = self.env()
        specs = tensor_spec.from_spec((env.time_step_spec(), env.action_spec()))
        counter = tf.Variable(0, dtype=tf.int64)
        agent = self.make_agent(*specs, gamma=GAMMA, n_step=1, train_step_counter=counter)
        agent.initialize()
        return agent

    @functools.cached_property
    def steps(self) -> list[Any]:
        """Whole episodes of random play."""
        env, steps = self.env(), []  # type: ignore[var-annotated]
        policy = RandomPyPolicy(env.time_step_spec(), env.action_spec(), seed=0)
        while len(steps) < 3000:
            PyDriver(env, policy, [steps.append], max_episodes=1).run(env.reset())
        return steps

    def fill(self, observer: Any) -> Any:
        for step in self.steps:
            observer(step)
        observer.flush()
        return observer


CARTPOLE = Workload("CartPole", "CartPole-v1", per.MlpFeatures, 64)
MINATAR = Workload("MinAtar", "MinAtar/Breakout-v1", per.MinAtarFeatures, 32)
ATARI = Workload(
    "Atari",
    "ALE/Pong-v5",
    per.NatureDqnFeatures,
    32,
    {"gym_kwargs": {"frameskip": 1}, "gym_env_wrappers": [families.atari_preprocessing]},
    frames=4,
)
