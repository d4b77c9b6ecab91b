"""Prioritized replay on a Reverb server."""

from __future__ import annotations

import functools
import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import gin
import numpy as np
import tensorflow as tf
from absl import logging
from tf_agents.replay_buffers import reverb_replay_buffer

from per_tfagents._util import archive, checks, formats
from per_tfagents.prioritization import schedules, schemes
from per_tfagents.replay import buffer as base
from per_tfagents.replay.errors import ReplayTimeoutError
from per_tfagents.replay.items.item_format import ItemFormat
from per_tfagents.replay.ledger import Ledger, checked_scheme
from per_tfagents.replay.reverb_backend import inspection, layouts, library, sampling, tables
from per_tfagents.replay.reverb_backend.connection import Connection
from per_tfagents.replay.reverb_backend.feed import Backend, ReverbFeed
from per_tfagents.replay.reverb_backend.ranks import Ranks
from per_tfagents.replay.reverb_backend.server import EmbeddedServer
from per_tfagents.replay.reverb_backend.sink import ReverbSink


@gin.configurable
class PrioritizedReverbReplayBuffer(
    base.PrioritizedReplayBuffer, reverb_replay_buffer.ReverbReplayBuffer
):
    """Prioritized replay on Reverb. By default it starts a server of its own."""

    def __init__(
        self,
        data_spec: Any,
        *,
        capacity: int | None = None,
        sequence_length: int | None = None,
        prioritization: schemes.Scheme | None = None,
        beta: schedules.Beta = 0.4,
        gamma: float | None = None,
        normalize: str | None = "batch",
        timeout: float | None = 60.0,
        server_address: str | Sequence[str] | None = None,
        table_name: str | None = None,
        uniform_view: bool = False,
        stride: int = 1,
        frame_stack: int = 1,
        insert_priority_decay: float = 1.0,
        eta: float = 0.9,
        port: int | None = None,
        layout: str = "packed",
        min_size: int = 1,
        samples_per_insert: float | None = None,
        extra_tables: Sequence[Any] = (),
        restore_from: str | os.PathLike[str] | None = None,
    ) -> None:
        """Starts a server, or connects to existing ones.

        Args:
          data_spec: The spec of one step, usually `agent.collect_data_spec`.
          capacity: The most items held. With `server_address` it is optional, and is checked
            against each shard.
          sequence_length: Steps in an item: by default 2 for a `Trajectory`, and otherwise 1.
          prioritization: The scheme. The default is `Proportional()`, at the alpha of the table
            if that already exists.
          beta: The exponent of the importance weights, a float or a `LinearSchedule`.
          gamma: The agent's discount factor. Needed if `sequence_length` is above 2.
          normalize: "batch" divides the weights by the batch's largest; None leaves them.
          timeout: Seconds after which a blocked call raises `ReplayTimeoutError`, or None.
          server_address: "host:port" of a running server, or a list of shards.
          table_name: The default is "experience", or a server's only prioritized table.
          uniform_view: Also keep a uniform table, for `as_uniform_dataset` and `snapshot`.
          stride: Every `stride`-th action of an episode starts an item.
          frame_stack: Observations are stacks of this many frames; each is stored once.
          insert_priority_decay: Multiplies the insert priority at each update.
          eta: The share of the maximum in a sequence's error; the mean has the rest.
          port: The embedded server's port. The default is a free one.
          layout: The embedded table's: "packed", or "columns" for stock observers.
          min_size: The embedded table cannot be sampled until it holds this many items.
          samples_per_insert: Has the embedded table hold back whichever side runs ahead.
          extra_tables: More `reverb.Table`s for the embedded server.
          restore_from: A folder for `restore`, loaded before any client can reach the server.
        """
        # The stock constructor is skipped: it hangs without a server, and shares one client
        # among all the buffers of a process.
        library.load()
        item_format = ItemFormat(data_spec, sequence_length, gamma, stride, frame_stack)
        checks.one_of("normalize", normalize, ("batch", None))
        checks.one_of("layout", layout, ("packed", "columns"))
        if prioritization is not None:
            checked_scheme(prioritization)
        make_ledger = functools.partial(
            Ledger,
            beta=beta,
            normalize=normalize,
            insert_priority_decay=insert_priority_decay,
            eta=eta,
        )
        embedded = save = None
        if server_address is None:
            item_format.require_gamma()
            prioritization = prioritization or schemes.Proportional()
            kind: Any = layouts.PackedLayout if layout == "packed" else layouts.ColumnLayout
            table_name = table_name or tables.DEFAULT_NAME
            own_tables = tables.make(
                table_name,
                kind(item_format).signature(),
                checks.integer("capacity", capacity),
                prioritization.alpha,
                min_size,
                samples_per_insert,
                uniform_view,
            )
            all_tables = [*own_tables, *extra_tables]
            if restore_from is not None:
                save = archive.Archive(restore_from, formats.REPLAY).newest()
                planned = {table.name: table.info for table in all_tables}
                ours = base.settings(item_format, capacity, prioritization)
                archive.require_same(
                    save.meta, ours | tables.settings(planned, table_name), save.path
                )
            embedded = EmbeddedServer(all_tables, port, save.path / "tables" if save else None)
            server_address = embedded.address
        elif (port, min_size, samples_per_insert, len(extra_tables), restore_from) != (
            None,
            1,
            None,
            0,
            None,
        ):
            raise ValueError(
                "port, min_size, samples_per_insert, extra_tables and restore_from set up an "
                "embedded server, so they cannot go with server_address."
            )
        addresses = [server_address] if isinstance(server_address, str) else list(server_address)
        connection = Connection(addresses, table_name or tables.DEFAULT_NAME, timeout)
        connection.embedded = embedded
        found = inspection.inspect(
            connection, table_name, item_format, capacity, prioritization, uniform_view
        )
        with tf.device("CPU:0"):
            ledger = make_ledger(found.scheme)
        self._set_up(item_format, found.capacity, ledger)
        self._embedded = embedded
        self._wrapped_server: Any = None
        self._connection = connection
        self._has_uniform_view = found.uniform_view
        self._backend = Backend(connection, found.layout, ledger, self._make_ranks())
        self._snapshots = sampling.Snapshots(self._backend, self._without_lone_time_axis)
        self._table_name = connection.table
        self._sequence_length = item_format.length
        self._server_address = addresses[0]
        if save is not None:
            self._restore_client_state(save.path)

    def _make_ranks(self) -> Ranks | None:
        scheme = self.prioritization
        if not isinstance(scheme, schemes.RankBased):
            return None
        floor, cap = schemes.priority_bounds(scheme.alpha)
        bound = functools.partial(np.clip, a_min=floor, a_max=cap)
        return Ranks(self._connection, self.capacity, scheme.rerank_period, bound)

    @classmethod
    def wrap(cls, stock_buffer: reverb_replay_buffer.ReverbReplayBuffer, **options: Any) -> Self:
        """Adopts a stock buffer's table. Its observers keep working, at their own priority.

        Args:
          stock_buffer: A `ReverbReplayBuffer` whose table is prioritized.
          **options: Constructor arguments, such as `beta`, `gamma` and `prioritization`.
        """
        if not isinstance(stock_buffer, reverb_replay_buffer.ReverbReplayBuffer):
            raise TypeError(f"wrap takes a ReverbReplayBuffer, got {type(stock_buffer).__name__}.")
        if not stock_buffer._sequence_length:
            raise ValueError("wrap needs a buffer with a fixed sequence_length, not None.")
        replay = cls(
            stock_buffer.data_spec,
            sequence_length=stock_buffer._sequence_length,
            server_address=stock_buffer._server_address,
            table_name=stock_buffer._table_name,
            **options,
        )
        replay._wrapped_server = stock_buffer.local_server
        return replay

    @property
    def py_client(self) -> Any:
        return self._connection.shards[0].client

    @property
    def tf_client(self) -> Any:
        return self._connection.shards[0].tf_client

    @property
    def local_server(self) -> Any:
        return self._wrapped_server if self._embedded is None else self._embedded.server

    @property
    def server_address(self) -> str:
        """Of the first shard, if there are several."""
        return self._server_address

    @property
    def table_name(self) -> str:
        return self._table_name

    def get_table_info(self) -> Any:
        """Of the first shard, if there are several."""
        return self._connection.infos("reading")[0][self._table_name]

    def flush(self) -> None:
        self._connection.flush()

    def _num_frames(self) -> int:
        self.flush()
        return self._connection.counts()[0]

    def _counts(self) -> tuple[int, int]:
        return self._connection.counts()

    def stats(self) -> dict[str, Any]:
        self.flush()
        return super().stats()

    def _require_uniform_view(self, purpose: str) -> None:
        if not self._has_uniform_view:
            raise ValueError(f"{purpose} needs a Reverb buffer made with uniform_view=True.")

    @property
    def timeout(self) -> float | None:
        return self._connection.timeout

    def timeout_error(self, action: str, cause: str) -> ReplayTimeoutError:
        return self._connection.give_up(action, (0, cause))

    def save_requested(self) -> bool:
        return self._embedded is not None and self._embedded.has_checkpoint()

    def cancel_waits_when(self, requested: Callable[[], bool]) -> Any:
        return self._connection.cancel_waits_when(requested)

    def write_state(self, folder: Path) -> None:
        (self._save if self._embedded else self._save_client_state)(folder)

    def read_state(self, folder: Path, version: int) -> None:
        (self._restore if self._embedded else self._restore_client_state)(folder)

    # Writing.

    def _sink(self, lanes: int) -> ReverbSink:
        self._connection.require_usable()
        names = [self._table_name]
        if self._has_uniform_view:
            names.append(tables.uniform_name(self._table_name))
        layout, priority = self._backend.layout, self._ledger.insert_priority
        return ReverbSink(self._connection, layout, self._format, names, priority, lanes)

    def add_batch(self, items: Any) -> None:
        """Adds one step of each environment of a batch. It also works inside `tf.function`."""
        if not self._format.episodic:
            self.add_items(items)
            return
        self._format.require_gamma()
        fields = self._format.fields
        if tf.executing_eagerly():
            self._record(*fields.arrays(items, (fields.leading_size(items),)))
        else:
            tf.numpy_function(self._record, fields.tensors(items, (None,)), [])

    def _record(self, *leaves: np.ndarray) -> None:
        recorder = self._own_recorder("batch", len(leaves[0]))
        if recorder.lanes != len(leaves[0]):
            raise ValueError(
                f"add_batch got {len(leaves[0])} environments after {recorder.lanes}. Give each "
                "further batch of environments its own observer(batch_size=...)."
            )
        recorder.record(leaves)

    def _admit(self, priorities: np.ndarray) -> np.ndarray:
        self._connection.send_waiting_items()  # At the insert priority that they were made under.
        return super()._admit(priorities)

    def _add_item_tensors(self, leaves: list[tf.Tensor], priorities: tf.Tensor | None) -> None:
        def add(*arrays: np.ndarray) -> None:
            self._add_item_arrays(arrays[: len(leaves)], None if priorities is None else arrays[-1])

        tf.numpy_function(add, leaves if priorities is None else [*leaves, priorities], [])

    # Reading.

    def _endless_dataset(
        self, batch_size: int, shape: Callable[..., base.Sample], uniform: bool
    ) -> tf.data.Dataset:
        self._connection.require_usable()
        if uniform:
            self._require_uniform_view("as_uniform_dataset")
        return sampling.endless(self._backend, batch_size, shape, uniform)

    def _ordered_dataset(self, batch_size: int, shape: Callable[..., Any]) -> tf.data.Dataset:
        raise ValueError(
            "A prioritized Reverb table has no single deterministic pass. Use snapshot() instead."
        )

    def _snapshot(self, max_items: int, batch_size: int, coverage: float) -> tf.data.Dataset:
        self._require_uniform_view("snapshot")
        self.flush()
        return self._snapshots.take(max_items, batch_size, coverage)

    def _feed(self, batch_size: int) -> ReverbFeed:
        return ReverbFeed(self._backend, batch_size)

    # Priorities.

    def _apply_errors(self, keys: tf.Tensor, errors: tf.Tensor, wanted: tf.Tensor) -> None:
        unknown = tf.fill(tf.shape(keys), tf.constant(np.nan, tf.float64))
        self._backend.write(self._backend.from_errors(keys, errors, wanted, unknown))

    def _apply_priorities(self, keys: tf.Tensor, values: tf.Tensor, wanted: tf.Tensor) -> None:
        self._connection.write_priorities(*self._backend.from_priorities(keys, values, wanted))

    def _run_update(self, call: Callable[[], Any]) -> None:
        self._connection.send_waiting_items()
        # A constant progress allows a long re-rank, but not an endless one.
        self._connection.retrying(call, "updating priorities in", progress=lambda: 0)

    def _rerank(self) -> None:
        assert self._backend.ranks is not None
        self.flush()
        self._backend.ranks.rerank()

    # Life cycle.

    def _clear(self) -> None:
        self.flush()
        self._forget_waiting_steps()
        names = [self._table_name, tables.uniform_name(self._table_name)]
        for shard in self._connection.shards:
            for name in names[: 1 + self._has_uniform_view]:
                self._connection.run(functools.partial(shard.client.reset, name), "clearing")
        self._connection.start_afresh()
        self._ledger.reset()
        if self._backend.ranks is not None:
            self._backend.ranks.reset()

    def _settings(self) -> dict[str, Any]:
        infos = self._connection.infos("reading")[0]
        return super()._settings() | tables.settings(infos, self._table_name)

    def _save(self, path: Path) -> None:
        self.flush()
        self._save_client_state(path)
        try:
            for shard in self._connection.shards:
                written = self._connection.run(
                    shard.client.checkpoint, "saving", None, lambda: None
                )
                if self._embedded is None:
                    logging.info("The server at %s saved its items in %s.", shard.address, written)
                else:
                    shutil.move(written, path / "tables")
        finally:
            if self._embedded is not None:
                self._embedded.discard_checkpoints()

    def _save_client_state(self, path: Path) -> None:
        tf.train.Checkpoint(ledger=self._ledger).write(str(path / "variables"))
        if self._backend.ranks is not None:
            self._backend.ranks.save(path / "ranks.npz")

    def restore(self, directory: str | os.PathLike[str]) -> None:
        """Replaces the contents with the newest intact save. The server restarts on its port."""
        if self._embedded is None:
            raise RuntimeError(
                f"Reverb loads items only at start-up, and the server at {self._server_address} is "
                "not ours to restart. Host it with `per-tfagents serve`, which saves and resumes."
            )
        super().restore(directory)

    def _restore(self, path: Path) -> None:
        assert self._embedded is not None
        if not (path / "tables").is_dir():
            raise ValueError(f"{path} holds no items: it was saved from a remote server.")
        self._forget_waiting_steps()
        for recorder in self._streams.all():
            recorder.sink.close()
        self._embedded.restart(path / "tables")
        self._connection.start_afresh()
        self._restore_client_state(path)

    def _restore_client_state(self, path: Path) -> None:
        tf.train.Checkpoint(ledger=self._ledger).read(str(path / "variables")).assert_consumed()
        if self._backend.ranks is not None:
            self._backend.ranks.restore(path / "ranks.npz")

    def close(self) -> None:
        """Writes the waiting windows, and stops the server if it is ours. May be called twice."""
        if self._connection.closed:
            return
        self._connection.require_usable()
        try:
            super().close()
        except ReplayTimeoutError as error:
            logging.warning("Closing with items unsent. %s", error)
        finally:
            for recorder in self._streams.all():
                recorder.closed = True
                recorder.sink.close()
            self._connection.close()
            if self._embedded is not None:
                self._embedded.stop()
