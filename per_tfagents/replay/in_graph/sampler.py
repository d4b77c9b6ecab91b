"""Seeded choices of slots. `prioritized` and `uniform` compile under XLA."""

from __future__ import annotations

import secrets

import numpy as np
import tensorflow as tf

from per_tfagents._compat import graphs, random_ops
from per_tfagents._util import checks
from per_tfagents.replay.in_graph.storage import Storage


class Sampler(tf.Module):
    """Chooses which items to draw, from a random state that is saved with the buffer."""

    def __init__(self, seed: int | None, stratified: bool, draws_per_stratum: int) -> None:
        super().__init__(name="sampler")
        self._stratified = checks.boolean("stratified", stratified)
        self._draws_per_stratum = checks.integer("draws_per_stratum", draws_per_stratum)
        if not stratified and self._draws_per_stratum > 1:
            raise ValueError("draws_per_stratum needs stratified=True.")
        seed = secrets.randbits(63) if seed is None else checks.integer("seed", seed, 0)
        # XLA ignores the seeds of stateful ops, so we use stateless ones under a counter. The
        # variable's name is a checkpoint key.
        key = np.random.SeedSequence(seed).generate_state(1, np.uint64).astype(np.int64)[0]
        self._state = graphs.variable([key, 0], tf.int64, "random_state")

    def _uniform(self, count: int | tf.Tensor) -> tf.Tensor:
        seed = self._state.assign_add([0, 1])
        return tf.random.stateless_uniform([count], seed, dtype=tf.float64, **random_ops.fast())

    def check_batch_size(self, batch_size: int) -> None:
        """Raises `ValueError` if a batch of this size cannot be split into strata."""
        if batch_size % self._draws_per_stratum:
            raise ValueError(
                f"The batch size {batch_size} is not a multiple of "
                f"draws_per_stratum={self._draws_per_stratum}."
            )

    def prioritized(self, storage: Storage, batch_size: int) -> tf.Tensor:
        """Draws slots in proportion to their mass."""
        shares = self._uniform(batch_size)
        if self._stratified:
            strata = np.arange(batch_size) // self._draws_per_stratum
            shares = (shares + strata.astype(np.float64)) / float(strata[-1] + 1)
        return storage.tree.find(shares * storage.tree.root())

    def uniform(self, storage: Storage, batch_size: int) -> tf.Tensor:
        """Draws serials, and draws again for the few whose rows were overwritten."""
        oldest = storage.oldest_serial()
        span = tf.cast(storage.item_head - oldest, tf.float64)

        def redraw(slots: tf.Tensor) -> tuple[tf.Tensor]:
            serials = oldest + tf.cast(self._uniform(batch_size) * span, tf.int64)
            return (tf.where(slots < storage.capacity, slots, storage.slots(serials)),)

        def incomplete(slots: tf.Tensor) -> tf.Tensor:
            return tf.reduce_any(slots >= storage.capacity) & (storage.size > 0)

        return tf.while_loop(incomplete, redraw, (tf.fill([batch_size], storage.capacity),))[0]

    def subset(self, keys: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
        """Chooses at most `count` of `keys`, without replacement, in their order."""

        def choose() -> tf.Tensor:
            _, chosen = tf.math.top_k(self._uniform(tf.size(keys)), count, sorted=False)
            return tf.gather(keys, tf.sort(chosen))

        return tf.cond(tf.size(keys) > count, choose, lambda: keys)
