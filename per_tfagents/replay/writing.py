"""The ways of writing to a buffer: observers, batches of steps, episodes, items and arrays."""

from __future__ import annotations

import contextlib
import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator

import numpy as np
import numpy.typing as npt
import tensorflow as tf
from tf_agents.typing import types

from per_tfagents._compat import forks, graphs
from per_tfagents._util import checks, console, limits
from per_tfagents.prioritization.state import PriorityState
from per_tfagents.replay import updates
from per_tfagents.replay.datasets import as_written
from per_tfagents.replay.hindsight import Hindsight
from per_tfagents.replay.items.item_format import ItemFormat
from per_tfagents.replay.items.windows import Leaves, blocks, episode_windows
from per_tfagents.replay.observer import (
    Observer,
    Recorder,
    ReusedArrayCheck,
    TdErrorFn,
    priorities_from,
)
from per_tfagents.replay.store import ItemWriter, Store
from per_tfagents.replay.transitions import Groups, Transitions


class Writers:
    """Owns all that writes to one store, and the lock under which it does so.

    The buffer's methods of the same names document the arguments.
    """

    def __init__(self, item_format: ItemFormat, store: Store) -> None:
        self._format = item_format
        self._store = store
        self._lock = threading.RLock()
        # Each open recorder, with a weak reference to the observer that feeds it.
        self._observed: dict[Recorder, weakref.ref[Observer]] = {}
        self._batch_recorder: Recorder | None = None
        self._whole_writer: ItemWriter | None = None
        self._check_reuse = ReusedArrayCheck(item_format.fields)
        self._admit: graphs.Direct | None = None

    def observer(
        self,
        batch_size: int | None,
        td_error_fn: TdErrorFn | None,
        hindsight: Hindsight | None,
    ) -> Observer:
        """Returns a new observer."""
        self._format.require_episodes("observer")
        if batch_size is not None:
            batch_size = checks.integer("batch_size", batch_size, 1, limits.NUM_ENVS)
        prioritize = td_error_fn and priorities_from(
            self._format, self._store.priority_state, td_error_fn
        )

        def open_recorder(observer: Observer) -> Recorder:
            forks.refuse_forked_child()
            with self._lock:
                self._close_orphans()
                recorder = Recorder(
                    self._format, self._store, self._lock, batch_size or 1, prioritize, hindsight
                )
                self._observed[recorder] = weakref.ref(observer)
                return recorder

        return Observer(self._format.fields, self._store, open_recorder, batch_size)

    def _close_orphans(self) -> None:
        """Closes the recorders whose observer is gone, since nobody can finish their episodes."""
        for recorder, observer in list(self._observed.items()):
            if recorder.closed or observer() is None:
                del self._observed[recorder]
                recorder.close()

    @as_written
    def add_batch(self, batch: types.NestedTensorOrArray) -> None:
        """Takes one step of each environment. Steps that are no `Trajectory` may be whole items."""
        item_format, graph_writer = self._format, self._store.graph_writer
        outer_rank = item_format.fields.outer_rank(batch)
        if not item_format.episodic and (item_format.length == 1 or outer_rank != 1):
            self.add_items(batch, None)
            return
        if outer_rank == 0:
            raise ValueError(
                "add_batch takes one step of each environment, with a leading batch axis. For an "
                "environment that is not batched, give the driver replay.observer() instead."
            )
        item_format.require_gamma()
        if eager := tf.executing_eagerly():
            forks.refuse_forked_child()
            leaves = item_format.fields.stacked_arrays(batch)
            self._check_reuse(leaves)
        else:
            leaves = item_format.fields.tensors(batch, (None,))
        if graph_writer is not None:
            graph_writer.check_num_envs(leaves[0].shape[0])
        # Only Python can find along which axis frames are stacked, and keep states for their items.
        fits_a_graph = len(item_format.stacks.writable) == 1 or graphs.in_xla()
        fits_a_graph = fits_a_graph and item_format.episodic and not item_format.state_bytes
        if graph_writer is not None and fits_a_graph:
            graph_writer.add_steps([*map(graphs.tensor, leaves)] if eager else leaves)
        elif eager:
            self._record_batch(*leaves)
        else:
            self._store.call_python(self._record_batch, leaves)

    def _record_batch(self, *leaves: np.ndarray) -> None:
        count = len(leaves[0])
        with self._lock:
            if self._batch_recorder is None or self._batch_recorder.closed:
                self._batch_recorder = Recorder(self._format, self._store, self._lock, count)
            if self._batch_recorder.num_envs != count:
                raise ValueError(
                    f"add_batch got {count} environments after {self._batch_recorder.num_envs}. "
                    "Give each further batch of environments its own observer(batch_size=...)."
                )
            self._batch_recorder.record(leaves)

    @as_written
    def add_episode(self, episode: types.NestedTensor, priorities: npt.ArrayLike | None) -> None:
        """Takes a time-stacked episode."""
        self._format.require_episodes("add_episode")
        self._add_whole(self._write_episode, episode, (), priorities)

    @as_written
    def add_items(self, items: types.NestedTensor, priorities: npt.ArrayLike | None) -> None:
        """Takes independent items."""
        item_format, graph_writer = self._format, self._store.graph_writer
        if item_format.history:
            raise ValueError("add_items cannot share frames between items: drop frame_stack.")
        time_axis = (item_format.length,) if item_format.length > 1 else ()
        if tf.executing_eagerly() or graph_writer is None:
            self._add_whole(self._write_items, items, time_axis, priorities)
            return
        leaves = item_format.fields.tensors(items, (None, *time_axis))
        if priorities is not None:
            priorities = updates.raw_priorities(tf.range(tf.shape(leaves[0])[0]), priorities)
            priorities = _admit(self._store.priority_state, priorities)
        rows = item_format.packer.pack_tensors(self._as_steps(leaves, tf.reshape))
        rows = tf.reshape(rows, [-1, item_format.length, item_format.packer.width])
        graph_writer.add_rows(rows, priorities)

    def add_transitions(self, groups: Groups, hindsight: Hindsight | None, verbose: bool) -> None:
        """Takes plain arrays, all at one moment."""
        self._format.require_episodes("add_transitions")
        total, axes = 0, self._format.stacks.writable
        for arrays in groups():
            transitions = Transitions(self._format, arrays)
            total, axes = total + transitions.count, transitions.check(axes)

        def stream() -> Iterator[Leaves]:
            with console.late_bar(total, "step", verbose) as bar:
                for arrays in groups():
                    for leaves, count in Transitions(self._format, arrays).steps():
                        yield leaves
                        bar.update(count)

        with self.paused(), contextlib.ExitStack() as stack:
            recorder = Recorder(self._format, self._store, self._lock, 1, None, hindsight)
            stack.callback(recorder.abandon)
            items = total * (1 + (hindsight.goals if hindsight else 0)) // self._format.stride
            if items > (capacity := self._store.capacity):
                message = f"Only the last {capacity:,} of these {items:,} items fit the capacity."
                warnings.warn(message, RuntimeWarning, stacklevel=4)
            if hindsight is None and self._store.graph_writer is not None:
                self._store.graph_writer.add_stream(blocks(self._format, stream(), axes[0]))
                return
            for leaves in stream():
                with recorder.holding():
                    for index in range(len(leaves[0])):
                        recorder.record([leaf[index, ...] for leaf in leaves])
            recorder.close()

    def _as_steps(self, leaves: Leaves, reshape: Callable[..., types.Tensor]) -> Leaves:
        """Merges the item and time axes."""
        count = tf.shape(leaves[0])[0] if tf.is_tensor(leaves[0]) else len(leaves[0])
        return [
            reshape(leaf, [count * self._format.length, *field.shape])
            for leaf, field in zip(leaves, self._format.fields.all, strict=True)
        ]

    def _add_whole(
        self,
        write: Callable[[Leaves, npt.ArrayLike | None], None],
        value: types.NestedTensor,
        inner: tuple[int, ...],
        priorities: npt.ArrayLike | None,
    ) -> None:
        """Checks `[N, *inner, ...]` values, and has `write` store them, now or from a graph."""
        fields = self._format.fields
        if tf.executing_eagerly():
            write(fields.stacked_arrays(value, inner), priorities)
            return
        tensors = fields.tensors(value, (None, *inner))
        if priorities is None:
            self._store.call_python(lambda *leaves: write(leaves, None), tensors)
        else:
            tensors.append(updates.as_float64(priorities))
            self._store.call_python(lambda *leaves: write(leaves[:-1], leaves[-1]), tensors)

    def _write_episode(self, leaves: Leaves, priorities: npt.ArrayLike | None) -> None:
        windows, actions, dropped = episode_windows(self._format, leaves)
        values = _checked_priorities(priorities, actions, "action")
        if values is not None:
            values = values[[window.start for window in windows]]
        with self._writing_whole() as writer:
            writer.write(windows, self._admitted(values))
            if dropped:
                self._store.priority_state.dropped_actions.assign_add(dropped)

    def _write_items(self, leaves: Leaves, priorities: npt.ArrayLike | None) -> None:
        item_format, count = self._format, len(leaves[0])
        values = _checked_priorities(priorities, count, "item")
        rows = item_format.packer.pack(
            self._as_steps(leaves, np.reshape), count * item_format.length
        )
        rows = rows.reshape(count, item_format.length, item_format.packer.width)
        with self._writing_whole() as writer:
            writer.write_rows(rows, self._admitted(values))

    @contextlib.contextmanager
    def _writing_whole(self) -> Iterator[ItemWriter]:
        """Yields the writer of episodes and items, once it has room."""
        with self.paused():
            self._whole_writer = self._whole_writer or self._store.writer(1)
            self._whole_writer.wait_for_room()
            yield self._whole_writer

    def _admitted(self, priorities: np.ndarray | None) -> np.ndarray | None:
        if priorities is None:
            return None
        if self._admit is None:
            admit = functools.partial(_admit, self._store.priority_state)
            self._admit = graphs.direct(admit, tf.TensorSpec([None], tf.float64))
        self._store.flush(wait=False)
        return self._admit(graphs.tensor(priorities)).numpy()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Keeps all other threads' writes waiting until the block ends."""
        forks.refuse_forked_child()
        with self._lock:
            yield

    def _recorders(self) -> list[Recorder]:
        return [*self._observed, *filter(None, [self._batch_recorder])]

    def forget_open_episodes(self) -> None:
        """Drops the steps that are waiting for the rest of their window."""
        with self.paused():
            for recorder in self._recorders():
                recorder.forget()

    def close(self) -> None:
        """Writes the waiting windows and closes the observers. After an error, it only closes."""
        with self.paused():
            writer, self._whole_writer = self._whole_writer, None
            try:
                for recorder in self._recorders():
                    recorder.close()
                if writer is not None:
                    writer.flush()
            finally:
                for recorder in self._recorders():
                    recorder.abandon()
                if writer is not None:
                    writer.close()


def _checked_priorities(
    priorities: npt.ArrayLike | None, count: int, each: str
) -> np.ndarray | None:
    """Returns the priorities that a user gave for `count` of `each`, as float64."""
    if priorities is None:
        return None
    values = np.asarray(priorities, np.float64)
    if values.shape != (count,):
        raise ValueError(
            f"priorities has shape {values.shape}, but needs ({count},): one for each {each}."
        )
    updates.check_priorities(values)
    return values


def _admit(state: PriorityState, priorities: tf.Tensor) -> tf.Tensor:
    """Clips given priorities, and raises the insert priority to the largest. A NaN stays."""
    usable = state.usable_mask(priorities, tf.ones_like(priorities, tf.bool))
    clipped = state.clip_and_track_max(priorities, usable, decay=False)
    return tf.where(usable, clipped, tf.constant(np.nan, tf.float64))
