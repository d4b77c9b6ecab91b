"""Values that change over training."""

from __future__ import annotations

import dataclasses
import math

import gin
import tensorflow as tf

from per_tfagents._util import checks


@gin.configurable
@dataclasses.dataclass(frozen=True, eq=False)
class LinearSchedule:
    """Moves from `start` to `end` over `steps`, then stays at `end`.

    As a buffer's beta or alpha it counts the batches drawn, unless it has a `step_counter`.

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


Scheduled = float | LinearSchedule
Beta = Scheduled
# Only at 1 do the weights remove all the bias of prioritized draws (Schaul et al. 2016).
DEFAULT_BETA = LinearSchedule(0.4, 1.0, 100_000)


def checked(name: str, value: Scheduled, high: float = math.inf) -> Scheduled:
    """Returns a number or a schedule, which must stay within [0, high]."""
    if not isinstance(value, LinearSchedule):
        return checks.number(name, value, 0, high)
    checks.number(f"{name}'s start", value.start, 0, high)
    checks.number(f"{name}'s end", value.end, 0, high)
    return value


def largest(value: Scheduled) -> float:
    """Returns the most that a number or a schedule ever is."""
    return max(value.start, value.end) if isinstance(value, LinearSchedule) else value


def describe(value: Scheduled) -> float | str:
    """Returns a number or a schedule as a JSON value."""
    if isinstance(value, LinearSchedule):
        return f"{value.start:g} to {value.end:g} in {value.steps:g} steps"
    return float(value)


def value_at(value: Scheduled, step: tf.Tensor | int) -> tf.Tensor:
    """Returns the float64 value of a number or a schedule."""
    return value(step) if isinstance(value, LinearSchedule) else tf.constant(value, tf.float64)
