"""Turns checked steps into windows: it checks frame stacks, packs rows and groups them."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from per_tfagents.replay.items.item_format import FIRST, LAST, MID, ItemFormat

Leaves = Sequence[np.ndarray]  # For each field, the values of N steps.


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


class Block(NamedTuple):
    """Consecutive rows of a stream, and the windows that end in them."""

    rows: np.ndarray  # `[R, width]`
    items: np.ndarray  # `[N, rows]` padded indices of those. A negative one is of an earlier block.
    starts: np.ndarray  # `[N]` places in their episodes.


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
            self._finish(range(length, 1, -1), acts_last=False)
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
        self._finish(range(self._format.length - 1, 0 if self._terminal else 1, -1), self._terminal)
        return int(not self._terminal and self._format.length > 1)

    def replace_rows(self, rows: Iterable[Row]) -> None:
        """Swaps the open episode's newest rows for the same steps, packed in another way."""
        self._rows.clear()
        self._rows.extend(rows)

    def forget(self) -> None:
        """Drops the open episode, with the windows that it has not finished."""
        self._rows.clear()
        self.steps = 0

    def _finish(self, lengths: range, acts_last: bool) -> None:
        for length in lengths:
            self._emit(length, acts_last)
        self.forget()

    def _emit(self, length: int, acts_last: bool = False) -> None:
        start = self.steps - length
        if self._format.starts_an_item(start, length - 1 + acts_last):
            self._ready.append(Window(list(self._rows)[-length - self._format.history :], start))


class StepStreams:
    """The open episodes of `num_envs` environments, which each send one step at a time.

    Attributes:
        ready: The finished windows, in order, until the owner takes them out.
    """

    def __init__(self, item_format: ItemFormat, num_envs: int) -> None:
        self.ready: list[Window] = []
        self._format = item_format
        self._windowers = [Windower(item_format, self.ready) for _ in range(num_envs)]
        self._axes = item_format.stacks.writable  # The choices that fit all steps so far.
        self._last_stacks: dict[int, np.ndarray] = {}
        # While several choices fit, these steps may have to be packed again.
        self._recent: collections.deque[Leaves] = collections.deque(maxlen=item_format.length)

    @property
    def axes(self) -> int:
        """The choice of frame axes that steps are packed with now."""
        return self._axes[0]

    def push(self, leaves: Leaves) -> int:
        """Takes one step of each environment, and returns the number of actions dropped.

        Raises:
            ValueError: If a frame stack does not follow from the one before. Nothing has changed.
        """
        if self._format.history:
            self._check_stacks(leaves)
        return _push(self._format, leaves, self._windowers, self._axes[0])

    def _check_stacks(self, leaves: Leaves) -> None:
        frame_stacks = self._format.stacks
        stacks = frame_stacks.as_bytes(leaves, len(self._windowers))
        step_types = leaves[self._format.step_type].ravel().tolist()
        continuing = [
            bool(windower.steps) and step_type != FIRST
            for windower, step_type in zip(self._windowers, step_types, strict=True)
        ]
        if any(continuing):
            used = self._axes[0]
            self._axes = frame_stacks.choices_that_fit(
                self._axes, self._last_stacks, stacks, np.array(continuing)
            )
            if self._axes[0] != used:
                self._pack_again()
        self._last_stacks = stacks
        if len(self._axes) > 1:
            self._recent.append([leaf.copy() for leaf in leaves])

    def _pack_again(self) -> None:
        """Moves the waiting steps to the new choice of axes, which they are known to fit."""
        count, axes = len(self._windowers), self._axes[0]
        for env, windower in enumerate(self._windowers):
            if windower.steps:
                steps = list(self._recent)[-windower.steps :]
                rows = [Row(self._format.packer.pack(step, count, 0, axes)[env]) for step in steps]
                earlier = _earlier_frames(self._format, steps[0], count, env, axes)
                windower.replace_rows(earlier + rows)

    def end_episodes(self) -> int:
        """Ends the open episodes where they stand, and returns the number of actions dropped."""
        return sum(windower.end_episode() for windower in self._windowers)

    def forget(self) -> None:
        """Drops the open episodes and the finished windows."""
        self.ready.clear()
        for windower in self._windowers:
            windower.forget()


