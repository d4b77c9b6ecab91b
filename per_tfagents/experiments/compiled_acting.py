"""Collects from a `TFEnvironment` in one XLA loop, which acts, steps, checks and writes."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from absl import logging
from tf_agents.policies.tf_policy import TFPolicy
from tf_agents.trajectories import StepType, TimeStep, Trajectory
from tf_agents.typing import types

from per_tfagents._compat import graphs, random_ops
from per_tfagents.agents.factories.normalizer import Normalizer
from per_tfagents.environments import spaces
from per_tfagents.environments.batch import Batch
from per_tfagents.experiments import acting, masks
from per_tfagents.replay.buffer import PrioritizedReplayBuffer

_BOUNDARY = {"step_type": StepType.LAST, "next_step_type": StepType.FIRST, "reward": 0.0}
_MOST_COPIES = 16  # Each is compiled on its own.


class _State(NamedTuple):
    """What one call hands to the next."""

    now: TimeStep
    policy: types.NestedTensor
    returns: tf.Tensor


class CompiledCollector(acting.Collector):
    """A `Collector` that takes a round in one call. If XLA refuses, it goes on as any other does.

    The functions in `on_episode` are given the mean return of the round's episodes, once for each.

    Args:
        env: A batch of `TFAdapter`s.
        policy: The collect policy.
        replay: An in-graph buffer whose `batch_size` is the environment's.
        statistics: A normalizer that is to see the observations, or None.
    """

    def __init__(
        self,
        env: Batch,
        policy: TFPolicy,
        replay: PrioritizedReplayBuffer,
        statistics: Normalizer | None,
    ) -> None:
        super().__init__(env, policy, replay.observer(env.batch_size))
        self.is_compiled = len(env.envs) <= _MOST_COPIES
        self._policy, self._replay, self._statistics = policy, replay, statistics
        self._steps = [tf.function(each.tf_env.step) for each in env.envs]
        self._call: graphs.Direct | None = None
        self._state: list[tf.Tensor] = []  # A flat `_State`, while episodes are open.

    def collect(self, steps: int, meanwhile: acting.Meanwhile | None = None) -> None:
        """Takes at least `steps` actions, and less than a batch more."""
        if self.is_compiled and self._call is None:
            self._compile()
        if not self.is_compiled:
            super().collect(steps, meanwhile)
        elif steps > 0:
            self._state = self._state or tf.nest.flatten(self._reset())
            self._run(steps)

    def end_episodes(self) -> None:
        """Makes items of all actions so far. The next `collect` starts new episodes."""
        if self._state:
            self._run(0)
        super().end_episodes()

    def _reset(self) -> _State:
        size = self.env.batch_size
        now = tf.nest.map_structure(tf.constant, self.env.reset())
        return _State(now, self._policy.get_initial_state(size), tf.zeros(size, tf.float64))

    def _compile(self) -> None:
        state = self._reset()
        try:
            with random_ops.seeded(graphs.variable(self.env_steps, tf.int64, "first_step")):
                loop = graphs.traced(self._loop, tf.constant(0), state, jit_compile=True)
            self._call = graphs.Direct(loop, self._replay.priority_state.batches.device)
            self._call.flat(tf.constant(0), *tf.nest.flatten(state))
        except (tf.errors.OpError, TypeError, ValueError) as error:
            reason = str(getattr(error, "message", error)).strip().partition("\n")[0]
            logging.warning("The environment is stepped from Python, without XLA: %.300s", reason)
            self.is_compiled = False

    def _run(self, steps: int) -> None:
        writer = self._replay.store.graph_writer
        assert self._call is not None and writer is not None
        writer.make_room(2 * (steps + self.env.batch_size))  # Every other step may be a boundary.
        counts, *state = self._call.flat(graphs.tensor(np.int32(steps)), *self._state)
        taken, episodes, total, is_open = counts.numpy().tolist()
        self._state = state if is_open else []
        self.env_steps += int(taken)
        self.episodes += int(episodes)
        for callback in self.on_episode * int(episodes):
            callback(total / episodes)
        if taken < steps:  # Python's own checks say what has stopped the loop.
            now = tf.nest.pack_sequence_as(self._call.structure[1], state).now
            self.actor(self.env.prototype.checked(now, self.env.batch_size), self.env_steps)
            raise ValueError(acting.NOT_RESET)  # No other cause is left.

    def _step(self, action: types.NestedTensor) -> TimeStep:
        parts = tf.nest.map_structure(lambda x: tf.stack(tf.split(x, len(self._steps))), action)
        steps = [
            step(tf.nest.map_structure(lambda x, i=index: x[i], parts))
            for index, step in enumerate(self._steps)
        ]
        return tf.nest.map_structure(lambda *leaves: tf.concat(leaves, 0), *steps)

    def _loop(self, steps: tf.Tensor, state: _State) -> tuple[tf.Tensor, _State]:
        """Takes the steps. If one does not fit, or there are none to take, it ends the episodes.

        Returns:
            The actions, the finished episodes, their total return and whether any are open; and
            the new state.
        """
        legality = masks.legality(self._policy) or (lambda _: True)

        def goes_on(counts: tf.Tensor, state: _State) -> tf.Tensor:
            can_act = tf.reduce_all(state.now.is_last() | legality(state.now.observation))
            has_more = can_act & (counts[0] < tf.cast(steps, tf.float64))
            return (counts[3] > 0) & (has_more | (steps == 0))

        def one_step(counts: tf.Tensor, state: _State) -> tuple[tf.Tensor, _State]:
            now, (action, memory, info) = state.now, self._policy.action(state.now, state.policy)
            if self._statistics is not None:
                self._statistics.add(now.observation)
            after = self._step(action)
            is_stuck = tf.reduce_any(now.is_last() & after.is_last())
            counts_for = _fits(self.env.time_step_spec(), after) & ~is_stuck & (steps > 0)
            step = Trajectory(now.step_type, now.observation, action, info, *after[:3])
            ending = {k: tf.where(counts_for, getattr(step, k), x) for k, x in _BOUNDARY.items()}
            discount = tf.where(counts_for, step.discount, 1.0)
            self._replay.add_batch(step._replace(**ending, discount=discount))
            returns = state.returns + tf.cast(after.reward, tf.float64)
            acted, ended = (tf.cast(x, tf.float64) for x in (~now.is_last(), after.is_last()))
            gains = tf.concat([tf.reduce_sum([acted, ended, ended * returns], 1), [0]], 0)
            counts = tf.where(counts_for, counts + gains, counts * [1, 1, 1, 0])
            return counts, _State(after, memory, returns * (1 - ended))

        return tuple(tf.while_loop(goes_on, one_step, (np.array([0.0, 0, 0, 1]), state)))


def _fits(specs: TimeStep, step: TimeStep) -> tf.Tensor:
    """Returns whether the values are those that `spaces.checker` lets pass."""

    def fits(spec: Any, values: tf.Tensor) -> tf.Tensor:
        if spaces.is_categorical(spec):
            return tf.reduce_all((values >= spec.minimum) & (values <= spec.maximum))
        return tf.reduce_all(tf.math.is_finite(values) if values.dtype.is_floating else True)

    return tf.reduce_all(tf.nest.flatten(spaces.map_leaves(fits, specs, step)))
