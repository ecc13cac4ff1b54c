"""The rows of the operations that have no operands, apart from `constant`."""

from typing import NamedTuple

import torch
from torch import Tensor

from revstep.compiler.ir import index_map
from revstep.compiler.ir.arrays import Array
from revstep.compiler.ir.environment import Environment
from revstep.compiler.ir.index_map import AxisMap, IndexMap, Shape
from revstep.compiler.ir.node import FALSE, TRUE, Node, Operation, Type, define, make
from revstep.core import cache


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
    return make("in_bounds", attrs=_mask(mapping.shape, mapping.axes))


@cache.memoized(4096)
def _mask(shape: Shape, axes: tuple[AxisMap, ...]) -> IndexMap | None:
    """Only the mask matters, so maps that read different cells share the node."""
    return index_map.normalized((), shape, [AxisMap(None, axis.segments) for axis in axes])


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
