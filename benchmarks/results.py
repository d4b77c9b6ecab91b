"""Keeps measurements as JSON, one file for each benchmark."""

from __future__ import annotations

import json
import threading
from pathlib import Path
from typing import Any

from absl import flags

_DIRECTORY = flags.DEFINE_string("results_dir", "runs/results", "Where results and plots go.")
_WRITING = threading.Lock()


def path(name: str) -> Path:
    Path(_DIRECTORY.value).mkdir(parents=True, exist_ok=True)
    return Path(_DIRECTORY.value) / name


def load(benchmark: str) -> list[dict[str, Any]]:
    file = path(f"{benchmark}.json")
    return json.loads(file.read_text()) if file.exists() else []


def record(benchmark: str, case: dict[str, Any], outcome: dict[str, Any]) -> None:
    """Prints an outcome, and stores it in place of any earlier one of the same case."""
    with _WRITING:
        rows = [row for row in load(benchmark) if not case.items() <= row.items()]
        rows.append(case | outcome)
        path(f"{benchmark}.json").write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")
    print(json.dumps(rows[-1]), flush=True)
