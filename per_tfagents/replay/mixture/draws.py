"""Joins the draws of a mixture's buffers into one batch, and hands each update back."""

from __future__ import annotations

import collections
import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import tensorflow as tf

from per_tfagents._compat import graphs
from per_tfagents.prioritization import weights
from per_tfagents.prioritization.state import PriorityState, Signals
from per_tfagents.replay.buffer import PrioritizedReplayBuffer
from per_tfagents.replay.draws import Axes, Draws
from per_tfagents.replay.mixture.shares import Shares
from per_tfagents.replay.sample_info import Sample, SampleInfo, placed

MOST_BUFFERS = 255
_SHIFT = np.uint64(56)
_LOW_BITS = np.uint64(2**56 - 1)
_MOST_REMEMBERED = 1 << 18

_Result = TypeVar("_Result")


class KeyTag:
    """Puts one buffer's number into the top byte of its keys, and takes it out again.

    An in-graph key is a small serial number. A Reverb key is random and needs that byte, so the
    keys of the last 262,144 distinct items drawn are remembered. An update for an earlier one is
    dropped, as for an evicted item.
    """

    def __init__(self, number: int, keys_are_small: bool) -> None:
        self._number = np.uint64(number)
        self._keys_are_small = keys_are_small
        self._own_keys: collections.OrderedDict[int, int] = collections.OrderedDict()
        self._lock = threading.Lock()

    def add(self, keys: tf.Tensor, *, remember: bool) -> tf.Tensor:
        """Returns the mixture's keys for the buffer's. Only remembered ones can be updated."""
        tagged = tf.bitwise.bitwise_or(
            tf.bitwise.bitwise_and(keys, _LOW_BITS), self._number << _SHIFT
        )
        if self._keys_are_small or not remember:
            return tagged
        weak = weakref.proxy(self)  # TensorFlow keeps the function for ever.
        noted = tf.numpy_function(lambda *both: weak.note(*both), [tagged, keys], tf.uint64)
        return tf.ensure_shape(noted, keys.shape)

    def remove(self, tagged: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the buffer's keys for the mixture's, and which of them are its own."""
        is_own = tf.equal(tf.bitwise.right_shift(tagged, _SHIFT), self._number)
        if self._keys_are_small:
            return tf.bitwise.bitwise_and(tagged, _LOW_BITS), is_own
        weak = weakref.proxy(self)
        keys = tf.numpy_function(lambda keys: weak.look_up(keys), [tagged], tf.uint64)
        keys = tf.ensure_shape(keys, tagged.shape)
        return keys, is_own & tf.not_equal(keys, 0)

    def note(self, tagged: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """Remembers the keys, and returns `tagged`."""
        with self._lock:
            for ours, theirs in zip(tagged.tolist(), keys.tolist(), strict=True):
                self._own_keys[ours] = theirs
                self._own_keys.move_to_end(ours)
            while len(self._own_keys) > _MOST_REMEMBERED:
                self._own_keys.popitem(last=False)
        return tagged

    def look_up(self, tagged: np.ndarray) -> np.ndarray:
        """Returns the remembered keys, and 0, which no Reverb item has, for the others."""
        with self._lock:
            return np.array([self._own_keys.get(key, 0) for key in tagged.tolist()], np.uint64)


class MixtureState(tf.Module):
    """What a checkpoint of a mixture's training holds. `members` and `batches` are keys."""

    def __init__(self, buffers: Sequence[PrioritizedReplayBuffer]) -> None:
        super().__init__(name="mixture")
        self.members = [buffer.priority_state for buffer in buffers]
        self.eta = self.members[0].eta
        with tf.device(self.members[0].batches.device):
            self.batches = graphs.variable(0, tf.int64, "batches")

    @property
    def needs(self) -> tuple[str, ...]:
        """The signals that any of the schemes takes."""
        return tuple(dict.fromkeys(name for member in self.members for name in member.needs))


def _raw_weights(state: PriorityState, info: SampleInfo) -> tf.Tensor:
    """Returns the weights of the batch that was just drawn, before they were normalized."""
    if not state.scheme.weighted:
        return tf.ones_like(info.weight)
    return weights.importance_weights(info.probability, info.table_size, state.last_beta(), None)


class MixtureDraws(Draws):
    """Uses the draws of each buffer that has a share. `Draws` describes the methods."""

    def __init__(
        self,
        members: Sequence[tuple[PrioritizedReplayBuffer, KeyTag]],
        shares: Shares,
        state: MixtureState,
        batch_size: int,
        *,
        uniform: bool,
        training: bool,
        normalize: bool,
    ) -> None:
        pairs = zip(members, shares.most_rows(batch_size), strict=True)
        used = [(buffer, tag, size) for (buffer, tag), size in pairs if size]
        self._parts = [buffer.draws(size, uniform, training) for buffer, _, size in used]
        self._members = [(buffer.priority_state, tag) for buffer, tag, _ in used]
        counters = [state.batches, *(state.batches for state, _ in self._members)]
        devices = {part.device for part in self._parts}
        super().__init__(uniform, counters, devices.pop() if len(devices) == 1 else None)
        self._shares = shares
        self._batches, self._needs = state.batches, state.needs
        self._batch_size = batch_size
        self._normalize = normalize
        self._merge_now: dict[Axes, graphs.Direct] = {}

    def _merge(self, axes: Axes, samples: Sequence[Sample]) -> Sample:
        """Returns a batch's rows of the parts' samples, with the mixture's keys and weights."""
        parts = []
        for (state, tag), (experience, info) in zip(self._members, samples, strict=True):
            weight = info.weight if self.uniform else _raw_weights(state, info)
            key = tag.add(info.key, remember=not self.uniform)
            info = info._replace(key=key, weight=weight)
            parts.append((experience, placed(info, () if self.uniform else self._needs)))
        leaves = [tf.concat(column, 0) for column in zip(*map(tf.nest.flatten, parts), strict=True)]
        step = self._batches.read_value() if self.uniform else self._batches.assign_add(1) - 1
        if not self._shares.are_fixed:
            rows = self._shares.rows(self._batch_size, step)
            leaves = [tf.gather(leaf, rows) for leaf in leaves]
        experience, info = tf.nest.pack_sequence_as(parts[0], leaves)
        if self._normalize and not self.uniform:
            info = info._replace(weight=info.weight / tf.reduce_max(info.weight))
        return axes.shape(experience, info)

    def draw_now(self, axes: Axes) -> Sample:
        """Draws from each buffer."""
        samples = [part.draw_now(Axes()) for part in self._parts]
        if axes not in self._merge_now:
            self._merge_now[axes] = graphs.direct(functools.partial(self._merge, axes), samples)
        return self._merge_now[axes](*tf.nest.flatten(samples))

    def draw(self) -> Sample:
        """Traces the same."""
        return self._merge(Axes(), [part.draw() for part in self._parts])

    def update(
        self, keys: tf.Tensor, errors: tf.Tensor, has_error: tf.Tensor, signals: Signals
    ) -> None:
        """Gives each buffer the errors of its own items."""
        for part, (_, tag) in zip(self._parts, self._members, strict=True):
            own_keys, is_own = tag.remove(keys)
            part.update(own_keys, errors, has_error & is_own, signals)

    def run(self, call: Callable[[], _Result]) -> _Result:
        """Makes the call inside each part's `run`."""
        for part in self._parts:
            if part.device is None:  # Its wait for a batch belongs on this thread, to be stopped.
                part.run(bool)
            call = functools.partial(part.run, call)
        return call()

    def announce(self) -> None:
        """Tells each part."""
        for part in self._parts:
            part.announce()
