"""A run's folder: its lock, its stamp, its config, and what a restart has superseded.

The modules beside this keep its checkpoints, its best policy and its metrics.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import os
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

import filelock

from per_tfagents import __version__
from per_tfagents._util import archive, formats, quiet

CONFIG = "config.gin"
METRICS = "metrics.jsonl"
TENSORBOARD = "tensorboard"
SUPERSEDED = "superseded"
_STAMP = "run.json"


def path_of(root: str | os.PathLike[str]) -> Path:
    """Returns the path that a user means, with any leading `~` expanded."""
    return Path(os.path.expanduser(root))


def is_saved_config(path: Path) -> bool:
    """Returns whether `path` is the config of a run's folder."""
    return path.name == CONFIG and path.with_name(_STAMP).exists()


def read_stamp(root: Path) -> dict[str, Any]:
    """Reads what a folder says about its run, in the terms of the current format.

    Raises:
        ValueError: If the stamp is missing or damaged.
        NewerFormatError: If a later release wrote it.
    """
    path = root / _STAMP
    try:
        stamp = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ValueError(f"{root} is not a run folder: it has no readable {_STAMP}.") from error

    def require(name: str, kind: type) -> None:
        if not (isinstance(stamp, dict) and isinstance(stamp.get(name), kind) and stamp[name]):
            raise ValueError(f"{path} is damaged: it has no valid {name!r}.")

    require("version", int)
    for name in ("identity", "python_settings", "bundled"):
        if stamp.get(name):
            require(name, dict)
    stamp = formats.RUN_FOLDER.migrate(formats.Save(root, stamp, stamp["version"])).meta
    require("role", str)
    if stamp["role"] != "serve":
        require("name", str)
        require("env", str)
    return {"defaults": [], **stamp}


def stamp_if_any(root: Path) -> dict[str, Any]:
    """Returns what `read_stamp` does, or nothing if no run has been started in `root`."""
    return read_stamp(root) if (root / _STAMP).exists() else {}


def require_objects(
    path: Path, given: Collection[str], needed: Collection[str] | None = None
) -> None:
    """Refuses a run's config unless the objects that it lacks are `given`, or are not `needed`."""
    objects = read_stamp(path.parent).get("python_settings", {}) if is_saved_config(path) else {}
    lacking = sorted(n for n in objects if n not in given and (needed is None or n in needed))
    if lacking:
        raise ValueError(
            f"The run in {path.parent} was made from Python objects that gin cannot write down: "
            f"{'; '.join(f'{name} = {objects[name]}' for name in lacking)}. Pass its experiment to "
            "train(), load_run() or inspect_run()."
        )


class RunFolder(contextlib.AbstractContextManager["RunFolder"]):
    """The folder of one `train`, `learn` or `serve`, locked until it is closed or the process ends.

    Args:
        root: The folder. It is made if it does not exist.
        role: The command that uses it.

    Attributes:
        stamp: What the folder said about its run when it was opened. It is empty for a new run.

    Raises:
        ValueError: If the folder belongs to another command, or holds someone else's files.
        RuntimeError: If another run is using it.
    """

    def __init__(self, root: str | os.PathLike[str], role: str) -> None:
        self.root = path_of(root)
        self.role = role
        if self.root.exists() and not self.root.is_dir():
            raise ValueError(f"{self.root} is a file, not a folder.")
        self.root.mkdir(parents=True, exist_ok=True)
        self.stamp = stamp_if_any(self.root)
        if self.stamp:
            if (found := self.stamp["role"]) != role:
                raise ValueError(f"{self.root} belongs to `{found}`. Give `{role}` its own folder.")
        elif taken := [name for name in (CONFIG, METRICS) if (self.root / name).exists()]:
            raise ValueError(
                f"{self.root} is no run of ours, and we would overwrite its {taken[0]}."
            )
        self._lock = filelock.FileLock(self.root / ".lock", thread_local=False)
        try:
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            raise RuntimeError(f"{self.root} is in use by another run.") from None
        quiet.native_log(self.root / "native.log")

    def describe(self, config: str, facts: dict[str, Any]) -> None:
        """Writes the config, and a stamp that holds `facts`."""
        version = formats.RUN_FOLDER.version
        stamp = {"format": "per_tfagents.run", "version": version, "role": self.role, **facts}
        stamp["release"] = __version__
        archive.write_atomically(self.root / _STAMP, json.dumps(stamp) + "\n")
        archive.write_atomically(self.root / CONFIG, config)

    @functools.cached_property
    def _superseded(self) -> Path:
        numbered = (self.root / SUPERSEDED / str(number) for number in itertools.count(1))
        path = next(path for path in numbered if not path.exists())
        path.mkdir(parents=True)
        return path

    def keep_copy(self, name: str) -> None:
        """Copies a file that is about to be rewritten into `superseded/`."""
        shutil.copyfile(self.root / name, self._superseded / name)

    def set_aside(self, *names: str) -> Path:
        """Moves those of the named entries that exist into `superseded/`, and returns where to."""
        for name in names:
            if (self.root / name).exists():
                (self.root / name).rename(self._superseded / name)
        return self._superseded

    def __exit__(self, *exception: object) -> None:
        self._lock.release()
