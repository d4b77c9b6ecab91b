"""The place where a buffer's items live.

`PrioritizedReplayBuffer` checks arguments and cuts steps into windows, and leaves the rest to a
`Store`. To add a kind of storage, subclass `Store` in a folder of its own, beside `in_graph/` and
`reverb/`, and subclass the buffer with a constructor that builds it.

That constructor makes an `ItemFormat` from the spec and the window's settings, and a
`PriorityState` from the scheme and beta. The two do all that is the same for every store:

- An item is `item_format.rows` rows of `item_format.packer.width` bytes. A `Window` may have fewer,
  and `item_format.padded` fills it up. Store which rows are real, or how many.
- Draw item i with chance p_i^alpha / sum_k p_k^alpha. `item_format.unpack` turns the drawn rows
  into experience and a mask, and `sample_info.weighted` adds the importance weights.
- An update from errors is `usable_mask`, then ranks if the scheme has a `rerank_period`, then
  `apply_scheme`, and then `clip_and_track_max`, all of `priority_state`. One from raw priorities
  leaves out the two in the middle. A key of an evicted item changes nothing, and of repeated keys
  the last wins.
- A save includes `priority_state`. `saving` has functions that write, check and read it.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from per_tfagents.prioritization.state import PriorityState, Signals
from per_tfagents.replay.draws import Draws
from per_tfagents.replay.items.windows import Block, Window

# Items as arrays, and their "priority", "times_sampled", "age" and "episode_step", or else NaN.
Surveyed = tuple[Any, dict[str, np.ndarray]]


class Counts(NamedTuple):
    """The number of items held, and the number inserted since the last `clear`."""

    size: int
    inserts: int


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
    """Stores arrays whole. Without one, all writes go through Python, a step at a time."""

    def check_num_envs(self, count: int | None) -> None:
        """Raises `ValueError` unless `add_steps` takes this many environments."""

    def add_steps(self, leaves: list[tf.Tensor]) -> None:
        """Takes one step of each environment, and stores the windows that they finish."""

    def add_stream(self, blocks: Iterable[Block]) -> None:
        """Eagerly stores the consecutive blocks of one stream."""

    def add_rows(self, rows: tf.Tensor, priorities: tf.Tensor | None) -> None:
        """Does what `ItemWriter.write_rows` does."""


class Store(abc.ABC):
    """Writes, draws, updates, reads, counts, saves and restores the items of one buffer.

    The buffer never writes while `clear`, `save` or `restore` runs. Any other method may be called
    from any thread at any time, so the store must keep those safe.

    Attributes:
        capacity: The most items held.
        priority_state: Screens and clips every priority, and gives the importance weights.
        keys_are_small: Whether the top byte of every key is 0.
        has_uniform_view: Whether items can be drawn uniformly, and read.
        graph_writer: What takes traced writes, if the store can make them in a graph.
    """

    capacity: int
    priority_state: PriorityState
    keys_are_small = False
    has_uniform_view = True
    graph_writer: GraphWriter | None = None

    @abc.abstractmethod
    def writer(self, num_envs: int) -> ItemWriter:
        """Returns a writer for a stream in which this many environments take turns."""

    @abc.abstractmethod
    def call_python(self, function: Callable[..., object], arguments: list[tf.Tensor]) -> None:
        """Traces a call of `function` on arrays, in order with the store's other traced ops."""

    @abc.abstractmethod
    def flush(self, wait: bool = True) -> None:
        """Sends what was written, at the present insert priority. `wait` waits until it is in."""

    @abc.abstractmethod
    def draws(self, batch_size: int, uniform: bool, training: bool) -> Draws:
        """Returns batches of one size. Those for `training` are drawn only inside `Draws.run`."""

    @abc.abstractmethod
    def update(self, tensors: Sequence[tf.Tensor], raw: bool, signals: Signals) -> None:
        """Applies a user's update before anything can see the priorities, or traces it.

        Args:
            tensors: The arguments of `updates.by_item`.
            raw: Whether the values are priorities, and not errors.
            signals: What the scheme needs besides the errors.
        """

    @abc.abstractmethod
    def rerank(self) -> None:
        """Sorts all items by their errors, and gives each the priority of its rank."""

    @abc.abstractmethod
    def read(self, batch_size: int, max_items: int | None, min_coverage: float) -> tf.data.Dataset:
        """Returns batches of distinct items.

        With `max_items` they are chosen uniformly, and have no lone time axis. Without, they are
        all items, oldest first, which a store may refuse with `ValueError`.
        """

    @abc.abstractmethod
    def survey(self) -> Iterator[Surveyed]:
        """Yields all items in batches, for analysis. It may spoil the priorities."""

    @abc.abstractmethod
    def counts(self) -> Counts:
        """Returns the counts as they stand, without waiting for writers."""

    @abc.abstractmethod
    def settings(self) -> dict[str, Any]:
        """Returns the store's own settings that a save depends on, as JSON values."""

    @abc.abstractmethod
    def save(self, folder: Path) -> None:
        """Saves the items and `priority_state` into an empty folder, or raises `OSError`."""

    @abc.abstractmethod
    def restore(self, folder: Path, version: int, other_size: dict[str, Any] | None) -> None:
        """Loads what that version of `save` wrote. A refusal must change nothing.

        `other_size` has the save's settings if its capacity differs. The newest items are kept.
        """

    @abc.abstractmethod
    def clear(self) -> None:
        """Removes all items, and resets `priority_state`."""

    @abc.abstractmethod
    def close(self) -> None:
        """Ends the store's threads and connections. It may be called twice."""
