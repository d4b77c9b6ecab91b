"""Runs a `TFEnvironment` in one XLA loop, which acts, steps, checks, writes and trains."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from absl import logging
from tf_agents.agents.tf_agent import LossInfo
from tf_agents.policies.tf_policy import TFPolicy
from tf_agents.trajectories import StepType, TimeStep, Trajectory
from tf_agents.typing import types

from per_tfagents._compat import graphs, random_ops
from per_tfagents.agents.factories.normalizer import Normalizer
from per_tfagents.environments import spaces
from per_tfagents.environments.batch import Batch
from per_tfagents.experiments import acting, masks
from per_tfagents.experiments.config.experiment import Experiment, initial_steps
from per_tfagents.experiments.updating import Updates
from per_tfagents.replay.buffer import PrioritizedReplayBuffer

_BOUNDARY = {"step_type": StepType.LAST, "next_step_type": StepType.FIRST, "reward": 0.0}
_BOUNDARY["discount"] = 1.0
_ROUNDS_PER_CALL = 16
_UPDATES_PER_CALL = 256  # A signal waits for the end of a call.
_MOST_COPIES = 16  # Each is compiled on its own.


class _State(NamedTuple):
    """What one call hands to the next."""

    now: TimeStep
    policy: types.NestedTensor
    returns: tf.Tensor


class _Tally(NamedTuple):
    """What a call has done so far. It counts in float64."""

    steps: Any
    episodes: Any
    total_return: Any
    updates: Any
    loss: Any  # Of the last update.
    is_open: Any  # False once it has ended the episodes.


Train = Callable[[tf.Tensor], LossInfo]


class CompiledCollector(acting.Collector):
    """A `Collector` that takes many rounds in one call, each with the gradient steps that it earns.

    If those are very many, if they need Python, as a refit does, or if XLA refuses them,
    it only collects. If XLA refuses that too, it goes on as any other collector does. The functions
    in `on_episode` are given the mean return of a call's episodes, once for each.

    Args:
        experiment: Sets the pace.
        env: A batch of `TFAdapter`s.
        policy: The collect policy.
        replay: An in-graph buffer whose `batch_size` is the environment's.
        statistics: A normalizer that is to see the observations, or None.

    Attributes:
        updates: The run's gradient steps. It must be set before the first `collect`.
    """

    updates: Updates

    def __init__(
        self,
        experiment: Experiment,
        env: Batch,
        policy: TFPolicy,
        replay: PrioritizedReplayBuffer,
        statistics: Normalizer | None,
    ) -> None:
        super().__init__(env, policy, replay.observer(env.batch_size))
        self.is_compiled = len(env.envs) <= _MOST_COPIES
        self._experiment = experiment
        self._policy, self._replay, self._statistics = policy, replay, statistics
        self._steps: list[Callable[[types.NestedTensor], TimeStep]] = []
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
        state, pace = self._reset(), self._experiment
        updates = max(max(pace.steps_per_round, self.env.batch_size) * pace.updates_per_step, 1)
        count = min(_ROUNDS_PER_CALL, int(_UPDATES_PER_CALL // updates))
        train = self.updates.for_another_program() if count else None
        nothing, device = tf.zeros(3, tf.float64), self._replay.priority_state.batches.device
        for each in dict.fromkeys([train, None]):
            self._steps = [tf.function(env.tf_env.step) for env in self.env.envs]
            try:
                with random_ops.seeded(graphs.variable(self.env_steps, tf.int64, "first_step")):
                    rounds = functools.partial(self._rounds, each)
                    loop = graphs.traced(rounds, nothing, state, jit_compile=True)
                self._call = graphs.Direct(loop, device)
                self._call.flat(nothing, *tf.nest.flatten(state))
            except (tf.errors.OpError, TypeError, ValueError) as error:
                reason = str(getattr(error, "message", error)).strip().partition("\n")[0]
            else:
                self.rounds_per_call = count if each else 1
                return
        logging.warning("The environment is stepped from Python, without XLA: %.300s", reason)
        self.is_compiled = False

    def _run(self, steps: int) -> None:
        assert self._call is not None
        warm_up = max(initial_steps(self._experiment, self.env.batch_size) - self.env_steps, 0)
        plan = graphs.tensor(np.array([steps, warm_up, self.updates.owed], np.float64))
        numbers, *state = self._call.flat(plan, *self._state)
        tally = _Tally._make(numbers.numpy().tolist())
        self._state = state if tally.is_open else []
        self.env_steps += int(tally.steps)
        self.episodes += int(tally.episodes)
        for callback in self.on_episode * int(tally.episodes):
            callback(tally.total_return / tally.episodes)
        if tally.updates:
            self.updates.took(int(tally.updates), graphs.tensor(np.float32(tally.loss)))
        if tally.steps < steps:  # Python's own checks say what has stopped the loop.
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

    def _rounds(
        self, train: Train | None, plan: tf.Tensor, state: _State
    ) -> tuple[tf.Tensor, _State]:
        """Takes steps, and returns a stacked `_Tally` and the new state.

        If a step does not fit, or there are none to take, it ends the episodes.

        Args:
            train: Traces that many gradient steps, if this is to take any.
            plan: The steps to take, how many of those earn no update, and the updates owed.
            state: Where the last call ended.
        """
        steps, warm_up, owed = tf.unstack(plan)
        pace, legality = self._experiment, masks.legality(self._policy) or (lambda _: True)

        def goes_on(until: tf.Tensor, tally: _Tally, state: _State) -> tf.Tensor:
            can_act = tf.reduce_all(state.now.is_last() | legality(state.now.observation))
            has_more = can_act & (tally.steps < until) & tf.math.is_finite(tally.loss)
            return tally.is_open & (has_more | (steps == 0))

        def one_round(tally: _Tally, state: _State) -> tuple[_Tally, _State]:
            until = tf.minimum(tally.steps + pace.steps_per_round, steps)
            one_step = functools.partial(self._one_step, steps > 0)
            tally, state = tf.while_loop(
                functools.partial(goes_on, until), one_step, (tally, state)
            )
            if train is None:
                return tally, state
            earned = owed + tf.maximum(tally.steps - warm_up, 0) * float(pace.updates_per_step)
            due = earned // pace.steps_per_call * pace.steps_per_call - tally.updates
            due = tf.maximum(due, 0) * tf.cast(tally.is_open, tf.float64)
            loss = tf.cast(tf.reduce_mean(train(tf.cast(due, tf.int32)).loss), tf.float64)
            loss = tf.where(due > 0, loss, tally.loss)
            return tally._replace(updates=tally.updates + due, loss=loss), state

        first = _Tally._make([*tf.unstack(tf.zeros(5, tf.float64)), True]), state
        tally, state = tf.while_loop(functools.partial(goes_on, steps), one_round, first)
        return tf.stack([tf.cast(each, tf.float64) for each in tally]), state

    def _one_step(
        self, is_wanted: tf.Tensor, tally: _Tally, state: _State
    ) -> tuple[_Tally, _State]:
        """Acts and writes. A step that is not wanted or does not fit is written as a boundary."""
        now, (action, memory, info) = state.now, self._policy.action(state.now, state.policy)
        if self._statistics is not None:
            self._statistics.add(now.observation)
        after = self._step(action)
        is_stuck = tf.reduce_any(now.is_last() & after.is_last())
        counts = _fits(self.env.time_step_spec(), after) & ~is_stuck & is_wanted
        step = Trajectory(now.step_type, now.observation, action, info, *after[:3])
        fields = {k: tf.where(counts, getattr(step, k), x) for k, x in _BOUNDARY.items()}
        self._replay.add_batch(step._replace(**fields))
        returns = state.returns + tf.cast(after.reward, tf.float64)
        acted, ended = (tf.cast(x, tf.float64) for x in (~now.is_last(), after.is_last()))
        gains = tf.where(counts, tf.reduce_sum([acted, ended, ended * returns], 1), 0)
        sums = tf.unstack(tf.stack(tally[:3]) + gains)
        return _Tally._make([*sums, *tally[3:5], counts]), _State(
            after, memory, returns * (1 - ended)
        )


def _fits(specs: TimeStep, step: TimeStep) -> tf.Tensor:
    """Returns whether the values are those that `spaces.checker` lets pass."""

    def fits(spec: Any, values: tf.Tensor) -> tf.Tensor:
        if spaces.is_categorical(spec):
            return tf.reduce_all((values >= spec.minimum) & (values <= spec.maximum))
        return tf.reduce_all(tf.math.is_finite(values) if values.dtype.is_floating else True)

    return tf.reduce_all(tf.nest.flatten(spaces.map_leaves(fits, specs, step)))
