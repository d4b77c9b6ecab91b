"""Takes the gradient steps that a run's environment steps have earned."""

from __future__ import annotations

import concurrent.futures
import contextlib
from collections.abc import Callable, Iterator

import tensorflow as tf
from tf_agents.agents import TFAgent
from tf_agents.agents.tf_agent import LossInfo

from per_tfagents._compat import graphs
from per_tfagents.agents.gauges import Gauges
from per_tfagents.experiments.config.experiment import Experiment
from per_tfagents.experiments.folder.tensorboard import TensorBoard
from per_tfagents.experiments.stopping import Stop
from per_tfagents.replay.mixture.mixture import Replay
from per_tfagents.training import train_step


class Updates:
    """Makes a run's calls of the train step, on the caller's thread or beside it.

    Attributes:
        train_step: What it calls.
        gauges: The means of what its steps see.
        owed: The gradient steps that are earned and not yet taken.
        loss: The loss of the last step, or None if this process has taken none.
        had_other_work: Whether the last calls brought work between steps, such as a refit.
    """

    def __init__(
        self,
        experiment: Experiment,
        agent: TFAgent,
        replay: Replay,
        stop: Stop,
        tensorboard: TensorBoard,
    ) -> None:
        self._steps = experiment.steps_per_call
        self.train_step = train_step.make_train_step(
            agent, replay, experiment.batch_size, self._steps
        )
        self.train_step.around_between_steps = stop.at_once
        self.gauges = Gauges(agent)
        self.train_step.around_tracing = self.gauges.recording
        self.owed = 0.0
        self.loss: tf.Tensor | None = None
        self.had_other_work = False
        self._counter = agent.train_step_counter
        self._replay = replay
        self._stop = stop
        self._tensorboard = tensorboard
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "per_tfagents_training")
        self._calls_left = 0
        self._counted = 0  # The counter's value, since reading it would hold each call up.

    def take(self, calls: int) -> None:
        """Makes the calls now, or as many as come before a signal."""
        if calls <= 0:
            return
        with self._tensorboard.recording():
            if self.loss is None:
                with self._stop.at_once():
                    self._replay.flush()
                    self.train_step.prepare()
            self._counted = int(graphs.read(self._counter))
            self._calls_left, self.had_other_work = calls, False
            self._finish()

    def for_another_program(self) -> Callable[[tf.Tensor], LossInfo] | None:
        """Returns what `TrainStep.for_another_program` does. Its trace keeps the run's writer."""
        with self._tensorboard.recording():
            return self.train_step.for_another_program()

    def took(self, steps: int, loss: tf.Tensor) -> None:
        """Counts a compiled collector's gradient steps, before what earned them is added."""
        self.owed, self.loss = self.owed - steps, loss
        self.train_step.after_another_program(loss)

    @contextlib.contextmanager
    def beside(self, calls: int) -> Iterator[None]:
        """Makes the calls on another thread, and leaves the block when they are done.

        The agent's work between steps, and the calls after it, wait for the end of the block. They
        run on this thread, where signals arrive and where the run's gin config is active.
        """
        self._calls_left, self.had_other_work = calls, False
        self.train_step.allow_lag()
        background = self._thread.submit(self._train_until_other_work)
        try:
            yield
        except BaseException:
            self._calls_left = 0
            concurrent.futures.wait([background])
            raise
        with self._tensorboard.recording():
            if background.result():
                self.train_step.work_between_steps()
            self._finish()

    def _finish(self) -> None:
        while self._train_until_other_work():
            self.train_step.work_between_steps()

    def _train_until_other_work(self) -> bool:
        """Returns whether it stopped because the agent has work to do between steps."""
        while self._calls_left > 0 and not self._stop.requested():
            self._calls_left -= 1
            with self._paying():
                self.loss = self.train_step.take_gradient_steps().loss
            if self.train_step.has_work_between_steps():
                self.had_other_work = True
                return True
        return False

    @contextlib.contextmanager
    def _paying(self) -> Iterator[None]:
        taken = self._steps
        try:
            yield
        except BaseException:  # A call that a signal cuts short may have taken any of its steps.
            taken = min(int(graphs.read(self._counter)) - self._counted, taken)
            raise
        finally:
            self._counted += taken
            self.owed = max(self.owed - taken, 0.0)

    def close(self) -> None:
        """Ends the thread."""
        self._thread.shutdown()
