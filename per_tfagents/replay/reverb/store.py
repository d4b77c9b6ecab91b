"""The `Store` that keeps items in a Reverb table."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from per_tfagents._compat import graphs
from per_tfagents.prioritization.state import PriorityState, Signals
from per_tfagents.replay import saving, updates
from per_tfagents.replay.draws import Draws
from per_tfagents.replay.items.item_format import ItemFormat
from per_tfagents.replay.reverb import layouts, priorities, readers, saves, tables
from per_tfagents.replay.reverb.draws import Snapshots
from per_tfagents.replay.reverb.overlap import OverlappingDraws
from per_tfagents.replay.reverb.table_client import TableClient
from per_tfagents.replay.reverb.writer import ReverbItemWriter
from per_tfagents.replay.store import Counts, Store, Surveyed

_RANKS_FILE = "ranks.npz"


class ReverbStore(Store):
    """Joins the table's writers, readers and updates. `Store` describes each method."""

    def __init__(
        self, item_format: ItemFormat, table: TableClient, state: PriorityState, capacity: int
    ) -> None:
        lacking = {"age", "episode_step"} & {*state.needs}
        if lacking and not isinstance(table.layout, layouts.PackedLayout):
            raise ValueError(
                f"The scheme needs {min(lacking)!r}, which only the packed layout has."
            )
        self.capacity = capacity
        self.priority_state = state
        self.priorities = priorities.PriorityWriter(table, state, capacity)
        self._format = item_format
        self._table = table
        self._connection = table.connection
        self._updates: dict[Hashable, graphs.Direct] = {}
        self._decoders: dict[Hashable, Any] = {}
        self.has_uniform_view = len(table.names) > 1
        self._snapshots = Snapshots(table, item_format) if self.has_uniform_view else None

    # Writing.

    def writer(self, num_envs: int) -> ReverbItemWriter:
        """Returns a writer with streams of its own."""
        self._connection.require_usable()
        insert_priority = self.priority_state.insert_priority
        return ReverbItemWriter(self._table, self._format, insert_priority, num_envs)

    def call_python(self, function: Callable[..., object], arguments: list[tf.Tensor]) -> None:
        """Traces the call. A graph keeps its Python calls in order by itself."""
        self._connection.in_graph(function, arguments, [])

    def flush(self, wait: bool = True) -> None:
        """Sends the writers' unfinished bursts, and may wait until the servers confirm them."""
        if wait:
            self._table.flush()
        else:
            self._table.send_waiting_items()

    # Drawing.

    def draws(self, batch_size: int, uniform: bool, training: bool) -> Draws:
        """Returns draws that wait while the table cannot be sampled."""
        self._connection.require_usable()
        parts = self._table, self.priority_state, self.priorities, self._decoders
        return OverlappingDraws(*parts, self.capacity, batch_size, uniform)

    def read(self, batch_size: int, max_items: int | None, min_coverage: float) -> tf.data.Dataset:
        """Draws from the uniform view until it has enough distinct items. Reverb lists none."""
        if max_items is None:
            raise ValueError(
                "A prioritized Reverb table has no single deterministic pass. Use snapshot() "
                "instead."
            )
        assert self._snapshots is not None
        self.flush()
        return self._snapshots.take(max_items, batch_size, min_coverage)

    def survey(self) -> Iterator[Surveyed]:
        """Draws until it has seen every item, and takes those that it has seen out of the draw."""
        if self._connection.embedded is None:
            raise RuntimeError(
                "The items are on a remote server, whose priorities this would spoil."
            )
        self.flush()
        table, layout, (size, inserts) = self._table, self._table.layout, self.counts()
        reader, seen = readers.Reader(table, 256, alpha=1.0), set[int]()
        while len(seen) < size:
            keys, _, _, priority, draws, *data = reader.read_unseen(seen)
            if not len(keys):
                continue
            table.send_priorities(keys, np.zeros(len(keys)))
            tensors = tuple(map(tf.constant, data))
            yield (
                tf.nest.map_structure(np.asarray, layout.decode(tensors)[0]),
                {
                    "priority": priority,
                    "times_sampled": draws - 1,
                    "age": inserts - 1 - layout.insert_indices(tensors).numpy(),
                    "episode_step": layout.episode_steps(tensors).numpy(),
                },
            )

    # Priorities.

    def update(self, tensors: Sequence[tf.Tensor], raw: bool, signals: Signals) -> None:
        """Runs the update once, within the time-out. A traced one outlives a restart by itself."""
        if not tf.executing_eagerly():
            self._trace_update(raw, tensors, signals)
            return
        inputs = [*tensors, *(tf.nest.flatten(signals) if signals else ())]
        kind = raw, *((dtype, shape[1:]) for dtype, shape in graphs.signature(inputs))
        if kind not in self._updates:
            specs = tf.nest.map_structure(
                lambda x: tf.TensorSpec([None, *x.shape[1:]], x.dtype), (tensors, dict(signals))
            )
            self._updates[kind] = graphs.direct(functools.partial(self._trace_update, raw), *specs)
        self.flush(wait=False)
        run = functools.partial(self._updates[kind].flat, *inputs)
        # A progress that stands still allows a long sort, but not an endless one.
        self._connection.run(run, "updating priorities in", progress=lambda: 0)

    def _trace_update(self, raw: bool, tensors: Sequence[tf.Tensor], signals: Signals) -> None:
        keys, values, mask = updates.by_item(*tensors, raw=raw, eta=self.priority_state.eta)
        if raw:
            self.priorities.set_priorities(keys, values, mask)
        else:
            self.priorities.set_errors(keys, values, mask, signals)

    def rerank(self) -> None:
        """Sorts the ranks, once the servers have every item."""
        self.flush()
        self.priorities.rerank()

    # Counting.

    def counts(self) -> Counts:
        """Asks the servers."""
        self._connection.workers.raise_background_error()
        return self._table.counts()

    # Life cycle.

    def settings(self) -> dict[str, Any]:
        """Returns the first shard's settings."""
        return tables.settings(self._connection.infos("reading")[0], self._connection.table)

    def save(self, folder: Path) -> None:
        """Saves this client's state, and the items if the server is embedded."""
        if self._connection.embedded is not None:
            self.flush()
            saves.save_embedded(self._connection, folder)
        saving.write(folder, priority_state=self.priority_state)
        if self.priorities.ranks is not None:
            self.priorities.ranks.save(folder / _RANKS_FILE)

    def restore(self, folder: Path, version: int, other_size: dict[str, Any] | None) -> None:
        """Loads this client's state. An embedded server restarts with the saved items."""
        self._connection.require_usable()
        saving.check_scheme_variables(folder, version, self.priority_state)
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
        saving.read(folder, version, priority_state=self.priority_state)
        if self.priorities.ranks is not None:
            self.priorities.ranks.restore(folder / _RANKS_FILE)

    def clear(self) -> None:
        """Empties the table, also of other clients' items."""
        self.flush()
        self._table.remove_all_items()
        self.priority_state.reset()
        if self.priorities.ranks is not None:
            self.priorities.ranks.reset()

    def close(self) -> None:
        """Closes the connection, and raises a background error that nobody has seen yet."""
        if not self._connection.closed:
            try:
                self._connection.workers.raise_background_error()
            finally:
                self._table.close()
