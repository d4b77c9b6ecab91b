"""Has Reverb write its checkpoint, and proves that the result is complete."""

from __future__ import annotations

import contextlib
import shutil
import zlib
from pathlib import Path

from absl import logging

from per_tfagents.replay.reverb_backend import resizing
from per_tfagents.replay.reverb_backend.connection import Connection
from per_tfagents.replay.reverb_backend.shard import Shard

TABLES = "tables"  # The folder in a save that holds Reverb's own checkpoint.
_RECORD_FILES = ("tables.tfrecord", "items.tfrecord", "chunks.tfrecord")
_BLOCK_BYTES = 1 << 16


def find_fault(checkpoint: Path) -> str | None:
    """Reads all of a Reverb checkpoint, and returns what is wrong with it, if anything.

    Reverb reports success even if its last write failed. Each file is one zlib stream, which ends
    with a checksum of everything before it, so a stream that ends properly is complete.
    """
    if not (checkpoint / "DONE").is_file():
        return "it was never finished"
    for name in _RECORD_FILES:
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
    return resizing.resized(checkpoint, table, new_capacity)
