"""Sample, train and update, many times over, in one compiled call."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import gin
import numpy as np
import tensorflow as tf
from absl import logging
from tensorflow.python.ops import resource_variable_ops
from tf_agents.agents import TFAgent
from tf_agents.agents.tf_agent import LossInfo

from per_tfagents._compat import graphs
from per_tfagents._util import checks
from per_tfagents.agents import registry
from per_tfagents.replay import updates
from per_tfagents.replay.buffer import PrioritizedReplayBuffer
from per_tfagents.training import rounds

# How XLA says that it cannot compile something. It does so before anything has run.
_NOT_COMPILABLE = (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError)


class TrainStep:
    """What `make_train_step` returns."""

    def __init__(
        self,
        agent: TFAgent,
        replay: PrioritizedReplayBuffer,
        batch_size: int,
        steps_per_call: int,
        jit_compile: bool | None,
    ) -> None:
        self._adapter = registry.adapter_for(agent)
        self._adapter.check(agent, replay)
        self._agent = agent
        self._replay = replay
        self._steps = checks.integer("steps_per_call", steps_per_call)
        self._feed = replay._feed(checks.integer("batch_size", batch_size))
        self._may_fall_back = checks.one_of("jit_compile", jit_compile, (None, True, False)) is None
        self._jit = jit_compile is not False
        self._call: graphs.Direct | None = None
        self._traces = 0
        # Entered around a refit, which can be long, and which is safe to interrupt.
        self.around_between_steps: Callable[[], Any] = contextlib.nullcontext

    @property
    def jit_compile(self) -> bool:
        """Whether the agent runs under XLA. It is settled by the first call."""
        return self._jit

    def experimental_get_tracing_count(self) -> int:
        return self._traces

    def _learn(self, batch: Any) -> tuple[LossInfo, Any]:
        experience, info = self._feed.decode(batch)
        summaries = tf.summary.record_if(False) if self._jit else contextlib.nullcontext()
        with summaries, tf.variable_creator_scope(_create_without_retracing):
            loss_info, errors = self._adapter.train(self._agent, experience, info.weight)
        errors, wanted = updates.item_errors(info.key, errors, info.mask, self._replay._ledger.eta)
        return loss_info, self._feed.prioritize(batch, errors, wanted)

    def _trace(self, source: Any) -> graphs.Direct:
        self._traces += 1
        feed = self._feed
        fetched = _traced(feed.fetch).get_concrete_function(source)
        batch_spec = tf.nest.map_structure(_spec, fetched.structured_outputs)
        # Traced on its own first, because the optimizer's variables cannot be made in a loop.
        learn = _traced(self._learn, self._jit).get_concrete_function(batch_spec)
        devices = {variable.device for variable in self._agent.trainable_variables}
        fuse_round = self._jit and feed.in_graph and devices <= {feed.device}
        # Inside a loop, XLA on a CPU falls back to a naive convolution that is far slower.
        fuse_loop = fuse_round and not ("CPU" in feed.device and _has_convolution(learn.graph))

        def call(source: Any) -> tuple[LossInfo, tf.Tensor]:
            if feed.in_graph or self._steps == 1:
                return rounds.in_turn(feed, learn, self._steps, source, fuse_round)
            return rounds.overlapped(feed, learn, self._steps, source)

        concrete = _traced(call, fuse_loop).get_concrete_function(source)
        return graphs.Direct(concrete, feed.device if fuse_round else None)

    def prepare(self) -> None:
        """Traces ahead of the first call. Unlike a call, this is safe to interrupt."""
        self._call = self._call or self._trace(self._feed.wait_until_ready())

    def _run(self) -> tuple[LossInfo, tf.Tensor]:
        source = self._feed.wait_until_ready()
        self._call = self._call or self._trace(source)
        try:
            result = self._feed.run(self._call, source)
        except _NOT_COMPILABLE as error:
            if not self._may_fall_back or "XLA" not in error.message.upper():
                raise
            reason = error.message.strip().partition("\n")[0]
            logging.warning("Training without XLA, which cannot compile this agent: %.300s", reason)
            self._may_fall_back, self._jit, self._call = False, False, None
            return self._run()
        self._may_fall_back = False
        return result

    def __call__(self) -> LossInfo:
        """Takes `steps_per_call` steps, and returns the last `LossInfo`."""
        if not tf.executing_eagerly():
            raise RuntimeError(
                "The train step is already compiled, and its watchdog runs in Python. Call it "
                "directly, not from a tf.function; steps_per_call sets the length of its loop."
            )
        loss_info, finite = self._run()
        if not np.asarray(finite):
            raise FloatingPointError(
                f"The loss is inf or NaN at train step {int(self._agent.train_step_counter)}: the "
                "model has diverged, or a reward or an observation is not finite."
            )
        self._feed.after_call()
        if self._adapter.has_work_between_steps(self._agent, self._steps):
            with self.around_between_steps():
                self._adapter.between_steps(self._agent, self._replay, self._steps)
        self._replay._check_health()
        return loss_info


def _create_without_retracing(create: Callable[..., Any], **arguments: Any) -> tf.Variable:
    """Optimizers make their variables eagerly. If `tf.function` saw that, it would trace twice."""
    if tf.executing_eagerly():
        return resource_variable_ops.default_variable_creator_v2(**arguments)
    return create(**arguments)


def _traced(function: Callable[..., Any], jit_compile: bool = False) -> Any:
    """Without autograph, as TF-Agents traces agents: it would add seconds to the first call."""
    return tf.function(function, jit_compile=jit_compile or None, autograph=False)


def _has_convolution(graph: tf.Graph) -> bool:
    definition = graph.as_graph_def()
    inner = (node for function in definition.library.function for node in function.node_def)
    return any("Conv" in node.op for node in (*definition.node, *inner))


def _spec(value: tf.Tensor | None) -> tf.TensorSpec | None:
    return None if value is None else tf.TensorSpec(value.shape, value.dtype)


@gin.configurable(denylist=["agent", "replay"])
def make_train_step(
    agent: TFAgent,
    replay: PrioritizedReplayBuffer,
    batch_size: int = 64,
    steps_per_call: int = 1,
    *,
    jit_compile: bool | None = None,
) -> TrainStep:
    """Returns a function that samples, trains and updates priorities, and gives the `LossInfo`.

    It raises `ReplayTimeoutError` rather than hang, and `FloatingPointError` if the loss is not
    finite. It refits a `BdqnAgent`'s posterior on schedule.

    Args:
      agent: An agent that the library knows; see `register_agent`.
      replay: Either prioritized buffer.
      batch_size: Items in each gradient step.
      steps_per_call: Gradient steps in each call. Each draws a new batch.
      jit_compile: Whether the agent runs under XLA, which writes no summaries and ignores the
        seeds of stateful random ops. By default it does if XLA can compile it.
    """
    return TrainStep(agent, replay, batch_size, steps_per_call, jit_compile)
