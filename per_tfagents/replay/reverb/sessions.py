"""An open iterator on one table, or on several shards as if they were one."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from per_tfagents._compat import graphs
from per_tfagents._compat.datasets import map_inline, next_element
from per_tfagents.replay import datasets
from per_tfagents.replay.reverb import library
from per_tfagents.replay.reverb.connection import reverb_ops
from per_tfagents.replay.reverb.health import Shard


class Session:
    """Reads batches in TensorFlow's own pipeline, until a call on it fails or a server restarts.

    Args:
        shards: The servers that have enough items.
        table: The table's name.
        specs: Those of its columns. If the steps vary, the last column is each item's length.
        size: The items in a batch.
        alpha: The table's exponent.
        prefetch: The number of batches that are drawn before they are asked for.
        generation: That of the connection.

    Attributes:
        handle: The iterator, which a traced function is given.
        cancellation: Ends the session's blocked reads.
    """

    def __init__(
        self,
        shards: Sequence[Shard],
        table: str,
        specs: tuple[tf.TensorSpec, ...],
        size: int,
        alpha: float,
        prefetch: int,
        generation: int,
    ) -> None:
        self.shards, self.generation = shards, generation
        self.cancellation = graphs.CancellationManager()
        vary = specs[0].shape[0] is None
        specs = specs[:-1] if vary else specs
        # A worker holds up to twice its draws in flight. More would make the priorities staler.
        in_flight = 2 * size // len(shards) + 1 if prefetch else max(3 * size // 4, 1)

        def batched(items: tf.data.Dataset, count: int) -> tf.data.Dataset:
            if vary:
                return items.map(_with_length).padded_batch(count, drop_remainder=True)
            return items.batch(count, drop_remainder=True)

        with tf.device("CPU:0"):
            each = [
                library.load().TrajectoryDataset(
                    shard.target,
                    table,
                    dtypes=tuple(spec.dtype for spec in specs),
                    shapes=tuple(spec.shape for spec in specs),
                    max_in_flight_samples_per_worker=in_flight,
                    num_workers_per_iterator=1,
                )
                for shard in shards
            ]
            batches = _mixed(each, size, alpha, batched) if each[1:] else batched(each[0], size)
            self.handle = iter(datasets.plain(batches.prefetch(prefetch) if prefetch else batches))

    def next_batch(self) -> list[tf.Tensor]:
        """Reads the fields of a `Draw` and then the data, for however long that blocks."""
        with reverb_ops():
            return next_element(self.handle, self.cancellation)


@datasets.as_written
def _with_length(sample: Any) -> Any:
    return sample._replace(data=(*sample.data, tf.shape(sample.data[0])[0]))


def _mixed(
    shards: list[tf.data.Dataset], size: int, alpha: float, batched: Callable[..., tf.data.Dataset]
) -> tf.data.Dataset:
    """Picks each draw's shard in proportion to the shard's mass.

    A draw reveals its shard's mass, priority^alpha / probability. So each batch ends with a few
    draws from every shard, which are dropped, and which also keep a light shard from going stale.
    The chance reported is the share used times the shard's own probability, so it is true even when
    a mass is out of date.
    """
    count, key = len(shards), secrets.randbits(63)
    probes = np.tile(np.arange(count), max(size // (16 * count), 1))
    # The pipeline runs `choose` and `finish` in turn, so each reads what the other wrote last.
    shares = graphs.variable(np.full(count, 1 / count), tf.float64, "shares")
    used = graphs.variable(np.ones(size), tf.float64, "used")

    @datasets.as_written
    def choose(index: tf.Tensor) -> tf.Tensor:
        chosen = tf.reshape(
            tf.random.stateless_categorical(tf.math.log([shares]), size, [key, index]), [size]
        )
        used.assign(tf.gather(shares, chosen), read_value=False)
        return tf.concat([chosen, probes], 0)

    @datasets.as_written
    def finish(sample: Any) -> Any:
        parts = [size, len(probes) - count, count]
        leaves = (tf.split(leaf, parts) for leaf in tf.nest.flatten(sample))
        drawn, _, last = (tf.nest.pack_sequence_as(sample, x) for x in zip(*leaves, strict=True))
        masses = last.info.priority**alpha / last.info.probability
        shares.assign(masses / tf.reduce_sum(masses), read_value=False)
        sizes = tf.fill([size], tf.reduce_sum(last.info.table_size))
        info = drawn.info._replace(probability=drawn.info.probability * used, table_size=sizes)
        return drawn._replace(info=info)

    choices = map_inline(tf.data.Dataset.range(2**62), choose).unbatch()
    items = tf.data.Dataset.choose_from_datasets(shards, choices)
    # The first batch only finds the masses.
    return map_inline(batched(items, size + len(probes)), finish).skip(1)
