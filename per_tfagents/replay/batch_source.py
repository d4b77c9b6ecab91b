"""The interface through which training draws from a buffer and reports errors back."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from per_tfagents.replay import updates
from per_tfagents.replay.sample_info import Sample, SampleInfo

# These three are nests of tensors whose structure only the backend knows.
Handle = Any  # What a traced function needs in order to read batches.
RawBatch = Any  # A batch as it is stored.
PriorityUpdate = Any  # What `commit` needs in order to set new priorities.
Call = Callable[..., Any]  # A `graphs.Direct`, or a function that ends up calling one.


class BatchSource(abc.ABC):
    """Batches of one size, from one buffer. Get one from `replay.batch_source(batch_size)`.

    A train round is `fetch`, `decode`, a gradient step, `item_errors`, `prioritize` and `commit`,
    all traced into one graph, which `run` then calls. `fetch` and `commit` are apart from the rest
    because they may talk to a server, which XLA cannot compile.

    Attributes:
        in_graph: Whether `fetch` and `commit` compile under XLA too. If not, a train step lets
            them run beside the gradient steps of the rounds before and after, in any order.
        device: The device of the buffer's variables.
        eta: The share of the maximum in a sequence's error.
    """

    in_graph: bool
    device: str
    eta: float

    @abc.abstractmethod
    def wait_until_ready(self) -> Handle:
        """Waits until a batch can be drawn, and returns the handle, which may be empty."""

    @abc.abstractmethod
    def run(self, call: Call, handle: Handle, *arguments: tf.Tensor) -> Any:
        """Calls a function traced on `(handle, *arguments)` once, and returns its result.

        `call` takes flat tensors, so those of the handle go first, if it has any.

        Whatever this raises, the function is no longer running by then. Errors from inside the
        function that are not the backend's own pass through unchanged.

        Raises:
            ReplayTimeoutError: If the buffer blocked the call for longer than its time-out.
            SourceInterruptedError: If a server's restart broke off the call.
        """

    @abc.abstractmethod
    def fetch(self, handle: Handle) -> RawBatch:
        """Draws a prioritized batch."""

    @abc.abstractmethod
    def decode(self, batch: RawBatch) -> Sample:
        """Returns the batch's experience, and its info with weights. `fetch` may make them."""

    def item_errors(self, info: SampleInfo, td_errors: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns each item's absolute error, and whether it has one, from an agent's errors."""
        return updates.item_errors(info.key, td_errors, info.mask, self.eta)

    @abc.abstractmethod
    def prioritize(
        self, batch: RawBatch, errors: tf.Tensor, has_error: tf.Tensor
    ) -> PriorityUpdate:
        """Does as much of the update as compiles under XLA, or leaves that to `commit`."""

    @abc.abstractmethod
    def commit(self, handle: Handle, update: PriorityUpdate) -> None:
        """Does the rest of the update, which ends with writing the priorities."""

    def allow_lag(self) -> None:  # noqa: B027
        """Lets batches be drawn well before they are used, if that is faster."""

    def block_size(self) -> int:
        """Returns how many batches may now be drawn together, with their updates joined into one.

        The parts of such an update are concatenated, and are 0 for a batch that was not used.
        """
        return 1

    def after_call(self) -> None:  # noqa: B027
        """Does the backend's periodic work. Call it eagerly after each `run`."""
