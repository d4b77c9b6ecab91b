"""Reads a table's settings from its servers, and refuses those that conflict with ours."""

from __future__ import annotations

from typing import NamedTuple

from per_tfagents._util import checks
from per_tfagents.prioritization import schemes
from per_tfagents.replay.items.item_format import ItemFormat
from per_tfagents.replay.reverb_backend import layouts, tables
from per_tfagents.replay.reverb_backend.connection import Connection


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
        layout = layouts.of_table(item_format, info.signature, where)
        shards.append(TableSettings(layout, scheme, info.max_size, has_view))
    if len({(type(found.layout), found.uniform_view) for found in shards}) > 1:
        raise ValueError("All shards must have the same layout and uniform_view.")
    return shards[0]._replace(capacity=sum(found.capacity for found in shards))
