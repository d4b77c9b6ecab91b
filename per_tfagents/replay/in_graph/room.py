"""Keeps the ring of steps long enough for the buffer to hold its capacity.

How many rows an item takes depends on the data: short episodes have more boundary steps and first
frames, and relabelled or copied items share no steps. Room for the worst case would be several
times the memory that long episodes of images need, so the ring grows when it has to.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager

import numpy as np
import tensorflow as tf

from per_tfagents._compat import graphs
from per_tfagents._util import memory
from per_tfagents.replay.in_graph.programs import Programs
from per_tfagents.replay.sharing import Runner

_SPARE_SHARE = 0.01  # A ring with less to spare would have to be checked too often.
_GROWTH = 1.125  # Every program is compiled again for a longer ring.


class Room:
    """Is asked before rows are written, by a thread that holds the gate's lock.

    Args:
        programs: The buffer's state.
        run: Runs its programs.
        may_grow: Whether the ring may grow. One that cannot gives a warning when it is too short.
        exclusive: Returns a block that has the variables to itself.

    Attributes:
        safe_head: Until the ring's head passes this, no row that an item needs is overwritten.
    """

    def __init__(
        self,
        programs: Programs,
        run: Runner[Programs],
        may_grow: bool,
        exclusive: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.safe_head = graphs.variable(0, tf.int64, "safe_head")
        self._programs = programs
        self._run = run
        self._may_grow = may_grow
        self._exclusive = exclusive
        self._ring = self._safe_head = 0  # Both are 0 while they are not known.
        self._has_warned = False
        item_format = programs.item_format
        in_a_short_episode = item_format.episodic * (item_format.stride + item_format.history + 1)
        self._worst_case = programs.storage.capacity * max(item_format.rows, in_a_short_episode)

    def forget(self) -> None:
        """Takes note that the variables are being replaced."""
        self._ring = 0
        self._set_safe_head(0)

    def make(self, rows: int, items: int) -> None:
        """Makes room for this many rows, which come with at least this many items."""
        head = int(graphs.read(self._programs.storage.row_head))
        self.keep(head, head + rows, items)

    def keep(self, oldest: int, end: int, items: int) -> None:
        """Makes room for items that need the rows from the serial `oldest` up to `end`."""
        storage = self._programs.storage
        ring = self._ring = self._ring or int(storage.ring)
        if oldest + ring < self._safe_head:
            self._set_safe_head(oldest + ring)
        if end <= self._safe_head:
            return
        if end <= ring or ring >= self._worst_case:
            self._set_safe_head(ring if end <= ring else oldest + ring)
            return
        if items < storage.capacity:
            staying = graphs.tensor(np.int64(storage.capacity - items))
            oldest = min(oldest, int(self._run(Programs.oldest_row, staying)))
        needed = min(end - oldest, self._worst_case)
        if needed > (1 - _SPARE_SHARE) * ring:
            ring = self._reserve(int(_GROWTH * max(needed, ring)) + 1)
        self._set_safe_head(max(oldest + ring, end + int(_SPARE_SHARE * ring)))
        if needed > ring and not self._has_warned:
            self._has_warned = True
            limit = "there is no memory for more" if self._may_grow else "that is its step_capacity"
            warnings.warn(
                f"The buffer holds fewer than {storage.capacity:,} items, since they need over "
                f"{ring:,} steps, and {limit}.",
                RuntimeWarning,
                stacklevel=2,
            )

    def require(self, rows: int) -> None:
        """Makes the ring this long for a graph that cannot ask later, unless its length is set."""
        if self._reserve(rows) < rows and self._may_grow:
            raise ValueError(
                f"The buffer cannot grow inside this function, and has no memory for the {rows:,} "
                "steps that its items may need. Lower its capacity, or set its step_capacity."
            )

    def _reserve(self, rows: int) -> int:
        """Makes the ring this long, if it may grow and the memory allows it. Returns its length."""
        programs = self._programs
        is_wanted = self._may_grow and int(programs.storage.ring) < rows < 2**31
        if is_wanted and rows * programs.item_format.step_bytes < memory.available_bytes():
            with self._exclusive():
                self._ring = 0
                graphs.direct(lambda: programs.grow(rows))()  # Ctrl-C cannot split one call.
        return int(programs.storage.ring)

    def _set_safe_head(self, head: int) -> None:
        self._safe_head = head
        self.safe_head.assign(graphs.tensor(np.int64(head)), read_value=False)
