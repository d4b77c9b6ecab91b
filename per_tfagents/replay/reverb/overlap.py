"""Trains while the next batches and the last priorities travel to and from the server.

The loop reads with Reverb's own op, since a read through Python would wait for the interpreter's
lock while a run collects. A restart breaks such a call off, so its steps are counted.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from tf_agents.agents.tf_agent import LossInfo

from per_tfagents._compat import graphs, tracing
from per_tfagents.replay.draws import GradientStep, after, repeat, tensors_of, zeros_for
from per_tfagents.replay.errors import ReplayTimeoutError
from per_tfagents.replay.reverb import readers
from per_tfagents.replay.reverb.connection import OP_ERRORS, BrokenCallError
from per_tfagents.replay.reverb.draws import RawBatch, ReverbDraws
from per_tfagents.replay.reverb.priorities import Update

# An op's name appears in its errors, which tells Reverb's failures from the agent's.
_SCOPE = "per_tfagents_reverb"
# Drawing ahead, and sending several updates as one, delays priorities by about 20 batches. That is
# done only in a table of many more.
_BATCHES_AHEAD = 8
_LEAST_BATCHES = 64
_MOST_FRUITLESS_ATTEMPTS = 5

_Handle = tuple[Any, tf.Tensor]  # The session's handle, and the table's insert count.
_Block = tuple[LossInfo, Update | None, tf.Tensor]  # The last is the number of steps taken.


class OverlappingDraws(ReverbDraws):
    """Draws whose `loop` runs the server's work beside the gradient steps."""

    _may_lag = False

    def allow_lag(self) -> None:
        """Takes note, and draws ahead from the time that the table is large enough."""
        self._may_lag = True

    def loop(self, step: GradientStep, steps: int) -> Callable[[], LossInfo]:
        """Returns a function that takes exactly `steps` steps, also if a server restarts."""
        learn = graphs.traced(
            functools.partial(self._learn, step), self._spec, jit_compile=step.compiled
        )
        progress = _Progress(learn.structured_outputs[0])
        # The period of a sort counts updates, so a scheme that ranks cannot have them joined.
        joins = step.compiles_in_loops and self._state.scheme.rerank_period is None
        calls: dict[int, graphs.Direct] = {}  # By the number of steps in a block.
        compiled: set[graphs.Direct] = set()

        def call_for(count: int) -> graphs.Direct:
            handle = self._wait_for_session(), tf.TensorSpec([], tf.float64)
            size = math.gcd(count, self._reader.prefetch) if joins and self._reader.prefetch else 1
            if size not in calls:
                rounds = functools.partial(self._rounds, learn, progress, size, steps > 1)
                calls[size] = graphs.direct(rounds, handle, tf.TensorSpec([], tf.int32))
            return calls[size]

        def take_steps(count: int) -> LossInfo:
            call = call_for(count)
            loss_info = self._call(call, count, call in compiled)
            compiled.add(call)
            return loss_info

        call_for(steps)
        return functools.partial(progress.complete, take_steps, steps)

    def _wait_for_session(self) -> Any:
        """Waits until the table can be sampled, and returns the session's handle."""
        is_large = min(self._table.inserts, self._capacity) >= _LEAST_BATCHES * self._batch_size
        with self._reader.lock:
            self._reader.set_prefetch(_BATCHES_AHEAD if self._may_lag and is_large else 0)
            return self._reader.session().handle

    def _call(self, call: graphs.Direct, count: int, is_compiled: bool) -> LossInfo:
        """Makes the call on a worker thread, and cancels it if the wait for it fails."""
        reader = self._reader
        if not reader.prefetch:  # Otherwise this call's batches are already drawn.
            self._table.send_waiting_items()
        numbers = [*map(graphs.tensor, (np.float64(self._table.insert_count()), np.int32(count)))]

        def progress() -> int | None:
            """The first call compiles, for any length of time, while it holds the variables."""
            return int(graphs.read(self._state.batches)) if is_compiled else None

        with reader.lock:
            session = reader.session()
            handle = tf.nest.flatten(session.handle, expand_composites=True)
            run = functools.partial(call, *handle, *numbers, cancellation=session.cancellation)
            job = self._table.connection.start(run, readers.ACTION)
            try:
                return reader.finish(job, session, progress)
            except BaseException as error:
                self._wait_for_end(job)
                if isinstance(error, OP_ERRORS) and _SCOPE in error.message:
                    raise BrokenCallError(str(error)) from error
                raise

    def _learn(self, step: GradientStep, batch: RawBatch) -> _Block:
        """The middle of a round. It talks to no server, so XLA can compile it."""
        loss_info, errors, has_error, signals = step.learn(self._decode(*batch))
        if self.uniform:
            self.count_batch()
            return loss_info, None, tf.constant(1)
        indices = self._table.layout.insert_indices(batch[0].data)
        update = self._priorities.prepare(batch[0].draw.key, errors, has_error, signals, indices)
        return loss_info, update, tf.constant(1)

    def _rounds(
        self,
        learn: Any,
        progress: _Progress,
        size: int,
        is_loop: bool,
        handle: _Handle,
        steps: tf.Tensor,
    ) -> LossInfo:
        """Traces blocks of `size` steps. Each runs beside the next draws and the last update."""
        loss_structure, update_structure, _ = learn.structured_outputs
        if size > 1:
            in_block = functools.partial(_learn_in_turn, learn)
            learn = graphs.traced(in_block, [self._spec] * size, jit_compile=True)

        def fetch() -> RawBatch | list[RawBatch]:
            batches: list[RawBatch] = []
            with tf.name_scope(_SCOPE):
                batches.append((readers.fetch(handle[0]), handle[1]))
                while len(batches) < size:
                    with after(batches[-1]):
                        batches.append((readers.fetch(handle[0]), handle[1]))
            return batches if size > 1 else batches[0]

        def take(batch: Any) -> tuple[LossInfo, list[tf.Tensor]]:
            loss_info, update, taken = learn(batch)
            progress.record(loss_info, taken)
            return loss_info, tensors_of(update)

        def send(update: list[tf.Tensor]) -> None:
            if update_structure is not None:
                with tf.name_scope(_SCOPE):
                    self._priorities.write(Update(*update), self._reader.is_closed)

        def one_block(index: tf.Tensor, state: Any) -> tuple[LossInfo, Any]:
            batch, unsent = state
            tf.cond(index > 0, lambda: send(unsent), lambda: None)
            upcoming = tf.cond(index + 1 < blocks, fetch, lambda: batch)
            loss_info, update = take(batch)
            return loss_info, (upcoming, update)

        first = fetch()
        # All waits for the first batch, because TensorFlow does not order draws made in Python.
        with after(first):
            blocks = steps // size
            if not is_loop:
                loss_info, unsent = take(first)
        if is_loop:
            state = first, zeros_for(learn.structured_outputs[1])
            loss_info, (_, unsent) = repeat(blocks, one_block, loss_structure, state)
        send(unsent)
        return loss_info


