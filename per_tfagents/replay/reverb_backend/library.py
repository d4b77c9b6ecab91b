"""The `reverb` module, imported on first use so that the rest works without it."""

from __future__ import annotations

from typing import Any


def load() -> Any:
    """Returns the `reverb` module, or raises an `ImportError` that says what to do."""
    try:
        import reverb
    except ImportError as error:
        raise ImportError(
            "PrioritizedReverbReplayBuffer needs dm-reverb, which exists only for Linux on x86-64. "
            'There, run: pip install "dm-reverb~=0.14.0". Anywhere else, use '
            "PrioritizedTFReplayBuffer, which takes the same arguments and needs no server."
        ) from error
    return reverb
