"""The operations whose indices are values of the step: how to build each one, and its row.

    take         reads a field at a computed index for each cell
    scatter_add  is zero, plus each value at its computed index

Each is the other's transpose. An index numbers the field's cells in row-major order. One that is
out of range reads zero and writes nothing, and the kernel then sets the flag `BAD_INDEX`.

The pass `expand` replaces a `scatter_add` by three operations on one buffer:

    cleared    zeros, in a buffer of their own
    add_at     adds the values to it. Its stage loops over the values, and not over the buffer
    read_back  reads the result, from a later stage
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from revstep.compiler.ir import index_map, leaves
from revstep.compiler.ir.arrays import Array, Kind
from revstep.compiler.ir.cumulative import Cumulative
from revstep.compiler.ir.environment import Environment
from revstep.compiler.ir.index_map import Shape
from revstep.compiler.ir.movement import materialize, reindex, with_batch_axis
from revstep.compiler.ir.node import (
    Movement,
    Node,
    Operation,
    Type,
    constant,
    define,
    make,
    require,
)
from revstep.compiler.ir.pointwise import cast, where

BAD_INDEX = Array(Kind.BAD_INDEX, 0, (), torch.int32)

# A load at a listed or computed index is not vectorised, and often misses the cache. In additions:
INDEXED_LOAD_COST = 16


class ScatterAdd(NamedTuple):
    """The attributes of `scatter_add`."""

    shape: Shape


class Cleared(NamedTuple):
    """The attributes of `cleared`. Naming its scatter keeps it apart from every other's zeros."""

    shape: Shape
    scatter: Node


class IndexedLoad(NamedTuple):
    """A lowered `take`, whose operand is the index."""

    field: Array
    flag: Array = BAD_INDEX


class IndexedStore(NamedTuple):
    """Where a stage stores an `add_at`: each cell's value is added to field[index]."""

    field: Array
    indices: Node


def iota(length: int, dtype: torch.dtype) -> Node:
    """The integers from 0 to before `length`."""
    if length == 1:
        return constant(0, dtype)
    return cast(leaves.array(Array(Kind.IOTA, length, (length,), torch.int64)), dtype)


def take(field: Node, field_shape: Shape, index: Node, shape: Shape) -> Node:
    """A field's cells at an index, which has the result's `shape`."""
    return make("take", (materialize(field, field_shape), materialize(index, shape)))


def scatter_add(values: Node, index: Node, index_shape: Shape, shape: Shape) -> Node:
    """A field of `shape` that holds the sum of the values at each index."""
    operands = (materialize(values, index_shape), materialize(index, index_shape))
    return make("scatter_add", operands, ScatterAdd(shape))


def grid_of(value: Node) -> Shape:
    """The grid over which a stage loops to store a value."""
    if value.op == "inner_loop":  # its stage has no cells of its own
        return ()
    if value.op == "cumsum":
        return value.attribute(Cumulative).starts(value.field_shape).shape
    if value.op in ("add_at", "block_reduce", "stack"):
        return value.args[-1].field_shape
    return value.field_shape


def evaluate_take(field: Tensor, index: Tensor) -> Tensor:
    """The meaning of `take`."""
    valid = (index >= 0) & (index < field.numel())
    return field.take(index.where(valid, 0).long()).where(valid, 0)


def evaluate_add_at(field: Tensor, values: Tensor, index: Tensor) -> Tensor:
    """The meaning of `add_at`."""
    valid = (index >= 0) & (index < field.numel())
    return field.flatten().index_add(0, index[valid], values[valid]).view(field.shape)


def _index_shape(index: Type) -> Shape | None:
    require(index.dtype in (torch.int32, torch.int64), "an index must be int32 or int64")
    return index.shape


def _infer_take(_: None, field: Type, index: Type) -> Type:
    require(None not in (field.shape, index.shape), "the operands must be materialized")
    return Type(field.dtype, _index_shape(index))


