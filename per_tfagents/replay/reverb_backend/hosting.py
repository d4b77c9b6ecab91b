"""Starts the server of a buffer that hosts its own table."""

from __future__ import annotations

import os
from typing import NamedTuple

from tf_agents.typing import types

from per_tfagents._util import archive, checks, formats, limits
from per_tfagents.prioritization.schemes import Scheme
from per_tfagents.replay import settings
from per_tfagents.replay.items.item_format import ItemFormat
from per_tfagents.replay.reverb_backend import layouts, saves, tables
from per_tfagents.replay.reverb_backend.server import EmbeddedServer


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
    ours = settings.describe(item_format, capacity, scheme)
    ours |= tables.settings({table.name: table.info for table in all_tables}, table_name)
    grows = settings.needs_resizing(save.meta, ours, save.path, capacity > save.meta["capacity"])
    with saves.opened(save.path, save.version, table_name, capacity if grows else None) as path:
        return EmbeddedServer(all_tables, options.port, options.interface, path), save
