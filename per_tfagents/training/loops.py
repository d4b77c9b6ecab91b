"""The ways in which a train step repeats the train round inside one graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import tensorflow as tf
from tf_agents.agents.tf_agent import LossInfo
from tf_agents.typing import types

from per_tfagents._compat import graphs
from per_tfagents.replay.batch_source import Handle, PriorityUpdate, RawBatch
from per_tfagents.training.train_round import TrainRound, after

ConcreteFunction: TypeAlias = tf.types.experimental.ConcreteFunction
_Learned = tuple[LossInfo, PriorityUpdate, tf.Tensor]  # The last is the number of steps taken.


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


def in_blocks(learn: ConcreteFunction, size: int) -> Callable[[list[RawBatch]], _Learned]:
    """Returns a function that learns from `size` batches in turn, and joins their updates."""
    loss_structure, update_structure = learn.structured_outputs

    def learn_block(batches: list[RawBatch]) -> _Learned:
        stacked = tf.nest.map_structure(lambda *parts: tf.stack(parts), *batches)

        def one_round(step: tf.Tensor, state: Any) -> tuple[LossInfo, Any]:
            loss_info, update = learn(tf.nest.map_structure(lambda x: x[step], stacked))
            pairs = zip(state[0], _tensors(update), strict=True)
            updates = [tf.tensor_scatter_nd_update(rows, [[step]], [row]) for rows, row in pairs]
            return loss_info, (updates, step + 1)

        empty = [tf.stack([zeros] * size) for zeros in _zeros(update_structure)]
        loss_info, (updates, taken) = _repeat(
            size, one_round, loss_structure, (empty, tf.constant(0))
        )
        joined = [tf.reshape(rows, [-1, *rows.shape[2:]]) for rows in updates]
        return loss_info, graphs.packer(update_structure)(joined), taken

    return learn_block


def overlapped(
    train_round: TrainRound, learn: ConcreteFunction, handle: Handle, steps: tf.Tensor, size: int
) -> LossInfo:
    """Runs blocks of `size` steps, each while the next batches and the last priorities travel.

    `learn` takes one batch if `size` is 1, and is otherwise the compiled result of `in_blocks`.
    """
    source = train_round.source
    loss_structure, update_structure = learn.structured_outputs[:2]
    steps //= size

    def fetch() -> RawBatch:
        batches = [source.fetch(handle)]
        while len(batches) < size:
            with after(batches[-1]):
                batches.append(source.fetch(handle))
        return batches if size > 1 else batches[0]

    def commit(update: list[tf.Tensor]) -> None:
        train_round.commit(handle, graphs.packer(update_structure)(update))

    def one_round(step: tf.Tensor, state: Any) -> tuple[LossInfo, Any]:
        batch, unsent = state
        tf.cond(step > 0, lambda: commit(unsent), lambda: None)
        upcoming = tf.cond(step + 1 < steps, fetch, lambda: batch)
        loss_info, update = train_round.step(batch, learn)
        return loss_info, (upcoming, _tensors(update))

    first = fetch(), _zeros(update_structure)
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
