"""Reads the dataset of a refit as chunks of windows."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import tensorflow as tf
from tf_agents.trajectories import Trajectory

Reader = Callable[[], Iterator[Trajectory]]

EMPTY = "The dataset holds no transitions to fit the posterior to."
UNKNOWN_ACTION = "The dataset holds an action outside the action spec."
NOT_FINITE = (
    "The evidence is not finite, so the posterior was left unchanged: an observation or "
    "reward is NaN or inf, or the feature network has diverged."
)
_CHUNK_ITEMS = 1024


def reader(dataset: tf.data.Dataset, window_length: int) -> Reader:
    """Checks the dataset, and returns a function that reads it as chunks [b, T, ...]."""
    if not isinstance(dataset, tf.data.Dataset):
        raise TypeError(
            "fit_posterior takes a tf.data.Dataset, such as replay.snapshot(n), but got "
            f"{type(dataset).__name__}."
        )
    if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise ValueError("The dataset never ends. Pass replay.snapshot(n), not as_dataset().")
    shape = _experience(dataset.element_spec).step_type.shape
    if shape.rank not in (1, 2) or shape[-1] not in (None, window_length):
        raise ValueError(
            f"The dataset needs windows of n_step_update + 1 = {window_length} steps, "
            f"shaped [T, ...] or [B, T, ...], but its step_type has shape {shape}."
        )
    if shape.rank == 1:
        dataset = dataset.batch(_CHUNK_ITEMS)
    return lambda: (_experience(item)._replace(policy_info=()) for item in dataset)


def _experience(element: object) -> Trajectory:
    """Returns the trajectory in a dataset's element, which is one or is `(trajectory, info)`."""
    if isinstance(element, Trajectory):
        return element
    if isinstance(element, tuple) and element and isinstance(element[0], Trajectory):
        return element[0]
    raise TypeError(
        f"The dataset must yield Trajectory or (Trajectory, info), but yields {element!r}."
    )
