"""Finds out, from a traced loss, which of its terms the importance weights scale."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import tensorflow as tf

# Ops that can scale one input by another. Calls, branches and loops are trusted to do so.
_PRODUCTS = frozenset(
    {"Mul", "MulNoNan", "MatMul", "BatchMatMulV2", "Einsum", "Xlogy"}
    | {"PartitionedCall", "StatefulPartitionedCall", "If", "StatelessIf", "While", "StatelessWhile"}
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
        if tensor.op.type in _PRODUCTS and any(x.ref() in carriers for x in tensor.op.inputs):
            is_weighted = True
        else:
            unweighted.add(tensor.ref())
            pending.extend(tensor.op.inputs)
    return WeightUse(is_weighted, unweighted)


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
