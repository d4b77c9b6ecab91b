"""A mixture as a train round sees it."""

from __future__ import annotations

import functools
from typing import Any

import tensorflow as tf

from per_tfagents.replay.batch_source import BatchSource, Call, PriorityUpdate, RawBatch
from per_tfagents.replay.mixture.merging import Merger
from per_tfagents.replay.sample_info import Sample

_RawBatch = tuple[list[RawBatch], tf.Tensor]  # Each part's batch, and the rows that are used.


class MixtureBatchSource(BatchSource):
    """Uses a source of each buffer in every round. `BatchSource` describes the methods."""

    def __init__(self, merger: Merger, uniform: bool) -> None:
        self._merger = merger
        self._sources = [
            buffer.batch_source(size, uniform=uniform, beside_others=True)
            for buffer, size in merger.parts
        ]
        self.device, self.eta = self._sources[0].device, self._sources[0].eta
        self.in_graph = all(s.in_graph and s.device == self.device for s in self._sources)

    def wait_until_ready(self) -> tuple[()]:
        """Waits for each buffer."""
        for source in self._sources:
            source.wait_until_ready()
        return ()

    def run(self, call: Call, handle: tuple[()], *arguments: tf.Tensor) -> Any:
        """Makes the call inside each source's `run`."""
        for source in self._sources:
            call = functools.partial(source.run, call, ())
        return call(*arguments)

    def fetch(self, handle: tuple[()]) -> _RawBatch:
        """Draws from each buffer."""
        return [source.fetch(()) for source in self._sources], self._merger.choose_rows()

    def decode(self, batch: _RawBatch) -> Sample:
        """Decodes the parts, and joins them."""
        samples = [s.decode(part) for s, part in zip(self._sources, batch[0], strict=True)]
        return self._merger.merge(samples, batch[1], remember=False)

    def prioritize(
        self, batch: _RawBatch, errors: tf.Tensor, has_error: tf.Tensor
    ) -> list[PriorityUpdate]:
        """Gives each buffer the errors of its own rows."""
        split = [self._merger.split(values, batch[1]) for values in (errors, has_error)]
        parts = zip(self._sources, batch[0], *split, strict=True)
        return [source.prioritize(*arguments) for source, *arguments in parts]

    def commit(self, handle: tuple[()], update: list[PriorityUpdate]) -> None:
        """Writes each buffer's priorities."""
        for source, part in zip(self._sources, update, strict=True):
            source.commit((), part)

    def after_call(self) -> None:
        """Does each buffer's periodic work."""
        for source in self._sources:
            source.after_call()
