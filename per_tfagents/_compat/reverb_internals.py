"""The private parts of Reverb, and of TF-Agents' Reverb buffer and container, that we use.

Nothing here imports `reverb`, so the callers pass in its objects.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import tensorflow as tf
from tf_agents.replay_buffers.reverb_replay_buffer import ReverbReplayBuffer


def native_writer(client: Any, chunker_options: Any) -> Any:
    """Returns a `reverb.Client`'s C++ trajectory writer.

    The public writer's Python layer costs several times as much as the write itself.
    """
    return client._client.NewTrajectoryWriter(chunker_options, False)


def resource_of(tf_client: Any) -> tf.Tensor:
    """Returns the handle of a `reverb.TFClient`, which has no public way to be released."""
    return tf_client._handle


def free_server(server: Any) -> None:
    """Frees a stopped `reverb.Server`'s threads, which would last as long as any reference."""
    vars(server).pop("_server", None)


def with_client(container: Any, tf_client: Any) -> Any:
    """Returns a `ReverbVariableContainer`, which now sends and reads through `tf_client`.

    The container takes no client, and the one that it makes has no shared name. So it is destroyed
    whenever TensorFlow's seed is set, and it does not follow a reconnection.
    """
    container._tf_client = tf_client
    return container


class TableLocation(NamedTuple):
    """Where a `ReverbReplayBuffer` keeps its items. It has no public properties for these."""

    server_address: str
    table_name: str
    sequence_length: int | None


def table_location(buffer: ReverbReplayBuffer) -> TableLocation:
    """Reads the location from a stock buffer."""
    return TableLocation(buffer._server_address, buffer._table_name, buffer._sequence_length)


def set_table_location(buffer: ReverbReplayBuffer, location: TableLocation) -> None:
    """Sets what the stock constructor would, for a subclass that cannot call it."""
    buffer._server_address, buffer._table_name, buffer._sequence_length = location
