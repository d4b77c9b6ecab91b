"""Gives TF-Agents' `ReverbVariableContainer` a Reverb client of our own."""

from __future__ import annotations

from tf_agents.experimental.distributed.reverb_variable_container import ReverbVariableContainer


def connect(address: str, table: str, tf_client: object) -> ReverbVariableContainer:
    """Returns a container for `table` that sends and reads through `tf_client`.

    The container takes no client, and the one that it makes has no shared name. So it is destroyed
    whenever TensorFlow's seed is set, and it does not follow a reconnection.
    """
    container = ReverbVariableContainer(address, [table])
    container._tf_client = tf_client
    return container
