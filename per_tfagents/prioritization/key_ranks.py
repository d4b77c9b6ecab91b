"""Ranks of errors, for items that a server holds and that are known only by their keys.

Reverb reports neither new keys nor evictions. But it evicts the oldest item, and every draw tells
an item's insert index, which is the number of items inserted before it. So an item is gone once
`size` later ones have been inserted.
"""

from __future__ import annotations

import threading
from pathlib import Path

import numpy as np

# The saved log calls the insert index "birth".
_INSERT_INDEX = "birth"
_ENTRY = np.dtype([("key", "<u8"), (_INSERT_INDEX, "<f8"), ("error", "<f8")])
_LEAST_LOG_LENGTH = 1024


class KeyRanks:
    """Logs each key that is drawn or updated, and merges the log by key whenever it is full.

    The log never holds more than a few times `capacity` entries. Any thread may use it.
    """

    def __init__(self, capacity: int, period: int) -> None:
        self._capacity = capacity
        self._period = period
        self._lock = threading.RLock()
        self.reset()

    def __len__(self) -> int:
        """Returns the number of entries that the log has room for."""
        return len(self._log)

    def reset(self) -> None:
        """Forgets every key and error."""
        with self._lock:
            self._log = np.empty(_LEAST_LOG_LENGTH, _ENTRY)
            self._used = 0
            self._ascending_errors = np.empty(0)
            self._updates = 0

    def record(
        self, keys: np.ndarray, insert_indices: np.ndarray, errors: np.ndarray | float = np.nan
    ) -> None:
        """Logs keys, with their errors if there are any. A key's lowest insert index counts."""
        with self._lock:
            if self._used + len(keys) > len(self._log):
                self._merge(len(keys))
            entries = self._log[self._used : self._used + len(keys)]
            entries["key"], entries[_INSERT_INDEX], entries["error"] = keys, insert_indices, errors
            self._used += len(keys)

    def _merge(self, room: int = 0) -> np.ndarray:
        """Leaves one entry for each key, oldest first, with its last error."""
        log = self._log[: self._used]
        keys, groups = np.unique(log["key"], return_inverse=True)
        merged = np.empty(len(keys), _ENTRY)
        merged["key"], merged[_INSERT_INDEX], merged["error"] = keys, np.inf, np.nan
        np.minimum.at(merged[_INSERT_INDEX], groups, log[_INSERT_INDEX])
        reported = ~np.isnan(log["error"])
        merged["error"][groups[reported]] = log["error"][reported]
        # Evicted keys stay for a while, so that a late error for one is recognized as late.
        merged = merged[np.argsort(merged[_INSERT_INDEX], kind="stable")[-2 * self._capacity :]]
        self._used = len(merged)
        self._log = np.empty(max(2 * self._used + room, _LEAST_LOG_LENGTH), _ENTRY)
        self._log[: self._used] = merged
        return merged

    def ranks(self, errors: np.ndarray) -> tuple[np.ndarray, bool]:
        """Counts an update. Returns the errors' ranks in the last sort, and if a sort is due."""
        with self._lock:
            smaller = np.searchsorted(self._ascending_errors, errors, "right")
            self._updates += 1
            return len(self._ascending_errors) - smaller + 1.0, self._updates >= self._period

    def sort(self, size: int, inserts: int) -> np.ndarray:
        """Returns the keys of the held items that have an error, the largest error first.

        Args:
            size: The number of items that the server holds.
            inserts: The number of items that it has ever taken.
        """
        with self._lock:
            entries = self._merge()
            entries = entries[max(len(entries) - size, 0) :]
            held = entries[_INSERT_INDEX] >= inserts - size
            entries = entries[held & ~np.isnan(entries["error"])]
            entries = entries[np.argsort(-entries["error"], kind="stable")]
            self._ascending_errors = entries["error"][::-1].copy()
            self._updates = 0
            return entries["key"]

    def save(self, path: Path) -> None:
        """Writes everything to an `.npz` file."""
        with self._lock:
            log, errors = self._merge(), self._ascending_errors
            np.savez(path, log=log, ascending=errors, updates=self._updates)

    def restore(self, path: Path) -> None:
        """Reads what `save` wrote."""
        with self._lock, np.load(path) as saved:
            self._log, self._ascending_errors = saved["log"], saved["ascending"]
            self._used, self._updates = len(self._log), int(saved["updates"])
