"""The contract that both buffers keep."""

from __future__ import annotations

import abc
import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import tensorflow as tf
from tf_agents.replay_buffers import replay_buffer

from per_tfagents._compat import graphs
from per_tfagents._util import archive, checks, formats, memory
from per_tfagents.prioritization import schemes
from per_tfagents.replay import inputs, updates
from per_tfagents.replay import observer as observing
from per_tfagents.replay.batch_source import BatchSource
from per_tfagents.replay.items import windows as windowing
from per_tfagents.replay.items.item_format import ItemFormat
from per_tfagents.replay.ledger import Ledger
from per_tfagents.replay.sample_info import SampleInfo

_HEALTH_CHECK_PERIOD = 500  # Eager updates or train calls.

Sample = tuple[Any, SampleInfo]


def settings(
    item_format: ItemFormat, capacity: int | None, scheme: schemes.Scheme
) -> dict[str, Any]:
    """What must be the same in the buffer that opens a save."""
    return {
        "capacity": capacity,
        "prioritization": type(scheme).__name__,
        "alpha": float(scheme.alpha),
        **item_format.describe(),
    }


class _Streams:
    """A buffer's open recorders. A plain object, so that checkpoints pass it by."""

    def __init__(self) -> None:
        self.observed: list[tuple[weakref.ref[observing.Observer], observing.Recorder]] = []
        self.own: dict[str, observing.Recorder] = {}

    def all(self) -> list[observing.Recorder]:
        recorders = [*(recorder for _, recorder in self.observed), *self.own.values()]
        return [recorder for recorder in recorders if not recorder.closed]


