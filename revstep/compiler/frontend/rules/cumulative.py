"""The rule of `cumsum`, as a parallel scan made of slices and sums.

Its derivative follows from theirs, and is the same scan in the other direction.
"""

from revstep.compiler.frontend.rules.rule import Field, Result, any_dtype_rule, integer
from revstep.compiler.ir import index_map
from revstep.compiler.ir.index_map import Segment, Shape, resized
from revstep.compiler.ir.movement import reindex
from revstep.compiler.ir.node import Node

# A longer axis is first halved, so that the work does not grow with the logarithm of its length.
_LONGEST_DOUBLED = 4


def _cumsum(
    result: Result, input: Field, dim: object = None, *, axis: object = None, dtype: object = None
) -> Node:
    if not input.shape:
        return input.node
    return _scan(input.node, input.shape, integer(axis if dim is None else dim) % len(input.shape))


def _scan(value: Node, shape: Shape, axis: int) -> Node:
    if shape[axis] <= _LONGEST_DOUBLED:
        return _scan_by_doubling(value, shape, axis)
    return _scan_by_pairs(value, shape, axis)


def _scan_by_doubling(value: Node, shape: Shape, axis: int) -> Node:
    """Each round doubles how far back the sum in a cell reaches."""
    reach = 1
    while reach < shape[axis]:
        value += reindex(value, index_map.window(shape, {axis: (-reach, shape[axis])}))
        reach *= 2
    return value


def _scan_by_pairs(value: Node, shape: Shape, axis: int) -> Node:
    """Scan the sums of pairs. That gives the odd cells, and each even one adds itself to that."""
    length = shape[axis]
    pairs = length // 2
    halved = resized(shape, [axis], pairs)
    even, odd = (index_map.window(shape, {axis: (first, pairs)}, {axis: 2}) for first in (0, 1))
    totals = _scan(reindex(value, even) + reindex(value, odd), halved, axis)
    whole_pairs = [Segment(first, length, 0, 1, period=2) for first in (1, 2)]
    even_cells = [Segment(0, length, 0, 2, period=2)]
    before = reindex(totals, index_map.along_axes(halved, {axis: (length, whole_pairs)}))
    return before + reindex(value, index_map.along_axes(shape, {axis: (length, even_cells)}))


RULES = [any_dtype_rule(_cumsum, ("cumsum",), may_alias=False)]
