"""The train step, which samples, trains and updates priorities many times in one compiled call."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import Any

import gin
import numpy as np
import tensorflow as tf
from absl import logging
from tf_agents.agents import TFAgent
from tf_agents.agents.tf_agent import LossInfo

from per_tfagents._compat import graphs, random_ops, tracing, versions
from per_tfagents._util import checks, limits
from per_tfagents.replay.batch_source import Handle, PriorityUpdate, RawBatch
from per_tfagents.replay.mixture.mixture import Replay
from per_tfagents.training import loops
from per_tfagents.training.train_round import TrainRound

MakeContext = Callable[[], contextlib.AbstractContextManager[object]]

# The errors with which XLA says that it cannot compile something.
_NOT_COMPILABLE = (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError)


class TrainStep:
    """A callable that takes a fixed number of prioritized gradient steps.

    `make_train_step` makes one, and documents the arguments.

    Attributes:
        around_between_steps: A function that returns the context in which the agent's work between
            steps runs, such as a BDQN's refit. That work can be long, and a run sets this to let a
            signal interrupt it. By default the context does nothing.
    """

    def __init__(
        self,
        agent: TFAgent,
        replay: Replay,
        batch_size: int,
        steps_per_call: int,
        jit_compile: bool | None,
        large_batch: int | None = None,
    ) -> None:
        self._steps = checks.integer("steps_per_call", steps_per_call, 1, limits.STEPS_PER_CALL)
        self._may_fall_back = checks.one_of("jit_compile", jit_compile, (None, True, False)) is None
        self._jit = jit_compile is not False
        self._agent = agent
        self._round = TrainRound(agent, replay, batch_size, large_batch)
        self._source = self._round.source
        self._call: graphs.Direct | None = None
        self._traces = 0
        # With a server: the traced gradient step, and the loops over it by the size of a block.
        self._learn_one: loops.ConcreteFunction = None
        self._loops: dict[int, graphs.Direct] = {}
        self._can_take_blocks = False
        self.around_between_steps: MakeContext = contextlib.nullcontext

    @property
    def jit_compile(self) -> bool:
        """Whether the agent runs under XLA. It is settled by the first call."""
        return self._jit

    def experimental_get_tracing_count(self) -> int:
        """Returns how often the step has been traced: once, or twice after giving up on XLA."""
        return self._traces

    def prepare(self) -> None:
        """Traces the step ahead of the first call. It trains nothing, so it is safe to interrupt.

        Raises:
            ReplayTimeoutError: If a Reverb buffer has no batch to give within its time-out.
            ValueError: If an in-graph buffer is empty, or the TD loss cannot be split by sample.
            TypeError: If the agent ignores the weights or reports no errors.
        """
        self._call = self._call or self._trace(self._source.wait_until_ready())

    def __call__(self) -> LossInfo:
        """Takes `steps_per_call` steps, and then does the agent's work between steps.

        If a server restarts meanwhile, it waits for the server and takes the steps that remain.
        The first call also does what `prepare` does, and can raise its errors.

        Returns:
            The last step's `LossInfo`.

        Raises:
            ReplayTimeoutError: If a Reverb buffer blocks for longer than its time-out.
            ValueError: If an in-graph buffer is empty.
            FloatingPointError: If a loss is not finite. No step follows that one.
            RuntimeError: If it is called inside a `tf.function`.
        """
        if not tf.executing_eagerly():
            raise RuntimeError(
                "The train step is already compiled, and its watchdog runs in Python. Call it "
                "directly, not from a tf.function; steps_per_call sets the length of its loop."
            )
        loss_info = self.take_gradient_steps()
        if self.has_work_between_steps():
            self.work_between_steps()
        return loss_info

    # The parts of a call, for this package's runs. These may change between releases.

    def take_gradient_steps(self) -> LossInfo:
        """Does a call up to the agent's work between steps. After the first, any thread may."""
        run = self._run_or_fall_back if self._may_fall_back else self._run
        loss_info = self._round.take_steps(run, self._steps)
        if not graphs.is_finite(loss_info.loss):
            raise FloatingPointError(
                f"The loss is inf or NaN at train step {int(self._agent.train_step_counter)}: the "
                "model has diverged, or a reward or an observation is not finite."
            )
        self._round.finish_call()
        return loss_info

    def has_work_between_steps(self) -> bool:
        """Returns whether the last gradient steps have made such work due."""
        return self._round.has_work_between_steps(self._steps)

    def work_between_steps(self) -> None:
        """Does that work."""
        with self.around_between_steps():
            self._round.work_between_steps(self._steps)

    def allow_lag(self) -> None:
        """Lets the buffer draw a call's batches during the call before, if that is faster."""
        self._source.allow_lag()

    @property
    def traced(self) -> graphs.Direct:
        """The traced loop. It exists after the first call."""
        assert self._call is not None
        return self._call

    def _run(self, steps: int) -> LossInfo:
        if self._source.in_graph:  # Its handle is empty, and its `run` checks that it is ready.
            self.prepare()
            return self._source.run(self.traced, ())
        handle = self._source.wait_until_ready()
        self._call = self._call or self._trace(handle)
        call = self._loop_for(handle, steps)
        return self._source.run(call, handle, graphs.tensor(np.int32(steps)))

    def _loop_for(self, handle: Handle, steps: int) -> graphs.Direct:
        """Returns the loop that takes as many steps in a block as the server's table now allows."""
        block = math.gcd(steps, self._source.block_size()) if self._can_take_blocks else 1
        if block not in self._loops:
            self._loops[block] = self._trace_with_server(handle, block)
        return self._loops[block]

    def _run_or_fall_back(self, steps: int) -> LossInfo:
        """Runs under XLA, or without it if XLA refuses the agent before any step was taken."""
        self.prepare()
        if not self._may_fall_back:
            return self._run(steps)
        before = self._step_counts()
        try:
            loss_info = self._run(steps)
        except _NOT_COMPILABLE as error:
            if "XLA" not in error.message.upper() or self._step_counts() != before:
                raise
            reason = error.message.strip().partition("\n")[0]
            logging.warning("Training without XLA, which cannot compile this agent: %.300s", reason)
            self._may_fall_back, self._jit, self._call = False, False, None
            return self._run(steps)
        self._may_fall_back = False
        return loss_info

    def _step_counts(self) -> tuple[int, int]:
        return self._round.progress.steps(), int(self._agent.train_step_counter)

    def _learn(self, batch: RawBatch) -> tuple[LossInfo, PriorityUpdate]:
        with tracing.without_retracing(), contextlib.ExitStack() as under_xla:
            if self._jit:
                under_xla.enter_context(tf.summary.record_if(False))
                under_xla.enter_context(random_ops.seeded(self._agent.train_step_counter))
            learned = self._round.learn(batch)
        return learned

    def _trace(self, handle: Handle) -> graphs.Direct:
        self._traces += 1
        source = self._source
        batch = _traced(source.fetch, handle).structured_outputs
        # It is traced on its own first, because the optimizer's variables cannot be made in a loop.
        learn = _traced(self._learn, tf.nest.map_structure(_spec, batch), jit_compile=self._jit)
        devices = {variable.device for variable in self._agent.trainable_variables}
        convolves_on_cpu = all("CPU" in name for name in devices) and _has_convolution(learn.graph)
        if self._may_fall_back and convolves_on_cpu and versions.xla_convolves_slowly():
            self._may_fall_back = self._jit = False
            return self._trace(handle)
        if not source.in_graph:
            self._learn_one, self._loops = learn, {}
            self._can_take_blocks = self._jit and not convolves_on_cpu
            return self._loop_for(handle, self._steps)

        compile_round = self._jit and devices <= {source.device}
        # Inside a loop, XLA on a CPU falls back to a naive convolution that is far slower.
        compile_loop = compile_round and not convolves_on_cpu

        def loop(handle: Handle) -> LossInfo:
            return loops.sequential(self._round, learn, handle, self._steps, compile_round)

        concrete = _traced(loop, handle, jit_compile=compile_loop)
        return graphs.Direct(concrete, source.device if compile_round else None)

    def _trace_with_server(self, handle: Handle, block: int) -> graphs.Direct:
        """Traces a loop whose length is an argument, since a restart can cut a call short."""
        learn = self._learn_one
        if block > 1:
            batches = [learn.structured_input_signature[0][0]] * block
            learn = _traced(loops.in_blocks(learn, block), batches, jit_compile=True)

        def loop(handle: Handle, steps: tf.Tensor) -> LossInfo:
            if self._steps == 1:
                return self._round(handle, learn)
            return loops.overlapped(self._round, learn, handle, steps, block)

        return graphs.Direct(_traced(loop, handle, tf.TensorSpec([], tf.int32)))


