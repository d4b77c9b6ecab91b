"""Starts the server of a buffer that hosts its table, and checks a table against our settings."""

from __future__ import annotations

import os
from typing import NamedTuple

from tf_agents.typing import types

from per_tfagents._util import archive, checks, formats, limits
from per_tfagents.prioritization import schemes
from per_tfagents.prioritization.schemes import Scheme
from per_tfagents.replay import saving
from per_tfagents.replay.items.item_format import ItemFormat
from per_tfagents.replay.reverb import layouts, saves, tables
from per_tfagents.replay.reverb.connection import Connection
from per_tfagents.replay.reverb.server import EmbeddedServer


class ServerOptions(NamedTuple):
    """The buffer's arguments that only an embedded server can honour, with their defaults."""

    port: int | None = None
    interface: str | None = None
    min_size: int = 1
    samples_per_insert: float | None = None
    extra_tables: tuple[types.ReverbTable, ...] = ()
    restore_from: str | os.PathLike[str] | None = None


def start(
    item_format: ItemFormat,
    table_name: str,
    capacity: int | None,
    scheme: Scheme,
    layout: str,
    uniform_view: bool,
    options: ServerOptions,
) -> tuple[EmbeddedServer, formats.Save | None]:
    """Returns the running server, and the save whose items it has loaded, if any."""
    item_format.require_gamma()
    capacity = checks.integer("capacity", capacity, 1, limits.CAPACITY)
    chosen: layouts.Layout = (
        layouts.PackedLayout(item_format)
        if layout == "packed"
        else layouts.ColumnLayout(item_format)
    )
    own_tables = tables.make(
        table_name,
        chosen.signature(),
        capacity,
        tables.fixed_alpha(scheme),
        options.min_size,
        options.samples_per_insert,
        uniform_view,
    )
    all_tables = [*own_tables, *options.extra_tables]
    if options.restore_from is None:
        return EmbeddedServer(all_tables, options.port, options.interface, None), None
    save = archive.Archive(options.restore_from, formats.REPLAY).newest()
    ours = saving.describe(item_format, capacity, scheme)
    ours |= tables.settings({table.name: table.info for table in all_tables}, table_name)
    grows = saving.needs_resizing(save.meta, ours, save.path, capacity > save.meta["capacity"])
    with saves.opened(save.path, save.version, table_name, capacity if grows else None) as path:
        return EmbeddedServer(all_tables, options.port, options.interface, path), save


class TableSettings(NamedTuple):
    """The settings of a table, as its servers report them."""

    layout: layouts.Layout
    scheme: schemes.Scheme
    capacity: int  # Over all shards.
    uniform_view: bool


def inspect(
    connection: Connection,
    table: str | None,
    item_format: ItemFormat,
    capacity: int | None,
    scheme: schemes.Scheme | None,
    uniform_view: bool,
    episodes: bool,
) -> TableSettings:
    """Checks the table against the arguments that are not None, and sets `connection.table`.

    A uniform view is used whenever the servers have one, so that it stays filled.
    """
    if capacity is not None:
        checks.integer("capacity", capacity)
    shards = []
    for shard, infos in zip(connection.shards, connection.infos("connecting to"), strict=True):
        connection.table = table = tables.choose(infos, table, shard.address)
        info, where = infos[table], f"Table '{table}' at {shard.address}"
        if capacity not in (None, info.max_size):
            raise ValueError(f"{where} has capacity {info.max_size:,}, not {capacity:,}.")
        has_view = tables.uniform_name(table) in infos
        if uniform_view and not has_view:
            raise ValueError(
                f"{where} has no uniform view. Start its server with uniform_view=True."
            )
        if len(connection.shards) > 1 and tables.has_limiter(info):
            raise ValueError(
                f"{where} has a samples-per-insert limiter. Shards are drawn from by mass and "
                "filled evenly, so their limiters would end up blocking each other."
            )
        scheme = tables.scheme_for(info, scheme, where)
        layout = layouts.of_table(item_format, info.signature, where, episodes)
        shards.append(TableSettings(layout, scheme, info.max_size, has_view))
    if len({(type(found.layout), found.uniform_view) for found in shards}) > 1:
        raise ValueError("All shards must have the same layout and uniform_view.")
    return shards[0]._replace(capacity=sum(found.capacity for found in shards))
