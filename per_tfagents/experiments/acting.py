"""Runs a TensorFlow policy in a batch of Python environments."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from tf_agents.environments.py_environment import PyEnvironment
from tf_agents.policies.tf_policy import TFPolicy
from tf_agents.specs import tensor_spec
from tf_agents.trajectories import StepType, TimeStep, Trajectory
from tf_agents.typing import types

from per_tfagents._compat import graphs, lagged_variables
from per_tfagents.experiments import masks
from per_tfagents.replay.observer import Observer

NOT_RESET = (
    "The environment gave an episode's last step twice in a row. A TFEnvironment must reset itself "
    "in the step after that one."
)
_FIRST, _LAST = int(StepType.FIRST), int(StepType.LAST)

Info = Mapping[str, Any]
Meanwhile = contextlib.AbstractContextManager[object]


class Actor:
    """Chooses the actions of a batch of environments, and keeps the policy's state.

    It calls one concrete function, since `PyTFEagerPolicy` costs several times as much. Compiling
    that with XLA would take a second, and a run would then be no faster.
    """

    def __init__(self, policy: TFPolicy, env: PyEnvironment) -> None:
        state = policy.get_initial_state(env.batch_size)
        self._initial_state = self._state = tf.nest.flatten(state)
        time_step_spec = tensor_spec.add_outer_dims_nest(
            tensor_spec.from_spec(env.time_step_spec()), [env.batch_size]
        )
        state_spec = tf.nest.map_structure(tf.TensorSpec.from_tensor, state)

        legality = masks.legality(policy)

        def act(time_step: TimeStep, state: types.NestedTensor) -> types.NestedTensor:
            step = policy.action(time_step, state)
            stuck = (
                () if legality is None else ~legality(time_step.observation) & ~time_step.is_last()
            )
            return (step.action, step.info, stuck), tf.nest.flatten(step.state)

        self._shapes = [tuple(spec.shape) for spec in tf.nest.flatten(time_step_spec)]
        self._call = graphs.direct(act, time_step_spec, state_spec, inline=True)
        # Most policies read only the observation, and the other inputs can stay as they first were.
        self._used = [index for index in range(len(self._shapes)) if self._call.uses_input(index)]
        self._inputs: list[tf.Tensor] = []
        self._count = len(tf.nest.flatten(self._call.structure[0]))
        self._pack = graphs.packer(self._call.structure[0])
        self._refresh: Callable[[], object] | None = None

    def detach_from(self, training: graphs.Direct) -> bool:
        """Makes it act on copies of the variables that `training` uses, if the policy allows."""
        self._refresh = lagged_variables.detach(self._call, training)
        return self._refresh is not None

    def refresh(self) -> None:
        """Brings those copies up to date, if there are any."""
        if self._refresh is not None:
            self._refresh()

    def reset(self) -> None:
        """Returns the policy to its initial state."""
        self._state = self._initial_state

    def __call__(
        self, time_step: TimeStep, step: int = 0, of: str = "the run"
    ) -> tuple[types.NestedArray, types.NestedArray]:
        """Returns the actions and the policy's info, as arrays. The rest is for error messages."""
        is_flat = isinstance(time_step.observation, np.ndarray)
        leaves = list(time_step) if is_flat else tf.nest.flatten(time_step)
        if (shapes := [leaf.shape for leaf in leaves]) != self._shapes:
            raise ValueError(
                f"The environment returned a time step with the shapes {shapes}, but its spec has "
                f"{self._shapes}."
            )
        inputs = self._inputs
        for index in self._used if inputs else range(len(leaves)):
            inputs[index : index + 1] = [graphs.tensor(leaves[index])]
        outputs = self._call.flat(*inputs, *self._state)
        self._state = outputs[self._count :]
        action, info, stuck = self._pack([output.numpy() for output in outputs[: self._count]])
        if any(stuck):
            raise masks.no_legal_action(
                f"at step {step:,} of {of}, in environment {stuck.argmax()}"
            )
        return action, info


class Collector:
    """Runs a policy in a batch of environments, and gives each step to an observer.

    Attributes:
        env: The environments.
        actor: Chooses their actions.
        env_steps: The actions taken so far.
        episodes: The episodes finished so far.
        on_episode: Functions that are given the return of each finished episode.
        on_info: Functions that are given the last `info` of each finished episode.
        on_observations: Functions that are given all the observations of a `collect`, stacked.
        is_compiled: Whether it writes from XLA, and so cannot run beside the training.
        rounds_per_call: How many rounds a `collect` may span. Above 1, it trains between them.
    """

    is_compiled = False
    rounds_per_call = 1

    def __init__(self, env: PyEnvironment, policy: TFPolicy, observer: Observer) -> None:
        self.env = env
        self.env_steps = 0
        self.episodes = 0
        self.on_episode: list[Callable[[float], None]] = []
        self.on_info: list[Callable[[Info], None]] = []
        self.on_observations: list[Callable[[types.NestedArray], None]] = []
        self.actor = Actor(policy, env)
        self._observer = observer
        self._returns = np.zeros(env.batch_size)
        self._last: tuple[Trajectory, TimeStep] | None = None  # A stored step, and what came of it.

    def collect(self, steps: int, meanwhile: Meanwhile | None = None) -> None:
        """Takes at least `steps` actions, and less than a batch more.

        Args:
            steps: The number of actions.
            meanwhile: A block to take them in. The weights are read before it starts, and the
                buffer and `on_observations` get the steps after it ends.
        """
        seen: list[types.NestedArray] = []
        self.actor.refresh()
        try:
            with self._observer.batching(), meanwhile or contextlib.nullcontext():
                self._step_until(self.env_steps + steps, seen)
        finally:
            for callback in self.on_observations if seen else ():
                callback(tf.nest.map_structure(lambda *parts: np.concatenate(parts), *seen))

    def _step_until(self, until: int, seen: list[types.NestedArray]) -> None:
        now = self._last[1] if self._last else self.env.reset()
        while self.env_steps < until:
            action, info = self.actor(now, self.env_steps)
            if self.on_observations:
                seen.append(now.observation)
            after = self.env.step(action)
            step = Trajectory(now.step_type, now.observation, action, info, *after[:3])
            self._last = None
            self._observer(step)
            self._last = step, after
            self.env_steps += len(self._returns) - now.step_type.tolist().count(_LAST)
            self._returns += after.reward
            if _LAST in after.step_type.tolist():
                ended = np.flatnonzero(after.step_type == _LAST)
                if _LAST in now.step_type[ended].tolist():  # It may never take another action.
                    raise ValueError(NOT_RESET)
                self._finish_episodes(ended)
            now = after

    def end_episodes(self) -> None:
        """Makes items of all actions so far. The next `collect` starts new episodes."""
        last, self._last = self._last, None
        if last:  # The observer has not seen the newest observation, which becomes a boundary.
            step, now = last
            step_type = np.where(now.step_type == _FIRST, now.step_type, np.int32(_LAST))
            ending = np.full_like(step_type, _FIRST), 0 * now.reward, np.ones_like(now.discount)
            self._observer(Trajectory(step_type, now.observation, *step[2:4], *ending))
        self._observer.reset()
        self.actor.reset()
        self._returns[:] = 0

    def _finish_episodes(self, env_indices: np.ndarray) -> None:
        for index in env_indices:
            self.episodes += 1
            for callback in self.on_episode:
                callback(float(self._returns[index]))
            self._returns[index] = 0
            for on_info in self.on_info:
                on_info(self.env.get_info()[index])
