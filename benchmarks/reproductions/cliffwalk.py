"""Blind Cliffwalk (Schaul et al. 2015), through the real buffers.

There are n states and two actions. The right action alternates by state, the wrong one ends the
episode, and the last right one pays 1. The count is of tabular Q-learning updates, one transition
each and unweighted, until the mean squared error against the true Q is under 0.001.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from absl import app, flags

import per_tfagents as per
from benchmarks import results
from benchmarks.reproductions import plots

_SIZES = flags.DEFINE_list("sizes", [str(n) for n in range(4, 13)], "For the in-graph buffer.")
_REVERB_SIZES = flags.DEFINE_list("reverb_sizes", ["7"], "For the Reverb buffer.")
_SEEDS = flags.DEFINE_integer("seeds", 10, "Runs for each point.")

SCHEMES = {
    "uniform": per.Uniform(),
    "proportional": per.Proportional(),
    "rank-based": per.RankBased(rerank_period=100),
}
_SPEC = {"state": tf.TensorSpec([], tf.int32), "action": tf.TensorSpec([], tf.int32)}
_CAP = 5_000_000


def _memory(n: int, random: np.random.Generator) -> dict[str, np.ndarray]:
    """The 2^(n+1) - 2 transitions of all action sequences, in random order."""
    pairs = [(s, a) for s in range(n) for a in (0, 1) for _ in range(2 ** (n - s - 1))]
    states, actions = random.permutation(np.array(pairs, np.int32)).T
    return {"state": states, "action": actions}


def _learner(replay: Any, draw: Callable[[], Any], jit_compile: bool) -> Callable[..., tf.Tensor]:
    @tf.function(jit_compile=jit_compile)
    def learn(q: tf.Tensor, truth: tf.Tensor, n: tf.Tensor) -> tf.Tensor:
        """`q` and `truth` are padded with zeros, so that one program serves every n."""
        gamma, updates = 1 - 1 / tf.cast(n, tf.float32), 0
        while (
            tf.reduce_sum((q - truth) ** 2) / tf.cast(2 * n, tf.float32) >= 1e-3 and updates < _CAP
        ):
            tf.autograph.experimental.set_loop_options(parallel_iterations=1)
            item, info = draw()
            state, action = item["state"][0], item["action"][0]
            onward = tf.where(state == n - 1, 1.0, gamma * tf.reduce_max(tf.gather(q, state + 1)))
            error = tf.where(action == state % 2, onward, 0.0) - tf.gather_nd(q, [state, action])
            q = tf.tensor_scatter_nd_add(q, [[state, action]], [error / 4])
            replay.update_from_td_errors(info.key, error[None])
            updates += 1
        return updates

    return learn


def sweep(buffer: str, scheme: str, sizes: list[int], seeds: int) -> dict[int, list[int]]:
    options: dict[str, Any] = {"capacity": 2 ** (max(sizes) + 1), "prioritization": SCHEMES[scheme]}
    if buffer == "in_graph":
        replay: Any = per.PrioritizedTFReplayBuffer(_SPEC, seed=0, **options)
        learn = _learner(replay, lambda: replay.get_next(1), jit_compile=True)
    else:
        replay = per.PrioritizedReverbReplayBuffer(_SPEC, **options)
        learn = _learner(replay, iter(replay.as_dataset(1)).get_next, jit_compile=False)
    counts: dict[int, list[int]] = {n: [] for n in sizes}
    with replay:
        for n in sizes:
            states = np.arange(n)
            q, truth = np.zeros((2, max(sizes) + 1, 2), np.float32)
            truth[states, states % 2] = (1 - 1 / n) ** (n - 1 - states)
            for seed in range(seeds):
                random = np.random.default_rng(seed)
                q[:n] = random.normal(0, 0.1, (n, 2))
                replay.clear()
                replay.add_items(_memory(n, random))
                counts[n].append(int(learn(tf.constant(q), tf.constant(truth), tf.constant(n))))
    return counts


def main(_: list[str]) -> None:
    for buffer, sizes in (("in_graph", _SIZES.value), ("reverb", _REVERB_SIZES.value)):
        for scheme in SCHEMES if sizes else ():
            for n, counts in sweep(buffer, scheme, list(map(int, sizes)), _SEEDS.value).items():
                case = {"buffer": buffer, "scheme": scheme, "n": n}
                results.record("cliffwalk", case, {"median": np.median(counts), "updates": counts})
    plots.cliffwalk()


if __name__ == "__main__":
    app.run(main)
