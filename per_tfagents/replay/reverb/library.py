"""The `reverb` module, imported on first use so that the rest works without it."""

from __future__ import annotations

import functools
from typing import Any

from per_tfagents._compat import versions

_MISSING = (
    "The Reverb buffer needs dm-reverb, which exists only for Python 3.10 and 3.11 with TensorFlow "
    '2.15, on x86-64 Linux. There, run: pip install "dm-reverb~=0.14.0". Anywhere else, use '
    "PrioritizedTFReplayBuffer, which needs no server; in a run, Experiment.buffer = 'in_graph'."
)


@functools.cache
def load() -> Any:
    """Returns the `reverb` module, or raises an `ImportError` that says what to do."""
    if versions.tensorflow() != versions.WITH_REVERB:  # Its library would not link.
        raise ImportError(_MISSING)
    try:
        import reverb
    except ImportError as error:
        raise ImportError(_MISSING) from error
    return reverb


def is_available() -> bool:
    """Returns whether Reverb works in this process."""
    try:
        load()
    except ImportError:
        return False
    return True
