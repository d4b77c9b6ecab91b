"""A run's folder: its lock, its stamp, its config and its metrics file."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path
from typing import Any, Self

from absl import logging

from per_tfagents._util import archive, quiet

FORMAT_VERSION = 1
CONFIG = "config.gin"
METRICS = "metrics.jsonl"
_STAMP = "run.json"


def read_stamp(root: Path) -> dict[str, Any]:
    try:
        stamp: dict[str, Any] = json.loads((root / _STAMP).read_bytes())
    except (OSError, ValueError) as error:
        raise ValueError(f"{root} is not a run folder: it has no readable {_STAMP}.") from error
    if stamp["version"] > FORMAT_VERSION:
        raise ValueError(
            f"{root} has format version {stamp['version']}, and this release reads up to version "
            f"{FORMAT_VERSION}. Upgrade per_tfagents."
        )
    return stamp


def read_metrics(root: Path) -> list[dict[str, Any]]:
    """The lines of the metrics file. A last line that a crash cut off is passed over."""
    path = root / METRICS
    lines = path.read_text("utf-8-sig").strip().splitlines() if path.exists() else []
    records = []
    for number, line in enumerate(lines, 1):
        try:
            records.append(json.loads(line))
        except ValueError:
            if number < len(lines) and line.strip():
                logging.warning("Line %d of %s is not JSON, and is left out.", number, path)
    return records


class RunFolder:
    """Holds the folder's lock, which the system releases however the process ends."""

    def __init__(self, root: str | os.PathLike[str], role: str) -> None:
        self.root = Path(root).expanduser()
        self._role = role
        if self.root.exists() and not self.root.is_dir():
            raise ValueError(f"{self.root} is a file, not a folder.")
        self.root.mkdir(parents=True, exist_ok=True)
        if (self.root / _STAMP).exists():
            if (found := read_stamp(self.root)["role"]) != role:
                raise ValueError(f"{self.root} belongs to `{found}`. Give `{role}` its own folder.")
        elif taken := [name for name in (CONFIG, METRICS) if (self.root / name).exists()]:
            raise ValueError(
                f"{self.root} is no run of ours, and we would overwrite its {taken[0]}."
            )
        self._lock = (self.root / ".lock").open("a")
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self._lock.close()
                raise RuntimeError(f"{self.root} is in use by another run.") from None
        quiet.native_log(self.root / "native.log")

    def describe(self, config: str, **facts: Any) -> None:
        """Writes the stamp and the operative config, and reports settings that have changed."""
        stamp = {"format": "per_tfagents.run", "version": FORMAT_VERSION, "role": self._role}
        archive.write_atomically(self.root / _STAMP, json.dumps({**stamp, **facts}) + "\n")
        path = self.root / CONFIG
        if path.exists():
            before = set(path.read_text("utf-8", "replace").splitlines())
            changed = [line for line in config.splitlines() if line not in before and " = " in line]
            if changed:
                logging.warning("Going on with changed settings: %s", "; ".join(changed))
        archive.write_atomically(path, config)

    def rewind_metrics(self, env_steps: int) -> list[dict[str, Any]]:
        """Drops the lines from after the checkpoint that the run resumes from."""
        kept = [record for record in read_metrics(self.root) if record["env_steps"] <= env_steps]
        archive.write_atomically(self.root / METRICS, "".join(json.dumps(r) + "\n" for r in kept))
        return kept

    def append_metrics(self, record: dict[str, Any]) -> None:
        with (self.root / METRICS).open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")
            file.flush()
            os.fsync(file.fileno())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._lock.close()
