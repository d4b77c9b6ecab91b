"""The observer that a driver calls with each step, and the way from there to a store's writer."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager

import numpy as np
import tensorflow as tf
from tf_agents.trajectories import Trajectory
from tf_agents.typing import types

from per_tfagents._compat import forks, graphs
from per_tfagents.prioritization.state import PriorityState
from per_tfagents.replay import updates
from per_tfagents.replay.datasets import as_written
from per_tfagents.replay.hindsight import Hindsight
from per_tfagents.replay.items.fields import Fields
from per_tfagents.replay.items.item_format import ItemFormat
from per_tfagents.replay.items.windows import Leaves, StepStreams, Window
from per_tfagents.replay.relabelling import Relabeller
from per_tfagents.replay.store import Store

FirstPriorities = Callable[[Sequence[Window]], np.ndarray]
TdErrorFn = Callable[[types.NestedTensor], tf.Tensor]


class ReusedArrayCheck:
    """Refuses an observation that arrives in the same memory as the one before, changed.

    A driver calls its observers after the next step has been taken. An environment that writes each
    observation over the last has by then replaced the one that belongs to the action.
    """

    def __init__(self, fields: Fields) -> None:
        names = enumerate(field.name for field in fields.all)
        self._names = {index: name for index, name in names if name.startswith("observation")}
        self._last: dict[int, tuple[np.ndarray, bytes | None]] = {}

    def __call__(self, leaves: Leaves) -> None:
        """Compares a step's arrays with those of the step before."""
        for index, name in self._names.items():
            array, contents = leaves[index], leaves[index].tobytes()
            last, before = self._last.get(index, (array, contents))
            if before != contents and _same_memory(last, array):
                self._last[index] = array, None  # It stays refused, whatever it holds next.
                raise ValueError(
                    f"Field '{name}' arrived in the same array as in the step before, with new "
                    "values, so each action would be stored with the observation after it. Return "
                    "a copy of the observation, or load the environment with suite_gymnasium."
                )
            self._last[index] = array, contents


def _same_memory(first: np.ndarray, second: np.ndarray) -> bool:
    if first is second:
        return True
    overlap = second.base is not None and np.may_share_memory(first, second)
    return overlap and first.ctypes.data == second.ctypes.data


class Observer:
    """Writes a driver's steps into a buffer. Get one from `replay.observer()`.

    It works with `PyDriver` and `train.Actor`, and with the dynamic drivers inside and outside
    `tf.function`. Give each driver its own.
    """

    def __init__(
        self,
        fields: Fields,
        store: Store,
        open_recorder: Callable[[Observer], Recorder],
        batch_size: int | None,
    ) -> None:
        self._fields = fields
        self._store = store
        self._open_recorder = open_recorder
        self._recorder = open_recorder(self)
        self._outer = () if batch_size is None else (batch_size,)
        self._check_reuse = ReusedArrayCheck(fields)

    def __call__(self, trajectory: Trajectory) -> tuple[()] | None:
        """Takes one step, or one step of each environment if the observer has a `batch_size`.

        Args:
            trajectory: The step, which must fit the buffer's spec exactly.

        Returns:
            Nothing. In a graph that is an empty tuple, which the dynamic drivers need.

        Raises:
            ValueError: If the step does not fit the spec, or breaks a frame stack. It is not
                stored, and the observer stays usable. If it reuses an observation's array, the
                open episodes are dropped too. Also if hindsight's functions do not fit an episode.
            RuntimeError: If the observer or its buffer is closed.
            ReplayTimeoutError: If a Reverb server holds the write up for too long.
        """
        if not tf.executing_eagerly():
            self._trace(trajectory)
            return ()
        leaves = self._fields.arrays(trajectory, self._outer)
        try:
            self._check_reuse(leaves)
        except ValueError:
            self._recorder.forget()
            raise
        self._recorder.record(leaves)
        return None

    @as_written
    def _trace(self, trajectory: Trajectory) -> None:
        tensors = self._fields.tensors(trajectory, self._outer)
        self._store.call_python(lambda *leaves: self._recorder.record(leaves), tensors)

    def batching(self) -> AbstractContextManager[None]:
        """Returns a block that holds finished items back, and writes them together at its end."""
        return self._recorder.holding()

    def flush(self) -> None:
        """Returns once every finished item can be sampled. Unfinished windows keep waiting."""
        self._recorder.flush()

    def reset(self, write_cached_steps: bool = True) -> None:
        """Ends the open episodes, and stays usable.

        Args:
            write_cached_steps: Whether the waiting windows are written, ending at the last known
                observation, or are dropped.
        """
        if write_cached_steps:
            self._recorder.end_episodes()
        else:
            self._recorder.drop_episodes()

    def open(self) -> None:
        """Makes a closed observer usable again."""
        if self._recorder.closed:
            self._recorder = self._open_recorder(self)

    def close(self) -> None:
        """Writes the waiting windows and ends the observer. It may be called twice."""
        self._recorder.close()


