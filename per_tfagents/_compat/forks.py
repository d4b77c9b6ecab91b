"""Recognizes a process that was forked after TensorFlow had started.

Such a child has none of TensorFlow's or gRPC's threads, so its calls hang. No public API says
whether TensorFlow has started, short of starting it.
"""

from __future__ import annotations

import os

from tensorflow.python.eager import context

_forked_after_start = False


def _note_fork() -> None:
    global _forked_after_start
    current = context.context_safe()
    _forked_after_start = current is not None and current._initialized


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def refuse_forked_child() -> None:
    """Raises `RuntimeError` in such a process."""
    if _forked_after_start:
        raise RuntimeError(
            "A replay buffer cannot be used in a forked child process, where TensorFlow and gRPC "
            "hang. Start the child with the 'spawn' method. To share a Reverb buffer, give the "
            "child its server_address."
        )
