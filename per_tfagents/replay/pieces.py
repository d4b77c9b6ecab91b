"""Draws pieces of items, as a stock buffer does for a `num_steps` below its items' length."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf

from per_tfagents._compat import graphs
from per_tfagents.prioritization.state import Signals
from per_tfagents.replay import updates
from per_tfagents.replay.draws import Axes, Draws
from per_tfagents.replay.sample_info import Sample

_Result = TypeVar("_Result")


def items_for(batch_size: int, pieces_in_an_item: int) -> int:
    """Returns how many items to draw, so that a batch's pieces come from several."""
    return max(16, -(-batch_size // min(pieces_in_an_item, 4)))


class PieceDraws(Draws):
    """Cuts drawn items into pieces, and takes a batch of those at random.

    Each piece has its item's info. What is left over at an item's end is in no piece.

    Args:
        items: Draws the items, which may be padded to the longest.
        eta: The share of the largest in the mix of an item's errors.
        batch_size: The number of pieces.
        steps: The length of a piece.
        every: The steps from one piece's start to the next one's.
        least: The real steps that a piece needs.
        prepare: Is applied to the items before they are cut.
    """

    def __init__(
        self,
        items: Draws,
        eta: float,
        batch_size: int,
        steps: int,
        every: int,
        least: int,
        prepare: Callable[..., Sample] = lambda *sample: sample,
    ) -> None:
        super().__init__(items.uniform, items.counters, None)
        self._items, self._eta, self._prepare = items, eta, prepare
        calls = graphs.variable(0, tf.int64, "calls")
        cut = functools.partial(_cut, batch_size, steps, every, least, calls)
        self._cut = tf.function(cut, autograph=False, reduce_retracing=True)

    def draw_now(self, axes: Axes) -> Sample:
        """Draws a batch eagerly."""
        return axes.shape(*self._cut(*self._prepare(*self._items.draw_now(Axes()))))

    def draw(self) -> Sample:
        """Traces a draw."""
        sample: Sample = self._cut(*self._prepare(*self._items.draw()))
        return sample

    def update(
        self, keys: tf.Tensor, errors: tf.Tensor, has_error: tf.Tensor, signals: Signals
    ) -> None:
        """Gives each item the mix of its pieces' errors."""
        self._items.update(keys, *updates.over_pieces(keys, errors, has_error, self._eta), signals)

    def run(self, call: Callable[[], _Result]) -> _Result:
        """Does what the items' draws do."""
        return self._items.run(call)

    def announce(self) -> None:
        """Likewise."""
        self._items.announce()


def _cut(
    batch_size: int, steps: int, every: int, least: int, calls: tf.Variable, *sample: Any
) -> Sample:
    experience, info = sample
    masks = tf.signal.frame(tf.cast(info.mask, tf.int32), steps, every)
    found = tf.where(tf.reduce_sum(masks, 2) >= least)
    too_short = f"None of the drawn items has the {steps} steps of a piece."
    with tf.control_dependencies(graphs.require(tf.size(found) > 0, too_short)):
        seed = tf.stack([calls.assign_add(1), tf.bitcast(info.key[0], tf.int64)])
        order = tf.argsort(tf.random.stateless_uniform(tf.shape(found)[:1], seed))
        chosen = tf.gather(found, tf.gather(order, tf.range(batch_size) % tf.size(order)))
    items, pieces = tf.unstack(chosen, 2, 1)
    places = pieces[:, None] * every + tf.range(steps, dtype=tf.int64)
    indices = tf.stack([items[:, None] + 0 * places, places], -1)
    parts = tf.nest.map_structure(lambda x: tf.gather_nd(x, indices), (experience, info.mask))
    info = tf.nest.map_structure(lambda x: tf.gather(x, items), info)
    return parts[0], info._replace(mask=parts[1])