class Recorder:
    """Cuts the steps of `num_envs` environments into windows, and writes those as items.

    It works under the buffer's `lock`, so that no step arrives during a save, restore or clear.
    """

    def __init__(
        self,
        item_format: ItemFormat,
        store: Store,
        lock: threading.RLock,
        num_envs: int,
        first_priorities: FirstPriorities | None = None,
        hindsight: Hindsight | None = None,
    ) -> None:
        self._relabeller = hindsight and Relabeller(item_format, hindsight, num_envs)
        self.num_envs = num_envs
        self.closed = False
        self._writer = store.writer(num_envs)
        self._dropped_actions = store.priority_state.dropped_actions
        self._lock = lock
        self._first_priorities = first_priorities
        self._streams = StepStreams(item_format, num_envs)
        self._holding = False

    def record(self, leaves: Leaves) -> None:
        """Takes a step of each environment: `[num_envs, ...]`, or without that axis for one."""
        forks.refuse_forked_child()
        with self._lock:
            if self.closed:
                raise RuntimeError("This observer is closed, or its buffer is.")
            self._writer.wait_for_room()
            self._count_dropped(self._streams.push(leaves))
            if self._relabeller:
                self._streams.ready += self._relabeller.push(leaves, self._streams.axes)
            if not self._holding:
                self._send()

    def _count_dropped(self, count: int) -> None:
        if count:
            self._dropped_actions.assign_add(count)

    def _send(self) -> None:
        if ready := self._streams.ready:
            priorities = self._first_priorities(ready) if self._first_priorities else None
            windows = ready.copy()
            ready.clear()
            self._writer.write(windows, priorities)

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        """Keeps finished windows back until the block ends."""
        self._holding = True
        try:
            yield
        finally:
            with self._lock:
                self._holding = False
                self._send()

    def flush(self) -> None:
        """Returns once every finished window can be sampled."""
        forks.refuse_forked_child()
        with self._lock:
            self._send()
            self._writer.flush()

    def end_episodes(self) -> None:
        """Ends the open episodes where they stand, and writes their waiting windows."""
        forks.refuse_forked_child()
        with self._lock:
            self._count_dropped(self._streams.end_episodes())
            if self._relabeller:
                self._streams.ready += self._relabeller.end_episodes(self._streams.axes)
            self.flush()

    def drop_episodes(self) -> None:
        """Writes the finished windows, and drops the open episodes."""
        with self._lock:
            self._send()
            self.forget()

    def forget(self) -> None:
        """Drops the open episodes, and the finished windows that are being kept back."""
        with self._lock:
            self._streams.forget()
            if self._relabeller:
                self._relabeller.forget()

    def close(self) -> None:
        """Ends the open episodes, and then the writer."""
        try:
            if not self.closed:
                self.end_episodes()
        finally:
            self.abandon()

    def abandon(self) -> None:
        """Ends the writer, without waiting for what is unsent."""
        self.closed = True
        self._writer.close()


def priorities_from(
    item_format: ItemFormat, state: PriorityState, td_error_fn: TdErrorFn
) -> FirstPriorities:
    """Returns a function that gives new windows the priority of their errors, or else NaN."""
    if state.scheme.rerank_period is not None:
        name = type(state.scheme).__name__
        raise ValueError(f"{name} cannot rank an item before it is stored: drop td_error_fn.")
    if state.needs:
        name = type(state.scheme).__name__
        raise ValueError(f"{name} needs signals, which new items lack for actor_priorities.")

    def priorities(rows: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
        experience, mask = item_format.unpack(rows, tf.sequence_mask(lengths, item_format.length))
        experience, _ = item_format.fields.decode_strings((experience, None))
        errors, has_error = updates.item_errors(lengths, td_error_fn(experience), mask, state.eta)
        values, usable = state.apply_scheme(errors, state.usable_mask(errors, has_error))
        return tf.where(usable, state.clip(values), tf.constant(np.nan, tf.float64))

    rows_spec = tf.TensorSpec([None, item_format.rows, item_format.packer.width], tf.uint8)
    call = graphs.direct(priorities, rows_spec, tf.TensorSpec([None], tf.int32))

    def prioritize(windows: Sequence[Window]) -> np.ndarray:
        rows = np.array([[row.data for row in item_format.padded(w.rows)] for w in windows])
        lengths = [len(window.rows) - item_format.history for window in windows]
        return call(tf.constant(rows), tf.constant(lengths, tf.int32)).numpy()

    return prioritize
