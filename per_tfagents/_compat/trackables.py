"""Tells an object that a `tf.train.Checkpoint` is saving it.

The public `PythonState` would add a key, which earlier checkpoints lack, so that restoring one of
those would fail `assert_consumed`.
"""

from __future__ import annotations


class NoticesCheckpoints:
    """A mixin for a `tf.Module`, to be listed before it."""

    def _on_checkpoint(self) -> None:
        """Runs whenever a checkpoint that contains this object is written."""

    def _gather_saveables_for_checkpoint(self) -> dict[str, object]:
        self._on_checkpoint()
        return {}
