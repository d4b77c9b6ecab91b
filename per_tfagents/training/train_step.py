"""The train step, which samples, trains and updates priorities many times in one compiled call."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable

import gin
import tensorflow as tf
from absl import logging
from tf_agents.agents import TFAgent
from tf_agents.agents.tf_agent import LossInfo

from per_tfagents._compat import graphs, random_ops, tracing, versions
from per_tfagents._util import checks, limits
from per_tfagents.replay.draws import GradientStep, Learned
from per_tfagents.replay.mixture.mixture import Replay
from per_tfagents.replay.sample_info import Sample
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
        around_tracing: Likewise for the tracing of a gradient step, which a run's gauges watch.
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
        self._agent, self._batch_size = agent, batch_size
        self._round = TrainRound(agent, replay, batch_size, large_batch)
        self._loop: Callable[[], LossInfo] | None = None
        self._step: GradientStep | None = None
        self.around_between_steps: MakeContext = contextlib.nullcontext
        self.around_tracing: MakeContext = contextlib.nullcontext

    @property
    def jit_compile(self) -> bool:
        """Whether the agent runs under XLA. It is settled by the first call."""
        return self._jit

    def prepare(self) -> None:
        """Traces the step ahead of the first call. It trains nothing, so it is safe to interrupt.

        Raises:
            ReplayTimeoutError: If a Reverb buffer has no batch to give within its time-out.
            ValueError: If an in-graph buffer is empty, or the TD loss cannot be split by sample.
            TypeError: If the agent ignores the weights or reports no errors.
        """
        self._prepared_loop()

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
        loop = self._prepared_loop()
        loss_info = self._run_or_fall_back(loop) if self._may_fall_back else loop()
        self._check(loss_info.loss)
        return loss_info

    def _check(self, loss: tf.Tensor) -> None:
        if not graphs.is_finite(loss):
            raise FloatingPointError(
                f"The loss is inf or NaN at gradient step {int(self._agent.train_step_counter)}: "
                "the model has diverged, or a reward or an observation is not finite."
            )
        self._round.check_health()

    def for_another_program(self) -> Callable[[tf.Tensor], LossInfo] | None:
        """Returns what traces that many steps into an XLA loop, if they can do without Python."""
        if self._round.may_have_work_between_steps():
            return None
        self._step = step = self._step or self._trace()
        is_whole = step.compiles_in_loops and self._round.draws.compiles(step)
        return functools.partial(self._round.draws.rounds, step) if is_whole else None

    def after_another_program(self, loss: tf.Tensor) -> None:
        """Ends a call of such a program as one of our own would end."""
        self._round.draws.run(bool)  # A sort may be due.
        self._check(loss)

    def has_work_between_steps(self) -> bool:
        """Returns whether the last gradient steps have made such work due."""
        return self._round.has_work_between_steps(self._steps)

    def work_between_steps(self) -> None:
        """Does that work."""
        with self.around_between_steps():
            self._round.work_between_steps(self._steps)

    def allow_lag(self) -> None:
        """Lets the buffer draw a call's batches during the call before, if that is faster."""
        self._round.draws.allow_lag()

    @property
    def traced(self) -> graphs.Direct:
        """The traced gradient step. It exists after the first call."""
        assert self._step is not None
        return graphs.Direct(self._step.learn)

    def _run_or_fall_back(self, loop: Callable[[], LossInfo]) -> LossInfo:
        """Runs under XLA, or without it if XLA refuses the agent before any step was taken."""
        before = int(self._agent.train_step_counter)
        try:
            loss_info = loop()
        except _NOT_COMPILABLE as error:
            if "XLA" not in error.message.upper() or int(self._agent.train_step_counter) != before:
                raise
            reason = error.message.strip().partition("\n")[0]
            logging.warning("Training without XLA, which cannot compile this agent: %.300s", reason)
            self._may_fall_back, self._jit, self._loop, self._step = False, False, None, None
            return self._prepared_loop()()
        self._may_fall_back = False
        return loss_info

    def _prepared_loop(self) -> Callable[[], LossInfo]:
        if self._loop is None:
            self._round.draws.run(bool)  # An empty buffer is reported before the slow tracing.
            self._step = self._step or self._trace()
            self._loop = self._round.draws.loop(self._step, self._steps)
        return self._loop

    def _learn(self, sample: Sample) -> Learned:
        with (
            tracing.without_retracing(),
            self.around_tracing(),
            contextlib.ExitStack() as under_xla,
        ):
            if self._jit:
                under_xla.enter_context(tf.summary.record_if(False))
                under_xla.enter_context(random_ops.seeded(self._agent.train_step_counter))
            learned = self._round.learn(sample)
        return learned

    def _trace(self) -> GradientStep:
        """Traces the step on its own, because an optimizer cannot make variables in a loop."""
        sample = graphs.traced(self._round.draws.draw).structured_outputs
        spec = tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), sample)
        learn = graphs.traced(self._learn, spec, jit_compile=self._jit)
        weights = self._agent.trainable_variables
        devices = {variable.device for variable in weights}
        is_on_cpu = all("CPU" in name for name in devices)
        convolves_on_cpu = is_on_cpu and _has_convolution(learn.graph)
        # Without XLA, an actor, two critics and their targets multiply side by side.
        wide = sum(x.shape.rank == 2 and min(*x.shape, self._batch_size) >= 256 for x in weights)
        is_heavy = convolves_on_cpu or (is_on_cpu and wide >= 5)
        if self._may_fall_back and is_heavy and versions.xla_has_slow_kernels():
            self._may_fall_back = self._jit = False
            return self._trace()
        # Inside a loop, XLA on a CPU falls back to a naive convolution that is far slower.
        return GradientStep(learn, devices, self._jit, self._jit and not convolves_on_cpu)


def _has_convolution(graph: tf.Graph) -> bool:
    definition = graph.as_graph_def()
    inner = (node for function in definition.library.function for node in function.node_def)
    return any("Conv" in node.op for node in (*definition.node, *inner))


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
            assertions. By default it does if XLA can compile it, except where it is slower: on a
            CPU under TensorFlow 2.15, with convolutions, or with three layers of 256x256 and a
            batch of 256, or more.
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