def _infer_scatter_add(attrs: ScatterAdd, values: Type, index: Type) -> Type:
    require(values.shape is not None, "the operands must be materialized")
    require(values.shape == _index_shape(index), "each value must have an index")
    return Type(values.dtype, attrs.shape)


def _infer_add_at(_: None, field: Type, values: Type, index: Type) -> Type:
    require(field.shape is not None and field.dtype == values.dtype, "it adds to a like field")
    return _infer_scatter_add(ScatterAdd(field.shape or ()), values, index)


def _evaluate_scatter_add(
    attrs: ScatterAdd, _: Environment, values: Tensor, index: Tensor
) -> Tensor:
    return evaluate_add_at(values.new_zeros(attrs.shape), values, index)


def _transpose_take(node: Node, g: Node, position: int) -> Node:
    field, index = node.args
    return scatter_add(g, index, index.field_shape, field.field_shape)


def _transpose_scatter_add(node: Node, g: Node, position: int) -> Node:
    index = node.args[1]
    return take(g, node.field_shape, index, index.field_shape)


def _index_into_batch(index: Node, shape: Shape, field_shape: Shape, size: int) -> Node:
    """Each entry's index, moved to that entry's own field. One out of range stays so."""
    cells = math.prod(field_shape)
    index = cast(with_batch_axis(index, shape, size), torch.int64)
    entries = index_map.broadcast((size, *[1] * len(shape)), (size, *shape))
    start = reindex(iota(size, torch.int64), entries) * cells
    return where((index >= 0) & (index < cells), start + index, -1)


def _batch_take(node: Node, operands: Sequence[Node], size: int) -> Node:
    field, index = operands
    field_shape, shape = node.args[0].field_shape, node.field_shape
    if field is node.args[0]:  # the whole batch shares it
        return take(field, field_shape, index, (size, *shape))
    index = _index_into_batch(index, shape, field_shape, size)
    return take(field, (size, *field_shape), index, (size, *shape))


def _batch_scatter_add(node: Node, operands: Sequence[Node], size: int) -> Node:
    shape = node.args[0].field_shape
    values = with_batch_axis(operands[0], shape, size)
    index = _index_into_batch(operands[1], shape, node.field_shape, size)
    return scatter_add(values, index, (size, *shape), (size, *node.field_shape))


define(
    Movement(
        name="take",
        infer=_infer_take,
        evaluate=lambda _, __, field, index: evaluate_take(field, index),
        transpose=_transpose_take,
        batch=_batch_take,
        any_dtype=True,
        own_cell_operands=1,
    )
)
define(
    Movement(
        name="scatter_add",
        attributes=ScatterAdd,
        infer=_infer_scatter_add,
        evaluate=_evaluate_scatter_add,
        transpose=_transpose_scatter_add,
        batch=_batch_scatter_add,
        any_dtype=True,
    )
)
define(
    Movement(
        name="cleared",
        attributes=Cleared,
        infer=lambda attrs, zero: Type(zero.dtype, attrs.shape),
        evaluate=lambda attrs, _, zero: zero.expand(attrs.shape),
        indirect=False,
        reads_memory=False,
    )
)
define(
    Movement(
        name="add_at",
        infer=_infer_add_at,
        evaluate=lambda _, __, *operands: evaluate_add_at(*operands),
        own_cell_operands=2,
    )
)
define(
    Movement(
        name="read_back",
        infer=lambda _, sums: sums,
        evaluate=lambda _, __, sums: sums,
        any_dtype=True,
        indirect=False,
    )
)
define(
    Operation(
        name="load_at",
        attributes=IndexedLoad,
        infer=lambda attrs, index: Type(attrs.field.dtype, _index_shape(index)),
        evaluate=lambda attrs, memory, index: evaluate_take(memory.array(attrs.field), index),
        cost=INDEXED_LOAD_COST,
    )
)
