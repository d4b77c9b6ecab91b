"""A run's `metrics.jsonl`, which has one record for each evaluation."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from absl import logging

from per_tfagents._util import archive
from per_tfagents.experiments import folder

Record = dict[str, Any]

_NUMBERS = ("env_steps", "eval_return", "seconds")


def _fault(record: object) -> str | None:
    """Says what keeps a line's value from being a record."""
    if not isinstance(record, dict):
        return "is not a JSON object"
    for name in _NUMBERS:
        if not isinstance(record.get(name), int | float):
            return f"has no number for {name}"
    return None if isinstance(record.get("replay", {}), dict) else "has a damaged replay entry"


def _contents(root: Path) -> bytes:
    path = root / folder.METRICS
    return path.read_bytes() if path.exists() else b""


def read(root: Path) -> list[Record]:
    """Returns the records of the run in `root`, and warns once if it leaves out damaged lines."""
    records, faults = [], []
    for number, line in enumerate(_contents(root).splitlines(keepends=True), 1):
        try:
            record = json.loads(line)
        except ValueError:
            if line.strip() and line.endswith((b"\n", b"\r")):  # Or else a crash cut it off.
                faults.append((number, "is not JSON"))
            continue
        if fault := _fault(record):
            faults.append((number, fault))
        else:
            records.append(record)
    if faults:
        (number, fault), path = faults[0], root / folder.METRICS
        others = f" So are {len(faults) - 1} more damaged lines." if faults[1:] else ""
        logging.warning("Line %d of %s %s, and is left out.%s", number, path, fault, others)
    return records


def _text(records: list[Record]) -> str:
    return "".join(json.dumps(record) + "\n" for record in records)


class MetricsFile:
    """The records of a run in progress. Those that the disk cannot take wait in memory.

    Args:
        run_folder: The run's folder.
        env_steps: The step that the run resumes from. Later records are dropped from the file,
            after it has been copied to `superseded/`.
    """

    def __init__(self, run_folder: folder.RunFolder, env_steps: int) -> None:
        self._path = run_folder.root / folder.METRICS
        self.records = [r for r in read(run_folder.root) if r["env_steps"] <= env_steps]
        stored = _contents(run_folder.root).replace(b"\r\n", b"\n")
        self._is_behind = stored != _text(self.records).encode() or not stored
        if self._is_behind and stored:
            run_folder.keep_copy(folder.METRICS)
        self.flush()

    def append(self, record: Record) -> None:
        """Adds a record. If it cannot be written, that is logged, and a later call writes it."""
        self.records.append(record)
        try:
            if self._is_behind:
                self.flush()
                return
            with self._path.open("a", encoding="utf-8") as file:
                file.write(_text([record]))
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            self._is_behind = True
            logging.error("Writing %s failed; its new lines wait in memory: %s", self._path, error)

    def flush(self) -> None:
        """Brings the file up to date, or raises `OSError`."""
        if self._is_behind:
            archive.write_atomically(self._path, _text(self.records))
            self._is_behind = False
