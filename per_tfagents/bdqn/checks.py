"""Argument checks whose errors name the argument."""

import math
import numbers

import tensorflow as tf


def positive(name: str, value: float) -> float:
    """Returns `value` as a float, if it is finite and above zero."""
    if not (isinstance(value, numbers.Real) and 0 < value < math.inf):
        raise ValueError(f"{name} must be a positive, finite number, but is {value!r}.")
    return float(value)


def non_negative(name: str, value: float) -> float:
    """Returns `value` as a float, if it is finite and not below zero."""
    if not (isinstance(value, numbers.Real) and 0 <= value < math.inf):
        raise ValueError(f"{name} must be a non-negative, finite number, but is {value!r}.")
    return float(value)


def fraction(name: str, value: float) -> float:
    """Returns `value` as a float, if it is in [0, 1]."""
    if not (isinstance(value, numbers.Real) and 0 <= value <= 1):
        raise ValueError(f"{name} must be a number in [0, 1], but is {value!r}.")
    return float(value)


def count(name: str, value: int) -> int:
    """Returns `value` as an int, if it is a whole number of at least 1."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < 1:
        raise ValueError(f"{name} must be a positive integer, but is {value!r}.")
    return int(value)


def require(condition: tf.Tensor, message: str) -> list[tf.Operation]:
    """Raises `ValueError` at once in eager mode; in a graph, returns the assertion to wait for."""
    if not tf.executing_eagerly():
        return [tf.debugging.Assert(condition, [message])]
    if not condition:
        raise ValueError(message)
    return []
