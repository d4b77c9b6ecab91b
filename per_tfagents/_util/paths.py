"""Lets TensorFlow and Reverb use any path that the operating system allows."""

from __future__ import annotations

import contextlib
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

# Their readers treat a path as a glob pattern, and cannot encode a name that is not valid text.
_SPECIAL = re.compile(r"[*?\[\]\\\ud800-\udfff]")


def is_plain(path: Path) -> bool:
    """Returns whether TensorFlow and Reverb can take the path as it is."""
    return not _SPECIAL.search(path.as_posix())


def plain_temporary_directory() -> Path:
    """Returns the system's temporary directory, or another if its name has special characters."""
    choices = [Path(tempfile.gettempdir()), Path("/tmp"), Path.home()]
    return next((path for path in choices if is_plain(path) and path.is_dir()), choices[0])


@contextlib.contextmanager
def plain_alias(folder: Path) -> Iterator[Path]:
    """Yields a path to the existing `folder` that has no special characters.

    That is the folder's own path if it will do, and otherwise a temporary link to it. Where links
    are not allowed, it is a copy, and new files in the copy are moved to `folder` at the end.
    """
    folder = folder.absolute()
    if is_plain(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory(
        prefix="per_tfagents-", dir=plain_temporary_directory()
    ) as parent:
        alias = Path(parent) / "folder"
        try:
            alias.symlink_to(folder, target_is_directory=True)
        except OSError:
            shutil.copytree(folder, alias)
        yield alias
        if not alias.is_symlink():
            for path in alias.iterdir():
                if not (folder / path.name).exists():
                    shutil.move(path, folder / path.name)
