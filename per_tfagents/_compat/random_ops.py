"""Makes random ops follow their seeds under XLA, which ignores those of stateful ones.

Stock agents, TensorFlow Probability and dropout take no stateless seed from outside. TensorFlow's
private op callbacks are the one place where all their draws can be replaced.
"""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_callbacks

from per_tfagents._compat import graphs

# Each stateful op's stateless twin, as a function of a seed, the result's dtype and the inputs.
_TWINS: dict[str, Callable[..., tf.Tensor]] = {
    "RandomStandardNormal": lambda s, t, n: tf.random.stateless_normal(n, s, dtype=t, **fast()),
    "RandomUniform": lambda s, t, n: tf.random.stateless_uniform(n, s, dtype=t, **fast()),
    "RandomUniformInt": lambda s, t, shape, *ends: tf.random.stateless_uniform(shape, s, *ends, t),
    "TruncatedNormal": lambda s, t, shape: tf.random.stateless_truncated_normal(shape, s, dtype=t),
    "Multinomial": lambda s, t, logits, n: tf.random.stateless_categorical(logits, n, s, t),
    "RandomShuffle": lambda s, t, values: tf.gather(
        values, tf.argsort(tf.random.stateless_uniform(tf.shape(values)[:1], s))
    ),
}


def fast() -> dict[str, str]:
    """Chooses a stateless op's generator. Only XLA has Threefry, and there it is the faster."""
    return {"alg": "threefry" if graphs.in_xla() else "philox"}


@contextlib.contextmanager
def seeded(step: tf.Variable) -> Iterator[tf.Variable]:
    """Has each random op that this thread traces in the block draw from its own seeds.

    A draw depends on the seeds that `tf.random.set_seed` gave the op, on `step`, so that a restored
    agent goes on with new numbers, and on the number of draws before it, which this yields.
    """
    with tf.device(step.device):
        draws = graphs.variable(0, tf.int32, "draws")

    def replace(
        kind: str, inputs: Sequence[tf.Tensor], _: Any, outputs: Any, *_name: Any, **_graph: Any
    ) -> list[tf.Tensor] | None:
        if kind not in _TWINS or tf.executing_eagerly():
            return None
        seeds = [outputs[0].op.get_attr(name) % 2**64 for name in ("seed", "seed2")]
        entropy = seeds if any(seeds) else [secrets.randbits(64)]
        key = np.random.SeedSequence(entropy).generate_state(2).view(np.int32)
        seed = tf.stack([tf.cast(step, tf.int32), draws.assign_add(1)]) + key
        _leave_out(outputs[0].op)
        return [_TWINS[kind](seed, outputs[0].dtype, *inputs)]

    op_callbacks.add_op_callback(replace)
    try:
        yield draws
    finally:
        op_callbacks.remove_op_callback(replace)


def _leave_out(op: tf.Operation) -> None:
    """Keeps an unused op out of its function, where XLA would run it and warn of its seed."""
    listed = op.graph.get_operations
    op.graph.get_operations = lambda: [other for other in listed() if other is not op]
