"""Rewrites a Reverb checkpoint for tables of another capacity, since it imposes its own."""

from __future__ import annotations

import collections
import contextlib
import importlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf

from per_tfagents._util import paths
from per_tfagents.replay.reverb_backend import library, tables

_TABLES, _ITEMS = "tables.tfrecord", "items.tfrecord"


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
