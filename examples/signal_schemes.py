"""Four schemes that look at more than the error, each trained briefly on CartPole."""

import functools
import tempfile

import per_tfagents as per

import tensorflow as tf
from absl import app, flags

_ITERATIONS = flags.DEFINE_integer("iterations", 300, "Rounds of 32 steps for each scheme.")


class Recency(per.Scheme):
    """Prefers new items, whatever their error. An age is that of the item's last draw."""

    alpha = 1.0
    weighted = False
    needs = ("age",)

    def priorities(self, errors: tf.Tensor, age: tf.Tensor) -> tf.Tensor:
        return tf.maximum(1 - age / 50_000, 0.1)


class ReducibleLoss(per.Scheme):
    """Prefers items that the target network fits better. Noise fits neither (Sujit et al. 2023)."""

    alpha = 0.6
    needs = ("target_error",)

    def priorities(self, errors: tf.Tensor, target_error: tf.Tensor) -> tf.Tensor:
        return tf.nn.relu(errors**2 - target_error**2) + 1e-5


class Reliable(per.Scheme):
    """Trusts an error less, the more error is left after it in an episode (Pleiss et al. 2026).

    The paper sums the errors of the item's own episode. This sums each step's running mean error
    over all episodes, which needs no sweep of the buffer.
    """

    alpha = 1.0
    needs = ("episode_step",)

    def __init__(self, longest_episode: int = 1000) -> None:
        self.mean_errors = tf.Variable(tf.zeros(longest_episode, tf.float64), trainable=False)

    def priorities(self, errors: tf.Tensor, episode_step: tf.Tensor) -> tf.Tensor:
        count = self.mean_errors.shape[0]
        steps = tf.minimum(tf.cast(episode_step, tf.int32), count - 1)
        sums, visits = (tf.math.unsorted_segment_sum(x, steps, count) for x in (errors, errors**0))
        self.mean_errors.assign_add((sums - visits * self.mean_errors) / (visits + 10))
        so_far = tf.cumsum(self.mean_errors + 1e-12)
        return (errors + 0.01) ** 0.4 * tf.gather(so_far / so_far[-1], steps) ** 0.2


class Learnable(per.Scheme):
    """Measures each error in the deviations of the return that the agent expects.

    A noisy item keeps its large error for ever, but the agent comes to expect that noise.
    """

    alpha = 0.6
    needs = ("uncertainty",)

    def priorities(self, errors: tf.Tensor, uncertainty: tf.Tensor) -> tf.Tensor:
        return tf.math.log1p((errors / (uncertainty + 0.1)) ** 2) + 0.01


def main(_: list[str]) -> None:
    agent = functools.partial(per.value_agent, head="quantile")
    for scheme in (Learnable(), ReducibleLoss(), Reliable(), Recency()):
        steps = 100 + 32 * _ITERATIONS.value
        experiment = per.Experiment(
            steps=steps, initial_steps=100, agent=agent, prioritization=scheme
        )
        with (
            tempfile.TemporaryDirectory() as root,
            per.train(experiment, root, verbose=False) as run,
        ):
            last = run.metrics[-1]
        print(
            f"{type(scheme).__name__}: return {last['eval_return']:.0f}, "
            f"insert priority {last['replay']['insert_priority']:.2f}"
        )


if __name__ == "__main__":
    app.run(main)
