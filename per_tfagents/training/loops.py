"""The two ways in which a train step repeats the train round inside one graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import tensorflow as tf
from tf_agents.agents.tf_agent import LossInfo
from tf_agents.typing import types

from per_tfagents._compat import graphs
from per_tfagents.replay.batch_source import Handle
from per_tfagents.training.train_round import TrainRound, after

ConcreteFunction: TypeAlias = tf.types.experimental.ConcreteFunction


def sequential(
    train_round: TrainRound,
    learn: ConcreteFunction,
    handle: Handle,
    steps: int | tf.Tensor,
    compile_round: bool,
) -> LossInfo:
    """Runs rounds one after the other, so that each draw sees the update before it."""

    @tf.function(jit_compile=compile_round or None, autograph=False)
    def one_round() -> LossInfo:
        return train_round(handle, learn)

    return _repeat(steps, lambda *_: (one_round(), []), learn.structured_outputs[0], [])[0]


def overlapped(
    train_round: TrainRound, learn: ConcreteFunction, handle: Handle, steps: tf.Tensor
) -> LossInfo:
    """Runs rounds in which a step learns while the next batch and the last priorities travel."""
    source = train_round.source
    loss_structure, update_structure = learn.structured_outputs

    def commit(update: list[tf.Tensor]) -> None:
        source.commit(handle, graphs.packer(update_structure)(update))

    def one_round(step: tf.Tensor, state: Any) -> tuple[LossInfo, Any]:
        batch, unsent = state
        tf.cond(step > 0, lambda: commit(unsent), lambda: None)
        upcoming = tf.cond(step + 1 < steps, lambda: source.fetch(handle), lambda: batch)
        loss_info, update = train_round.step(batch, learn)
        return loss_info, (upcoming, _tensors(update))

    first = source.fetch(handle), _zeros(update_structure)
    # The loop waits for the first batch, because TensorFlow does not order draws made in Python.
    with after(first):
        steps = tf.identity(steps)
    loss_info, (_, unsent) = _repeat(steps, one_round, loss_structure, first)
    commit(unsent)
    return loss_info


def _repeat(
    steps: int | tf.Tensor,
    one_round: Callable[[tf.Tensor, Any], tuple[LossInfo, Any]],
    loss_structure: LossInfo,
    state: types.NestedTensor,
) -> tuple[LossInfo, types.NestedTensor]:
    """Repeats `loss_info, state = one_round(step, state)`, and stops at a non-finite loss."""

    def body(step: tf.Tensor, _loss: Any, _finite: tf.Tensor, state: Any) -> tuple[Any, ...]:
        loss_info, state = one_round(step, state)
        finite = tf.reduce_all(tf.math.is_finite(loss_info.loss))
        return step + 1, _tensors(loss_info), finite, state

    scalar = tf.TensorShape([])
    shapes = [tensor.shape for tensor in _tensors(loss_structure)]
    _, last, _, state = tf.while_loop(
        lambda step, _loss, finite, _state: (step < steps) & finite,
        body,
        (0, _zeros(loss_structure), True, state),
        shape_invariants=(scalar, shapes, scalar, tf.nest.map_structure(lambda x: x.shape, state)),
        parallel_iterations=1,
    )
    return graphs.packer(loss_structure)(last), state


def _tensors(structure: types.NestedTensor) -> list[tf.Tensor]:
    """Returns the leaves other than None, which a loop cannot carry."""
    return [leaf for leaf in tf.nest.flatten(structure) if leaf is not None]


def _zeros(structure: types.NestedTensor) -> list[tf.Tensor]:
    return [tf.zeros([n or 0 for n in x.shape], x.dtype) for x in _tensors(structure)]
