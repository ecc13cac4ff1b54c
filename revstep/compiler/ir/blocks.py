"""The rows of the reductions that store no operand.

    block_reduce  combines each block of consecutive cells, in the stage that computes them
    reduce_all    combines all the cells of a small array, in each GPU program that needs the result

`reduce_in_programs` and `reduce_in_rows` make them, after differentiation. A GPU combines
neighbours in pairs, and then pairs of those. C combines a block's vectors in turn, and then the
lanes. So on one machine a sum's order depends on nothing but its length.
"""

import math
from typing import Literal, NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from revstep.compiler.ir.arrays import Array
from revstep.compiler.ir.index_map import Shape
from revstep.compiler.ir.node import Movement, Operation, Type, define, require

ReductionKind: TypeAlias = Literal["sum", "max"]


class BlockReduction(NamedTuple):
    """The attributes of `block_reduce`. Cell i of its result is that of block i, in row order.

    On a GPU `size` is a power of two, and the last block may be short. In C a block is a row.
    """

    kind: ReductionKind
    size: int
    shape: Shape


class WholeReduction(NamedTuple):
    """The attributes of `reduce_all`."""

    kind: ReductionKind


class BlockStore(NamedTuple):
    """Where a stage stores a `block_reduce`."""

    field: Array
    reduction: BlockReduction


class WholeReductionLoad(NamedTuple):
    """A lowered `reduce_all`, which gives every cell of this shape the same result."""

    field: Array
    kind: ReductionKind
    shape: Shape


def evaluate_blocks(attrs: BlockReduction, operand: Tensor) -> Tensor:
    """The meaning of `block_reduce`."""
    neutral = -math.inf if attrs.kind == "max" else 0
    cells = F.pad(operand.flatten(), (0, -operand.numel() % attrs.size), value=neutral)
    return _reduce_rows(attrs.kind, cells.view(-1, attrs.size)).view(attrs.shape)


def _reduce_rows(kind: ReductionKind, rows: Tensor) -> Tensor:
    return rows.amax(-1) if kind == "max" else rows.sum(-1)


def _infer_blocks(attrs: BlockReduction, operand: Type) -> Type:
    require(operand.shape is not None, "the operand must be materialized")
    blocks = math.ceil(math.prod(operand.shape or ()) / attrs.size)
    require(math.prod(attrs.shape) == blocks, "the result must have a cell for each block")
    return Type(_float_dtype(operand), attrs.shape)


def _float_dtype(operand: Type) -> torch.dtype:
    require(operand.dtype.is_floating_point, "the operand must be of floats")
    return operand.dtype


define(
    Movement(
        name="block_reduce",
        attributes=BlockReduction,
        infer=_infer_blocks,
        evaluate=lambda attrs, _, operand: evaluate_blocks(attrs, operand),
        reads_memory=False,
        cost=12,
    )
)
define(
    Movement(
        name="reduce_all",
        attributes=WholeReduction,
        infer=lambda _, operand: Type(_float_dtype(operand), ()),
        evaluate=lambda attrs, _, operand: _reduce_rows(attrs.kind, operand.flatten()),
        indirect=False,
        cost=16,
    )
)
define(
    Operation(
        name="load_reduce_all",
        attributes=WholeReductionLoad,
        infer=lambda attrs: Type(attrs.field.dtype, attrs.shape),
        evaluate=lambda attrs, memory: _reduce_rows(
            attrs.kind, memory.array(attrs.field).flatten()
        ).expand(attrs.shape),
        cost=48,
    )
)
