"""Keeps other libraries' notices out of the user's terminal.

TensorFlow, XLA and Reverb write to file descriptor 2 from C++, partly with no switch to stop them.
The `per-tfagents` command points that descriptor at a file, and keeps `sys.stderr` on the terminal.
A program that imports us keeps TensorFlow's own log, and is spared only the notices that we cause.
"""

from __future__ import annotations

import contextlib
import faulthandler
import importlib
import io
import logging
import os
import re
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

_one_filter = threading.Lock()  # A second at once would take the first one's file for the original.
_XLA_BANNER = re.compile(
    rb"XLA service 0x|StreamExecutor|MLIR crash reproducer|absl::InitializeLog|Compiled cluster "
    rb"using XLA|SetPriority unimplemented"
)
_diverted = False


def verbose() -> bool:
    """Returns whether the user has asked for all output."""
    return bool(os.environ.get("PER_TFAGENTS_VERBOSE"))


def launched_as_command() -> bool:
    """Returns whether this process is the `per-tfagents` command, under either of its names."""
    program = sys.argv[0] if sys.argv else ""
    if program == "-m":  # Python is importing the package of the module that it will run.
        return sys.orig_argv[-len(sys.argv)].removeprefix("-m") == "per_tfagents"
    return Path(program).name.removesuffix(".exe") == "per-tfagents"


@contextlib.contextmanager
def imports() -> Iterator[None]:
    """Silences the enclosed imports: wholly in the command, and otherwise TF-Agents' notices."""
    if verbose():
        yield
        return
    # TF-Agents compares with `is ()`. Python warns when it compiles that, and so does Autograph.
    warnings.filterwarnings("ignore", category=SyntaxWarning, module=r".*(tf_agents|__autograph_)")
    if launched_as_command():
        with _diverting():
            yield
    else:
        with contextlib.redirect_stderr(io.StringIO()), contextlib.suppress(ImportError):
            importlib.import_module("gym")  # It prints that it is not maintained. We do not use it.
        yield


@contextlib.contextmanager
def _diverting() -> Iterator[None]:
    global _diverted
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    warnings.filterwarnings("ignore", module=r"(gym|gymnasium|pygame|(tf_)?keras|tensorflow)\b")
    sys.stderr = open(os.dup(2), "w", buffering=1, errors="backslashreplace")  # noqa: SIM115
    faulthandler.enable(sys.stderr)
    _diverted = True
    native_log(Path(os.devnull))
    with contextlib.redirect_stderr(_MutedAtFirst(sys.stderr)) as stream:
        try:
            yield
        finally:
            stream.muted = False


class _MutedAtFirst(io.StringIO):
    """Drops text while `muted`. Log handlers made during the imports keep writing through it."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__()
        self._stream = stream
        self.muted = True

    def write(self, text: str) -> int:
        return len(text) if self.muted else self._stream.write(text)


@contextlib.contextmanager
def without_log_lines(*phrases: str) -> Iterator[None]:
    """Drops the absl log lines inside the block that contain any of `phrases`."""

    def is_wanted(record: logging.LogRecord) -> bool:
        return verbose() or not any(phrase in str(record.msg) for phrase in phrases)

    # Importing absl any earlier would tie its output to the standard error that `imports` diverts.
    logger = importlib.import_module("absl.logging").get_absl_logger()
    logger.addFilter(is_wanted)
    try:
        yield
    finally:
        logger.removeFilter(is_wanted)


def native_log(path: Path) -> None:
    """From now on, appends the diverted messages to `path`."""
    if _diverted:
        with path.open("ab") as log:
            os.dup2(log.fileno(), 2)


@contextlib.contextmanager
def without_xla_banner() -> Iterator[None]:
    """Drops XLA's start-up lines from a short block. All other output follows when it ends."""
    with _one_filter, contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # There is no descriptor 2, or no temporary folder.
            if not (_diverted or verbose()):
                stack.enter_context(_filtering(_XLA_BANNER))
        yield


@contextlib.contextmanager
def _filtering(unwanted: re.Pattern[bytes]) -> Iterator[None]:
    with open(os.dup(2), "wb") as original, tempfile.TemporaryFile() as held:
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original.fileno(), 2)
            held.seek(0)
            original.writelines(line for line in held if not unwanted.search(line))
