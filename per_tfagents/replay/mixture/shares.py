"""How many rows of a batch each buffer of a mixture gets."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from per_tfagents.prioritization import schedules
from per_tfagents.prioritization.schedules import LinearSchedule

Share = float | LinearSchedule

_TOLERANCE = 1e-6


def _value(share: Share, step: float) -> float:
    if not isinstance(share, LinearSchedule):
        return share
    return float(np.interp(step, [0, share.steps], [share.start, share.end]))


class Shares:
    """Checked shares. A batch is cut where their running sum, times its size, rounds to."""

    def __init__(self, shares: Sequence[Share]) -> None:
        self._shares = [schedules.checked("A share", share, 1) for share in shares]
        moving = [share for share in self._shares if isinstance(share, LinearSchedule)]
        if len({id(share.step_counter) for share in moving}) > 1:
            raise ValueError("The shares' schedules must all have the same step_counter.")
        self.are_fixed = not moving
        # Between these steps every share is linear, so they are where sums and extremes show.
        steps = sorted({0, *(share.steps for share in moving)})
        self._corners = np.array([[_value(share, at) for share in self._shares] for at in steps])
        for step, values in zip(steps, self._corners, strict=True):
            if abs(values.sum() - 1) > _TOLERANCE:
                when = "" if self.are_fixed else f"at step {step:,} "
                raise ValueError(f"The shares must sum to 1, but {when}they are {values.tolist()}.")

    def at(self, step: tf.Tensor | int) -> tf.Tensor:
        """Returns the float64 shares after this many batches."""
        return tf.stack([schedules.value_at(share, step) for share in self._shares])

    def most_rows(self, batch_size: int) -> list[int]:
        """Returns, for each buffer, a number of rows that it never exceeds in such a batch."""
        if not self.are_fixed:
            return np.ceil(self._corners.max(0) * batch_size - _TOLERANCE).astype(int).tolist()
        cuts = np.floor(np.cumsum([0, *self._corners[0]]) * batch_size + 0.5).astype(int).tolist()
        counts = [end - start for start, end in itertools.pairwise(cuts)]
        for share, count in zip(self._corners[0], counts, strict=True):
            if share and not count:
                raise ValueError(f"A share of {share:g} is no row of a batch of {batch_size}.")
        return counts

    def rows(self, batch_size: int, step: tf.Tensor) -> tf.Tensor:
        """Chooses a batch's rows from the buffers' draws of `most_rows`, laid end to end.

        A buffer's draws may be stratified, so its rows are evenly spaced from a random offset.
        That gives each draw the same chance.
        """
        most = tf.constant(self.most_rows(batch_size))
        ends = tf.cast(tf.floor(tf.cumsum(self.at(step)) * batch_size + 0.5), tf.int32)
        ends = tf.concat([tf.minimum(ends[:-1], batch_size), [batch_size]], 0)
        starts, row = tf.pad(ends[:-1], [[1, 0]]), tf.range(batch_size)
        owner = tf.reduce_sum(tf.cast(row[:, None] >= ends, tf.int32), 1)
        count, drawn = tf.gather(ends - starts, owner), tf.gather(most, owner)
        seed = tf.stack([tf.cast(step, tf.int64), 0])
        offset = tf.random.stateless_uniform([], seed, dtype=tf.float64, alg="philox")
        place = tf.cast(row - tf.gather(starts, owner), tf.float64) + offset
        within = tf.cast(place * tf.cast(drawn, tf.float64) / tf.cast(count, tf.float64), tf.int32)
        return tf.gather(tf.cumsum(most, exclusive=True), owner) + tf.minimum(within, drawn - 1)

    def split(self, total: int, sizes: Sequence[int], step: int) -> list[int]:
        """Shares `total` items out, and gives what a small buffer lacks to the others."""
        shares, limits = self.at(step).numpy(), np.array(sizes)
        counts = np.zeros(len(limits), int)
        while (left := total - counts.sum()) and (
            is_open := (counts < limits) & (shares > 0)
        ).any():
            cuts = np.round(np.cumsum([0, *(shares * is_open)]) / shares[is_open].sum() * left)
            counts = np.minimum(counts + np.diff(cuts).astype(int), limits)
        return counts.tolist()
