"""Lets one traced function go on reading old values of variables that another is changing.

No public API says which variables a function only reads, or calls it with other variables.
"""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf
from tensorflow.python.framework import auto_control_deps_utils

from per_tfagents._compat import graphs, tracing


def detach(reader: graphs.Direct, writer: graphs.Direct) -> Callable[[], object] | None:
    """Gives `reader` its own copies of the variables that `writer` uses too.

    Returns:
        A function that brings the copies up to date. If `reader` itself assigns to one of those
        variables, nothing is changed and None is returned.
    """
    graph, theirs = reader._concrete.graph, {id(handle) for handle in writer._captured}
    shared = {
        index: handle
        for index, handle in enumerate(reader._captured)
        if id(handle) in theirs and tracing.variable_dtype(handle) is not None
    }
    first_capture = len(graph.inputs) - len(reader._captured)
    read_only = auto_control_deps_utils.get_read_only_resource_input_indices_graph(graph)
    if not {first_capture + index for index in shared} <= set(read_only):
        return None
    copies = {index: tracing.copy_of(handle) for index, handle in shared.items()}
    for index, copy in copies.items():
        reader._captured[index] = copy.handle

    def refresh() -> None:
        for index, copy in copies.items():
            value = tf.raw_ops.ReadVariableOp(resource=shared[index], dtype=copy.dtype)
            copy.assign(value, read_value=False)

    return graphs.direct(refresh, inline=True).flat
