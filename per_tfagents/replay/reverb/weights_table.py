"""Carries variables between processes, through TF-Agents' `ReverbVariableContainer`."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tf_agents.experimental.distributed import reverb_variable_container

from per_tfagents._compat import reverb_internals
from per_tfagents.replay.reverb import library, tables
from per_tfagents.replay.reverb.connection import Connection

Table = Any  # A `reverb.Table`. Reverb is imported only when it is needed.

_WEIGHTS = reverb_variable_container.DEFAULT_TABLE


def make_table(
    variables: Sequence[tf.Variable], name: str = _WEIGHTS, label: dict[str, Any] | None = None
) -> Table:
    """Returns a table that holds the newest values of `variables`.

    Args:
        variables: Variables of the shapes and dtypes that it is to hold.
        name: The table's name.
        label: JSON values for `read_label`. They are kept as a name in the table's signature.
    """
    reverb = library.load()
    text = None if label is None else json.dumps(label)
    signature = [tf.TensorSpec(variable.shape, variable.dtype, text) for variable in variables]
    uniform, fifo = reverb.selectors.Uniform(), reverb.selectors.Fifo()
    return reverb.Table(
        name, uniform, fifo, 1, reverb.rate_limiters.MinSize(1), signature=signature
    )


def _signature(connection: Connection, table: str) -> list[tf.TensorSpec]:
    """Returns the specs of a table's variables, which are none if there is no such table."""
    infos = connection.infos("connecting to")[0]
    return tf.nest.flatten(infos[table].signature) if table in infos else []


def read_label(address: str, table: str, timeout: float | None) -> dict[str, Any] | None:
    """Returns the label that a table was made with, or None if the server has no such table."""
    with contextlib.closing(Connection([address], table, timeout)) as connection:
        specs = _signature(connection, table)
    return json.loads(specs[0].name) if specs else None


class WeightsChannel:
    """Sends variables to a table from `make_table`, or replaces them, with every wait bounded.

    Args:
        address: The server's.
        variables: The variables to send or replace.
        timeout: The longest wait, in seconds, or None.
        table: The table's name.

    Raises:
        ValueError: If the table holds variables of other shapes or dtypes.
    """

    def __init__(
        self,
        address: str,
        variables: Sequence[tf.Variable],
        timeout: float | None,
        table: str = _WEIGHTS,
    ) -> None:
        self._variables = list(variables)
        self._table = table
        with contextlib.ExitStack() as on_failure:
            self._connection = connection = Connection([address], table, timeout)
            on_failure.callback(connection.close)
            found = _signature(connection, table)
            if [(s.shape, s.dtype) for s in found] != [(v.shape, v.dtype) for v in variables]:
                raise ValueError(
                    f"The server at {address} carries other weights than this agent has. Give "
                    "serve, collect and learn the same gin config."
                )
            shard = connection.shards[0]
            make = reverb_variable_container.ReverbVariableContainer
            container = connection.retrying(lambda: make(shard.target, [table]), "connecting to")
            self._container = reverb_internals.with_client(container, shard.tf_client)
            on_failure.pop_all()

    def cancel_waits_when(
        self, requested: Callable[[], bool]
    ) -> contextlib.AbstractContextManager[object]:
        """Inside the block, a blocked call raises `WaitCancelledError` once `requested()`."""
        return self._connection.cancel_waits_when(requested)

    def close(self) -> None:
        """Closes the connection. It may be called twice."""
        self._connection.close()

    def push(self) -> None:
        """Sends the variables' present values."""
        values = [variable.read_value() for variable in self._variables]
        self._connection.retrying(
            lambda: self._container.push(values, self._table), "sending weights to"
        )

    def pull(self) -> bool:
        """Takes on the newest values. Returns false if none have been sent yet."""
        action = "reading weights from"

        def read() -> list[tf.Tensor] | None:
            # Sampling would block while the table is empty, as it may be after a restart.
            if tables.why_no_sample(self._connection.infos(action)[0][self._table]):
                return None
            return self._container.pull(self._table)

        values = self._connection.retrying(read, action)
        if values is None:
            return False
        for variable, value in zip(self._variables, values, strict=True):
            variable.assign(value)
        return True
