"""Reads the in-graph buffer's items by key: all of them in order, or a snapshot."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from per_tfagents._compat.datasets import WithEagerPass
from per_tfagents.replay import datasets
from per_tfagents.replay.datasets import as_written
from per_tfagents.replay.in_graph.gate import Gate
from per_tfagents.replay.in_graph.programs import Programs, padded_length
from per_tfagents.replay.sample_info import Sample
from per_tfagents.replay.sharing import Runner


class KeyReader:
    """Lists the keys that are held, and reads their items later, without those evicted since."""

    def __init__(self, programs: Programs, run: Runner[Programs], gate: Gate) -> None:
        self._format = programs.item_format
        self._programs = programs
        self._run = run
        self._gate = gate
        self._snapshot_function = functools.cache(self._trace_snapshot)

    def _held_keys(self) -> tf.Tensor:
        return tf.boolean_mask(*self._run(Programs.keys_by_age))

    def _read(self, keys: tf.Tensor, size: int | tf.Tensor) -> Sample:
        """Reads the items that are still held. Padding `keys` to `size` saves a compilation."""
        padded = tf.pad(keys, [[0, size - tf.size(keys)]], constant_values=-1)
        sample, held = self._gate.run_unannounced(lambda: self._run(Programs.read, padded))
        kept = tf.where(held)[:, 0]
        return tf.nest.map_structure(lambda x: tf.gather(x, kept), sample)

    def _batches_of(self, keys: tf.Tensor, batch_size: int) -> tf.data.Dataset:
        starts = tf.data.Dataset.range(0, tf.size(keys, tf.int64), batch_size)
        read = as_written(lambda at: self._read(keys[at : at + batch_size], batch_size))
        return starts.map(read).filter(as_written(lambda _, info: tf.size(info.key) > 0))

    def everything(self) -> Sample:
        """Returns all items as one batch, oldest first."""
        keys = self._gate.run(self._held_keys)
        size = tf.minimum(padded_length(tf.size(keys), 64), self._programs.storage.capacity)
        return self._read(keys, size)

    def ordered_dataset(self, batch_size: int) -> tf.data.Dataset:
        """Returns the items that are held when an iterator starts, oldest first."""

        def batches(_: tf.Tensor) -> tf.data.Dataset:
            return self._batches_of(self._gate.run_unannounced(self._held_keys), batch_size)

        self._gate.open()  # Any graph may read it from now on.
        return tf.data.Dataset.range(1).flat_map(as_written(batches))

    def _trace_snapshot(self, batch_size: int) -> tuple[Callable[..., Any], Callable[..., Sample]]:
        """Returns a function that gives a snapshot and its keys, and one that reads a batch."""
        finish = as_written(lambda x, info: (self._format.without_lone_time_axis(x), info))

        @tf.function(autograph=False)  # The dataset's functions are then traced only once.
        def snapshot(count: tf.Tensor) -> tuple[tf.data.Dataset, tf.Tensor]:
            subset = self._programs.sampler.subset
            keys = self._gate.run_unannounced(lambda: subset(self._held_keys(), count))
            return self._batches_of(keys, batch_size).map(finish), keys

        @tf.function(autograph=False, input_signature=[tf.TensorSpec([None], tf.int64)])
        def read(keys: tf.Tensor) -> Sample:
            return finish(*self._read(keys, batch_size))

        return snapshot, read

    def snapshot(self, max_items: int, batch_size: int) -> tf.data.Dataset:
        """Returns distinct items, chosen uniformly from those held now."""
        self._gate.run(self._programs.require_items)
        choose, read = self._snapshot_function(batch_size)
        pipeline, keys = choose(tf.constant(min(max_items, self._programs.storage.capacity)))
        dataset = datasets.plain(pipeline)
        self._gate.open_for(dataset)  # Its iterators keep it alive.
        if not tf.executing_eagerly():
            return dataset

        def batches() -> Iterator[Sample]:
            samples = (read(keys[at : at + batch_size]) for at in range(0, len(keys), batch_size))
            return (sample for sample in samples if len(sample[1].key))

        return WithEagerPass(dataset, batches)
