"""The loop inside a train step: draw, learn, report, several times over."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tf_agents.agents.tf_agent import LossInfo

from per_tfagents._compat import graphs
from per_tfagents.replay.batch_source import BatchSource


def _tensors(structure: Any) -> list[Any]:
    return [leaf for leaf in tf.nest.flatten(structure) if leaf is not None]


def _zeros(structure: Any) -> list[tf.Tensor]:
    return [tf.zeros([n or 0 for n in x.shape], x.dtype) for x in _tensors(structure)]


def _loop(
    steps: int, one: Callable[..., tuple[LossInfo, Any]], loss_structure: Any, state: Any
) -> tuple[LossInfo, tf.Tensor, Any]:
    """Repeats `loss_info, state = one(step, state)`, but stops at a loss that is not finite."""

    def body(step: tf.Tensor, _: Any, __: tf.Tensor, state: Any) -> tuple[Any, ...]:
        loss_info, state = one(step, state)
        finite = tf.reduce_all(tf.math.is_finite(loss_info.loss))
        return step + 1, _tensors(loss_info), finite, state

    scalar = tf.TensorShape([])
    shapes = [tensor.shape for tensor in _tensors(loss_structure)]
    _, last, finite, state = tf.while_loop(
        lambda step, _, finite, __: (step < steps) & finite,
        body,
        (0, _zeros(loss_structure), True, state),
        shape_invariants=(scalar, shapes, scalar, tf.nest.map_structure(lambda x: x.shape, state)),
        parallel_iterations=1,
    )
    return graphs.packer(loss_structure)(last), finite, state


def in_turn(
    feed: BatchSource, learn: Any, steps: int, source: Any, jit_each: bool
) -> tuple[LossInfo, tf.Tensor]:
    """Each draw sees the update before it. Returns the last loss, and whether it is finite."""

    @tf.function(jit_compile=jit_each or None, autograph=False)
    def one() -> LossInfo:
        loss_info, update = learn(feed.fetch(source))
        feed.commit(source, update)
        return loss_info

    return _loop(steps, lambda *_: (one(), []), learn.structured_outputs[0], [])[:2]


def overlapped(
    feed: BatchSource, learn: Any, steps: int, source: Any
) -> tuple[LossInfo, tf.Tensor]:
    """While a step learns, the next batch is read and the last priorities travel to the server."""
    loss_structure, update_structure = learn.structured_outputs

    def commit(update: list[tf.Tensor]) -> None:
        feed.commit(source, graphs.packer(update_structure)(update))

    def one(step: tf.Tensor, state: Any) -> tuple[LossInfo, Any]:
        batch, unsent = state
        tf.cond(step > 0, lambda: commit(unsent), lambda: None)
        upcoming = tf.cond(step + 1 < steps, lambda: feed.fetch(source), lambda: batch)
        loss_info, update = learn(batch)
        return loss_info, (upcoming, _tensors(update))

    first = feed.fetch(source), _zeros(update_structure)
    loss_info, finite, (_, unsent) = _loop(steps, one, loss_structure, first)
    commit(unsent)
    return loss_info, finite
