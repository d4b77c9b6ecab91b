"""Carries steps from Python drivers into a buffer."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from per_tfagents.replay.items.item_format import FIRST, ItemFormat
from per_tfagents.replay.items.windows import Row, Window, Windower


class Sink(Protocol):
    """A buffer's end of one stream of items."""

    def wait_for_room(self) -> None:
        """Returns once more items may be written, or raises having changed nothing."""

    def write(self, windows: Sequence[Window], priorities: np.ndarray | None) -> None:
        """Stores the windows, at the insert priority unless `priorities` are given."""

    def flush(self) -> None:
        """Returns once all that was written can be sampled."""

    def close(self) -> None: ...


class Recorder:
    """Windows the steps of `lanes` environments and writes the items to a sink."""

    def __init__(
        self,
        item_format: ItemFormat,
        sink: Sink,
        lanes: int,
        on_dropped: Callable[[int], None],
        prioritize: Callable[[Sequence[Window]], np.ndarray] | None = None,
    ) -> None:
        self.format = item_format
        self.lanes = lanes
        self.sink = sink
        self.closed = False
        self.holding = False
        self._on_dropped = on_dropped
        self._prioritize = prioritize
        self._ready: list[Window] = []
        self._windowers = [Windower(item_format, self._ready) for _ in range(lanes)]
        self._previous: Sequence[np.ndarray] | None = None

    def record(self, leaves: Sequence[np.ndarray]) -> None:
        """Takes one step of each lane: `[lanes, ...]` leaves, or unbatched ones for one lane."""
        if self.closed:
            raise RuntimeError("This observer is closed, or its buffer is.")
        self.sink.wait_for_room()
        if self.format.stacks:
            self._check_stacks(leaves)
        dropped = push_steps(self.format, leaves, self._windowers)
        if dropped:
            self._on_dropped(dropped)
        if not self.holding:
            self.send()

    def _check_stacks(self, leaves: Sequence[np.ndarray]) -> None:
        """Checks each episode's second step against its first; a wrong stack shows there."""
        step_types = leaves[self.format.step_type].ravel()
        for lane, windower in enumerate(self._windowers):
            if windower.steps == 1 and step_types[lane] != FIRST and self._previous:
                check_stacks(self.format, self._previous, leaves, lane, lane)
        opening = FIRST in step_types or any(not windower.steps for windower in self._windowers)
        self._previous = [leaf.copy() for leaf in leaves] if opening else None

    def send(self) -> None:
        if self._ready:
            priorities = self._prioritize(self._ready) if self._prioritize else None
            windows = self._ready.copy()
            self._ready.clear()
            self.sink.write(windows, priorities)

    def flush(self) -> None:
        self.send()
        self.sink.flush()

    def forget(self) -> None:
        self._ready.clear()
        for windower in self._windowers:
            windower.forget()

    def interrupt(self) -> None:
        dropped = sum(windower.interrupt() for windower in self._windowers)
        if dropped:
            self._on_dropped(dropped)
        self.flush()

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            try:
                self.interrupt()
            finally:
                self.sink.close()


def push_steps(
    item_format: ItemFormat, leaves: Sequence[np.ndarray], windowers: Sequence[Windower]
) -> int:
    """Pushes step i of `leaves` into windower i. Returns the number of actions dropped."""
    count = len(windowers)
    rows = item_format.packer.pack(leaves, count)
    step_types = leaves[item_format.step_type].ravel().tolist()
    discounts = leaves[item_format.discount].reshape(count, -1).tolist()

    def earlier_frames(index: int) -> list[Row]:
        step = [
            leaf.reshape(count, *field.shape)[index]
            for leaf, field in zip(leaves, item_format.fields.all, strict=True)
        ]
        ages = range(item_format.history, 0, -1)
        return [Row(item_format.packer.pack(step, 1, age)[0]) for age in ages]

    dropped = 0
    for index, windower in enumerate(windowers):
        frames = functools.partial(earlier_frames, index) if item_format.history else None
        dropped += windower.push(
            Row(rows[index]), step_types[index], not any(discounts[index]), frames
        )
    return dropped


def check_stacks(
    item_format: ItemFormat,
    before: Sequence[np.ndarray],
    after: Sequence[np.ndarray],
    index_before: int,
    index_after: int,
) -> None:
    for index, stack in item_format.stacks.items():
        old = before[index].reshape(-1, *stack.field.shape)[index_before]
        new = after[index].reshape(-1, *stack.field.shape)[index_after]
        kept = stack.frames(old, 1, stack.count), stack.frames(new, 0, stack.count - 1)
        if not np.array_equal(*kept, equal_nan=True):
            raise ValueError(
                f"Field '{stack.field.name}' is not a stack of {stack.count} frames along axis "
                f"{stack.axis}, oldest first: a step's older frames differ from the step before."
            )


class Observer:
    """An observer for `PyDriver` and `train.Actor`. Get one from `replay.observer()`."""

    def __init__(self, recorder: Recorder, batch_size: int | None) -> None:
        self._recorder = recorder
        self._outer = () if batch_size is None else (batch_size,)

    def __call__(self, trajectory: Any) -> None:
        self._recorder.record(self._recorder.format.fields.arrays(trajectory, self._outer))

    @contextlib.contextmanager
    def batching(self) -> Iterator[None]:
        """Holds back the items finished inside the block, and writes them together at its end."""
        self._recorder.holding = True
        try:
            yield
        finally:
            self._recorder.holding = False
            self._recorder.send()

    def flush(self) -> None:
        """Returns once every finished item can be sampled. Unfinished windows keep waiting."""
        self._recorder.flush()

    def reset(self) -> None:
        """Ends the open episodes as `close` does, and stays usable."""
        self._recorder.interrupt()

    def close(self) -> None:
        """Writes the waiting windows and ends the observer. It may be called twice."""
        self._recorder.close()
