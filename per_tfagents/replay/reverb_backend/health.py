"""Asks the servers whether they answer, and why a call on them might be blocked."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from per_tfagents.replay.reverb_backend import tables
from per_tfagents.replay.reverb_backend.shard import Shard
from per_tfagents.replay.reverb_backend.tables import ServerInfo


class Cause(NamedTuple):
    """The index of the shard that holds a call up, and the reason in words."""

    shard: int
    reason: str


class Health(NamedTuple):
    """The result of a health check: each shard's tables, or what is wrong."""

    infos: list[ServerInfo]
    cause: Cause | None


# Finds from each shard's tables whether their state blocks some kind of call.
Obstacle = Callable[[Sequence[ServerInfo]], Cause | None]


def sampling_obstacle(table: str) -> Obstacle:
    """Returns the obstacle to sampling, which can go on while any shard allows it."""

    def obstacle(infos: Sequence[ServerInfo]) -> Cause | None:
        reasons = [tables.why_no_sample(info[table]) for info in infos]
        return Cause(0, str(reasons[0])) if all(reasons) else None

    return obstacle


def inserting_obstacle(table: str) -> Obstacle:
    """Returns the obstacle to inserting, which every shard must allow."""

    def obstacle(infos: Sequence[ServerInfo]) -> Cause | None:
        reasons = (tables.why_no_insert(info[table]) for info in infos)
        return next((Cause(index, reason) for index, reason in enumerate(reasons) if reason), None)

    return obstacle


def silence(shards: Sequence[Shard], index: int) -> Cause:
    """Describes a shard that does not answer."""
    answered = shards[index].has_answered
    return Cause(index, "the server stopped answering" if answered else "no server answers")


def check(shards: Sequence[Shard], obstacle: Obstacle | None = None) -> Health:
    """Asks each shard in turn. This can block for a second or more on each."""
    infos: list[ServerInfo] = []
    for index, shard in enumerate(shards):
        if (info := shard.info()) is None:
            return Health(infos, silence(shards, index))
        infos.append(info)
    return Health(infos, obstacle(infos) if obstacle else None)
