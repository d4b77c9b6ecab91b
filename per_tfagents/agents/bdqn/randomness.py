"""Seeds for stateless random ops, since XLA ignores the seeds of stateful ones."""

import numbers

import tensorflow as tf

from per_tfagents._compat import graphs, policy_checkpoints

_SEED_LIMIT = 2**31 - 1


def resolve_seed(seed: int | None) -> int:
    """Returns `seed`, or for None a new one that follows `tf.random.set_seed`."""
    if seed is None:
        with tf.init_scope():
            return int(tf.random.uniform([], maxval=_SEED_LIMIT, dtype=tf.int64))
    if not isinstance(seed, numbers.Integral):
        raise TypeError(f"seed must be an integer or None, but is {seed!r}.")
    return int(seed) % _SEED_LIMIT


class SeedStream(policy_checkpoints.CheckpointedState):
    """A repeatable sequence of seeds.

    Checkpoints hold its position. It is not a `tf.Module`, so its owner's `variables` do not, and
    actors that copy a policy's variables keep their own streams.
    """

    def __init__(self, seed: int | None) -> None:
        super().__init__()
        key = resolve_seed(seed)
        self._op_seed = None if seed is None else key
        self._state = tf.Variable([key, 0], dtype=tf.int64, trainable=False, name="seed_stream")

    def __call__(self, op_seed: int | None = None) -> tf.Tensor:
        """Returns the next seed, shape [2]. `op_seed` replaces the seed of a plain graph's op."""
        seed = tf.convert_to_tensor(self._state.assign_add([0, 1]))
        if tf.executing_eagerly() or graphs.in_xla():
            return seed
        # A plain graph may be exported. Each copy would then start at the variable's saved value,
        # and return there with every checkpoint it loads. A stateful op's position is not saved.
        op_seed = self._op_seed if op_seed is None else op_seed
        return seed + tf.random.uniform([2], maxval=_SEED_LIMIT, dtype=tf.int64, seed=op_seed)
