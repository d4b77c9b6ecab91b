"""Prioritized replay with no server and no port."""

from __future__ import annotations

import functools
import json
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gin
import numpy as np
import tensorflow as tf

from per_tfagents._compat import graphs
from per_tfagents._util import archive, checks
from per_tfagents.prioritization import schedules, schemes
from per_tfagents.replay import buffer as base
from per_tfagents.replay import datasets
from per_tfagents.replay.datasets import as_written
from per_tfagents.replay.in_graph import feed, sink, sizing
from per_tfagents.replay.in_graph.core import Core
from per_tfagents.replay.in_graph.sampler import Sampler
from per_tfagents.replay.in_graph.storage import Storage
from per_tfagents.replay.items.item_format import ItemFormat
from per_tfagents.replay.ledger import Ledger


class _Stamp(tf.train.experimental.PythonState):
    """Puts the format version and the settings into any `tf.train.Checkpoint` of the buffer."""

    def __init__(self, replay: PrioritizedTFReplayBuffer) -> None:
        self._replay = weakref.proxy(replay)

    def serialize(self) -> str:
        return json.dumps({"format version": 1, **self._replay._settings()})

    def deserialize(self, string_value: str) -> None:
        archive.require_same(
            json.loads(string_value), json.loads(self.serialize()), "The checkpoint's replay buffer"
        )
        self._replay._forget_waiting_steps()


