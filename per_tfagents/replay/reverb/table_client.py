"""The experience table as one client sees it, over all shards."""

from __future__ import annotations

import functools
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Generic, TypeVar

import numpy as np
import tensorflow as tf

from per_tfagents.replay.reverb import health, tables
from per_tfagents.replay.reverb.connection import BrokenCallError, Connection
from per_tfagents.replay.reverb.layouts import Layout
from per_tfagents.replay.store import Counts

if TYPE_CHECKING:
    from per_tfagents.replay.reverb.readers import Reader
    from per_tfagents.replay.reverb.writer import ReverbItemWriter

_SYNC_SECONDS = 1.0

_Member = TypeVar("_Member")


class _Registry(Generic[_Member]):
    """A weak set to which one thread may add while another goes through it."""

    def __init__(self) -> None:
        self._members: weakref.WeakSet[_Member] = weakref.WeakSet()
        self._lock = threading.Lock()

    def add(self, member: _Member) -> None:
        with self._lock:
            self._members.add(member)

    def __iter__(self) -> Iterator[_Member]:
        with self._lock:
            return iter(list(self._members))


class TableClient:
    """Counts the table's inserts, sends it priorities, and knows its open writers and readers.

    Attributes:
        names: The table's name, and that of its uniform view if it has one.
        inserts: The items ever inserted. Ours count at once, and others' within a second.
    """

    def __init__(self, connection: Connection, layout: Layout, uniform_view: bool) -> None:
        self.connection = connection
        self.layout = layout
        self.names = [connection.table, tables.uniform_name(connection.table)][: 1 + uniform_view]
        self.writers: _Registry[ReverbItemWriter] = _Registry()
        self.readers: _Registry[Reader] = _Registry()
        self.inserts = 0
        self._synced_at = time.monotonic()
        self.counts()

    def send_waiting_items(self) -> None:
        """Makes what was written before a draw or an update reach the table before it."""
        for writer in self.writers:
            writer.send_what_fits()

    def flush(self) -> None:
        """Returns once all that was written can be sampled."""
        for writer in self.writers:
            writer.flush()

    def counts(self) -> Counts:
        """Asks the servers for the items held and the items ever inserted."""
        generation = self.connection.generation
        return self._count(self.connection.infos("reading"), generation)

    def _count(self, infos: list[tables.ServerInfo], generation: int) -> Counts:
        ours = [info[self.connection.table] for info in infos]
        counts = Counts(sum(info.current_size for info in ours), sum(map(tables.inserts, ours)))
        if generation == self.connection.generation:
            self.inserts = max(self.inserts, counts.inserts)
        return counts

    def insert_count(self) -> int:
        """Returns `inserts`, and now and then has it updated in the background."""
        if (now := time.monotonic()) - self._synced_at > _SYNC_SECONDS:
            self._synced_at = now
            self.connection.workers.in_background(self._sync)
        return self.inserts

    def _sync(self) -> None:
        generation = self.connection.generation
        infos, cause = health.check_health(self.connection.shards)
        if cause is None:
            self._count(infos, generation)

    def start_afresh(self) -> None:
        """Takes note that the table's contents have been replaced."""
        self.connection.infos("reading")  # If there was a restart, this notices it first.
        self.connection.start_afresh()
        self.inserts = 0
        self.counts()

    def remove_all_items(self) -> None:
        """Empties the table and its uniform view."""
        for shard in self.connection.shards:
            for name in self.names:
                self.connection.run(functools.partial(shard.client.reset, name), "clearing")
        self.start_afresh()

    def send_priorities(
        self, keys: np.ndarray, priorities: np.ndarray, abandoned: Callable[[], bool] = bool
    ) -> None:
        """Sends every key to every shard, which ignores those that it does not hold."""
        updates = dict(zip(keys.tolist(), priorities.tolist(), strict=True))

        def send() -> None:
            try:
                for shard in self.connection.shards:
                    shard.client.mutate_priorities(self.connection.table, updates)
            except RuntimeError as error:
                raise BrokenCallError(f"The update broke off: {error}") from error

        self.connection.retrying(send, "updating priorities in", abandoned)

    @property
    def updates_can_stick(self) -> bool:
        """Whether traced updates use Reverb's op, which retries for ever and cannot be cancelled.

        It holds one of TensorFlow's few threads meanwhile. So it is used only where the server
        cannot die on its own, or where there is no time-out to keep.
        """
        return self.connection.embedded is not None or self.connection.timeout is None

    def write_priorities(
        self, keys: tf.Tensor, priorities: tf.Tensor, abandoned: Callable[[], bool] = bool
    ) -> list[tf.Operation]:
        """Traces an update, and returns its ops."""
        connection = self.connection
        with tf.device("CPU:0"):
            if self.updates_can_stick:
                return [
                    shard.tf_client.update_priorities(connection.table, keys, priorities)
                    for shard in connection.shards
                ]
            send = functools.partial(self.send_priorities, abandoned=abandoned)
            return [connection.in_graph(send, [keys, priorities], [])]

    def close(self) -> None:
        """Closes the writers, the readers and the connection."""
        for writer in self.writers:
            writer.close()
        for reader in self.readers:
            reader.close()
        self.connection.close()
