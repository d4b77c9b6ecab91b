"""What a buffer needs from the place where its items live.

`PrioritizedReplayBuffer` checks arguments and cuts steps into windows, and leaves the rest to a
`Backend`. To add a kind of storage, implement this protocol in a folder of its own, beside
`in_graph/` and `reverb_backend/`, and subclass the buffer with a constructor that builds it.

That constructor makes an `ItemFormat` from the spec and the window's settings, and a
`PriorityState` from the scheme and beta. The two do all that is the same for every backend:

- An item is `item_format.rows` rows of `item_format.packer.width` bytes. A `Window` may have fewer,
  and `item_format.padded` fills it up. Store which rows are real, or how many.
- Draw item i with chance p_i^alpha / sum_k p_k^alpha. `item_format.unpack` turns the drawn rows
  into experience and a mask, and `sample_info.weighted` adds the importance weights.
- An update from errors is `usable_mask`, then ranks if the scheme has a `rerank_period`, then
  `apply_scheme`, and then `clip_and_track_max`, all of `priority_state`. One from raw priorities
  leaves out the two in the middle. A key of an evicted item changes nothing, and of repeated keys
  the last wins.
- A save includes `priority_state`. `stored_names` has functions that write, check and read it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import tensorflow as tf
from tf_agents.typing import types

from per_tfagents.prioritization.state import PriorityState
from per_tfagents.replay.batch_source import BatchSource
from per_tfagents.replay.items.windows import Window
from per_tfagents.replay.sample_info import Sample, SampleInfo


class Counts(NamedTuple):
    """The number of items held, and the number inserted since the last `clear`."""

    size: int
    inserts: int


class Axes(NamedTuple):
    """Whether a caller wants the batch axis and the time axis. One that it does not has size 1."""

    batch: bool = True
    time: bool = True

    def shape(self, experience: types.NestedTensor, info: SampleInfo) -> Sample:
        """Drops the other axes of a `[B, T, ...]` batch."""
        if not self.time:
            experience = tf.nest.map_structure(lambda x: tf.squeeze(x, 1), experience)
        if not self.batch:
            return tf.nest.map_structure(lambda x: tf.squeeze(x, 0), (experience, info))
        return experience, info


class Draws(NamedTuple):
    """The ways to draw batches of one size.

    Attributes:
        in_graph: Traces a draw of a `[B, T, ...]` batch.
        eagerly: Draws a batch now.
        announce_graph: Must be called before a graph that `in_graph` has traced can run.
    """

    in_graph: Callable[[], Sample]
    eagerly: Callable[[Axes], Sample]
    announce_graph: Callable[[], object] = lambda: None

    def once(self, axes: Axes) -> Sample:
        """Draws a batch now, or traces that."""
        if tf.executing_eagerly():
            return self.eagerly(axes)
        self.announce_graph()
        return axes.shape(*self.in_graph())


class ItemWriter(Protocol):
    """Stores the items of one stream, in order. The buffer calls it from one thread at a time.

    Where `priorities` is None, or one of them is NaN, an item gets the insert priority.
    """

    def wait_for_room(self) -> None:
        """Returns once more items may be written, or raises having changed nothing."""

    def write(self, windows: Sequence[Window], priorities: np.ndarray | None) -> None:
        """Stores windows, which may share rows with each other and with earlier ones."""

    def write_rows(self, rows: np.ndarray, priorities: np.ndarray | None) -> None:
        """Stores independent items, packed as `[N, rows, width]`. They have no frame stacks."""

    def flush(self) -> None:
        """Returns once all that was written can be sampled."""

    def close(self) -> None:
        """Drops what is still unsent."""


class GraphWriter(Protocol):
    """Stores tensors without leaving the graph. Without one, traced writes go through Python."""

    def check_num_envs(self, count: int | None) -> None:
        """Raises `ValueError` unless `add_steps` takes this many environments."""

    def add_steps(self, leaves: list[tf.Tensor]) -> None:
        """Takes one step of each environment, and stores the windows that they finish."""

    def add_rows(self, rows: tf.Tensor, priorities: tf.Tensor | None) -> None:
        """Does what `ItemWriter.write_rows` does."""


class Backend(Protocol):
    """Writes, draws, updates, counts, saves and restores the items of one buffer.

    The buffer never writes while `clear`, `write_state` or `read_state` runs. Any other method may
    be called from any thread at any time, so the backend must keep those safe.

    Attributes:
        capacity: The most items held.
        keys_are_small: Whether the top byte of every key is 0.
        priority_state: Screens and clips every priority, and gives the importance weights.
    """

    capacity: int
    keys_are_small: bool
    priority_state: PriorityState

    @property
    def graph_writer(self) -> GraphWriter | None:
        """What takes traced writes, if the backend can store them in a graph."""

    # Writing.

    def open_writer(self, num_envs: int) -> ItemWriter:
        """Returns a writer for a stream in which this many environments take turns."""

    def call_python(self, function: Callable[..., object], arguments: list[tf.Tensor]) -> None:
        """Traces a call of `function` on arrays, in order with the backend's other traced ops."""

    def send_waiting_items(self) -> None:
        """Gives the items written so far the present insert priority, without a long wait."""

    def flush(self) -> None:
        """Returns once all that any writer has written can be sampled."""

    # Drawing.

    def draws(self, batch_size: int, uniform: bool) -> Draws:
        """Returns functions that draw batches, by priority or uniformly."""

    def batch_source(self, batch_size: int, uniform: bool, beside_others: bool) -> BatchSource:
        """Returns what a train round draws from and reports to.

        Args:
            batch_size: The number of items in a batch.
            uniform: Whether the weighted draws must be those of uniform replay.
            beside_others: Whether the round has other sources too. The handle must then be empty,
                and `run` must take any function.
        """

    def ordered_dataset(self, batch_size: int) -> tf.data.Dataset:
        """Returns every item once, oldest first, or raises `ValueError` if that cannot be done."""

    def snapshot(self, max_items: int, batch_size: int, min_coverage: float) -> tf.data.Dataset:
        """Returns batches of distinct, uniformly chosen items, without a lone time axis."""

    def require_uniform_view(self, purpose: str) -> None:
        """Raises `ValueError`, naming `purpose`, if items cannot be drawn uniformly."""

    # Priorities.

    def update(self, tensors: Sequence[tf.Tensor], raw: bool) -> None:
        """Applies an update before anything can see the priorities, or traces it.

        Args:
            tensors: The arguments of `updates.by_item`.
            raw: Whether the values are priorities, and not errors.
        """

    def rerank(self) -> None:
        """Sorts all items by their errors, and gives each the priority of its rank."""

    # Counting.

    def counts(self) -> Counts:
        """Returns the counts as they stand, without waiting for writers."""

    def num_frames(self) -> int | tf.Tensor:
        """Returns the size once all writes have arrived, in the type of the stock buffer's."""

    # Life cycle.

    def settings(self) -> dict[str, Any]:
        """Returns the backend's own settings that a save depends on, as JSON values."""

    def write_state(self, folder: Path) -> None:
        """Saves the items and `priority_state` into an empty folder, or raises `OSError`."""

    def read_state(self, folder: Path, version: int, other_size: dict[str, Any] | None) -> None:
        """Loads what that version of `write_state` saved. A refusal must change nothing.

        `other_size` has the save's settings if its capacity differs. The newest items are kept.
        """

    def clear(self) -> None:
        """Removes all items, and resets `priority_state`."""

    def cancel_waits_when(self, requested: Callable[[], bool]) -> AbstractContextManager[None]:
        """Returns a block in which blocked calls raise `WaitCancelledError` once `requested()`."""

    def close(self) -> None:
        """Ends the backend's threads and connections. It may be called twice."""