@gin.configurable
class PrioritizedTFReplayBuffer(base.PrioritizedReplayBuffer):
    """Prioritized replay in `tf.Variable`s, in place of `TFUniformReplayBuffer`."""

    def __init__(
        self,
        data_spec: Any,
        *,
        capacity: int,
        sequence_length: int | None = None,
        prioritization: schemes.Scheme | None = None,
        beta: schedules.Beta = 0.4,
        gamma: float | None = None,
        normalize: str | None = "batch",
        batch_size: int = 1,
        seed: int | None = None,
        stride: int = 1,
        frame_stack: int = 1,
        stratified: bool = True,
        draws_per_stratum: int = 1,
        insert_priority_decay: float = 1.0,
        eta: float = 0.9,
        step_capacity: int | None = None,
        device: str = "CPU:0",
    ) -> None:
        """Allocates the buffer.

        Args:
          data_spec: The spec of one step, usually `agent.collect_data_spec`.
          capacity: The most items held, over all environments.
          sequence_length: Steps in an item: by default 2 for a `Trajectory`, and otherwise 1.
          prioritization: The scheme; `Proportional()` by default.
          beta: The exponent of the importance weights, a float or a `LinearSchedule`.
          gamma: The agent's discount factor. Needed if `sequence_length` is above 2.
          normalize: Divide weights by the largest in the "batch" or the "buffer", or None.
          batch_size: The number of environments that `add_batch` takes.
          seed: Makes the draws repeatable.
          stride: Every `stride`-th action of an episode starts an item.
          frame_stack: Observations are stacks of this many frames; each is stored once.
          stratified: Draw from equal-mass segments, rather than independently.
          draws_per_stratum: Draws from each segment.
          insert_priority_decay: Multiplies the insert priority at each update.
          eta: The share of the maximum in a sequence's error; the mean has the rest.
          step_capacity: The most steps held. An item goes when its first step is overwritten.
          device: Where the variables live.
        """
        item_format = ItemFormat(data_spec, sequence_length, gamma, stride, frame_stack)
        item_format.require_gamma()
        capacity = checks.integer("capacity", capacity)
        lanes = checks.integer("batch_size", batch_size)
        checks.one_of("normalize", normalize, ("batch", "buffer", None))
        if step_capacity is None:
            step_capacity = sizing.step_capacity(item_format, capacity, lanes)
        ring = checks.integer("step_capacity", step_capacity, item_format.rows)
        sizing.require_fit(item_format, capacity, ring)
        scheme = schemes.Proportional() if prioritization is None else prioritization
        with tf.init_scope(), tf.device(device):
            ledger = Ledger(scheme, beta, normalize, insert_priority_decay, eta)
            sampler = Sampler(seed, stratified, draws_per_stratum)
            storage = Storage(item_format, capacity, ring, scheme.alpha, normalize == "buffer")
            core = Core(item_format, storage, sampler, ledger, lanes)
        self._set_up(item_format, capacity, ledger)
        self._device = storage.size.device
        self._lanes = lanes
        self._stamp = _Stamp(self)
        self._core = core
        self._shared_sink = sink.InGraphSink(item_format, core)
        self._snapshot_of = functools.cache(self._trace_snapshot)

    def _settings(self) -> dict[str, Any]:
        return {
            "buffer": "in-graph",
            "batch_size": self._lanes,
            "step_capacity": self._core.storage.ring,
            "normalize by buffer": self._ledger.normalize == "buffer",
            **super()._settings(),
        }

    def _num_frames(self) -> tf.Tensor:
        return self._core.storage.size.read_value()

    def _counts(self) -> tuple[int, int]:
        storage = self._core.storage
        inserts = graphs.read(storage.item_head) - graphs.read(storage.cleared_at)
        return int(graphs.read(storage.size)), int(inserts)

    # Writing.

    def _sink(self, lanes: int) -> sink.InGraphSink:
        return self._shared_sink

    def _add_batch(self, items: Any) -> None:
        if not self._format.episodic:
            self.add_items(items)
            return
        leaves = self._format.fields.tensors(items, (None,))
        if leaves[0].shape[0] not in (None, self._lanes):
            raise ValueError(
                f"add_batch got {leaves[0].shape[0]} environments, but the buffer was made with "
                f"batch_size={self._lanes}."
            )
        with tf.device(self._device):
            self._core.add_steps([tf.ensure_shape(x, [self._lanes, *x.shape[1:]]) for x in leaves])

    def _add_item_tensors(self, leaves: list[tf.Tensor], priorities: tf.Tensor | None) -> None:
        item_format = self._format
        steps = [
            tf.reshape(leaf, [-1, *field.shape])
            for leaf, field in zip(leaves, item_format.fields.all, strict=True)
        ]
        shape = [-1, item_format.length, item_format.packer.width]
        rows = tf.reshape(item_format.packer.pack_tensors(steps), shape)
        with tf.device(self._device):
            self._core.add_items(rows, priorities, tf.shape(rows, tf.int64)[0])

    def _add_item_rows(self, rows: np.ndarray, priorities: np.ndarray | None) -> None:
        size = min(sink.call_size(len(rows)), sink.largest_call(rows[:1].nbytes))
        if priorities is None:
            priorities = np.full(len(rows), np.nan)
        for start in range(0, len(rows), size):
            count = min(size, len(rows) - start)
            chosen = np.minimum(np.arange(size), count - 1) + start
            with tf.device(self._device):
                self._core.add_items(
                    tf.constant(rows[chosen]),
                    tf.constant(priorities[chosen]),
                    tf.constant(count, tf.int64),
                )

    # Reading.

    def _draw(self, batch_size: int, uniform: bool = False) -> base.Sample:
        feed.require_items(self._core)
        with tf.device(self._device):
            return (self._core.draw_uniformly if uniform else self._core.draw)(batch_size)

    def get_next(
        self,
        sample_batch_size: int | None = None,
        num_steps: int | None = None,
        time_stacked: bool = True,
    ) -> base.Sample:
        """Draws one prioritized `(experience, info)`. It also works inside `tf.function`."""
        size, shape = self._batch_shaper(sample_batch_size, num_steps)
        self._core.sampler.check_batch_size(size)
        experience, info = shape(*self._draw(size))
        if not time_stacked and (num_steps or self.sequence_length > 1):
            axis = int(sample_batch_size is not None)
            experience = tuple(
                tf.nest.map_structure(
                    functools.partial(tf.gather, indices=t, axis=axis), experience
                )
                for t in range(self.sequence_length)
            )
        return experience, info

    def _endless_dataset(
        self, batch_size: int, shape: Callable[..., base.Sample], uniform: bool
    ) -> tf.data.Dataset:
        if not uniform:
            self._core.sampler.check_batch_size(batch_size)

        @functools.cache
        def traced() -> graphs.Direct:
            draw = self._core.draw_uniformly if uniform else self._core.draw
            return graphs.Direct(draw.get_concrete_function(batch_size), self._device)

        def eagerly() -> base.Sample:
            feed.require_items(self._core)
            return shape(*traced()())

        return datasets.OnDemand(lambda: shape(*self._draw(batch_size, uniform)), eagerly)

    def _held_keys(self) -> tf.Tensor:
        with tf.device(self._device):
            return tf.boolean_mask(*self._core.keys_by_age())

    def _read(self, keys: tf.Tensor, size: int | tf.Tensor) -> base.Sample:
        """The items that are still held. Padding `keys` to `size` saves a compilation."""
        with tf.device(self._device):
            padded = tf.pad(keys, [[0, size - tf.size(keys)]], constant_values=-1)
            sample, held = self._core.read(padded)
        kept = tf.where(held)[:, 0]
        return tf.nest.map_structure(lambda x: tf.gather(x, kept), sample)

    def _batches_of(self, keys: tf.Tensor, batch_size: int) -> tf.data.Dataset:
        starts = tf.data.Dataset.range(0, tf.size(keys, tf.int64), batch_size)
        read = as_written(lambda at: self._read(keys[at : at + batch_size], batch_size))
        return starts.map(read).filter(as_written(lambda _, info: tf.size(info.key) > 0))

    def _ordered_dataset(
        self, batch_size: int, shape: Callable[..., base.Sample]
    ) -> tf.data.Dataset:
        everything = as_written(lambda _: self._batches_of(self._held_keys(), batch_size))
        return tf.data.Dataset.range(1).flat_map(everything).map(as_written(shape))

    def _trace_snapshot(self, batch_size: int) -> Callable[[tf.Tensor], tf.data.Dataset]:
        @tf.function(autograph=False)  # So that the dataset's functions are traced only once.
        def snapshot(count: tf.Tensor) -> tf.data.Dataset:
            keys = self._core.sampler.subset(self._held_keys(), count)
            batches = self._batches_of(keys, batch_size)
            return batches.map(as_written(lambda x, info: (self._without_lone_time_axis(x), info)))

        return snapshot

    def _snapshot(self, max_items: int, batch_size: int, coverage: float) -> tf.data.Dataset:
        feed.require_items(self._core)
        count = tf.constant(min(max_items, self.capacity))
        return datasets.plain(self._snapshot_of(batch_size)(count))

    def gather_all(self) -> Any:
        """Returns every item, oldest first, as `[N, sequence_length, ...]`."""
        keys = self._held_keys()
        return self._without_lone_time_axis(self._read(keys, tf.size(keys))[0])

    def _feed(self, batch_size: int) -> feed.InGraphFeed:
        return feed.InGraphFeed(self._core, batch_size, self._device)

    # Priorities.

    def _apply_errors(self, keys: tf.Tensor, errors: tf.Tensor, wanted: tf.Tensor) -> None:
        with tf.device(self._device):
            self._core.apply_errors(keys, errors, wanted)
            self._core.rerank_if_due()

    def _apply_priorities(self, keys: tf.Tensor, values: tf.Tensor, wanted: tf.Tensor) -> None:
        with tf.device(self._device):
            self._core.apply_priorities(keys, values, wanted)

    def _rerank(self) -> None:
        with tf.device(self._device):
            self._core.rerank()

    # Life cycle.

    def _clear(self) -> None:
        self._forget_waiting_steps()
        self._core.clear()

    def _save(self, path: Path) -> None:
        tf.train.Checkpoint(core=self._core).write(str(path / "variables"))

    def _restore(self, path: Path) -> None:
        tf.train.Checkpoint(core=self._core).read(str(path / "variables")).assert_consumed()
        self._forget_waiting_steps()
        if self._core.lanes is not None:
            self._core.lanes.forget()

    def close(self) -> None:
        """Ends the open episodes of the observers and `add_batch`. The items stay readable."""
        super().close()
        if self._core.lanes is not None and self._core.lanes.any_open():
            with tf.device(self._device):
                self._core.interrupt_lanes()
