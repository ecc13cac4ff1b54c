"""The rows of the operations that have no operands, apart from `constant`."""

from typing import NamedTuple

import torch
from torch import Tensor

from revstep.compiler.ir import index_map
from revstep.compiler.ir.arrays import Array
from revstep.compiler.ir.environment import Environment
from revstep.compiler.ir.index_map import AxisMap, IndexMap
from revstep.compiler.ir.node import FALSE, TRUE, Node, Operation, Type, define, make


class Scalar(NamedTuple):
    """The attributes of a `scalar`: a Python number that is read at run time."""

    number: int
    dtype: torch.dtype


def array(source: Array) -> Node:
    """The values of an array."""
    return make("array", attrs=source)


def scalar(number: int, dtype: torch.dtype) -> Node:
    """One of the step's run-time numbers."""
    return make("scalar", attrs=Scalar(number, dtype))


def in_bounds(mapping: IndexMap | None) -> Node:
    """True in the cells that an index map does not mask."""
    if mapping is None:
        return FALSE
    if not mapping.is_masked():
        return TRUE
    # Only the mask matters, so maps that read different cells share the node.
    axes = [AxisMap(None, axis.segments) for axis in mapping.axes]
    return make("in_bounds", attrs=index_map.normalized((), mapping.shape, axes))


def _evaluate_scalar(attrs: Scalar, environment: Environment) -> Tensor:
    return torch.tensor(environment.scalars[attrs.number], dtype=attrs.dtype, device="cpu")


define(
    Operation(
        name="array",
        attributes=Array,
        infer=lambda attrs: Type(attrs.dtype, attrs.shape),
        evaluate=lambda attrs, environment: environment.array(attrs),
    )
)
define(
    Operation(
        name="scalar",
        attributes=Scalar,
        infer=lambda attrs: Type(attrs.dtype, None),
        evaluate=_evaluate_scalar,
        any_dtype=True,
    )
)
define(
    Operation(
        name="in_bounds",
        attributes=IndexMap,
        infer=lambda attrs: Type(torch.bool, attrs.shape),
        evaluate=lambda attrs, _: index_map.source_cells(attrs) >= 0,
    )
)
