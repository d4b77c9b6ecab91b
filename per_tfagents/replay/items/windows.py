"""Cuts one environment's steps into items."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from per_tfagents.replay.items.item_format import FIRST, LAST, ItemFormat


class Row:
    """A packed step. A sink notes in `place` where it put the row, to store it only once."""

    __slots__ = ("data", "place")

    def __init__(self, data: np.ndarray) -> None:
        self.data = data
        self.place: Any = None


class Window(NamedTuple):
    """The rows of one item, without padding, and the index of the action that starts it."""

    rows: list[Row]
    start: int


def padded_rows(window: Window, item_format: ItemFormat) -> list[np.ndarray]:
    rows = [row.data for row in window.rows]
    return rows + rows[-1:] * (item_format.rows - len(rows))


class Windower:
    """Takes steps in order and appends each window to `ready` as soon as it is known."""

    def __init__(self, item_format: ItemFormat, ready: list[Window]) -> None:
        self._format = item_format
        self._ready = ready
        self._rows: collections.deque[Row] = collections.deque(maxlen=item_format.rows)
        self._terminal = False
        self.steps = 0  # In the open episode.

    def push(
        self,
        row: Row,
        step_type: int,
        terminal: bool,
        earlier_frames: Callable[[], Iterable[Row]] | None,
    ) -> int:
        """Adds a step, and returns the number of actions dropped (0 or 1)."""
        dropped = self.interrupt() if step_type == FIRST else 0
        if not self.steps:
            if step_type == LAST:
                return dropped
            if earlier_frames:
                self._rows.extend(earlier_frames())
        self._rows.append(row)
        self.steps += 1
        self._terminal = terminal
        length = self._format.length
        if step_type == LAST:
            self._finish(range(length, 1, -1))
        else:
            self._emit(length)
        return dropped

    def interrupt(self) -> int:
        """Ends an episode whose boundary step did not come. Returns the actions dropped.

        After a terminal step the missing observation does not matter. Otherwise the last action
        has no known result, and its observation ends the earlier windows.
        """
        if not self.steps:
            return 0
        self._finish(range(self._format.length - 1, 0 if self._terminal else 1, -1))
        return int(not self._terminal and self._format.length > 1)

    def forget(self) -> None:
        self._rows.clear()
        self.steps = 0

    def _finish(self, lengths: range) -> None:
        for length in lengths:
            self._emit(length)
        self.forget()

    def _emit(self, length: int) -> None:
        start = self.steps - length
        if start >= 0 and start % self._format.stride == 0:
            self._ready.append(Window(list(self._rows)[-length - self._format.history :], start))
