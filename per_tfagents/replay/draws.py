"""Batches of one size: what datasets read, and what a train round draws and reports back to."""

from __future__ import annotations

import abc
import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import tensorflow as tf
from tf_agents.agents.tf_agent import LossInfo
from tf_agents.typing import types

from per_tfagents._compat import graphs
from per_tfagents.prioritization.state import Signals
from per_tfagents.replay.sample_info import Sample, SampleInfo

_Result = TypeVar("_Result")
# With each item's error, whether it has one, and the signals that the scheme needs.
Learned = tuple[LossInfo, tf.Tensor, tf.Tensor, Signals]


class Axes(NamedTuple):
    """Whether a caller wants the batch axis and the time axis. One that it does not has size 1."""

    batch: bool = True
    time: bool = True

    def shape(self, experience: types.NestedTensor, info: SampleInfo) -> Sample:
        """Drops the other axes of a `[B, T, ...]` batch."""
        if not self.time:
            experience = tf.nest.map_structure(lambda x: tf.squeeze(x, 1), experience)
        if not self.batch:
            return tf.nest.map_structure(lambda x: tf.squeeze(x, 0), (experience, info))
        return experience, info


class GradientStep(NamedTuple):
    """A traced gradient step, which is all that a store learns of training.

    Attributes:
        learn: Takes a `Sample`, and returns a `Learned`.
        devices: Where the agent's variables live.
        compiled: Whether it runs under XLA.
        compiles_in_loops: Whether a loop over it should be compiled too.
    """

    learn: tf.types.experimental.ConcreteFunction
    devices: set[str]
    compiled: bool
    compiles_in_loops: bool


class Draws(abc.ABC):
    """Draws `[B, T, ...]` batches, whose strings are still encoded, and updates their items.

    Args:
        uniform: Whether the draws are those of uniform replay, and not by priority.
        counters: The variables that count the batches trained on.
        device: Where `draw` and `update` compile under XLA, or None if they do not.
    """

    def __init__(self, uniform: bool, counters: Sequence[tf.Variable], device: str | None) -> None:
        self.uniform = uniform
        self.counters = counters
        self.device = device

    @abc.abstractmethod
    def draw_now(self, axes: Axes) -> Sample:
        """Draws a batch eagerly."""

    @abc.abstractmethod
    def draw(self) -> Sample:
        """Traces a draw."""

    @abc.abstractmethod
    def update(
        self, keys: tf.Tensor, errors: tf.Tensor, has_error: tf.Tensor, signals: Signals
    ) -> None:
        """Traces an update from `[B]` absolute errors."""

    @abc.abstractmethod
    def run(self, call: Callable[[], _Result]) -> _Result:
        """Makes a call that runs traced rounds, once there is a batch to draw.

        Whatever this raises, the call has ended by then.

        Raises:
            ValueError: If the buffer is empty, and nothing else can fill it.
            ReplayTimeoutError: If a server blocked the call for longer than the time-out.
        """

    def announce(self) -> None:  # noqa: B027
        """Takes note that a graph with a `draw` may from now on run at any time, outside `run`."""

    def allow_lag(self) -> None:  # noqa: B027
        """Lets `loop` draw batches well before they are used, if that is faster."""

    def once(self, axes: Axes) -> Sample:
        """Draws a batch now, or traces that into a user's graph."""
        if tf.executing_eagerly():
            return self.draw_now(axes)
        self.announce()
        return axes.shape(*self.draw())

    def round(self, learn: Callable[[Sample], Learned]) -> LossInfo:
        """Traces a draw, a gradient step and an update. Uniform replay keeps no priorities."""
        sample = self.draw()
        with contextlib.nullcontext() if self.device else after(sample):
            loss_info, *update = learn(sample)
            if self.uniform:
                self.count_batch()
            else:
                self.update(sample[1].key, *update)
        return loss_info

    def count_batch(self) -> None:
        """Counts a uniform batch that was trained on. A prioritized draw counts itself."""
        for counter in self.counters:
            counter.assign_add(1)

    def compiles(self, step: GradientStep) -> bool:
        """Returns whether a whole round is one XLA program."""
        return step.compiled and step.devices <= {self.device} and self.device is not None

    def rounds(self, step: GradientStep, steps: int | tf.Tensor) -> LossInfo:
        """Traces `steps` rounds, or fewer if a loss is not finite."""
        one_round = tf.function(
            lambda: self.round(step.learn), jit_compile=self.compiles(step) or None, autograph=False
        )
        structure = step.learn.structured_outputs[0]
        return repeat(steps, lambda *_: (one_round(), []), structure, [])[0]

    def loop(self, step: GradientStep, steps: int) -> Callable[[], LossInfo]:
        """Returns a function that runs those."""
        whole = self.compiles(step)
        rounds = functools.partial(self.rounds, step, steps)
        traced = graphs.traced(rounds, jit_compile=whole and step.compiles_in_loops)
        return functools.partial(self.run, graphs.Direct(traced, self.device if whole else None))


def after(tensors: object) -> contextlib.AbstractContextManager[object]:
    """Holds back the ops made in the block until a nest of tensors exists.

    Ops that need no data, such as the increment of a step counter, would otherwise run even though
    the draw has failed.
    """
    leaves = [leaf for leaf in tf.nest.flatten(tensors) if tf.is_tensor(leaf)]
    return tf.control_dependencies(tf.identity_n(leaves)[:1])


def repeat(
    steps: int | tf.Tensor,
    one_round: Callable[[tf.Tensor, Any], tuple[LossInfo, Any]],
    loss_structure: LossInfo,
    state: types.NestedTensor,
) -> tuple[LossInfo, types.NestedTensor]:
    """Repeats `loss_info, state = one_round(step, state)`, and stops at a non-finite loss."""

    def body(step: tf.Tensor, _loss: Any, _finite: tf.Tensor, state: Any) -> tuple[Any, ...]:
        loss_info, state = one_round(step, state)
        finite = tf.reduce_all(tf.math.is_finite(loss_info.loss))
        return step + 1, tensors_of(loss_info), finite, state

    scalar = tf.TensorShape([])
    shapes = [tensor.shape for tensor in tensors_of(loss_structure)]
    _, last, _, state = tf.while_loop(
        lambda step, _loss, finite, _state: (step < steps) & finite,
        body,
        (0, zeros_for(loss_structure), True, state),
        shape_invariants=(scalar, shapes, scalar, tf.nest.map_structure(lambda x: x.shape, state)),
        parallel_iterations=1,
    )
    return graphs.packer(loss_structure)(last), state


def tensors_of(structure: types.NestedTensor) -> list[tf.Tensor]:
    """Returns the leaves other than None, which a loop cannot carry."""
    return [leaf for leaf in tf.nest.flatten(structure) if leaf is not None]


def zeros_for(structure: types.NestedTensor) -> list[tf.Tensor]:
    """Returns what a loop can start with in the place of `tensors_of(structure)`."""
    return [tf.zeros([n or 0 for n in x.shape], x.dtype) for x in tensors_of(structure)]
