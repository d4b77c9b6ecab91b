"""Checks whole episodes and items on their way in, and works out first priorities."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from per_tfagents._compat import graphs
from per_tfagents.prioritization import schemes
from per_tfagents.replay import observer, updates
from per_tfagents.replay.items.item_format import FIRST, LAST, ItemFormat
from per_tfagents.replay.items.windows import Window, Windower, padded_rows
from per_tfagents.replay.ledger import Ledger


def episode_windows(item_format: ItemFormat, trajectory: Any) -> tuple[list[Window], int]:
    """The windows of a time-stacked episode, and its number of actions."""
    count = item_format.fields.leading_size(trajectory)
    leaves = item_format.fields.arrays(trajectory, (count,))
    types = leaves[item_format.step_type]
    if count < 2 or types[-1] != LAST or LAST in types[:-1] or FIRST in types[1:]:
        raise ValueError(
            "add_episode takes one episode: at least one action, then its boundary step "
            f"(step_type {LAST}). Got step types {np.array2string(types, threshold=12)}."
        )
    observer.check_stacks(item_format, leaves, leaves, 0, 1)
    windows: list[Window] = []
    observer.push_steps(item_format, leaves, [Windower(item_format, windows)] * count)
    return windows, count - 1


def item_rows(item_format: ItemFormat, leaves: Sequence[np.ndarray]) -> np.ndarray:
    """Independent items, packed as `[N, length, width]`."""
    count, length = len(leaves[0]), item_format.length
    steps = [
        leaf.reshape(count * length, *field.shape)
        for leaf, field in zip(leaves, item_format.fields.all, strict=True)
    ]
    rows = item_format.packer.pack(steps, count * length)
    return rows.reshape(count, length, item_format.packer.width)


def checked_priorities(priorities: Any, count: int, each: str) -> np.ndarray | None:
    if priorities is None:
        return None
    priorities = np.asarray(priorities, np.float64)
    if priorities.shape != (count,):
        raise ValueError(
            f"priorities has shape {priorities.shape}, but needs ({count},): one for each {each}."
        )
    updates.check_priorities(priorities)
    return priorities


def prioritizer(
    item_format: ItemFormat, ledger: Ledger, td_error_fn: Callable[[Any], tf.Tensor]
) -> Callable[[Sequence[Window]], np.ndarray]:
    """Gives new windows the priority of their errors, or the insert priority if not finite."""
    if isinstance(ledger.scheme, schemes.RankBased):
        raise ValueError("RankBased cannot rank an item before it is stored: drop td_error_fn.")

    def priorities(rows: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
        stored = tf.sequence_mask(lengths, item_format.length)
        experience, mask = item_format.assemble(item_format.packer.unpack_tensors(rows), stored)
        errors, wanted = updates.item_errors(lengths, td_error_fn(experience), mask, ledger.eta)
        fresh = ledger.bound(ledger.scheme.priorities(errors))
        return tf.where(ledger.screen(errors, wanted), fresh, ledger.insert_priority)

    rows_spec = tf.TensorSpec([None, item_format.rows, item_format.packer.width], tf.uint8)
    call = graphs.direct(priorities, rows_spec, tf.TensorSpec([None], tf.int32))

    def prioritize(windows: Sequence[Window]) -> np.ndarray:
        rows = np.array([padded_rows(window, item_format) for window in windows])
        lengths = [len(window.rows) - item_format.history for window in windows]
        return call(tf.constant(rows), tf.constant(lengths, tf.int32)).numpy()

    return prioritize
