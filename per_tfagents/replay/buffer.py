"""The interface that both prioritized buffers have. `Written` and `Sampled` are parts of it."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import tensorflow as tf
from absl import logging
from tf_agents.replay_buffers import replay_buffer
from typing_extensions import Self

from per_tfagents._compat import forks
from per_tfagents._util import archive, checks, formats, memory
from per_tfagents.prioritization.schemes import Scheme
from per_tfagents.prioritization.state import PriorityState, Signals
from per_tfagents.replay import datasets, saving
from per_tfagents.replay.draws import Draws
from per_tfagents.replay.errors import ReplayTimeoutError, WaitCancelledError
from per_tfagents.replay.items.item_format import ItemFormat
from per_tfagents.replay.store import Counts, Store
from per_tfagents.replay.writing import Written

_HEALTH_CHECK_PERIOD = 500  # The number of eager updates or train calls between checks.


class PrioritizedReplayBuffer(Written, datasets.Sampled, replay_buffer.ReplayBuffer):
    """The type of `PrioritizedTFReplayBuffer` and `PrioritizedReverbReplayBuffer`.

    Every method may be called from any thread. On Reverb, one that waits for the server for longer
    than the buffer's `timeout` raises `ReplayTimeoutError`.

    Attributes:
        store: Where the items live. It and `item_format` are for this package's own use.
    """

    def __init__(self, item_format: ItemFormat, store: Store) -> None:
        # This skips `ReverbReplayBuffer`, which is the next base of the Reverb buffer.
        replay_buffer.ReplayBuffer.__init__(
            self, item_format.fields.spec, store.capacity, stateful_dataset=True
        )
        memory.require_mappings()
        if item_format.fields.has_strings and "experience" in store.priority_state.needs:
            raise ValueError("A scheme is compiled, so it cannot take an experience with strings.")
        self.item_format = item_format
        self.store = store
        self._start_writing()
        self._calls = itertools.count(1)
        saving.attach(self, priority_state=store.priority_state)

    @property
    def gamma(self) -> float | None:
        """The discount factor that short windows are padded for."""
        return self.item_format.gamma

    @property
    def prioritization(self) -> Scheme:
        """The scheme that turns errors into priorities."""
        return self.priority_state.scheme

    def flush(self) -> None:
        """Returns once every item finished so far can be sampled."""
        self.store.flush()

    # Reading.

    def snapshot(
        self, max_items: int, batch_size: int | None = None, *, min_coverage: float = 1.0
    ) -> tf.data.Dataset:
        """Returns a finite dataset of `(experience, info)`: distinct, uniformly chosen items.

        Args:
            max_items: The most to choose. If the buffer holds no more, all are chosen.
            batch_size: If set, elements are batches, the last of which may be shorter.
            min_coverage: On Reverb, stop once this share of the buffer is found. Finding all N
                items takes about N ln N draws, and finding 80% takes 1.6 N.

        Raises:
            ValueError: If the buffer is empty, or is on Reverb without `uniform_view`.
        """
        self.require_uniform_view("snapshot")
        max_items = checks.integer("max_items", max_items)
        checks.number("min_coverage", min_coverage, 0, 1, above=True)
        size = 256 if batch_size is None else checks.integer("batch_size", batch_size)
        dataset = self._read(min(size, self.capacity), max_items, min_coverage)
        return dataset.unbatch() if batch_size is None else dataset

    def _read(self, size: int, max_items: int | None, min_coverage: float) -> tf.data.Dataset:
        dataset, fields = self.store.read(size, max_items, min_coverage), self.item_format.fields
        if not fields.has_strings:
            return dataset
        return dataset.map(datasets.as_written(lambda *sample: fields.decode_strings(sample)))

    def num_frames(self) -> int | tf.Tensor:
        """Returns the number of items held: a tensor in the graph, and an int on Reverb."""
        self.flush()
        return self.counts().size

    def stats(self) -> dict[str, Any]:
        """Returns counters and diagnostics as plain Python values. docs/replay.md lists them."""
        self.flush()
        size, inserts = self.counts()
        summary = self.priority_state.summary(size, inserts)
        return {"size": size, "capacity": self.capacity, "inserts": inserts, **summary}

    # Priorities.

    def _update(self, tensors: list[tf.Tensor], raw: bool, signals: Signals) -> None:
        forks.refuse_forked_child()
        self.store.update(tensors, raw, signals)
        if tf.executing_eagerly():
            self.check_health()

    def rerank(self) -> None:
        """Sorts the items that have an error now, with ties to the older, and sets their priority.

        Raises:
            ValueError: If the scheme does not rank.
        """
        if self.prioritization.rerank_period is None:
            raise ValueError(f"rerank() needs RankBased, but this buffer is {self.prioritization}.")
        self.store.rerank()

    # Life cycle.

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Saves the whole buffer atomically. The intact save before it is kept as a fallback.

        Args:
            directory: The folder of the numbered saves. Other files in it are left alone.

        Raises:
            OSError: If the save cannot be written in full. The earlier saves all stay.
        """
        saves = archive.Archive(directory, formats.REPLAY)
        with self._paused(), saves.write(self.settings()) as folder:
            self.write_state(folder)
        memory.release()

    def restore(self, directory: str | os.PathLike[str], *, resize: bool = False) -> None:
        """Replaces the contents with the newest intact save.

        Args:
            directory: A folder that was given to `save`.
            resize: Allows a save of another capacity. The newest items that fit are kept, with
                their keys and priorities.

        Raises:
            FileNotFoundError: If it holds no save.
            ValueError: If every save is damaged, or the settings differ. Nothing is then changed.
        """
        with self._paused():
            save = archive.Archive(directory, formats.REPLAY).newest()
            differs = saving.needs_resizing(save.meta, self.settings(), save.path, resize)
            self.read_state(save.path, save.version, save.meta if differs else None)

    def clear(self) -> None:
        """Removes all items and waiting steps, and resets beta and the insert priority."""
        if not tf.executing_eagerly():
            self.store.call_python(self.clear, [])
            return
        with self._paused():
            self.store.clear()
            self._forget_open_episodes()

    def close(self) -> None:
        """Writes the waiting windows, and closes the observers. It may be called twice.

        An in-graph buffer stays readable. A Reverb buffer ends its threads, and its own server.
        """
        with self._paused():
            try:
                self._close_writers()
            except (ReplayTimeoutError, WaitCancelledError) as error:
                logging.warning("Closing with items unsent. %s", error)
            finally:
                self.store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # For this package's training, checkpoints and commands. These may change between releases.

    @property
    def priority_state(self) -> PriorityState:
        """Beta's step, the insert priority and the counters."""
        return self.store.priority_state

    @property
    def stride(self) -> int:
        """Every `stride`-th action starts an item."""
        return self.item_format.stride

    def draws(self, batch_size: int, uniform: bool, training: bool = False) -> Draws:
        """Returns the store's batches of this size."""
        return self.store.draws(batch_size, uniform, training)

    def require_uniform_view(self, purpose: str) -> None:
        """Raises `ValueError`, naming `purpose`, if items cannot be drawn uniformly."""
        if not self.store.has_uniform_view:
            raise ValueError(f"{purpose} needs a Reverb buffer made with uniform_view=True.")

    def counts(self) -> Counts:
        """Returns the items held and the items inserted, without waiting for writers."""
        return self.store.counts()

    def check_health(self) -> None:
        """Counts a train call, and now and then lets the diagnostics warn."""
        if next(self._calls) % _HEALTH_CHECK_PERIOD == 0:
            self.priority_state.diagnostics.summary(*self.counts())

    def settings(self) -> dict[str, Any]:
        """Returns what must be the same in the buffer that opens a save."""
        shared = saving.describe(self.item_format, self.capacity, self.prioritization)
        return shared | self.store.settings()

    def write_state(self, folder: Path) -> None:
        """Saves into an empty folder. A remote server's items are not included."""
        with self._paused():
            self.store.save(folder)

    def read_state(
        self, folder: Path, version: int, other_size: dict[str, Any] | None = None
    ) -> None:
        """Loads what that version of `write_state` saved. The caller has compared `settings`.

        `other_size` has the save's settings, if its capacity differs.
        """
        with self._paused():
            self.store.restore(folder, version, other_size)
            self._forget_open_episodes()

    def cancel_waits_when(self, requested: Callable[[], bool]) -> AbstractContextManager[None]:
        """Returns a block in which blocked calls raise `WaitCancelledError` once `requested()`."""
        return nullcontext()
