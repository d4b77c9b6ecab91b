"""Keys that also say which buffer of a mixture an item is in."""

from __future__ import annotations

import collections
import threading
import weakref

import numpy as np
import tensorflow as tf

MOST_BUFFERS = 255
_SHIFT = np.uint64(56)
_LOW_BITS = np.uint64(2**56 - 1)
_MOST_REMEMBERED = 1 << 18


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
