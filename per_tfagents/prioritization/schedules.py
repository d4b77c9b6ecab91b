"""Values that change over training."""

from __future__ import annotations

import dataclasses

import gin
import tensorflow as tf

from per_tfagents._util import checks


@gin.configurable
@dataclasses.dataclass(frozen=True, eq=False)
class LinearSchedule:
    """Moves from `start` to `end` over `steps`, then stays at `end`.

    As a buffer's beta it counts the batches drawn, or follows `step_counter` if there is one.

    Args:
        start: The value at step 0.
        end: The value from step `steps` on.
        steps: The number of steps in between.
        step_counter: A variable that gives the step, such as the agent's `train_step_counter`.

    Raises:
        ValueError: If a value is negative, or `steps` is not a positive integer.
        TypeError: If `step_counter` is not a `tf.Variable`.
    """

    start: float
    end: float
    steps: int
    step_counter: tf.Variable | None = None

    def __post_init__(self) -> None:
        checks.number("start", self.start)
        checks.number("end", self.end)
        checks.integer("steps", self.steps)
        if not (self.step_counter is None or isinstance(self.step_counter, tf.Variable)):
            raise TypeError(f"step_counter must be a tf.Variable, got {self.step_counter!r}.")

    def __call__(self, step: tf.Tensor | int = 0) -> tf.Tensor:
        """Returns the float64 value at `step`, or at the `step_counter` if there is one."""
        at = step if self.step_counter is None else self.step_counter
        done = tf.clip_by_value(tf.cast(at, tf.float64) / self.steps, 0.0, 1.0)
        return (1 - done) * self.start + done * self.end


Beta = float | LinearSchedule


def checked_beta(beta: Beta) -> Beta:
    """Returns `beta`, which must stay within [0, 1]."""
    if not isinstance(beta, LinearSchedule):
        return checks.fraction("beta", beta)
    checks.fraction("beta's start", beta.start)
    checks.fraction("beta's end", beta.end)
    return beta


def beta_at(beta: Beta, step: tf.Tensor) -> tf.Tensor:
    """Returns the float64 value of a constant or scheduled beta."""
    return beta(step) if isinstance(beta, LinearSchedule) else tf.constant(beta, tf.float64)