class PrioritizedReplayBuffer(replay_buffer.ReplayBuffer, abc.ABC):
    """Base of the two buffers. Members with a leading underscore also serve `training`."""

    def _set_up(self, item_format: ItemFormat, capacity: int, ledger: Ledger) -> None:
        replay_buffer.ReplayBuffer.__init__(
            self, item_format.fields.spec, capacity, stateful_dataset=True
        )
        self._format = item_format
        self._ledger = ledger
        self._streams = _Streams()
        self._calls = 0
        self._traced_update = functools.cache(updates.trace)

    @property
    def sequence_length(self) -> int:
        return self._format.length

    @property
    def gamma(self) -> float | None:
        return self._format.gamma

    @property
    def prioritization(self) -> schemes.Scheme:
        return self._ledger.scheme

    # Writing.

    def observer(
        self,
        batch_size: int | None = None,
        *,
        td_error_fn: Callable[[Any], tf.Tensor] | None = None,
    ) -> observing.Observer:
        """Returns an observer for one driver.

        Args:
          batch_size: The environment's batch size, if it is batched.
          td_error_fn: Maps a `[N, T, ...]` batch of new items to their TD errors. If given, these
            set the first priorities, as in Ape-X.
        """
        self._format.require_episodes("observer")
        lanes = 1 if batch_size is None else checks.integer("batch_size", batch_size)
        streams = self._streams
        for handle, recorder in streams.observed:
            if handle() is None:  # Nobody can send the rest of its episode.
                recorder.close()
        streams.observed = [entry for entry in streams.observed if not entry[1].closed]
        prioritize = td_error_fn and inputs.prioritizer(self._format, self._ledger, td_error_fn)
        recorder = self._recorder(lanes, prioritize)
        observer = observing.Observer(recorder, None if batch_size is None else lanes)
        streams.observed.append((weakref.ref(observer), recorder))
        return observer

    def _recorder(self, lanes: int, prioritize: Any = None) -> observing.Recorder:
        count_dropped = self._ledger.dropped_actions.assign_add
        return observing.Recorder(self._format, self._sink(lanes), lanes, count_dropped, prioritize)

    def _own_recorder(self, name: str, lanes: int = 1) -> observing.Recorder:
        recorder = self._streams.own.get(name)
        if recorder is None or recorder.closed:
            recorder = self._streams.own[name] = self._recorder(lanes)
        return recorder

    def add_episode(self, trajectory: Any, priorities: Any = None) -> None:
        """Adds a time-stacked episode that ends with its boundary step.

        Args:
          trajectory: `[steps, ...]`, one more step than there are actions.
          priorities: One for each action. The default is the insert priority.
        """
        self._format.require_episodes("add_episode")
        windows, actions = inputs.episode_windows(self._format, trajectory)
        self._write_whole(windows, inputs.checked_priorities(priorities, actions, "action"))

    def add_items(self, items: Any, priorities: Any = None) -> None:
        """Adds independent items. It also works inside `tf.function`.

        Args:
          items: `[N, ...]` if `sequence_length` is 1, else `[N, sequence_length, ...]`.
          priorities: `[N]`. The default is the insert priority.
        """
        item_format = self._format
        if item_format.history:
            raise ValueError("add_items cannot share frames between items: drop frame_stack.")
        time_axis = (item_format.length,) if item_format.length > 1 else ()
        if not tf.executing_eagerly():
            leaves = item_format.fields.tensors(items, (None, *time_axis))
            if priorities is not None:
                count = tf.zeros(tf.shape(leaves[0])[:1])
                priorities, _ = updates.raw_priorities(count, priorities)
            self._add_item_tensors(leaves, priorities)
            return
        count = item_format.fields.leading_size(items)
        self._add_item_arrays(item_format.fields.arrays(items, (count, *time_axis)), priorities)

    def _add_item_arrays(self, leaves: Sequence[np.ndarray], priorities: Any) -> None:
        priorities = inputs.checked_priorities(priorities, len(leaves[0]), "item")
        self._add_item_rows(inputs.item_rows(self._format, leaves), priorities)

    def _add_item_rows(self, rows: np.ndarray, priorities: np.ndarray | None) -> None:
        windows = [
            windowing.Window([windowing.Row(row) for row in item], index)
            for index, item in enumerate(rows)
        ]
        self._write_whole(windows, priorities)

    def _write_whole(self, windows: list[windowing.Window], priorities: np.ndarray | None) -> None:
        sink = self._own_recorder("whole").sink
        sink.wait_for_room()
        if priorities is not None:
            priorities = self._admit(priorities[[window.start for window in windows]])
        sink.write(windows, priorities)

    def _admit(self, priorities: np.ndarray) -> np.ndarray:
        """Bounds first priorities, and raises the insert priority to the largest."""
        priorities = np.clip(priorities, *schemes.priority_bounds(self.prioritization.alpha))
        insert_priority = self._ledger.insert_priority
        if priorities.size and priorities.max() > graphs.read(insert_priority):
            insert_priority.assign(priorities.max())
        return priorities

    def flush(self) -> None:
        """Returns once every item finished so far can be sampled."""

    # Reading.

    def as_dataset(
        self,
        sample_batch_size: int | None = None,
        num_steps: int | None = None,
        num_parallel_calls: int | None = None,
        sequence_preprocess_fn: Callable[[Any], Any] | None = None,
        single_deterministic_pass: bool = False,
    ) -> tf.data.Dataset:
        """Returns an endless dataset of prioritized `(experience, info)`.

        `num_parallel_calls` is accepted and ignored: one reader is faster, and its priorities
        are fresher.
        """
        del num_parallel_calls
        size, shape = self._batch_shaper(sample_batch_size, num_steps, sequence_preprocess_fn)
        if single_deterministic_pass:
            return self._ordered_dataset(size, shape)
        return self._endless_dataset(size, shape, uniform=False)

    def as_uniform_dataset(
        self, sample_batch_size: int | None = None, num_steps: int | None = None
    ) -> tf.data.Dataset:
        """Returns the same items, drawn uniformly. These draws do not move beta."""
        size, shape = self._batch_shaper(sample_batch_size, num_steps)
        return self._endless_dataset(size, shape, uniform=True)

    def snapshot(
        self, max_items: int, batch_size: int | None = None, *, min_coverage: float = 1.0
    ) -> tf.data.Dataset:
        """Returns a finite dataset of `(experience, info)`: distinct, uniformly chosen items.

        Args:
          max_items: The most to choose. If the buffer holds no more, all are chosen.
          batch_size: If set, elements are batches, the last of which may be shorter.
          min_coverage: On Reverb, stop once this share of the buffer is found. Finding all N
            items takes about N ln N draws, and finding 80% takes 1.6 N.
        """
        max_items = checks.integer("max_items", max_items)
        checks.number("min_coverage", min_coverage, 0, 1, above=True)
        size = 256 if batch_size is None else checks.integer("batch_size", batch_size)
        dataset = self._snapshot(max_items, size, min_coverage)
        return dataset.unbatch() if batch_size is None else dataset

    def _batch_shaper(
        self,
        batch_size: int | None,
        num_steps: int | None,
        preprocess: Callable[[Any], Any] | None = None,
    ) -> tuple[int, Callable[[Any, SampleInfo], Sample]]:
        """The batch size to draw, and a function that gives a batch the axes asked for."""
        if num_steps not in (None, self.sequence_length):
            raise ValueError(
                f"num_steps={num_steps} differs from the buffer's sequence_length="
                f"{self.sequence_length}. An item has one priority, so it is drawn whole."
            )

        each = preprocess and tf.function(lambda x: tf.vectorized_map(preprocess, x, warn=False))

        def shape(experience: Any, info: SampleInfo) -> Sample:
            if each:
                experience = each(experience)
            if num_steps is None:
                experience = self._without_lone_time_axis(experience)
            if batch_size is None:
                return tf.nest.map_structure(lambda x: tf.squeeze(x, 0), (experience, info))
            return experience, info

        return 1 if batch_size is None else checks.integer("sample_batch_size", batch_size), shape

    def _without_lone_time_axis(self, experience: Any) -> Any:
        if self.sequence_length > 1:
            return experience
        return tf.nest.map_structure(lambda x: tf.squeeze(x, 1), experience)

    # Priorities.

    def update_from_td_errors(self, keys: Any, td_errors: Any, mask: Any = None) -> None:
        """Turns signed errors into priorities. Non-finite ones are skipped and counted.

        Args:
          keys: `info.key`, `[B]` or `[B, T]`. An evicted item's key changes nothing, and of
            repeated keys the last wins.
          td_errors: `[B]`, or `[B, steps]` for sequences.
          mask: Which errors are real: `info.mask`, or one of the shape of `td_errors`.
        """
        arguments = updates.as_tensors(keys, "td_errors", td_errors, mask)
        self._update(self._update_errors, arguments)

    def update_priorities(self, keys: Any, priorities: Any) -> None:
        """Sets raw priorities. If one is NaN, infinite or negative, none is applied."""
        arguments = updates.as_tensors(keys, "priorities", priorities)
        if tf.executing_eagerly():
            updates.check_priorities(arguments[1].numpy().ravel())
        self._update(self._update_raw, arguments)

    def _update_errors(self, keys: tf.Tensor, errors: tf.Tensor, mask: Any = None) -> None:
        keys = updates.flat_keys(keys)
        self._apply_errors(keys, *updates.item_errors(keys, errors, mask, self._ledger.eta))

    def _update_raw(self, keys: tf.Tensor, priorities: tf.Tensor) -> None:
        keys = updates.flat_keys(keys)
        self._apply_priorities(keys, *updates.raw_priorities(keys, priorities))

    def _update(self, update: Callable[..., None], arguments: list[tf.Tensor]) -> None:
        if not tf.executing_eagerly():
            update(*arguments)
            return
        kinds = tuple((x.dtype, x._shape_tuple()[1:]) for x in arguments)
        self._run_update(functools.partial(self._traced_update(update, kinds).flat, *arguments))
        self._check_health()

    def _run_update(self, call: Callable[[], Any]) -> None:
        call()

    def rerank(self) -> None:
        """Gives each item with a reported error the priority 1 / rank, ties to the older."""
        if not isinstance(self.prioritization, schemes.RankBased):
            raise ValueError(f"rerank() needs RankBased, but this buffer is {self.prioritization}.")
        self._rerank()

    def stats(self) -> dict[str, Any]:
        """Returns the diagnostics as plain Python values."""
        size, inserts = self._counts()
        ledger = self._ledger
        return {
            "size": size,
            "capacity": self.capacity,
            "inserts": inserts,
            "batches": int(graphs.read(ledger.batches)),
            "beta": float(ledger.beta()),
            "insert_priority": float(graphs.read(ledger.insert_priority)),
            "skipped_updates": int(graphs.read(ledger.skipped_updates)),
            "dropped_actions": int(graphs.read(ledger.dropped_actions)),
            **ledger.diagnostics.summary(size, inserts),
        }

    def _check_health(self) -> None:
        """Now and then, lets the diagnostics warn even if nobody calls `stats`."""
        calls = self.__dict__["_calls"] = self._calls + 1  # `tf.Module.__setattr__` is slow.
        if calls % _HEALTH_CHECK_PERIOD == 0:
            self._ledger.diagnostics.summary(*self._counts())

    # For training, checkpoints and the distributed commands.

    @property
    def priority_state(self) -> Ledger:
        return self._ledger

    @property
    def item_bytes(self) -> int:
        return self._format.rows * self._format.packer.width

    def batch_source(self, batch_size: int) -> BatchSource:
        source = self._feed(batch_size)
        source.eta = self._ledger.eta
        return source

    def require_uniform_view(self, purpose: str) -> None:
        self._require_uniform_view(purpose)

    def check_health(self) -> None:
        self._check_health()

    def counts(self) -> tuple[int, int]:
        return self._counts()

    def settings(self) -> dict[str, Any]:
        return self._settings()

    def write_state(self, folder: Path) -> None:
        self._save(folder)

    def read_state(self, folder: Path, version: int) -> None:
        self._restore(folder)

    def cancel_waits_when(self, requested: Callable[[], bool]) -> Any:
        return contextlib.nullcontext()

    # Life cycle.

    def _settings(self) -> dict[str, Any]:
        return settings(self._format, self.capacity, self.prioritization)

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Saves the whole buffer atomically. The save before it is kept as a fallback."""
        with archive.Archive(directory, formats.REPLAY).write(self._settings()) as path:
            self._save(path)
        memory.release()

    def restore(self, directory: str | os.PathLike[str]) -> None:
        """Replaces the contents with the newest intact save in `directory`."""
        save = archive.Archive(directory, formats.REPLAY).newest()
        archive.require_same(save.meta, self._settings(), save.path)
        self._restore(save.path)

    def _forget_waiting_steps(self) -> None:
        for recorder in self._streams.all():
            recorder.forget()

    def close(self) -> None:
        """Closes the observers, writing their waiting windows. It may be called twice."""
        for recorder in self._streams.all():
            recorder.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # What each buffer provides.

    @abc.abstractmethod
    def _sink(self, lanes: int) -> observing.Sink: ...

    @abc.abstractmethod
    def _add_item_tensors(self, leaves: list[tf.Tensor], priorities: tf.Tensor | None) -> None: ...

    @abc.abstractmethod
    def _endless_dataset(
        self, batch_size: int, shape: Callable[..., Sample], uniform: bool
    ) -> tf.data.Dataset: ...

    @abc.abstractmethod
    def _ordered_dataset(
        self, batch_size: int, shape: Callable[..., Sample]
    ) -> tf.data.Dataset: ...

    @abc.abstractmethod
    def _snapshot(self, max_items: int, batch_size: int, coverage: float) -> tf.data.Dataset: ...

    @abc.abstractmethod
    def _apply_errors(self, keys: tf.Tensor, errors: tf.Tensor, wanted: tf.Tensor) -> None: ...

    @abc.abstractmethod
    def _apply_priorities(self, keys: tf.Tensor, values: tf.Tensor, wanted: tf.Tensor) -> None: ...

    @abc.abstractmethod
    def _rerank(self) -> None: ...

    @abc.abstractmethod
    def _counts(self) -> tuple[int, int]:
        """The items held, and the items inserted since the last `clear`."""

    @abc.abstractmethod
    def _feed(self, batch_size: int) -> BatchSource: ...

    @abc.abstractmethod
    def _save(self, path: Path) -> None: ...

    @abc.abstractmethod
    def _restore(self, path: Path) -> None: ...

    def _require_uniform_view(self, purpose: str) -> None:
        """Raises if the buffer cannot be drawn from uniformly."""
