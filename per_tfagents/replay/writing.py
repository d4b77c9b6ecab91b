"""The ways of writing to a buffer: observers, batches of steps, episodes, items and arrays."""

from __future__ import annotations

import contextlib
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import numpy.typing as npt
import tensorflow as tf
from tf_agents.trajectories import Trajectory
from tf_agents.typing import types

from per_tfagents._compat import forks, graphs
from per_tfagents._util import checks, console, limits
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


class Written:
    """The half of `PrioritizedReplayBuffer` that writes, and the lock under which it does so."""

    item_format: ItemFormat
    store: Store

    def _start_writing(self) -> None:
        self._lock = threading.RLock()
        # Each open recorder, with a weak reference to the observer that feeds it. A `tf.Module`
        # would take a list or a dict for a part of its checkpoints.
        self._observed: deque[tuple[Recorder, weakref.ref[Observer]]] = deque()
        self._batch_recorder: Recorder | None = None
        self._whole_writer: ItemWriter | None = None
        self._check_reuse = ReusedArrayCheck(self.item_format.fields)
        self._admit: graphs.Direct | None = None

    def observer(
        self,
        batch_size: int | None = None,
        *,
        td_error_fn: TdErrorFn | None = None,
        hindsight: Hindsight | None = None,
    ) -> Observer:
        """Returns an observer for one driver.

        Args:
            batch_size: The environment's batch size, if it is batched.
            td_error_fn: Maps a `[N, T, ...]` batch of new items to their TD errors. If given, these
                set the first priorities, as in Ape-X.
            hindsight: Stores each episode again with other goals, once it has ended.

        Raises:
            TypeError: If the buffer's spec is not a `Trajectory`.
            ValueError: If `td_error_fn` is given with a scheme that ranks, or `hindsight` does not
                fit the spec.
        """
        self.item_format.require_episodes("observer")
        if batch_size is not None:
            batch_size = checks.integer("batch_size", batch_size, 1, limits.NUM_ENVS)
        prioritize = td_error_fn and priorities_from(
            self.item_format, self.store.priority_state, td_error_fn
        )

        def open_recorder(observer: Observer) -> Recorder:
            with self._paused():
                self._close_orphans()
                recorder = self._recorder(batch_size or 1, prioritize, hindsight)
                self._observed.append((recorder, weakref.ref(observer)))
                return recorder

        return Observer(self.item_format.fields, self.store, open_recorder, batch_size)

    def _recorder(self, num_envs: int, *options: Any) -> Recorder:
        return Recorder(self.item_format, self.store, self._lock, num_envs, *options)

    def _close_orphans(self) -> None:
        """Closes the recorders whose observer is gone, since nobody can finish their episodes."""
        for recorder, observer in list(self._observed):
            if recorder.closed or observer() is None:
                self._observed.remove((recorder, observer))
                recorder.close()

    @as_written
    def add_batch(self, items: types.NestedTensorOrArray) -> tuple[()] | None:
        """Adds one step of each environment. It also works inside `tf.function`.

        Args:
            items: `[num_envs, ...]`. If the spec is not a `Trajectory`, any `sequence_length`
                consecutive steps make an item, and whole items are taken as by `add_items`.

        Returns:
            Nothing. In a graph that is an empty tuple, which the dynamic drivers need.

        Raises:
            ValueError: If the steps do not fit the spec, or break a frame stack.
        """
        item_format = self.item_format
        outer_rank = item_format.fields.outer_rank(items)
        if not item_format.episodic and (item_format.length == 1 or outer_rank != 1):
            self.add_items(items)
        elif outer_rank == 0:
            raise ValueError(
                "add_batch takes one step of each environment, with a leading batch axis. For an "
                "environment that is not batched, give the driver replay.observer() instead."
            )
        else:
            self._add_steps(items)
        return None if tf.executing_eagerly() else ()

    def _add_steps(self, batch: types.NestedTensorOrArray) -> None:
        item_format, graph_writer = self.item_format, self.store.graph_writer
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
            self.store.call_python(self._record_batch, leaves)

    def _record_batch(self, *leaves: np.ndarray) -> None:
        count = len(leaves[0])
        with self._lock:
            if self._batch_recorder is None or self._batch_recorder.closed:
                self._batch_recorder = self._recorder(count)
            if self._batch_recorder.num_envs != count:
                raise ValueError(
                    f"add_batch got {count} environments after {self._batch_recorder.num_envs}. "
                    "Give each further batch of environments its own observer(batch_size=...)."
                )
            self._batch_recorder.record(leaves)

    @as_written
    def add_episode(self, trajectory: Trajectory, priorities: npt.ArrayLike | None = None) -> None:
        """Adds a whole episode. It also works inside `tf.function`.

        Args:
            trajectory: `[steps, ...]`. If the boundary step is missing, as from
                `trajectory.from_episode`, a last action that is not terminal is dropped.
            priorities: One for each action. The default is the insert priority.

        Raises:
            ValueError: If the steps are not one episode of the spec, or a priority is not valid.
        """
        self.item_format.require_episodes("add_episode")
        self._add_whole(self._write_episode, trajectory, (), priorities)

    @as_written
    def add_items(
        self, items: types.NestedTensorOrArray, priorities: npt.ArrayLike | None = None
    ) -> None:
        """Adds independent items. It also works inside `tf.function`.

        Args:
            items: `[N, ...]` if `sequence_length` is 1, else `[N, sequence_length, ...]`. Items
                that were drawn from a buffer keep their padding, and so their masks.
            priorities: `[N]`. The default is the insert priority.

        Raises:
            ValueError: If the items do not fit the spec, or a priority is not valid.
        """
        item_format, graph_writer = self.item_format, self.store.graph_writer
        if item_format.history:
            raise ValueError("add_items cannot share frames between items: drop frame_stack.")
        time_axis = (item_format.length,) if item_format.length > 1 else ()
        if tf.executing_eagerly() or graph_writer is None:
            self._add_whole(self._write_items, items, time_axis, priorities)
            return
        leaves = item_format.fields.tensors(items, (None, *time_axis))
        if priorities is not None:
            priorities = updates.raw_priorities(tf.range(tf.shape(leaves[0])[0]), priorities)
            priorities = self.store.priority_state.admit(priorities)
        rows = item_format.packer.pack_tensors(self._as_steps(leaves, tf.reshape))
        rows = tf.reshape(rows, [-1, item_format.length, item_format.packer.width])
        graph_writer.add_rows(rows, priorities)

    def add_transitions(
        self,
        observations: types.NestedArray,
        actions: types.NestedArray,
        rewards: npt.ArrayLike,
        next_observations: types.NestedArray,
        terminated: npt.ArrayLike,
        truncated: npt.ArrayLike,
        *,
        discount: float = 1.0,
        hindsight: Hindsight | None = None,
        verbose: bool = True,
    ) -> None:
        """Adds logged episodes from plain arrays, each with an entry for each of N transitions.

        Values are cast to the spec, and axes of length 1 are ignored. An episode ends at a flag, at
        the last entry, and wherever the next entry does not start from `next_observations`. Any
        `policy_info` is zero. The arrays are read in slices, so they may be memory maps.

        Args:
            observations: `[N, ...]`, in the nest of the spec.
            actions: `[N, ...]`, likewise.
            rewards: `[N]`.
            next_observations: What each action led to.
            terminated: `[N]` flags: nothing can follow, so no value is bootstrapped.
            truncated: `[N]` flags: the episode was only cut off.
            discount: That of each step that does not terminate, as for `suite_gymnasium.load`.
            hindsight: Also adds the episodes with other goals.
            verbose: Whether a long import shows a progress bar.

        Raises:
            TypeError: If the buffer's spec is not a `Trajectory`.
            ValueError: If the lengths differ, or an array does not fit. Nothing is then written.
        """
        arrays = {
            "observations": observations,
            "actions": actions,
            "rewards": rewards,
            "next_observations": next_observations,
            "terminated": terminated,
            "truncated": truncated,
            "discount": discount,
        }
        self.add_transition_groups(lambda: [arrays], hindsight, verbose)

    def add_transition_groups(
        self, groups: Groups, hindsight: Hindsight | None, verbose: bool
    ) -> None:
        """Does what `add_transitions` does for each group of arrays, once all are checked.

        It is for this package's commands, and may change between releases.
        """
        self.item_format.require_episodes("add_transitions")
        total, axes = 0, self.item_format.stacks.writable
        for arrays in groups():
            transitions = Transitions(self.item_format, arrays)
            total, axes = total + transitions.count, transitions.check(axes)

        def stream() -> Iterator[Leaves]:
            with console.late_bar(total, "step", verbose) as bar:
                for arrays in groups():
                    for leaves, count in Transitions(self.item_format, arrays).steps():
                        yield leaves
                        bar.update(count)

        with self._paused(), contextlib.ExitStack() as stack:
            recorder = self._recorder(1, None, hindsight)
            stack.callback(recorder.abandon)
            items = total * (1 + (hindsight.goals if hindsight else 0)) // self.item_format.stride
            if items > (capacity := self.store.capacity):
                message = f"Only the last {capacity:,} of these {items:,} items fit the capacity."
                warnings.warn(message, RuntimeWarning, stacklevel=3)
            if hindsight is None and self.store.graph_writer is not None:
                self.store.graph_writer.add_stream(blocks(self.item_format, stream(), axes[0]))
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
            reshape(leaf, [count * self.item_format.length, *field.shape])
            for leaf, field in zip(leaves, self.item_format.fields.all, strict=True)
        ]

    def _add_whole(
        self,
        write: Callable[[Leaves, npt.ArrayLike | None], None],
        value: types.NestedTensor,
        inner: tuple[int, ...],
        priorities: npt.ArrayLike | None,
    ) -> None:
        """Checks `[N, *inner, ...]` values, and has `write` store them, now or from a graph."""
        fields = self.item_format.fields
        if tf.executing_eagerly():
            write(fields.stacked_arrays(value, inner), priorities)
            return
        tensors = fields.tensors(value, (None, *inner))
        if priorities is None:
            self.store.call_python(lambda *leaves: write(leaves, None), tensors)
        else:
            tensors.append(updates.as_float64(priorities))
            self.store.call_python(lambda *leaves: write(leaves[:-1], leaves[-1]), tensors)

    def _write_episode(self, leaves: Leaves, priorities: npt.ArrayLike | None) -> None:
        windows, actions, dropped = episode_windows(self.item_format, leaves)
        values = updates.given_priorities(priorities, actions, "action")
        if values is not None:
            values = values[[window.start for window in windows]]
        with self._writing_whole() as writer:
            writer.write(windows, self._admitted(values))
            if dropped:
                self.store.priority_state.dropped_actions.assign_add(dropped)

    def _write_items(self, leaves: Leaves, priorities: npt.ArrayLike | None) -> None:
        item_format, count = self.item_format, len(leaves[0])
        values = updates.given_priorities(priorities, count, "item")
        rows = item_format.packer.pack(
            self._as_steps(leaves, np.reshape), count * item_format.length
        )
        rows = rows.reshape(count, item_format.length, item_format.packer.width)
        with self._writing_whole() as writer:
            writer.write_rows(rows, self._admitted(values))

    @contextlib.contextmanager
    def _writing_whole(self) -> Iterator[ItemWriter]:
        """Yields the writer of episodes and items, once it has room."""
        with self._paused():
            self._whole_writer = self._whole_writer or self.store.writer(1)
            self._whole_writer.wait_for_room()
            yield self._whole_writer

    def _admitted(self, priorities: np.ndarray | None) -> np.ndarray | None:
        if priorities is None:
            return None
        if self._admit is None:
            admit = self.store.priority_state.admit
            self._admit = graphs.direct(admit, tf.TensorSpec([None], tf.float64))
        self.store.flush(wait=False)
        return self._admit(graphs.tensor(priorities)).numpy()

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        """Keeps all other threads' writes waiting until the block ends."""
        forks.refuse_forked_child()
        with self._lock:
            yield

    def _recorders(self) -> list[Recorder]:
        return [*(each for each, _ in self._observed), *filter(None, [self._batch_recorder])]

    def _forget_open_episodes(self) -> None:
        """Drops the steps that are waiting for the rest of their window."""
        with self._paused():
            for recorder in self._recorders():
                recorder.forget()

    def _close_writers(self) -> None:
        """Writes the waiting windows and closes the observers. After an error, it only closes."""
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
