"""Ranks of errors for the Reverb buffer, kept in this process.

Reverb reports neither new keys nor evictions. But it evicts the oldest item, and an item's birth
(the inserts before it) comes with every draw. So an item is gone once `size` later ones have been
inserted. If the birth is unknown, as in the stock layout, the key's first sighting stands in.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from pathlib import Path

import numpy as np

from per_tfagents._util import memory
from per_tfagents.replay.reverb_backend.connection import Connection

_ENTRY = np.dtype([("key", "<u8"), ("birth", "<f8"), ("error", "<f8")])
_KEYS_PER_CALL = 5000


class Ranks:
    """A log of sightings, merged by key whenever it fills. It never exceeds a few capacities."""

    def __init__(
        self,
        connection: Connection,
        capacity: int,
        period: int,
        bound: Callable[[np.ndarray], np.ndarray],
    ) -> None:
        self._connection = connection
        self._capacity = capacity
        self._period = period
        self._bound = bound
        self._lock = threading.RLock()
        self.reset()

    def reset(self) -> None:
        self._log = np.empty(1024, _ENTRY)
        self._used = 0
        self._ascending = np.empty(0)
        self._updates = 0

    def note(
        self, keys: np.ndarray, births: np.ndarray, errors: np.ndarray | float = np.nan
    ) -> None:
        with self._lock:
            if self._used + len(keys) > len(self._log):
                self._merge(len(keys))
            entries = self._log[self._used : self._used + len(keys)]
            entries["key"], entries["error"] = keys, errors
            entries["birth"] = np.where(np.isnan(births), self._connection.inserts - 1, births)
            self._used += len(keys)

    def _merge(self, room: int = 0) -> np.ndarray:
        """Leaves one entry for each key, oldest first, with its last error."""
        log = self._log[: self._used]
        keys, groups = np.unique(log["key"], return_inverse=True)
        merged = np.empty(len(keys), _ENTRY)
        merged["key"], merged["birth"], merged["error"] = keys, np.inf, np.nan
        np.minimum.at(merged["birth"], groups, log["birth"])
        reported = ~np.isnan(log["error"])
        merged["error"][groups[reported]] = log["error"][reported]
        # Evicted keys stay for a while, so that a late error for one is known for what it is.
        merged = merged[np.argsort(merged["birth"], kind="stable")[-2 * self._capacity :]]
        self._used = len(merged)
        self._log = np.empty(max(2 * self._used + room, 1024), _ENTRY)
        self._log[: self._used] = merged
        return merged

    def update(
        self, keys: np.ndarray, births: np.ndarray, errors: np.ndarray, usable: np.ndarray
    ) -> np.ndarray:
        """Records the usable errors, and returns a priority for every key."""
        with self._lock:
            self.note(keys[usable], births[usable], errors[usable])
            larger = len(self._ascending) - np.searchsorted(self._ascending, errors, "right")
            priorities = self._bound(1 / (larger + 1))
            self._updates += 1
            if self._updates >= self._period:
                ranked_keys, ranked = self.rerank()
                ours = np.isin(ranked_keys, keys)
                exact = dict(zip(ranked_keys[ours].tolist(), ranked[ours], strict=True))
                return np.array([*map(exact.get, keys.tolist(), priorities)])
            return priorities

    def rerank(self) -> tuple[np.ndarray, np.ndarray]:
        """Sorts the items still held, writes their priorities, and returns keys and priorities."""
        connection = self._connection
        with self._lock:
            size, inserts = connection.counts()
            entries = self._merge()
            entries = entries[max(len(entries) - size, 0) :]
            entries = entries[(entries["birth"] >= inserts - size) & ~np.isnan(entries["error"])]
            entries = entries[np.argsort(-entries["error"], kind="stable")]
            self._ascending = entries["error"][::-1].copy()
            self._updates = 0
            priorities = self._bound(1 / np.arange(1, len(entries) + 1))
            for start in range(0, len(entries), _KEYS_PER_CALL):
                part = slice(start, start + _KEYS_PER_CALL)
                connection.send_priorities(entries["key"][part], priorities[part])
            memory.trim()
            return entries["key"], priorities

    def save(self, path: Path) -> None:
        with self._lock:
            np.savez(path, log=self._merge(), ascending=self._ascending, updates=self._updates)

    def restore(self, path: Path) -> None:
        with self._lock, np.load(path) as saved:
            self._log, self._ascending = saved["log"], saved["ascending"]
            self._used, self._updates = len(self._log), int(saved["updates"])
