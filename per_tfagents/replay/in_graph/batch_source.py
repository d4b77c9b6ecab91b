"""The in-graph buffer as a train round sees it."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from per_tfagents.replay.batch_source import BatchSource, Call
from per_tfagents.replay.in_graph.programs import Programs
from per_tfagents.replay.in_graph.staging import Staging
from per_tfagents.replay.items.fields import Fields
from per_tfagents.replay.sample_info import Sample

_Update = tuple[tf.Tensor, tf.Tensor, tf.Tensor]  # Keys, errors, and the mask of real errors.


class InGraphBatchSource(BatchSource):
    """Draws and updates with the buffer's own XLA programs. `BatchSource` describes the methods."""

    in_graph = True

    def __init__(
        self, programs: Programs, staging: Staging, fields: Fields, batch_size: int, uniform: bool
    ) -> None:
        if not uniform:
            programs.sampler.check_batch_size(batch_size)
        self._fields = fields
        self._uniform = uniform
        self._programs = programs
        self._staging = staging
        self._batch_size = batch_size
        self.device = programs.storage.size.device
        self.eta = programs.state.eta

    def wait_until_ready(self) -> tuple[()]:
        """Raises `ValueError` if the buffer is empty, since nothing else will fill it meanwhile."""
        self._staging.require_items()
        return ()

    def run(self, call: Call, handle: tuple[()], *arguments: tf.Tensor) -> Any:
        """Makes the call, during which no other thread can clear or restore the buffer."""
        return self._staging.run_function(lambda: call(*arguments), needs_items=True)

    def fetch(self, handle: tuple[()]) -> Sample:
        """Draws a batch, which is already decoded but for its strings."""
        with tf.device(self.device):
            if self._uniform:
                self._programs.state.batches.assign_add(1)
                return self._programs.draw_uniformly(self._batch_size)
            return self._programs.draw(self._batch_size)

    def decode(self, batch: Sample) -> Sample:
        """Returns the batch with its strings decoded."""
        return self._fields.decode_strings(batch)

    def prioritize(self, batch: Sample, errors: tf.Tensor, has_error: tf.Tensor) -> _Update:
        """Pairs the errors with their keys. `commit` applies the scheme."""
        return batch[1].key, errors, has_error

    def commit(self, handle: tuple[()], update: _Update) -> None:
        """Updates the priorities."""
        with tf.device(self.device):
            self._programs.update_from_errors(*update)

    def after_call(self) -> None:
        """Sorts the ranks if that is due, which would be slow inside a compiled loop."""
        self._programs.scores.rerank_if_due(lambda: self._staging.run(self._programs.rerank))
