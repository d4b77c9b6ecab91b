"""Controls what `PolicySaver` and `tf.Module.variables` see of a policy's state.

`PolicySavedModelTrigger` checkpoints only `agent.policy`, and an actor that loads such a checkpoint
into the exported collect policy insists on finding every variable there.
"""

from __future__ import annotations

from typing import Any

import tensorflow as tf
from tensorflow.python.trackable import autotrackable, base
from tf_agents.policies import tf_policy

# Checkpoints hold the variables of such an object, but its owner's `variables` leave them out.
CheckpointedState = autotrackable.AutoTrackable


def list_variables_first(policy: tf_policy.TFPolicy, module: tf.Module) -> None:
    """Makes `policy.variables()`, which cannot be overridden, start with those of `module`.

    `tf.Module` walks its attributes in alphabetical order. This one is not tracked, so it adds no
    checkpoint key.
    """
    vars(policy)["_0_listed_first"] = module


class _CheckpointOnly(base.Trackable):
    """Has another object's children in a checkpoint, and none in a SavedModel."""

    def __init__(self, original: base.Trackable) -> None:
        self._original = original

    def _trackable_children(
        self, save_type: base.SaveType = base.SaveType.CHECKPOINT, **kwargs: Any
    ) -> dict[str, base.Trackable]:
        if save_type != base.SaveType.CHECKPOINT:
            return {}
        return self._original._trackable_children(save_type, **kwargs)


class CheckpointSharingPolicy(tf_policy.TFPolicy):
    """A policy whose `PolicySaver` checkpoints also hold the state of another policy.

    Its SavedModel and any `tf.train.Checkpoint` of it stay as they are, so they still match what
    was saved without that state.
    """

    _shared: tuple[base.TrackableReference, ...] = ()

    def share_checkpoints_with(self, other: tf_policy.TFPolicy) -> None:
        """Adds what `other` tracks, and this policy does not, to `PolicySaver`'s checkpoints."""
        own = {name for name, _ in self._checkpoint_dependencies}
        self.__dict__["_shared"] = tuple(
            base.TrackableReference(name, _CheckpointOnly(child))
            for name, child in other._checkpoint_dependencies
            if name not in own and isinstance(child, autotrackable.AutoTrackable)
        )

    @property
    def _unconditional_checkpoint_dependencies(self) -> list[base.TrackableReference]:
        """`PolicySaver` reads this one."""
        return [*self._checkpoint_dependencies, *self._shared]

    @property
    def _checkpoint_dependencies(self) -> list[base.TrackableReference]:
        """TensorFlow reads this one."""
        return super()._unconditional_checkpoint_dependencies
