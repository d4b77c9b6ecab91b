"""Has Reverb write its checkpoint, proves that it is complete, and opens it in any capacity."""

from __future__ import annotations

import collections
import contextlib
import importlib
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf
from absl import logging

from per_tfagents._util import paths
from per_tfagents.replay.reverb import library, tables
from per_tfagents.replay.reverb.connection import Connection
from per_tfagents.replay.reverb.health import Shard

TABLES = "tables"  # The folder in a save that holds Reverb's own checkpoint.
_BLOCK_BYTES = 1 << 16
_TABLES, _ITEMS = "tables.tfrecord", "items.tfrecord"


def find_fault(checkpoint: Path) -> str | None:
    """Reads all of a Reverb checkpoint, and returns what is wrong with it, if anything.

    Reverb reports success even if its last write failed. Each file is one zlib stream, which ends
    with a checksum of everything before it, so a stream that ends properly is complete.
    """
    if not (checkpoint / "DONE").is_file():
        return "it was never finished"
    for name in (_TABLES, _ITEMS, "chunks.tfrecord"):
        stream = zlib.decompressobj()
        try:
            with (checkpoint / name).open("rb") as file:
                while block := file.read(_BLOCK_BYTES):
                    stream.decompress(block)
        except (OSError, zlib.error) as error:
            return f"{name} cannot be read ({error})"
        if not stream.eof:
            return f"{name} is cut short"
    return None


def _write_checkpoint(connection: Connection, shard: Shard) -> str:
    """Has a server write a checkpoint, for however long that takes. Returns its path there."""

    def write() -> str:
        try:
            return shard.client.checkpoint()
        except Exception as error:  # A full disk is an IndexError, and other faults have others.
            raise OSError(
                f"The server at {shard.address} cannot save its items: {error}"
            ) from error

    connection.infos("saving")  # Unlike other calls, this one fails at once without a server.
    return connection.run(write, "saving", progress=lambda: None)


def save_embedded(connection: Connection, folder: Path) -> None:
    """Puts a complete checkpoint of the embedded server into `folder`, or raises `OSError`."""
    assert connection.embedded is not None
    try:
        shutil.move(_write_checkpoint(connection, connection.shards[0]), folder / TABLES)
    finally:
        connection.embedded.discard_checkpoints()
    if fault := find_fault(folder / TABLES):
        raise OSError(
            f"Reverb's checkpoint is incomplete: {fault}. Is there no space left in "
            f"{connection.embedded.scratch.parent}, where it is written first?"
        )


def save_remote(connection: Connection) -> None:
    """Has each remote server write a checkpoint in its own place."""
    for shard in connection.shards:
        written = _write_checkpoint(connection, shard)
        logging.info("The server at %s saved its items in %s.", shard.address, written)


def opened(
    folder: Path, version: int, table: str, new_capacity: int | None
) -> contextlib.AbstractContextManager[Path]:
    """Returns a block with a save's Reverb checkpoint, resized if there is a `new_capacity`.

    Raises:
        ValueError: If it cannot be loaded.
    """
    checkpoint = folder / TABLES
    if not checkpoint.is_dir():
        raise ValueError(f"{folder} holds no items: it was saved from a remote server.")
    # Later versions were checked before they were sealed.
    if version == 1 and (fault := find_fault(checkpoint)):
        raise ValueError(
            f"{checkpoint} was saved incompletely: {fault}. Move that save away to use the one "
            "before it."
        )
    if new_capacity is None:
        return contextlib.nullcontext(checkpoint)
    return resized(checkpoint, table, new_capacity)


def _records(path: Path, message: Any) -> Iterator[Any]:
    for batch in tf.data.TFRecordDataset(str(path), "ZLIB").batch(4096).as_numpy_iterator():
        yield from map(message.FromString, batch)


@contextlib.contextmanager
def resized(checkpoint: Path, table: str, capacity: int) -> Iterator[Path]:
    """Yields a temporary checkpoint in which `table` holds its newest `capacity` items."""
    library.load()
    item_message = importlib.import_module("reverb.cc.schema_pb2").PrioritizedItem
    messages = importlib.import_module("reverb.cc.checkpointing.checkpoint_pb2")
    with (
        tempfile.TemporaryDirectory(
            prefix="per_tfagents-", dir=paths.plain_temporary_directory()
        ) as name,
        paths.plain_alias(checkpoint) as source,
    ):
        target = Path(name)
        for file in source.iterdir():
            if file.name not in (_TABLES, _ITEMS):
                _link_or_copy(file, target / file.name)
        sizes = collections.Counter(item.table for item in _records(source / _ITEMS, item_message))
        surplus = {n: max(sizes[n] - capacity, 0) for n in (table, tables.uniform_name(table))}
        with tf.io.TFRecordWriter(str(target / _TABLES), "ZLIB") as writer:
            for saved in _records(source / _TABLES, messages.PriorityTableCheckpoint):
                if saved.table_name in surplus:
                    saved.max_size = capacity
                    saved.rate_limiter.delete_count += surplus[saved.table_name]
                writer.write(saved.SerializeToString())
        with tf.io.TFRecordWriter(str(target / _ITEMS), "ZLIB") as writer:
            for item in _records(source / _ITEMS, item_message):  # A table's oldest comes first.
                if surplus.get(item.table):
                    surplus[item.table] -= 1
                else:
                    writer.write(item.SerializeToString())
        yield target


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        target.symlink_to(source.resolve())
    except OSError:
        shutil.copyfile(source, target)
