"""The interface through which a train step draws from a buffer and reports back."""

from __future__ import annotations

import abc
from typing import Any

import tensorflow as tf

from per_tfagents.replay.sample_info import SampleInfo
from per_tfagents.support import graphs


class Feed(abc.ABC):
    """One round is `fetch`, `decode`, training, `prioritize` and `commit`, all in a graph.

    `decode` and `prioritize` compile under XLA with the agent. If `in_graph`, so do the others.
    """

    in_graph: bool
    device: str

    @abc.abstractmethod
    def source(self) -> Any:
        """Waits until a batch can be drawn. Returns the argument for the traced function."""

    @abc.abstractmethod
    def run(self, call: graphs.Direct, source: Any, *arguments: tf.Tensor) -> Any:
        """Calls a function traced on `(source, *arguments)`, within the buffer's time-out."""

    @abc.abstractmethod
    def fetch(self, source: Any) -> Any: ...

    @abc.abstractmethod
    def decode(self, batch: Any) -> tuple[Any, SampleInfo]: ...

    @abc.abstractmethod
    def prioritize(self, batch: Any, errors: tf.Tensor, wanted: tf.Tensor) -> Any:
        """Turns absolute errors into what `commit` writes."""

    @abc.abstractmethod
    def commit(self, source: Any, update: Any) -> None: ...

    def after_call(self) -> None:  # noqa: B027
        """Runs eagerly once the rounds of a call are done."""
