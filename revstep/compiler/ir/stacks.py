"""The row of `stack`, which lays fields side by side along a new axis.

Its stage loops over one field's grid, and stores each field in its own slice of a buffer. Later
stages find that through `read_back`. Only `store_stacks` makes one, after differentiation.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from revstep.compiler.ir import index_map
from revstep.compiler.ir.index_map import IndexMap, Shape
from revstep.compiler.ir.movement import materialize
from revstep.compiler.ir.node import Movement, Node, Type, define, make, require


class Stack(NamedTuple):
    """The attributes of `stack`."""

    axis: int


def stack(fields: Sequence[Node], shape: Shape, axis: int) -> Node:
    """A field of this shape, from those at each index along an axis."""
    grid = index_map.select(shape, axis, 0).shape
    return make("stack", tuple(materialize(field, grid) for field in fields), Stack(axis))


def places(node: Node) -> list[IndexMap]:
    """Where each operand of a `stack` goes."""
    axis = node.attribute(Stack).axis
    return [index_map.select(node.field_shape, axis, index) for index in range(len(node.args))]


def _infer(attrs: Stack, *fields: Type) -> Type:
    require(len(set(fields)) == 1, "the operands must have one type")
    dtype, shape = fields[0]
    require(shape is not None and attrs.axis <= len(shape), "there is no such axis")
    lengths = list(shape or ())
    lengths.insert(attrs.axis, len(fields))
    return Type(dtype, tuple(lengths))


define(
    Movement(
        name="stack",
        attributes=Stack,
        infer=_infer,
        evaluate=lambda attrs, _, *fields: torch.stack(fields, attrs.axis),
        any_dtype=True,
        reads_memory=False,
    )
)
