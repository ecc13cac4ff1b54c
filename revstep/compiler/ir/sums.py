"""The rows of `reduce_sum`, and of `partial_reduce`, which reduces evenly spaced cells.

The pass `expand_reductions` replaces a `reduce_sum` or a `reduce_max` by a tree of the latter.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from revstep.compiler.ir import index_map
from revstep.compiler.ir.index_map import resized, squeezed
from revstep.compiler.ir.movement import (
    PartialReduction,
    Reduction,
    batched_operand,
    reindex,
    stored_shape,
)
from revstep.compiler.ir.node import (
    OPERATIONS,
    Movement,
    Node,
    Type,
    define,
    make,
    require,
)


def _infer_reduce_sum(attrs: Reduction, operand: Type) -> Type:
    shape = stored_shape(operand)
    require(attrs.axes and set(attrs.axes) <= set(range(len(shape))), "there is no such axis")
    return Type(operand.dtype, squeezed(resized(shape, attrs.axes, 1)))


def _transpose_reduce_sum(node: Node, g: Node, position: int) -> Node:
    shape = node.args[0].field_shape
    kept = resized(shape, node.attribute(Reduction).axes, 1)
    return reindex(g, index_map.broadcast(kept, shape))


def _batch_reduce_sum(node: Node, operands: Sequence[Node], size: int) -> Node:
    axes = tuple(axis + 1 for axis in node.attribute(Reduction).axes)
    return make("reduce_sum", (batched_operand(node, operands, 0, size),), Reduction(axes))


def _infer_partial_reduce(attrs: PartialReduction, operand: Type) -> Type:
    require(not attrs.first.is_masked(), "every cell must have a first term")
    return OPERATIONS["reindex"].infer(attrs.first, operand)


def evaluate_partial_reduce(attrs: PartialReduction, operand: Tensor) -> Tensor:
    """The meaning of `partial_reduce`."""
    first = index_map.source_cells(attrs.first)
    cells = first[..., None] + attrs.stride * torch.arange(attrs.terms, device="cpu")
    terms = operand.flatten()[cells]
    return terms.amax(-1) if attrs.kind == "max" else terms.sum(-1, dtype=operand.dtype)


define(
    Movement(
        name="reduce_sum",
        attributes=Reduction,
        infer=_infer_reduce_sum,
        evaluate=lambda attrs, _, operand: operand.sum(attrs.axes, dtype=operand.dtype),
        transpose=_transpose_reduce_sum,
        batch=_batch_reduce_sum,
        any_dtype=True,
    )
)
define(
    Movement(
        name="partial_reduce",
        attributes=PartialReduction,
        infer=_infer_partial_reduce,
        evaluate=lambda attrs, _, operand: evaluate_partial_reduce(attrs, operand),
    )
)
