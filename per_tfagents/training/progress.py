"""Keeps count of a compiled call's gradient steps, so that an interrupted call can be finished."""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf
from tf_agents.agents.tf_agent import LossInfo

from per_tfagents._compat import graphs, tracing
from per_tfagents.replay.errors import ReplayTimeoutError, SourceInterruptedError

_MAX_FRUITLESS_ATTEMPTS = 5


class Progress:
    """The number of steps taken, and the last one's loss, in variables that outlast a call."""

    def __init__(self) -> None:
        with tf.device("CPU:0"):
            self._steps = graphs.variable(0, tf.int64, "steps_taken")
        self._last_loss: LossInfo | None = None  # Its leaves are variables.

    def steps(self) -> int:
        """Returns the number of steps recorded so far."""
        return int(graphs.read(self._steps))

    def record(self, loss_info: LossInfo, steps: tf.Tensor | int = 1) -> None:
        """Adds ops to the graph that count steps, once the loss of the last exists."""
        with tf.device("CPU:0"):
            loss_info = tf.nest.map_structure(_unless_none(tf.convert_to_tensor), loss_info)
            if self._last_loss is None:
                self._last_loss = tf.nest.map_structure(
                    _unless_none(lambda x: tracing.variable_of_any_shape(x.dtype)), loss_info
                )
            pairs = zip(tf.nest.flatten(self._last_loss), tf.nest.flatten(loss_info), strict=True)
            stored = [v.assign(x, read_value=False) for v, x in pairs if v is not None]
            with tf.control_dependencies(stored):
                self._steps.assign_add(tf.cast(steps, tf.int64), read_value=False)

    def complete(self, take_steps: Callable[[int], LossInfo], steps: int) -> LossInfo:
        """Calls `take_steps(steps)`, and after each restart of a server asks only for the rest.

        Returns:
            The last step's `LossInfo`.

        Raises:
            ReplayTimeoutError: If several attempts in a row are broken off before their first step.
        """
        goal, remaining, fruitless = self.steps() + steps, steps, 0
        while remaining:
            try:
                return take_steps(remaining)
            except SourceInterruptedError as error:
                before, remaining = remaining, goal - self.steps()
                fruitless = fruitless + 1 if remaining == before else 0
                if fruitless == _MAX_FRUITLESS_ATTEMPTS:
                    raise ReplayTimeoutError(
                        f"Training was broken off {fruitless} times in a row before it took a "
                        f"step, with {remaining} of {steps} steps left: {error}"
                    ) from error
        # Only the last priority update was lost.
        return tf.nest.map_structure(_unless_none(tf.convert_to_tensor), self._last_loss)


def _unless_none(function: Callable[[tf.Tensor], object]) -> Callable[[tf.Tensor | None], object]:
    return lambda leaf: None if leaf is None else function(leaf)
