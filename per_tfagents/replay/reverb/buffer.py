"""Prioritized replay on a Reverb server."""

from __future__ import annotations

import functools
import io
import os
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

import gin
import tensorflow as tf
from tf_agents.replay_buffers.reverb_replay_buffer import ReverbReplayBuffer
from tf_agents.typing import types
from typing_extensions import Self

from per_tfagents._compat import forks, reverb_internals
from per_tfagents._compat.trackables import CheckpointsBytes
from per_tfagents._util import checks
from per_tfagents.prioritization import schedules, schemes
from per_tfagents.prioritization.state import PriorityState
from per_tfagents.replay import pieces, saving
from per_tfagents.replay.buffer import PrioritizedReplayBuffer
from per_tfagents.replay.draws import Axes, Draws
from per_tfagents.replay.errors import ReplayTimeoutError
from per_tfagents.replay.items import strings
from per_tfagents.replay.items.item_format import ItemFormat
from per_tfagents.replay.reverb import library, opening, saves, tables
from per_tfagents.replay.reverb.connection import Connection
from per_tfagents.replay.reverb.health import Cause
from per_tfagents.replay.reverb.store import ReverbStore
from per_tfagents.replay.reverb.table_client import TableClient

DEFAULT_TIMEOUT = 60.0


@gin.configurable
class PrioritizedReverbReplayBuffer(CheckpointsBytes, PrioritizedReplayBuffer, ReverbReplayBuffer):
    """Prioritized replay on Reverb, in place of `ReverbReplayBuffer` and its table and server.

    By default it starts a server of its own, which `close` stops. The arguments that are not listed
    here are those of `PrioritizedTFReplayBuffer`, and mean the same.

    Args:
        capacity: The most items held. With `server_address` it is optional, and is checked against
            each shard.
        prioritization: The scheme. The default is `Proportional()`, at the alpha of the table if
            that already exists.
        normalize: "batch" divides the weights by the batch's largest; None leaves them.
        timeout: Seconds after which a blocked call raises `ReplayTimeoutError`, or None.
        server_address: "host:port" of a running server, or a list of shards.
        table_name: The default is "experience", or a server's only prioritized table.
        uniform_view: Also keeps a uniform table, for `as_uniform_dataset` and `snapshot`.
        port: The embedded server's port. The default is a free one.
        interface: The network interface on which the embedded server answers, such as a VPN's
            "wg0", or "all". The default is loopback. Whoever reaches the port can read and erase.
        layout: The embedded table's layout: "packed", or "columns" for stock observers. With one
            `server_address`, "episodes" reads a stock table whose items have any length. A train
            step then takes pieces of `sequence_length`.
        min_size: The embedded table cannot be sampled until it holds this many items.
        samples_per_insert: Has the embedded table hold back whichever side runs ahead.
        extra_tables: More `reverb.Table`s for the embedded server.
        restore_from: A folder for `restore`, loaded before any client can reach the server. Its
            capacity may be smaller.

    Raises:
        ValueError: If an argument is out of range, or conflicts with an existing table or a save.
        TypeError: If `data_spec` is not a nest of specs, or `prioritization` is not a scheme.
        ImportError: If Reverb is not installed.
        ReplayTimeoutError: If no server answers at `server_address`.
    """

    def __init__(
        self,
        data_spec: types.NestedSpec,
        *,
        capacity: int | None = None,
        sequence_length: int | None = None,
        prioritization: schemes.Scheme | None = None,
        beta: schedules.Beta = schedules.DEFAULT_BETA,
        gamma: float | None = None,
        normalize: str | None = "batch",
        timeout: float | None = DEFAULT_TIMEOUT,
        server_address: str | Sequence[str] | None = None,
        table_name: str | None = None,
        uniform_view: bool = False,
        stride: int = 1,
        burn_in: int = 0,
        frame_stack: int = 1,
        frame_axis: int | None = None,
        insert_priority_decay: float = 1.0,
        eta: float = 0.9,
        port: int | None = None,
        interface: str | None = None,
        layout: str = "packed",
        min_size: int = 1,
        samples_per_insert: float | None = None,
        extra_tables: Sequence[types.ReverbTable] = (),
        restore_from: str | os.PathLike[str] | None = None,
        max_string_bytes: int = strings.DEFAULT_MAX_BYTES,
    ) -> None:
        # The stock constructor is skipped: it hangs without a server, and shares one client
        # among all the buffers of a process.
        forks.refuse_forked_child()
        library.load()
        frames = frame_stack, frame_axis
        item_format = ItemFormat(
            data_spec, sequence_length, gamma, stride, *frames, max_string_bytes, burn_in
        )
        checks.one_of("normalize", normalize, ("batch", None))
        remote_only = ["episodes"] * isinstance(server_address, str)
        checks.one_of("layout", layout, ("packed", "columns", *remote_only))
        self._has_episodes = layout == "episodes"
        uniform_view = checks.boolean("uniform_view", uniform_view)
        if prioritization is not None:
            schemes.checked(prioritization)
        options = opening.ServerOptions(
            port, interface, min_size, samples_per_insert, tuple(extra_tables), restore_from
        )
        with ExitStack() as on_error:
            server = save = None
            if server_address is None:
                prioritization = prioritization or schemes.Proportional()
                table_name = table_name or tables.DEFAULT_NAME
                server, save = opening.start(
                    item_format, table_name, capacity, prioritization, layout, uniform_view, options
                )
                on_error.callback(server.close)
                server_address = server.address
            elif options != opening.ServerOptions():
                raise ValueError(
                    "port, interface, min_size, samples_per_insert, extra_tables and restore_from "
                    "set up an embedded server, so they cannot go with server_address."
                )
            addresses = [server_address] if isinstance(server_address, str) else [*server_address]
            connection = Connection(addresses, table_name or tables.DEFAULT_NAME, timeout, server)
            on_error.callback(connection.close)
            wanted = capacity, prioritization, uniform_view, self._has_episodes
            found = opening.inspect(connection, table_name, item_format, *wanted)
            with tf.device("CPU:0"):
                state = PriorityState(found.scheme, beta, normalize, insert_priority_decay, eta)
            table = TableClient(connection, found.layout, found.uniform_view)
            store = ReverbStore(item_format, table, state, found.capacity)
            if save is not None:
                saving.check_scheme_variables(save.path, save.version, state)
                store.read_client_state(save.path, save.version)
            on_error.pop_all()
        PrioritizedReplayBuffer.__init__(self, item_format, store)
        self._connection = connection
        self._wrapped_server: types.ReverbServer | None = None
        location = addresses[0], connection.table, item_format.length
        reverb_internals.set_table_location(self, reverb_internals.TableLocation(*location))

    @classmethod
    def wrap(cls, stock_buffer: ReverbReplayBuffer, **options: Any) -> Self:
        """Adopts a stock buffer's table. Its observers keep working, at their own priority.

        Args:
            stock_buffer: A `ReverbReplayBuffer` whose table is prioritized.
            **options: Constructor arguments, such as `beta`, `gamma` and `prioritization`.

        Returns:
            A prioritized buffer on the same table. Closing it leaves the server running.

        Raises:
            TypeError: If `stock_buffer` is of another type.
            ValueError: If its table is not prioritized.
        """
        if not isinstance(stock_buffer, ReverbReplayBuffer):
            raise TypeError(f"wrap takes a ReverbReplayBuffer, got {type(stock_buffer).__name__}.")
        location = reverb_internals.table_location(stock_buffer)
        layout = {} if location.sequence_length else {"layout": "episodes"}
        replay = cls(stock_buffer.data_spec, **location._asdict() | layout | options)
        replay._wrapped_server = stock_buffer.local_server
        return replay

    def draws(self, batch_size: int, uniform: bool, training: bool = False) -> Draws:
        """Returns the store's batches of this size. Of whole episodes, they are pieces."""
        if not self._has_episodes:
            return super().draws(batch_size, uniform, training)
        items = super().draws(pieces.items_for(batch_size, 1), uniform)
        steps = self.sequence_length  # They start at any step, so that every transition is trained.
        return pieces.PieceDraws(items, self.priority_state.eta, batch_size, steps, 1, steps)

    def _asked_for(
        self, batch_size: int | None, num_steps: int | None, uniform: bool, *prepare: Any
    ) -> tuple[Draws, Axes]:
        if not self._has_episodes:
            return super()._asked_for(batch_size, num_steps, uniform, *prepare)
        size, axes = self._size_and_axes(batch_size, 1)
        if num_steps is None:
            return super().draws(size, uniform), axes
        steps = checks.integer("num_steps", num_steps)
        items = functools.partial(super().draws, pieces.items_for(size, 1), uniform)
        return self._pieces(items, uniform, size, steps, steps, steps, *prepare), axes

    @property
    def py_client(self) -> types.ReverbClient:
        """The first shard's `reverb.Client`, whose calls have no time-out."""
        return self._connection.shards[0].client

    @property
    def tf_client(self) -> types.ReverbTFClient:
        """The first shard's `reverb.TFClient`, whose calls have no time-out."""
        return self._connection.shards[0].tf_client

    @property
    def local_server(self) -> types.ReverbServer | None:
        """The `reverb.Server`, if it is in this process."""
        embedded = self._connection.embedded
        return self._wrapped_server if embedded is None else embedded.server

    @property
    def server_address(self) -> str:
        """The "host:port" of the server, or of the first shard."""
        return self._connection.shards[0].address

    @property
    def table_name(self) -> str:
        """The name of the prioritized table."""
        return self._connection.table

    @property
    def timeout(self) -> float | None:
        """The seconds after which a blocked call raises `ReplayTimeoutError`, or None."""
        return self._connection.timeout

    def get_table_info(self) -> tables.TableInfo:
        """Returns Reverb's description of the table, on the first shard if there are several."""
        return self._connection.infos("reading")[0][self.table_name]

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Saves as any buffer does, once the save has been read back and found complete.

        A remote server writes its items in its own place, and only this client's state is saved.
        """
        if self._connection.embedded is None:
            self.flush()
            saves.save_remote(self._connection)
        super().save(directory)

    def restore(self, directory: str | os.PathLike[str], *, resize: bool = False) -> None:
        """Restores as any buffer does. The server restarts on its port.

        Raises:
            RuntimeError: If the server is not this buffer's own.
        """
        if self._connection.embedded is None:
            raise RuntimeError(
                f"Reverb loads items only at start-up, and the server at {self.server_address} is "
                "not ours to restart. Host it with `per-tfagents serve`, which saves and resumes."
            )
        super().restore(directory, resize=resize)

    def _to_bytes(self) -> bytes:
        """Gives a TensorFlow checkpoint a zipped save, unless a remote server keeps the items."""
        with tempfile.TemporaryDirectory(prefix="per_tfagents-") as scratch:
            self.save(saved := Path(scratch, "save"))
            if self._connection.embedded is None:
                return b""
            return Path(shutil.make_archive(str(saved), "zip", saved)).read_bytes()

    def _from_bytes(self, data: bytes) -> None:
        if data:
            with tempfile.TemporaryDirectory(prefix="per_tfagents-") as scratch:
                zipfile.ZipFile(io.BytesIO(data)).extractall(scratch)
                self.restore(scratch)

    # For this package's distributed commands. These may change between releases.

    def cancel_waits_when(self, requested: Callable[[], bool]) -> AbstractContextManager[None]:
        """Returns the connection's block."""
        return self._connection.cancel_waits_when(requested)

    def timeout_error(self, action: str, cause: str) -> ReplayTimeoutError:
        """Returns the error for a wait of the caller's own that has lasted for `timeout`."""
        return self._connection.timeout_error(action, Cause(0, cause))

    def save_requested(self) -> bool:
        """Returns whether a remote client has asked the embedded server to save."""
        embedded = self._connection.embedded
        return embedded is not None and embedded.has_checkpoint()
