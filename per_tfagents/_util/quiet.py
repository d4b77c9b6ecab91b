"""Keeps other libraries' notices out of the user's terminal.

TensorFlow, XLA and Reverb write to file descriptor 2 from C++, even at `TF_CPP_MIN_LOG_LEVEL=3`.
The `per-tfagents` command points that descriptor at a file, and keeps `sys.stderr` on the terminal.
A program that imports us keeps TensorFlow's own log, and is spared only TF-Agents' notices.
"""

from __future__ import annotations

import contextlib
import faulthandler
import importlib
import io
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

_diverted = False


def verbose() -> bool:
    """Returns whether the user has asked for all output."""
    return bool(os.environ.get("PER_TFAGENTS_VERBOSE"))


def before_imports(is_command: bool) -> None:
    """Silences the notices that TF-Agents causes, and in the command all of TensorFlow's too."""
    global _diverted
    if verbose():
        return
    if is_command:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        warnings.filterwarnings("ignore", module=r"(gym|pygame|(tf_)?keras|tensorflow)\b")
        sys.stderr = open(os.dup(2), "w", buffering=1, errors="backslashreplace")  # noqa: SIM115
        faulthandler.enable(sys.stderr)
        _diverted = True
        native_log(Path(os.devnull))
    # TF-Agents compares with `is ()`. Python warns when it compiles that, and so does Autograph.
    warnings.filterwarnings("ignore", category=SyntaxWarning, module=r".*(tf_agents|__autograph_)")
    # Its n-step returns pass `foldr` a deprecated argument.
    logging.getLogger("tensorflow").addFilter(lambda record: "foldr_v2" not in record.getMessage())
    with contextlib.redirect_stderr(io.StringIO()), contextlib.suppress(ImportError):
        importlib.import_module("gym")  # It prints that it is not maintained. We do not use it.


@contextlib.contextmanager
def without_log_lines(*phrases: str) -> Iterator[None]:
    """Drops the absl log lines inside the block that contain any of `phrases`."""

    def is_wanted(record: logging.LogRecord) -> bool:
        return verbose() or not any(phrase in str(record.msg) for phrase in phrases)

    # Importing absl any earlier would tie its output to the standard error that is diverted.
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
