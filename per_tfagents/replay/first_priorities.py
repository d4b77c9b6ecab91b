"""The priorities that new items start with, where that is not the insert priority."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import numpy.typing as npt
import tensorflow as tf
from tf_agents.typing import types

from per_tfagents._compat import graphs
from per_tfagents.prioritization.state import PriorityState
from per_tfagents.replay import updates
from per_tfagents.replay.items.item_format import ItemFormat
from per_tfagents.replay.items.windows import Window
from per_tfagents.replay.recorder import FirstPriorities

TdErrorFn = Callable[[types.NestedTensor], tf.Tensor]


def checked(priorities: npt.ArrayLike | None, count: int, each: str) -> np.ndarray | None:
    """Returns the priorities that a user gave for `count` of `each`, as float64."""
    if priorities is None:
        return None
    values = np.asarray(priorities, np.float64)
    if values.shape != (count,):
        raise ValueError(
            f"priorities has shape {values.shape}, but needs ({count},): one for each {each}."
        )
    updates.check_priorities(values)
    return values


def admit(state: PriorityState, priorities: tf.Tensor) -> tf.Tensor:
    """Clips given priorities, and raises the insert priority to the largest. A NaN stays."""
    usable = state.usable_mask(priorities, tf.ones_like(priorities, tf.bool))
    clipped = state.clip_and_track_max(priorities, usable, decay=False)
    return tf.where(usable, clipped, tf.constant(np.nan, tf.float64))


def from_td_errors(
    item_format: ItemFormat, state: PriorityState, td_error_fn: TdErrorFn
) -> FirstPriorities:
    """Returns a function that gives new windows the priority of their errors, or else NaN."""
    if state.scheme.rerank_period is not None:
        name = type(state.scheme).__name__
        raise ValueError(f"{name} cannot rank an item before it is stored: drop td_error_fn.")

    def priorities(rows: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
        experience, mask = item_format.unpack(rows, tf.sequence_mask(lengths, item_format.length))
        experience, _ = item_format.fields.decode_strings((experience, None))
        errors, has_error = updates.item_errors(lengths, td_error_fn(experience), mask, state.eta)
        values, usable = state.apply_scheme(errors, state.usable_mask(errors, has_error))
        return tf.where(usable, state.clip(values), tf.constant(np.nan, tf.float64))

    rows_spec = tf.TensorSpec([None, item_format.rows, item_format.packer.width], tf.uint8)
    call = graphs.direct(priorities, rows_spec, tf.TensorSpec([None], tf.int32))

    def prioritize(windows: Sequence[Window]) -> np.ndarray:
        rows = np.array([[row.data for row in item_format.padded(w.rows)] for w in windows])
        lengths = [len(window.rows) - item_format.history for window in windows]
        return call(tf.constant(rows), tf.constant(lengths, tf.int32)).numpy()

    return prioritize
