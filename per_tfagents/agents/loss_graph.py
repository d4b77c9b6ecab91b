"""Finds out, from a traced loss, which of its terms the importance weights scale."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import tensorflow as tf

_CALLS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})
# Ops that can scale one input by another. Calls, branches and loops are trusted to do so.
_PRODUCTS = frozenset(
    {"Mul", "MulNoNan", "MatMul", "BatchMatMulV2", "Einsum", "Xlogy"}
    | _CALLS
    | {"If", "StatelessIf", "While", "StatelessWhile"}
)
# Ops whose result says nothing of their input's values.
_SHAPE_ONLY = frozenset({"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"})


class WeightUse(NamedTuple):
    """How a loss uses the weights.

    Attributes:
        is_weighted: Whether any term is scaled by them, sample by sample.
        unweighted: The `ref()` of each tensor that reaches the loss without being so scaled.
    """

    is_weighted: bool
    unweighted: set[Hashable]


def trace_weights(loss: tf.Tensor, weights: tf.Tensor) -> WeightUse:
    """Walks back from `loss`, and stops wherever a product has the weights as a factor."""
    carriers = _carriers(weights)
    is_weighted, unweighted, pending = False, set(), [loss]
    while pending:
        tensor = pending.pop()
        if tensor.ref() in unweighted or tensor.op.type in _SHAPE_ONLY:
            continue
        if tensor.op.type in _PRODUCTS and any(x.ref() in carriers for x in _used(tensor.op)):
            is_weighted = True
        else:
            unweighted.add(tensor.ref())
            pending.extend(tensor.op.inputs)
    return WeightUse(is_weighted, unweighted)


def _used(op: tf.Operation) -> list[tf.Tensor]:
    """Returns an op's inputs, except the arguments that a called function never reads."""
    if op.type not in _CALLS:
        return list(op.inputs)
    library = op.graph.as_graph_def().library.function
    (function,) = (f for f in library if f.signature.name == op.get_attr("f").name)
    read = {name for node in function.node_def for name in node.input}
    arguments = zip(op.inputs, function.signature.input_arg, strict=True)
    return [tensor for tensor, argument in arguments if argument.name in read]


def _carriers(weights: tf.Tensor) -> set[Hashable]:
    """Returns the tensors made from the weights that still tell one sample's from another's."""
    carriers, pending = set(), [weights]
    while pending:
        tensor = pending.pop()
        if tensor.ref() not in carriers and tensor.shape.rank != 0:
            carriers.add(tensor.ref())
            for op in tensor.consumers():
                if op.type not in _SHAPE_ONLY:
                    pending.extend(op.outputs)
    return carriers