def _learn_in_turn(learn: Any, batches: list[RawBatch]) -> _Block:
    """Learns from each batch, and joins the updates. That of a batch that was not used is 0."""
    loss_structure, update_structure, _ = learn.structured_outputs
    stacked = tf.nest.map_structure(lambda *parts: tf.stack(parts), *batches)

    def one_round(step: tf.Tensor, state: Any) -> tuple[LossInfo, Any]:
        loss_info, update, _ = learn(tf.nest.map_structure(lambda x: x[step], stacked))
        pairs = zip(state[0], tensors_of(update), strict=True)
        updates = [tf.tensor_scatter_nd_update(rows, [[step]], [row]) for rows, row in pairs]
        return loss_info, (updates, step + 1)

    empty = [tf.stack([zeros] * len(batches)) for zeros in zeros_for(update_structure)]
    state = empty, tf.constant(0)
    loss_info, (updates, taken) = repeat(len(batches), one_round, loss_structure, state)
    joined = [tf.reshape(rows, [-1]) for rows in updates]
    return loss_info, graphs.packer(update_structure)(joined), taken


class _Progress:
    """The number of steps taken, and the last one's loss, in variables that outlast a call."""

    def __init__(self, loss_structure: LossInfo) -> None:
        self._pack = graphs.packer(loss_structure)
        with tf.device("CPU:0"):
            self._steps = graphs.variable(0, tf.int64, "steps_taken")
            self._loss = [
                tracing.variable_of_any_shape(x.dtype) for x in tensors_of(loss_structure)
            ]

    def record(self, loss_info: LossInfo, steps: tf.Tensor) -> None:
        """Adds ops to the graph that count steps, once the loss of the last exists."""
        with tf.device("CPU:0"):
            pairs = zip(self._loss, tensors_of(loss_info), strict=True)
            with tf.control_dependencies([v.assign(x, read_value=False) for v, x in pairs]):
                self._steps.assign_add(tf.cast(steps, tf.int64), read_value=False)

    def complete(self, take_steps: Callable[[int], LossInfo], steps: int) -> LossInfo:
        """Calls `take_steps(steps)`, and after each restart of a server asks only for the rest."""
        goal, remaining, fruitless = int(graphs.read(self._steps)) + steps, steps, 0
        while remaining:
            try:
                return take_steps(remaining)
            except BrokenCallError as error:
                before, remaining = remaining, goal - int(graphs.read(self._steps))
                fruitless = fruitless + 1 if remaining == before else 0
                if fruitless == _MOST_FRUITLESS_ATTEMPTS:
                    raise ReplayTimeoutError(
                        f"Training was broken off {fruitless} times in a row before it took a "
                        f"step, with {remaining} of {steps} steps left: {error}"
                    ) from error
        return self._pack([v.read_value() for v in self._loss])  # Only the last update was lost.
