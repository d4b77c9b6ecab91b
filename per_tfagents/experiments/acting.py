"""Runs a TensorFlow policy in a batch of Python environments."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from tf_agents.environments.py_environment import PyEnvironment
from tf_agents.specs import tensor_spec
from tf_agents.trajectories import TimeStep, Trajectory

from per_tfagents._compat import graphs
from per_tfagents.replay.items.item_format import LAST
from per_tfagents.replay.observer import Observer


class Actor:
    """One concrete function for a step of the batch; `PyTFEagerPolicy` costs several times that.

    It is not compiled with XLA, which would ignore the seed of the policy's random ops.
    """

    def __init__(self, policy: Any, env: PyEnvironment) -> None:
        state = policy.get_initial_state(env.batch_size)
        self._initial_state = self._state = tf.nest.flatten(state)
        time_step_spec = tensor_spec.add_outer_dims_nest(
            tensor_spec.from_spec(env.time_step_spec()), [env.batch_size]
        )
        state_spec = tf.nest.map_structure(tf.TensorSpec.from_tensor, state)

        def act(time_step: TimeStep, state: Any) -> Any:
            step = policy.action(time_step, state)
            return (step.action, step.info), tf.nest.flatten(step.state)

        self._call = graphs.direct(act, time_step_spec, state_spec)
        self._count = len(tf.nest.flatten(self._call.structure[0]))
        self._pack = graphs.packer(self._call.structure[0])

    def reset(self) -> None:
        self._state = self._initial_state

    def __call__(self, time_step: TimeStep) -> tuple[Any, Any]:
        """Returns the actions and the policy's info, as arrays."""
        outputs = self._call.flat(*map(graphs.tensor, tf.nest.flatten(time_step)), *self._state)
        self._state = outputs[self._count :]
        return self._pack([output.numpy() for output in outputs[: self._count]])


class Collector:
    """Feeds an observer from a batch of environments. `env_steps` counts actions."""

    def __init__(self, env: PyEnvironment, policy: Any, observer: Observer) -> None:
        self.env = env
        self.env_steps = 0
        self.episodes = 0
        self.on_episode: list[Callable[[float], None]] = []
        self._actor = Actor(policy, env)
        self._observer = observer
        self._returns = np.zeros(env.batch_size)
        self._time_step: TimeStep | None = None

    def collect(self, steps: int) -> None:
        """Takes at least `steps` actions, and less than a batch more."""
        until = self.env_steps + steps
        now = self._time_step or self.env.reset()
        with self._observer.batching():
            while self.env_steps < until:
                action, info = self._actor(now)
                after = self._time_step = self.env.step(action)
                self._observer(
                    Trajectory(
                        now.step_type,
                        now.observation,
                        action,
                        info,
                        after.step_type,
                        after.reward,
                        after.discount,
                    )
                )
                self.env_steps += len(self._returns) - now.step_type.tolist().count(LAST)
                self._returns += after.reward
                if LAST in after.step_type.tolist():
                    self._finish_episodes(np.flatnonzero(after.step_type == LAST))
                now = after

    def _finish_episodes(self, lanes: np.ndarray) -> None:
        for lane in lanes:
            self.episodes += 1
            for callback in self.on_episode:
                callback(float(self._returns[lane]))
            self._returns[lane] = 0


class Evaluator:
    """Plays one episode in each environment of a batch, always from the same seeds."""

    def __init__(self, env: PyEnvironment, policy: Any, seed: int, max_steps: int) -> None:
        self.env = env
        self._actor = Actor(policy, env)
        self._seed = seed
        self._max_steps = max_steps

    def play(self) -> Iterator[tuple[TimeStep, np.ndarray]]:
        """Yields each time step, with the returns so far."""
        self.env.seed(self._seed)
        self._actor.reset()
        time_step = self.env.reset()
        returns, playing = np.zeros(self.env.batch_size), np.ones(self.env.batch_size, bool)
        yield time_step, returns
        for _ in range(self._max_steps):
            time_step = self.env.step(self._actor(time_step)[0])
            returns += playing * time_step.reward
            playing &= time_step.step_type != LAST
            yield time_step, returns
            if not playing.any():
                return

    def returns(self, cancelled: Callable[[], bool] = bool) -> np.ndarray | None:
        for _, returns in self.play():  # noqa: B007
            if cancelled():
                return None
        return returns
