"""The in-graph buffer as a train round sees it."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from per_tfagents.replay.backend import Axes
from per_tfagents.replay.batch_source import BatchSource, Call
from per_tfagents.replay.in_graph.gate import Gate
from per_tfagents.replay.in_graph.programs import Programs
from per_tfagents.replay.sample_info import Sample
from per_tfagents.replay.sharing import Runner

_Update = tuple[tf.Tensor, tf.Tensor, tf.Tensor]  # Keys, errors, and the mask of real errors.


class InGraphBatchSource(BatchSource):
    """Draws and updates with the buffer's own XLA programs. `BatchSource` describes the methods."""

    in_graph = True

    def __init__(
        self, programs: Programs, run: Runner[Programs], gate: Gate, batch_size: int, uniform: bool
    ) -> None:
        if not uniform:
            programs.sampler.check_batch_size(batch_size)
        self._fields = programs.item_format.fields
        self._uniform = uniform
        self._programs = programs
        self._run = run
        self._gate = gate
        self._batch_size = batch_size
        self.device = programs.storage.size.device
        self.eta = programs.state.eta

    def wait_until_ready(self) -> tuple[()]:
        """Raises `ValueError` if the buffer is empty, since nothing else will fill it meanwhile."""
        self._gate.train(bool)
        return ()

    def run(self, call: Call, handle: tuple[()], *arguments: tf.Tensor) -> Any:
        """Makes the call, during which no other thread can clear or restore the buffer."""
        return self._gate.train(lambda: call(*arguments))

    def fetch(self, handle: tuple[()]) -> Sample:
        """Draws a batch, which is already decoded but for its strings."""
        if self._uniform:
            self._programs.state.batches.assign_add(1)
        return self._run(Programs.draw, size=self._batch_size, uniform=self._uniform, axes=Axes())

    def decode(self, batch: Sample) -> Sample:
        """Returns the batch with its strings decoded."""
        return self._fields.decode_strings(batch)

    def prioritize(self, batch: Sample, errors: tf.Tensor, has_error: tf.Tensor) -> _Update:
        """Pairs the errors with their keys. `commit` applies the scheme."""
        return batch[1].key, errors, has_error

    def commit(self, handle: tuple[()], update: _Update) -> None:
        """Updates the priorities."""
        self._run(Programs.update_items, *update, raw=False)

    def after_call(self) -> None:
        """Sorts the ranks if that is due, which would be slow inside a compiled loop."""
        if self._programs.scores.is_due():
            self._gate.run(lambda: self._run(Programs.rerank))
