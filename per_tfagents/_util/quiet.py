"""Keeps the native libraries' chatter off the terminal of the `per-tfagents` command.

TensorFlow, XLA and Reverb write to file descriptor 2 from C++, partly with no switch to stop
them. The command points that descriptor at a file and keeps `sys.stderr` on the terminal.
"""

from __future__ import annotations

import contextlib
import faulthandler
import io
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

_diverted = False


def verbose() -> bool:
    return bool(os.environ.get("PER_TFAGENTS_VERBOSE"))


def _launched_as_command() -> bool:
    program = sys.argv[0] if sys.argv else ""
    if program == "-m":  # Python is importing the package of the module that it will run.
        return sys.orig_argv[-len(sys.argv)].removeprefix("-m") == "per_tfagents"
    return Path(program).name == "per-tfagents"


@contextlib.contextmanager
def imports() -> Iterator[None]:
    """Silences the enclosed imports in the command. A program that imports us is left alone."""
    global _diverted
    if not _launched_as_command() or verbose():
        yield
        return
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    warnings.filterwarnings("ignore", category=SyntaxWarning)  # From autograph, on TF-Agents.
    warnings.filterwarnings("ignore", module=r"(gym|gymnasium|pygame|keras|tensorflow)\b")
    sys.stderr = open(os.dup(2), "w", buffering=1, errors="backslashreplace")  # noqa: SIM115
    faulthandler.enable(sys.stderr)
    _diverted = True
    native_log(Path(os.devnull))
    with contextlib.redirect_stderr(_Unless(sys.stderr)) as muted:
        try:
            yield
        finally:
            muted.open = True


class _Unless(io.StringIO):
    """Drops text until opened. Log handlers made during the imports keep writing through it."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__()
        self._stream = stream
        self.open = False

    def write(self, text: str) -> int:
        return self._stream.write(text) if self.open else len(text)


def native_log(path: Path) -> None:
    """From now on, appends the diverted messages to `path`."""
    if _diverted:
        with path.open("ab") as log:
            os.dup2(log.fileno(), 2)