def episode_windows(item_format: ItemFormat, leaves: Leaves) -> tuple[list[Window], int, int]:
    """Cuts a time-stacked episode into windows.

    Returns:
        The windows, the episode's number of actions, and the number of those that were dropped.

    Raises:
        ValueError: If the steps are not one whole episode.
    """
    step_types = leaves[item_format.step_type]
    count = len(step_types)
    has_boundary = count > 1 and step_types[-1] == LAST
    actions = count - has_boundary
    next_step_types = leaves[item_format.fields.index("next_step_type")]
    ends = has_boundary or (count > 0 and next_step_types[-1] == LAST)
    if not ends or LAST in step_types[:actions] or FIRST in step_types[1:]:
        raise ValueError(
            "add_episode takes one whole episode. It ends with its boundary step (step_type "
            f"{LAST}), or, as from trajectory.from_episode, with a next_step_type of {LAST}. Got "
            f"step types {np.array2string(step_types, threshold=12)}."
        )
    stacks = item_format.stacks.as_bytes(leaves, count)
    axes = item_format.stacks.choices_that_fit(
        item_format.stacks.writable,
        {index: stack[:-1] for index, stack in stacks.items()},
        {index: stack[1:] for index, stack in stacks.items()},
    )
    windows: list[Window] = []
    windower = Windower(item_format, windows)
    _push(item_format, leaves, [windower] * count, axes[0])
    dropped = windower.end_episode()
    return windows, int(actions), dropped


def blocks(item_format: ItemFormat, stream: Iterable[Leaves], axes: int) -> Iterator[Block]:
    """Does what a `Windower` does, for many steps at once. Each episode has its boundary step."""
    history, packer, before = item_format.history, item_format.packer, 0
    for leaves in stream:
        step_types = leaves[item_format.step_type]
        index, is_first = np.arange(len(step_types)), step_types == FIRST
        steps = index + 1 - np.maximum.accumulate(np.where(is_first, index, -before))
        rows, before = packer.pack(leaves, len(index), 0, axes), steps[-1]
        if history and (firsts := index[is_first]).size:
            own = [leaf[firsts] for leaf in leaves]
            earlier = [packer.pack(own, len(firsts), age, axes) for age in range(history, 0, -1)]
            rows = np.insert(rows, np.tile(firsts, history), np.concatenate(earlier), 0)
        # A step ends one whole window, and a boundary step also all the shorter ones.
        longest = np.minimum(steps, item_format.length)
        counts = np.where(step_types == LAST, longest - 1, longest == item_format.length)
        ends = np.repeat(index, counts)
        lengths = longest[ends] - np.arange(len(ends)) + (np.cumsum(counts) - counts)[ends]
        starts = steps[ends] - lengths
        is_due = item_format.starts_an_item(starts, lengths - 1)
        last = (index + history * np.cumsum(is_first))[ends[is_due], None]
        first = last - lengths[is_due, None] + 1 - history
        yield Block(rows, np.minimum(first + np.arange(item_format.rows), last), starts[is_due])


def _push(item_format: ItemFormat, leaves: Leaves, windowers: Sequence[Windower], axes: int) -> int:
    """Pushes step i of `leaves` into windower i, and returns the number of actions dropped."""
    count = len(windowers)
    rows = item_format.packer.pack(leaves, count, 0, axes)
    step_types, discounts = [MID] * count, [[1.0]] * count
    if item_format.episodic:
        step_types = leaves[item_format.step_type].ravel().tolist()
        discounts = leaves[item_format.discount].reshape(count, -1).tolist()
    dropped = 0
    for index, windower in enumerate(windowers):
        frames = None
        if item_format.history:
            frames = functools.partial(_earlier_frames, item_format, leaves, count, index, axes)
        terminal = not any(discounts[index])
        dropped += windower.push(Row(rows[index]), step_types[index], terminal, frames)
    return dropped


def _earlier_frames(
    item_format: ItemFormat, leaves: Leaves, count: int, index: int, axes: int
) -> list[Row]:
    """Returns a row for each of the older frames of step `index`, the oldest first."""
    step = [
        leaf.reshape(count, *field.shape)[index]
        for leaf, field in zip(leaves, item_format.fields.all, strict=True)
    ]
    ages = range(item_format.history, 0, -1)
    return [Row(item_format.packer.pack(step, 1, age, axes)[0]) for age in ages]
