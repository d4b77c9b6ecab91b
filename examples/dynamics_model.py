"""Prioritized replay for supervised learning: a model of CartPole's next state."""

import per_tfagents as per

import numpy as np
import tensorflow as tf
from absl import app, flags

ITERATIONS = flags.DEFINE_integer("iterations", 3000, "Gradient steps.")


def transitions(count: int, seed: int) -> dict[str, np.ndarray]:
    env, random = per.suite_gymnasium.load("CartPole-v1", seed=seed), np.random.default_rng(seed)
    inputs: list[np.ndarray] = []
    changes: list[np.ndarray] = []
    now = env.reset()
    while len(inputs) < count:
        action = random.integers(2)
        after = env.step(action)
        if not now.is_last():
            inputs.append(np.append(now.observation, action))
            changes.append(after.observation - now.observation)
        now = after
    return {"input": np.array(inputs, np.float32), "change": np.array(changes, np.float32)}


def main(_: list[str]) -> None:
    spec = {"input": tf.TensorSpec([5]), "change": tf.TensorSpec([4])}
    scheme = per.Proportional(epsilon=1e-4)  # Epsilon should be small next to typical errors.
    replay = per.PrioritizedTFReplayBuffer(spec, capacity=5000, prioritization=scheme, seed=0)
    replay.add_items(transitions(5000, seed=0))

    model = tf.keras.Sequential([tf.keras.layers.Dense(64, "tanh"), tf.keras.layers.Dense(4)])
    optimizer = tf.keras.optimizers.Adam(1e-3)

    def errors(items: dict[str, tf.Tensor]) -> tf.Tensor:
        return tf.norm(model(items["input"]) - items["change"], axis=1)

    @tf.function
    def train_step() -> None:
        items, info = replay.get_next(64)
        with tf.GradientTape() as tape:
            error = errors(items)
            loss = tf.reduce_mean(info.weight * tf.square(error))
        optimizer.minimize(loss, model.trainable_variables, tape=tape)
        replay.update_from_td_errors(info.key, error)

    held_out = transitions(500, seed=1)
    before = np.mean(errors(held_out))
    for _iteration in range(ITERATIONS.value):
        train_step()
    print(f"held-out error {before:.4f} before, {np.mean(errors(held_out)):.4f} after")


if __name__ == "__main__":
    app.run(main)
