"""Opens up TF-Agents' `Learner`, which has no public hook around its compiled loop."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tf_agents.agents import TFAgent
from tf_agents.agents.tf_agent import LossInfo
from tf_agents.train import learner


class OpenLearner(learner.Learner, abc.ABC):
    """A `Learner` with no dataset, whose subclass decides how the compiled loop is called."""

    # `run` looks for an iterator, and hands it to `_train` untouched.
    _experience_iterator = None

    @abc.abstractmethod
    def _take_steps(self, iterations: int) -> LossInfo:
        """Takes the steps of one `run`, inside its strategy's and summary writer's scopes."""

    def _train(self, iterations: tf.Tensor, iterator: None, parallel_iterations: int) -> LossInfo:
        return self._take_steps(int(iterations))

    def _stock_loop(self, iterator: Any, iterations: tf.Tensor) -> LossInfo:
        """Calls `single_train_step(iterator)` over and over, and sums the last `LossInfo`."""
        return super()._train(iterations, iterator, 1)

    def _add_to_checkpoints(self, name: str, trackable: object) -> None:
        """Saves one more object, and restores it now if the loaded checkpoint holds it."""
        setattr(self._checkpointer._checkpoint, name, trackable)


@contextlib.contextmanager
def training_inside(
    agent: TFAgent, context: Callable[[], contextlib.AbstractContextManager[object]]
) -> Iterator[None]:
    """Makes `agent.train` enter `context()` on whichever thread calls it, during this block.

    `Learner`'s constructor traces `agent.train` on each replica, to make optimizer variables.
    """
    original = agent.train

    def train(*args: Any, **kwargs: Any) -> LossInfo:
        with context():
            return original(*args, **kwargs)

    agent.train = train
    try:
        yield
    finally:
        agent.train = tf.autograph.experimental.do_not_convert(original)  # As `Learner` leaves it.
