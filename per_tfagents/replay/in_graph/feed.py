"""The in-graph buffer as a train step sees it."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from per_tfagents._compat import graphs
from per_tfagents.replay.batch_source import BatchSource
from per_tfagents.replay.in_graph.core import Core
from per_tfagents.replay.sample_info import SampleInfo

EMPTY = "Cannot sample: the replay buffer is empty (it holds 0 items). Collect some steps first."


def require_items(core: Core) -> None:
    if tf.executing_eagerly():
        if not graphs.read(core.storage.size):
            raise ValueError(EMPTY)
    else:
        tf.debugging.assert_positive(core.storage.size, EMPTY)


class InGraphFeed(BatchSource):
    in_graph = True

    def __init__(self, core: Core, batch_size: int, device: str) -> None:
        core.sampler.check_batch_size(batch_size)
        self._core = core
        self._batch_size = batch_size
        self.device = device

    def wait_until_ready(self) -> tuple[()]:
        require_items(self._core)
        return ()

    def run(self, call: graphs.Direct, source: Any, *arguments: tf.Tensor) -> Any:
        return call(*arguments)

    def fetch(self, source: Any) -> tuple[Any, SampleInfo]:
        with tf.device(self.device):
            return self._core.draw(self._batch_size)

    def decode(self, batch: Any) -> tuple[Any, SampleInfo]:
        return batch

    def prioritize(self, batch: Any, errors: tf.Tensor, wanted: tf.Tensor) -> Any:
        return batch[1].key, errors, wanted

    def commit(self, source: Any, update: Any) -> None:
        with tf.device(self.device):
            self._core.apply_errors(*update)

    def after_call(self) -> None:
        if self._core.ranks is not None:
            with tf.device(self.device):
                self._core.rerank_if_due()
