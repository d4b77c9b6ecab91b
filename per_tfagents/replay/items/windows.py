"""Cuts one environment's packed steps into windows."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from per_tfagents.replay.items.item_format import FIRST, LAST, ItemFormat


class Row:
    """A packed step, which several windows may share. Rows are equal only to themselves.

    Attributes:
        serial: The row's number in the in-graph buffer, or -1 until it has been stored there.
    """

    __slots__ = ("data", "serial")

    def __init__(self, data: np.ndarray) -> None:
        self.data = data
        self.serial = -1


class Window(NamedTuple):
    """The rows of one item, without padding, and the index of the action that starts it."""

    rows: list[Row]
    start: int


class Windower:
    """Takes steps in order, and appends each window to `ready` as soon as it is known.

    Attributes:
        steps: The number of steps in the open episode, or 0 between episodes.
    """

    def __init__(self, item_format: ItemFormat, ready: list[Window]) -> None:
        self._format = item_format
        self._ready = ready
        self._rows: collections.deque[Row] = collections.deque(maxlen=item_format.rows)
        self._terminal = False
        self.steps = 0

    def push(
        self,
        row: Row,
        step_type: int,
        terminal: bool,
        earlier_frames: Callable[[], Iterable[Row]] | None,
    ) -> int:
        """Adds a step, and returns the number of actions dropped (0 or 1).

        Args:
            row: The step.
            step_type: `FIRST`, `MID` or `LAST`.
            terminal: Whether its discount is 0.
            earlier_frames: Gives the rows of its older frames, which an episode's start needs.
        """
        dropped = self.end_episode() if step_type == FIRST else 0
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

    def end_episode(self) -> int:
        """Ends an episode whose boundary step did not come. Returns the actions dropped.

        After a terminal step the missing observation does not matter. Otherwise the last action
        has no known result, and its observation ends the earlier windows.
        """
        if not (self.steps and self._format.episodic):
            self.forget()
            return 0
        self._finish(range(self._format.length - 1, 0 if self._terminal else 1, -1))
        return int(not self._terminal and self._format.length > 1)

    def replace_rows(self, rows: Iterable[Row]) -> None:
        """Swaps the open episode's newest rows for the same steps, packed in another way."""
        self._rows.clear()
        self._rows.extend(rows)

    def forget(self) -> None:
        """Drops the open episode, with the windows that it has not finished."""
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
