"""Decides how a command shows an error: a mistake in one line, a fault in code by its traceback."""

from __future__ import annotations

import re
import sys
import traceback

import tensorflow as tf

_MISTAKES = (
    ValueError,
    TypeError,
    OSError,
    ImportError,
    RuntimeError,
    FloatingPointError,
    MemoryError,
    tf.errors.ResourceExhaustedError,
)
# An error that passed through any other module may be a fault in the user's own code.
_OURS_AND_DEPENDENCIES = sys.stdlib_module_names | {
    "absl",
    "gin",
    "gymnasium",
    "imageio",
    "keras",
    "matplotlib",
    "numpy",
    "per_tfagents",
    "reverb",
    "tensorflow",
    "tensorflow_probability",
    "tf_agents",
    "tf_keras",
}
_GIN_CALL = re.compile(r"\n  In call to configurable '([^']+)'.*")


def _passed_through_other_code(error: BaseException | None) -> bool:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        for frame, _ in traceback.walk_tb(error.__traceback__):
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            if package not in _OURS_AND_DEPENDENCIES:
                return True
        error = error.__cause__ or error.__context__
    return False


def one_line(error: Exception) -> str | None:
    """Returns the message for a mistake in settings or files, or None if a traceback is due."""
    if not isinstance(error, _MISTAKES) or _passed_through_other_code(error):
        return None
    message = " ".join(_GIN_CALL.sub("", str(error)).split())
    # Gin lists the calls from the inside out. The first tells whose `alpha` or `steps` is meant.
    call = _GIN_CALL.search(str(error))
    if message and call and call[1] not in message:
        return f"{message} (In {call[1]}.)"
    return message or None
