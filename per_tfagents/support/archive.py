"""Numbered saves in a folder: atomic, versioned, checksummed and pruned.

A save is a folder `<kind>-<number>` whose `manifest.json` lists every file with its size and
CRC-32. It is written as `<kind>-<number>.partial` and renamed once it is on disk. Pruning removes
only what a manifest lists, so a file that someone else put there stays.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import re
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from absl import logging

_MANIFEST = "manifest.json"


@dataclasses.dataclass(frozen=True)
class Save:
    path: Path
    meta: dict[str, Any]


def _fingerprint(path: Path) -> list[int]:
    size = crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            size, crc = size + len(block), zlib.crc32(block, crc)
    return [size, crc]


def _checksum(meta: Any) -> int:
    return zlib.crc32(json.dumps(meta, sort_keys=True).encode())


def _sync(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(path.name + ".partial")
    partial.write_text(text, encoding="utf-8")
    _sync(partial)
    partial.replace(path)


def require_same(saved: dict[str, Any], current: dict[str, Any], source: object) -> None:
    """Raises a `ValueError` that lists each setting on which the two differ."""
    changes = [
        f"{name} was {saved.get(name)!r} and is now {current.get(name)!r}"
        for name in sorted(saved.keys() | current.keys())
        if saved.get(name) != current.get(name)
    ]
    if changes:
        raise ValueError(
            f"{source} was saved with other settings: {'; '.join(changes)}. "
            "Go back to those settings, or start in a new folder."
        )


class Archive:
    """The saves of one `kind` in `directory`."""

    def __init__(
        self, directory: str | os.PathLike[str], kind: str, version: int, keep: int = 2
    ) -> None:
        self._directory = Path(directory)
        self._kind = kind
        self._version = version
        self._keep = keep
        self._damaged: set[Path] = set()

    def _numbered(self, suffix: str = "") -> list[Path]:
        pattern = re.compile(rf"{self._kind}-\d{{8}}{re.escape(suffix)}")
        found = self._directory.glob(f"{self._kind}-*")
        return sorted(path for path in found if pattern.fullmatch(path.name) and path.is_dir())

    def is_empty(self) -> bool:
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
        sound = [path for path in self._numbered() if path not in self._damaged]
        for old in sound[: -self._keep]:
            self._remove(old)

    def _seal(self, folder: Path, meta: dict[str, Any]) -> None:
        contents = sorted(folder.rglob("*"))
        manifest = {
            "format": f"per_tfagents.{self._kind}",
            "version": self._version,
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
            names = [*json.loads((folder / _MANIFEST).read_bytes())["files"], _MANIFEST]
        except (OSError, ValueError, KeyError, TypeError):
            return  # Without a manifest we cannot tell our files from anyone else's.
        for name in names:
            path = folder / name
            if path.resolve().is_relative_to(folder.resolve()):
                path.unlink(missing_ok=True)
        for path in [*sorted(folder.rglob("*"), reverse=True), folder]:
            if path.is_dir() and not any(path.iterdir()):
                path.rmdir()

    def newest(self) -> Save:
        """Returns the newest intact save, and warns of each damaged one that it passes."""
        folders = self._numbered()
        if not folders:
            raise FileNotFoundError(f"{self._directory} holds no saved {self._kind}.")
        faults = []
        for folder in reversed(folders):
            try:
                manifest = json.loads((folder / _MANIFEST).read_bytes())
                if manifest["version"] > self._version:
                    raise RuntimeError(
                        f"{folder} has format version {manifest['version']}, and this release "
                        f"reads up to version {self._version}. Upgrade per_tfagents."
                    )
                if _checksum(manifest["meta"]) != manifest["meta_crc"]:
                    raise ValueError(f"{_MANIFEST} fails its checksum")
                for name, fingerprint in manifest["files"].items():
                    if _fingerprint(folder / name) != fingerprint:
                        raise ValueError(f"{name} fails its checksum")
            except (OSError, ValueError, KeyError, TypeError) as error:
                self._damaged.add(folder)
                faults.append(f"{folder.name}: {error}")
                logging.warning("%s is damaged (%s). Trying the one before.", folder, error)
            else:
                return Save(folder, manifest["meta"])
        raise ValueError(
            f"Every saved {self._kind} in {self._directory} is damaged: {'; '.join(faults)}."
        )
