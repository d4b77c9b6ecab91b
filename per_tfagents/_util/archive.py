"""Numbered saves in a folder: atomic, versioned, checksummed and pruned.

A save is a folder `<kind>-<number>` whose `manifest.json` lists every file with its size and
CRC-32. It is written as `<kind>-<number>.partial` and renamed once it is on disk. Pruning removes
only what a manifest lists, so a file that someone else put there stays.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import sys
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from absl import logging

from per_tfagents._util.formats import Format, NewerFormatError, Save

if sys.platform != "win32":
    import fcntl

_MANIFEST = "manifest.json"
# What reading a manifest, or a file that it lists, raises if the save is damaged.
_DAMAGE = (OSError, ValueError, KeyError, TypeError, AttributeError)


def _fingerprint(path: Path) -> list[int]:
    size = crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            size, crc = size + len(block), zlib.crc32(block, crc)
    return [size, crc]


def _checksum(meta: Any) -> int:
    return zlib.crc32(json.dumps(meta, sort_keys=True).encode())


def _sync(path: Path) -> None:
    """Flushes a file or a folder. Windows can do that only for a file that is open for writing."""
    if os.name == "posix" or path.is_file():
        descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_atomically(path: Path, text: str) -> None:
    """Replaces the file at `path`, so that a crash leaves either the old text or the new."""
    partial = path.with_name(path.name + ".partial")
    partial.write_text(text, encoding="utf-8")
    _sync(partial)
    partial.replace(path)


def differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[tuple[str, Any, Any]]:
    """Returns each name on which two sets of settings differ, and both values. None is missing."""
    both = ((name, first.get(name), second.get(name)) for name in sorted({*first, *second}))
    return [(name, one, other) for name, one, other in both if one != other]


def require_same(saved: dict[str, Any], current: dict[str, Any], source: object) -> None:
    """Raises a `ValueError` that lists each setting on which the two differ."""
    changes = [
        f"{name} was {old!r} and is now {new!r}" for name, old, new in differences(saved, current)
    ]
    if changes:
        raise ValueError(
            f"{source} was saved with other settings: {'; '.join(changes)}. "
            "Go back to those settings, or start in a new folder."
        )


class Archive:
    """The numbered saves of one format in `directory`, of which `keep` intact ones are kept."""

    def __init__(
        self, directory: str | os.PathLike[str], save_format: Format, keep: int = 2
    ) -> None:
        self._directory = Path(directory)
        self._format = save_format
        self._kind = save_format.kind
        self._keep = keep

    def _numbered(self, suffix: str = "") -> list[Path]:
        pattern = re.compile(rf"{self._kind}-\d{{8}}{re.escape(suffix)}")
        found = self._directory.glob(f"{self._kind}-*")
        return sorted(path for path in found if pattern.fullmatch(path.name) and path.is_dir())

    def is_empty(self) -> bool:
        """Returns whether no save was ever finished here, intact or not."""
        return not self._numbered()

    @contextlib.contextmanager
    def write(self, meta: dict[str, Any]) -> Iterator[Path]:
        """Yields a folder to fill. It becomes the newest save only if the block succeeds."""
        self._directory.mkdir(parents=True, exist_ok=True)
        for abandoned in self._numbered(".partial"):
            shutil.rmtree(abandoned)
        earlier = self._numbered()
        number = int(earlier[-1].name[-8:]) + 1 if earlier else 1
        final = self._directory / f"{self._kind}-{number:08d}"
        partial = final.with_name(final.name + ".partial")
        partial.mkdir()
        try:
            yield partial
            self._seal(partial, meta)
            partial.rename(final)
        except BaseException:
            shutil.rmtree(partial, ignore_errors=True)
            raise
        _sync(self._directory)
        with contextlib.suppress(BlockingIOError), self._lock(alone=True):
            self._prune(earlier)  # If someone is reading, the next save does it.

    @contextlib.contextmanager
    def _lock(self, alone: bool) -> Iterator[None]:
        """Locks the directory, where the file system can. Only a lock to share is waited for."""
        with contextlib.ExitStack() as stack:
            try:
                if sys.platform != "win32":
                    stack.callback(os.close, descriptor := os.open(self._directory, os.O_RDONLY))
                    how = fcntl.LOCK_EX | fcntl.LOCK_NB if alone else fcntl.LOCK_SH
                    fcntl.flock(descriptor, how)
            except OSError as error:
                if isinstance(error, BlockingIOError):
                    raise
            yield

    @contextlib.contextmanager
    def reading(self) -> Iterator[Save]:
        """Yields what `newest` returns. No process removes a save before the block ends."""
        with self._lock(alone=False):
            yield self.newest()

    def _prune(self, earlier: list[Path]) -> None:
        """Removes the saves that are older than the oldest one to keep.

        Each save that counts as kept is read again, because it may have been damaged since.
        """
        kept = 1  # The save that was just written.
        for folder in reversed(earlier):
            if kept >= self._keep:
                self._remove(folder)
                continue
            with contextlib.suppress(*_DAMAGE, NewerFormatError):
                self._verified(folder)
                kept += 1

    def _seal(self, folder: Path, meta: dict[str, Any]) -> None:
        contents = sorted(folder.rglob("*"))
        manifest = {
            "format": f"per_tfagents.{self._kind}",
            "version": self._format.version,
            "meta": meta,
            "meta_crc": _checksum(meta),
            "files": {
                path.relative_to(folder).as_posix(): _fingerprint(path)
                for path in contents
                if path.is_file()
            },
        }
        (folder / _MANIFEST).write_text(json.dumps(manifest, indent=1), encoding="utf-8")
        for path in [*contents, folder / _MANIFEST, folder]:
            _sync(path)

    def _remove(self, folder: Path) -> None:
        try:
            manifest = json.loads((folder / _MANIFEST).read_bytes())
            self._format.require_readable(manifest["version"], folder)
            names = [*manifest["files"], _MANIFEST]
        except (*_DAMAGE, NewerFormatError):
            return  # Without a manifest that we understand, we cannot tell which files are ours.
        for name in names:
            path = folder / name
            if path.resolve().is_relative_to(folder.resolve()):
                path.unlink(missing_ok=True)
        for path in [*sorted(folder.rglob("*"), reverse=True), folder]:
            if path.is_dir() and not any(path.iterdir()):
                path.rmdir()

    def _verified(self, folder: Path) -> Save:
        """Checks every file of a save against its manifest, and raises at the first fault."""
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        self._format.require_readable(manifest["version"], folder)
        intact = _checksum(manifest["meta"]) == manifest["meta_crc"]
        if not (intact and manifest["version"] >= 1 and manifest["files"]):
            raise ValueError(f"{_MANIFEST} fails its checksum")
        for name, fingerprint in manifest["files"].items():
            if _fingerprint(folder / name) != fingerprint:
                raise ValueError(f"{name} fails its checksum")
        return Save(folder, manifest["meta"], manifest["version"])

    def newest(self) -> Save:
        """Returns the newest intact save, migrated, and warns of each damaged one on the way.

        Raises:
            FileNotFoundError: If there is no save.
            ValueError: If every save is damaged.
            NewerFormatError: If a later release wrote the save.
        """
        folders = self._numbered()
        if not folders:
            raise FileNotFoundError(f"{self._directory} holds no saved {self._kind}.")
        faults = []
        for folder in reversed(folders):
            try:
                save = self._verified(folder)
            except _DAMAGE as error:
                faults.append(f"{folder.name}: {error}")
                logging.warning("%s is damaged (%s). Trying the one before.", folder, error)
            else:
                return self._format.migrate(save)
        raise ValueError(
            f"Every saved {self._kind} in {self._directory} is damaged: {'; '.join(faults)}."
        )
