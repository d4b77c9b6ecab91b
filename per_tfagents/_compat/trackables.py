"""Tells an object that a `tf.train.Checkpoint` is saving it, and looks inside a `tf.Module`.

The public `PythonState` would add a key, which earlier checkpoints lack, so that restoring one of
those would fail `assert_consumed`.
"""

from __future__ import annotations

from typing import Any


class NoticesCheckpoints:
    """A mixin for a `tf.Module`, to be listed before it."""

    def _on_checkpoint(self) -> None:
        """Runs whenever a checkpoint that contains this object is written."""

    def _gather_saveables_for_checkpoint(self) -> dict[str, object]:
        self._on_checkpoint()
        return {}


class NoticesTraversals:
    """A mixin for a `tf.Module`, to be listed before it."""

    def _on_traversal(self) -> None:
        """Runs before a checkpoint or a SavedModel reads any of this object's variables."""

    def _trackable_children(self, *args: Any, **kwargs: Any) -> dict[str, object]:
        self._on_traversal()
        return super()._trackable_children(*args, **kwargs)  # type: ignore[misc]


def own_attributes(value: object) -> dict[str, Any]:
    """Returns `vars(value)`, without what `tf.Module` keeps there for its own use."""
    theirs = ("_self_", "_name_scope", "_scope_name")
    return {name: part for name, part in vars(value).items() if not name.startswith(theirs)}
