"""Writes windows made in Python into the in-graph buffer, many to a call."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from per_tfagents._compat import graphs
from per_tfagents.replay.in_graph.core import Core
from per_tfagents.replay.items.item_format import ItemFormat
from per_tfagents.replay.items.windows import Row, Window

_MAX_CALL_BYTES = 1 << 22


def call_size(count: int) -> int:
    """Rounds up to one of a few sizes, since XLA compiles once for each."""
    size = 8
    while size < count:
        size *= 8
    return size


def largest_call(row_bytes: int) -> int:
    return call_size(min(_MAX_CALL_BYTES // max(row_bytes, 1), 4096) // 8 + 1)


class InGraphSink:
    """A row's `place` is its entry for `Core.commit`. One sink serves all of a buffer's streams."""

    def __init__(self, item_format: ItemFormat, core: Core) -> None:
        self._format = item_format
        self._core = core
        self._device = core.storage.size.device
        self._row_head = 0  # As of our last write.
        self._limit = max(largest_call(item_format.packer.width), call_size(item_format.rows))
        self._calls: dict[int, graphs.Direct] = {}

    def write(self, windows: Sequence[Window], priorities: np.ndarray | None) -> None:
        storage, width = self._core.storage, self._format.rows
        if priorities is None:
            priorities = np.full(len(windows), np.nan)
        done = 0
        while done < len(windows):
            # A paused stream's rows may be close to being overwritten. Store those again.
            stale = self._row_head - storage.ring // 2
            rows: list[Row] = []
            items: list[list[int]] = []
            for window in windows[done : done + self._limit]:
                if len(rows) + width > self._limit:
                    break
                oldest = window.rows[0].place
                again = oldest is None or 0 < oldest <= stale
                for row in window.rows:
                    if again or row.place is None:
                        rows.append(row)
                        row.place = -len(rows)
                places = [row.place for row in window.rows]
                items.append(places + places[-1:] * (width - len(places)))
            self._commit(rows, items, priorities[done : done + len(items)])
            done += len(items)

    def _commit(self, rows: list[Row], items: list[list[int]], priorities: np.ndarray) -> None:
        size = call_size(max(len(rows), len(items)))
        data = np.zeros((size, self._format.packer.width), np.uint8)
        for index, row in enumerate(rows):
            data[index] = row.data
            row.place = None  # Until it is stored.
        entries = np.zeros((size, self._format.rows), np.int64)
        entries[: len(items)] = items
        values = np.zeros(size)
        values[: len(items)] = priorities
        arguments = [graphs.tensor(array) for array in (data, entries, values)]
        if size not in self._calls:
            self._calls[size] = graphs.Direct(
                self._core.commit.get_concrete_function(*arguments), self._device
            )
        base = int(self._calls[size].flat(*arguments)[0].numpy())
        self._row_head = base + len(rows)
        for index, row in enumerate(rows):
            row.place = base + index + 1

    def wait_for_room(self) -> None:
        pass

    def flush(self) -> None:
        pass

    def close(self) -> None:
        pass
