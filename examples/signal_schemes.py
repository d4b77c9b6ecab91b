"""Three schemes that look at more than the error, each trained briefly on CartPole."""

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
    for scheme in (Learnable(), ReducibleLoss(), Recency()):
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
