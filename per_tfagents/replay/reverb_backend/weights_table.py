"""Carries the learner's variables to actors, through TF-Agents' `ReverbVariableContainer`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tf_agents.experimental.distributed import reverb_variable_container

from per_tfagents.replay.reverb_backend import library, tables
from per_tfagents.replay.reverb_backend.connection import Connection

_TABLE = reverb_variable_container.DEFAULT_TABLE


def make_table(variables: Sequence[tf.Variable]) -> Any:
    """A table that holds the newest values of `variables`."""
    reverb = library.load()
    signature = [tf.TensorSpec(variable.shape, variable.dtype) for variable in variables]
    uniform, fifo = reverb.selectors.Uniform(), reverb.selectors.Fifo()
    return reverb.Table(
        _TABLE, uniform, fifo, 1, reverb.rate_limiters.MinSize(1), signature=signature
    )


class WeightsChannel:
    """The stock container, with its waits bounded."""

    def __init__(
        self, address: str, variables: Sequence[tf.Variable], timeout: float | None
    ) -> None:
        self.connection = Connection([address], _TABLE, timeout)
        self._variables = list(variables)
        infos = self.connection.infos("connecting to")[0]
        found = tf.nest.flatten(infos[_TABLE].signature) if _TABLE in infos else []
        if [(s.shape, s.dtype) for s in found] != [(v.shape, v.dtype) for v in variables]:
            raise ValueError(
                f"The server at {address} carries other weights than this agent has. Give serve, "
                "collect and learn the same gin config."
            )
        shard = self.connection.shards[0]
        self._container = self.connection.retrying(
            lambda: reverb_variable_container.ReverbVariableContainer(shard.target), "connecting to"
        )
        self._container._tf_client = shard.tf_client

    def cancel_waits_when(self, requested: Any) -> Any:
        return self.connection.cancel_waits_when(requested)

    def close(self) -> None:
        self.connection.close()

    def push(self) -> None:
        values = [variable.read_value() for variable in self._variables]
        self.connection.retrying(lambda: self._container.push(values), "sending weights to")

    def _pull(self) -> Any:
        """Sampling the table would block while it is empty."""
        if tables.why_no_sample(self.connection.infos("reading weights from")[0][_TABLE]):
            raise LookupError
        return self._container.pull()

    def pull(self) -> bool:
        """Takes on the newest values. Returns false if the learner has sent none yet."""
        try:
            values = self.connection.retrying(self._pull, "reading weights from")
        except LookupError:
            return False
        for variable, value in zip(self._variables, values, strict=True):
            variable.assign(value)
        return True
