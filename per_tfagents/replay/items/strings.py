"""Stores strings as bytes of a fixed width: the length as two bytes, then the text, then zeros."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

DEFAULT_MAX_BYTES = 256
MOST_BYTES = 2**16 - 1
HEADER_BYTES = 2


def too_long_message(name: str, max_bytes: int) -> str:
    """Returns the error message for a string that does not fit."""
    return (
        f"Field '{name}' has a string of more than {max_bytes} bytes in UTF-8. Make the buffer "
        "with a larger max_string_bytes."
    )


def encode_array(name: str, value: Any, max_bytes: int) -> np.ndarray:
    """Turns `[...]` strings or bytes into `[..., max_bytes + 2]` uint8."""
    texts = np.asarray(value.numpy() if tf.is_tensor(value) else value, object)
    encoded = np.zeros((texts.size, HEADER_BYTES + max_bytes), np.uint8)
    for row, text in zip(encoded, texts.flat, strict=True):
        if not isinstance(text, str | bytes):
            raise ValueError(f"Field '{name}' has the value {text!r}, but the spec needs a string.")
        data = text.encode() if isinstance(text, str) else text
        if len(data) > max_bytes:
            raise ValueError(too_long_message(name, max_bytes))
        data = len(data).to_bytes(HEADER_BYTES, "little") + data
        row[: len(data)] = np.frombuffer(data, np.uint8)
    return encoded.reshape(*texts.shape, HEADER_BYTES + max_bytes)


def encode_tensor(name: str, texts: tf.Tensor, max_bytes: int) -> tf.Tensor:
    """Does what `encode_array` does, in a graph."""
    if texts.dtype != tf.string:
        raise ValueError(f"Field '{name}' has dtype {texts.dtype.name}, but the spec needs string.")
    lengths = tf.strings.length(texts)
    fits = tf.Assert(tf.reduce_all(lengths <= max_bytes), [too_long_message(name, max_bytes)])
    with tf.control_dependencies([fits]):
        header = tf.bitcast(tf.cast(lengths, tf.uint16), tf.uint8)
    data = tf.io.decode_raw(texts, tf.uint8, fixed_length=max_bytes)
    return tf.ensure_shape(tf.concat([header, data], -1), [*texts.shape, HEADER_BYTES + max_bytes])


def decode(encoded: tf.Tensor) -> tf.Tensor:
    """Turns encoded strings back into `tf.string`. XLA cannot compile this."""
    lengths = tf.cast(tf.bitcast(encoded[..., :HEADER_BYTES], tf.uint16), tf.int32)
    characters = tf.constant([bytes([code]) for code in range(256)])
    codes = tf.cast(encoded[..., HEADER_BYTES:], tf.int32)
    padded = tf.strings.reduce_join(tf.gather(characters, codes), -1)
    return tf.ensure_shape(
        tf.strings.substr(padded, tf.zeros_like(lengths), lengths), lengths.shape
    )
