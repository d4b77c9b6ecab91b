"""The `Backend` that keeps items in a Reverb table."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from per_tfagents._compat import graphs
from per_tfagents.prioritization.state import PriorityState
from per_tfagents.replay import stored_names, updates
from per_tfagents.replay.backend import Counts, Draws
from per_tfagents.replay.items.item_format import ItemFormat
from per_tfagents.replay.reverb_backend import priorities, sampling, saves, tables
from per_tfagents.replay.reverb_backend.batch_source import ReverbBatchSource, SharingBatchSource
from per_tfagents.replay.reverb_backend.table_client import TableClient
from per_tfagents.replay.reverb_backend.writer import ReverbItemWriter


class ReverbBackend:
    """Joins the table's writers, readers and updates. `Backend` describes each method."""

    graph_writer = None  # Reverb has only a Python writer.
    keys_are_small = False

    def __init__(
        self, item_format: ItemFormat, table: TableClient, state: PriorityState, capacity: int
    ) -> None:
        self.capacity = capacity
        self.priority_state = state
        self.priorities = priorities.writer_for(table, state, capacity)
        self._format = item_format
        self._table = table
        self._connection = table.connection
        self._updates: dict[Hashable, graphs.Direct] = {}
        self._sampler = sampling.Sampler(table, state, self.priorities)
        self._snapshots = sampling.Snapshots(table, item_format) if len(table.names) > 1 else None

    # Writing.

    def open_writer(self, num_envs: int) -> ReverbItemWriter:
        """Returns a writer with streams of its own."""
        self._connection.require_usable()
        insert_priority = self.priority_state.insert_priority
        return ReverbItemWriter(self._table, self._format, insert_priority, num_envs)

    def call_python(self, function: Callable[..., object], arguments: list[tf.Tensor]) -> None:
        """Traces the call. A graph keeps its Python calls in order by itself."""
        self._connection.in_graph(function, arguments, [])

    def send_waiting_items(self) -> None:
        """Sends the writers' unfinished bursts."""
        self._table.send_waiting_items()

    def flush(self) -> None:
        """Waits until the servers have confirmed every item."""
        self._table.flush()

    # Drawing.

    def draws(self, batch_size: int, uniform: bool) -> Draws:
        """Returns functions that draw, and that wait while the table cannot be sampled."""
        self._connection.require_usable()
        return self._sampler.draws(batch_size, uniform)

    def batch_source(
        self, batch_size: int, uniform: bool, beside_others: bool
    ) -> ReverbBatchSource:
        """Returns a source whose reads and updates run beside the compiled step."""
        kind = SharingBatchSource if beside_others else ReverbBatchSource
        parts = self._table, self.priority_state, self.priorities
        return kind(*parts, batch_size, self.capacity, self._format.fields, uniform)

    def ordered_dataset(self, batch_size: int) -> tf.data.Dataset:
        """Raises `ValueError`, since Reverb cannot list its items."""
        raise ValueError(
            "A prioritized Reverb table has no single deterministic pass. Use snapshot() instead."
        )

    def snapshot(self, max_items: int, batch_size: int, min_coverage: float) -> tf.data.Dataset:
        """Draws from the uniform view until it has enough distinct items."""
        assert self._snapshots is not None
        self.flush()
        return self._snapshots.take(max_items, batch_size, min_coverage)

    def require_uniform_view(self, purpose: str) -> None:
        """Raises `ValueError` if the servers have no uniform table."""
        if self._snapshots is None:
            raise ValueError(f"{purpose} needs a Reverb buffer made with uniform_view=True.")

    # Priorities.

    def update(self, tensors: Sequence[tf.Tensor], raw: bool) -> None:
        """Runs the update once, within the time-out. A traced one outlives a restart by itself."""
        if not tf.executing_eagerly():
            self._trace_update(raw, *tensors)
            return
        kind = raw, *((dtype, shape[1:]) for dtype, shape in graphs.signature(tensors))
        if kind not in self._updates:
            specs = [tf.TensorSpec([None, *x.shape[1:]], x.dtype) for x in tensors]
            self._updates[kind] = graphs.direct(functools.partial(self._trace_update, raw), *specs)
        self.send_waiting_items()
        run = functools.partial(self._updates[kind].flat, *tensors)
        # A progress that stands still allows a long sort, but not an endless one.
        self._connection.run(run, "updating priorities in", progress=lambda: 0)

    def _trace_update(self, raw: bool, *tensors: tf.Tensor) -> None:
        keys, values, mask = updates.by_item(*tensors, raw=raw, eta=self.priority_state.eta)
        if raw:
            self.priorities.set_priorities(keys, values, mask)
        else:
            unknown = tf.fill(tf.shape(keys), tf.constant(np.nan, tf.float64))
            self.priorities.write(self.priorities.prepare(keys, values, mask, unknown))

    def rerank(self) -> None:
        """Sorts the ranks, once the servers have every item."""
        self.flush()
        self.priorities.rerank()

    # Counting.

    def counts(self) -> Counts:
        """Asks the servers."""
        self._connection.workers.raise_background_error()
        return self._table.counts()

    def num_frames(self) -> int:
        """Asks the servers, once they have every item."""
        self.flush()
        return self.counts().size

    # Life cycle.

    def settings(self) -> dict[str, Any]:
        """Returns the first shard's settings."""
        return tables.settings(self._connection.infos("reading")[0], self._connection.table)

    def write_state(self, folder: Path) -> None:
        """Saves this client's state, and the items if the server is embedded."""
        if self._connection.embedded is not None:
            self.flush()
            saves.save_embedded(self._connection, folder)
        stored_names.write(folder, priority_state=self.priority_state)
        self.priorities.save(folder)

    def read_state(self, folder: Path, version: int, other_size: dict[str, Any] | None) -> None:
        """Loads this client's state. An embedded server restarts with the saved items."""
        self._connection.require_usable()
        stored_names.check_scheme_variables(folder, version, self.priority_state)
        if (server := self._connection.embedded) is not None:
            capacity = None if other_size is None else self.capacity
            with saves.opened(folder, version, self._connection.table, capacity) as checkpoint:
                for writer in self._table.writers:
                    writer.close()
                try:
                    server.restart(checkpoint)
                finally:
                    self._table.start_afresh()
        self.read_client_state(folder, version)

    def read_client_state(self, folder: Path, version: int) -> None:
        """Loads all that is not on the server."""
        stored_names.read(folder, version, priority_state=self.priority_state)
        self.priorities.restore(folder)

    def clear(self) -> None:
        """Empties the table, also of other clients' items."""
        self.flush()
        self._table.remove_all_items()
        self.priority_state.reset()
        self.priorities.reset()

    def cancel_waits_when(self, requested: Callable[[], bool]) -> AbstractContextManager[None]:
        """Returns the connection's block."""
        return self._connection.cancel_waits_when(requested)

    def close(self) -> None:
        """Closes the connection, and raises a background error that nobody has seen yet."""
        if not self._connection.closed:
            try:
                self._connection.workers.raise_background_error()
            finally:
                self._table.close()
