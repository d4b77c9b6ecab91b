"""CartPole as a `TFEnvironment`, which a run steps inside XLA."""

import math
import tempfile

import per_tfagents as per

import tensorflow as tf
from absl import app, flags
from tf_agents.environments.tf_environment import TFEnvironment
from tf_agents.specs import BoundedTensorSpec
from tf_agents.trajectories import StepType, TimeStep, time_step

GRAVITY, POLE_MASS, MASS, HALF_POLE, FORCE, SECONDS = 9.8, 0.1, 1.1, 0.5, 10.0, 0.02
WIDEST, STEEPEST, LONGEST = 2.4, math.radians(12), 500


class CartPole(TFEnvironment):
    """A batch of Gymnasium's `CartPole-v1`, in ops that XLA compiles."""

    def __init__(self, batch_size: int = 8) -> None:
        seen, action = tf.TensorSpec([4]), BoundedTensorSpec([], tf.int64, 0, 1)
        super().__init__(time_step.time_step_spec(seen), action, batch_size)
        self.state = tf.Variable(tf.zeros([batch_size, 4], tf.float64), trainable=False)
        self._steps = tf.Variable(tf.zeros(batch_size, tf.int32), trainable=False)

    def _current_time_step(self) -> TimeStep:
        position, _, angle, _ = tf.unstack(self.state, axis=1)
        has_fallen = (tf.abs(position) > WIDEST) | (tf.abs(angle) > STEEPEST)
        has_begun, is_over = self._steps > 0, has_fallen | (self._steps >= LONGEST)
        step_type = tf.where(is_over, StepType.LAST, tf.cast(has_begun, tf.int32))
        # The time limit keeps the discount of 1, so that values are bootstrapped there.
        rest = (tf.cast(each, tf.float32) for each in (has_begun, ~has_fallen, self.state))
        return TimeStep(step_type, *rest)

    def _move_to(self, state: tf.Tensor, starts_anew: tf.Tensor) -> TimeStep:
        first = tf.random.uniform(self.state.shape, -0.05, 0.05, tf.float64)
        self.state.assign(tf.where(starts_anew[:, None], first, state))
        self._steps.assign(tf.where(starts_anew, 0, self._steps + 1))
        return self._current_time_step()

    def _reset(self) -> TimeStep:
        return self._move_to(self.state, tf.fill([self.batch_size], True))

    def _step(self, action: tf.Tensor) -> TimeStep:
        _, speed, angle, spin = tf.unstack(self.state, axis=1)
        sin, cos = tf.sin(angle), tf.cos(angle)
        force = FORCE * tf.cast(2 * action - 1, tf.float64)
        push = (force + POLE_MASS * HALF_POLE * spin**2 * sin) / MASS
        turn = (GRAVITY * sin - cos * push) / (HALF_POLE * (4 / 3 - POLE_MASS * cos**2 / MASS))
        rates = [speed, push - POLE_MASS * HALF_POLE * turn * cos / MASS, spin, turn]
        # The step after an episode's last one ignores its action, and starts the next episode.
        was_over = self._current_time_step().is_last()
        return self._move_to(self.state + SECONDS * tf.stack(rates, 1), was_over)


def main(_: list[str]) -> None:
    experiment = per.Experiment(env=CartPole, steps=1000 + 32 * flags.FLAGS.iterations)
    with tempfile.TemporaryDirectory() as root, per.train(experiment, root) as run:
        print(f"Final effective sample size {run.replay.stats()['effective_sample_size']:.2f}")


if __name__ == "__main__":
    flags.DEFINE_integer("iterations", 1000, "Rounds of 32 steps.")
    app.run(main)
