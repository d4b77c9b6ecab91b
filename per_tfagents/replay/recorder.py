"""Carries one stream of steps, through windows, to a store's writer."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from per_tfagents._compat import forks
from per_tfagents.replay.hindsight import Hindsight
from per_tfagents.replay.items.item_format import ItemFormat
from per_tfagents.replay.items.steps import Leaves, StepStreams
from per_tfagents.replay.items.windows import Window
from per_tfagents.replay.relabelling import Relabeller
from per_tfagents.replay.store import Store

FirstPriorities = Callable[[Sequence[Window]], np.ndarray]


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