def _traced(
    function: Callable[..., Any], *example: Any, jit_compile: bool = False
) -> loops.ConcreteFunction:
    """Traces without autograph, as TF-Agents does: it would add seconds to the first call."""
    traceable = tf.function(function, jit_compile=jit_compile or None, autograph=False)
    return traceable.get_concrete_function(*example)


def _has_convolution(graph: tf.Graph) -> bool:
    definition = graph.as_graph_def()
    inner = (node for function in definition.library.function for node in function.node_def)
    return any("Conv" in node.op for node in (*definition.node, *inner))


def _spec(value: tf.Tensor | None) -> tf.TensorSpec | None:
    return None if value is None else tf.TensorSpec(value.shape, value.dtype)


@gin.configurable(denylist=["agent", "replay"])
def make_train_step(
    agent: TFAgent,
    replay: Replay,
    batch_size: int = 64,
    steps_per_call: int = 1,
    *,
    jit_compile: bool | None = None,
    large_batch: int | None = None,
) -> TrainStep:
    """Makes a function that samples, trains with importance weights and updates priorities.

    Args:
        agent: An agent that the library knows; see `register_agent`.
        replay: Either prioritized buffer, or a `ReplayMixture`.
        batch_size: The number of items in each gradient step, at most 1,000,000.
        steps_per_call: The number of gradient steps in each call, at most 100,000. Each draws a
            new batch.
        jit_compile: Whether the agent runs under XLA, which writes no summaries and skips
            assertions. By default it does if XLA can compile it, unless it has convolutions and
            runs on a CPU under TensorFlow 2.15, where XLA is slower.
        large_batch: Turns on LaBER. Each step draws this many times `batch_size` uniformly, and
            trains on a batch drawn from those by their present errors. No priority changes.

    Returns:
        A `TrainStep`, whose calls return the last `LossInfo`. It raises `ReplayTimeoutError` rather
        than hang, and it refits a `BdqnAgent`'s posterior on schedule.

    Raises:
        TypeError: If the agent is unknown, or `replay` is not a prioritized buffer.
        ValueError: If a size is out of range, or the agent and the buffer do not fit together.
    """
    return TrainStep(agent, replay, batch_size, steps_per_call, jit_compile, large_batch)
