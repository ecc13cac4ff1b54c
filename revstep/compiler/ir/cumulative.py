"""The row of `cumsum`, whose transpose is the same sum from the other end of the axis.

On a CPU its stage loops over the other axes, and adds up each line in order. On a GPU the pass
`expand` replaces it by a parallel scan, which is made of slices and sums.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from revstep.compiler.ir import index_map
from revstep.compiler.ir.arrays import Access, Array
from revstep.compiler.ir.index_map import Segment, Shape, resized, squeezed
from revstep.compiler.ir.movement import materialize, reindex, with_batch_axis
from revstep.compiler.ir.node import Movement, Node, Type, define, make, require

# Up to this length the sums are written out, and need no stage of their own.
_LONGEST_WRITTEN_OUT = 4


class Cumulative(NamedTuple):
    """The attributes of `cumsum`. If it runs `backward`, a cell sums itself and those after it."""

    axis: int
    backward: bool

    def starts(self, shape: Shape) -> index_map.IndexMap:
        """The map that reads the first term of each line of a field."""
        return index_map.select(shape, self.axis, shape[self.axis] - 1 if self.backward else 0)

    def evaluate(self, field: Tensor) -> Tensor:
        """The meaning of `cumsum`."""
        if self.backward:
            return field.flip(self.axis).cumsum(self.axis, dtype=field.dtype).flip(self.axis)
        return field.cumsum(self.axis, dtype=field.dtype)


class LoweredCumsum(NamedTuple):
    """A lowered `cumsum`, which reads all of `terms` and writes all of `sums`."""

    sums: Array
    terms: Array
    along: Cumulative

    def starts(self, array: Array) -> Access:
        """Where each line starts, in either of its arrays."""
        return Access(array, self.along.starts(array.shape))

    @property
    def length(self) -> int:
        """How many terms a line has."""
        return self.sums.shape[self.along.axis]


def cumsum(value: Node, shape: Shape, axis: int, *, backward: bool = False) -> Node:
    """The cumulative sum along an axis of `shape`, which may have axes of length one."""
    if shape[axis] <= _LONGEST_WRITTEN_OUT:
        return parallel_scan(value, shape, Cumulative(axis, backward))
    attrs = Cumulative(len(squeezed(shape[:axis])), backward)
    return make("cumsum", (materialize(value, squeezed(shape)),), attrs)


def parallel_scan(value: Node, shape: Shape, along: Cumulative) -> Node:
    """A `cumsum` with two additions for each cell, and two stages for each halving of the axis."""
    axis, length = along.axis, shape[along.axis]
    if along.backward:
        flip = index_map.along_axes(shape, {axis: (length, [Segment(0, length, length - 1, -1)])})
        return reindex(parallel_scan(reindex(value, flip), shape, Cumulative(axis, False)), flip)
    if length <= _LONGEST_WRITTEN_OUT:
        return _scan_by_doubling(value, shape, axis)

    # The scan of the sums of pairs gives the odd cells, and each even one adds itself to that.
    halved = resized(shape, [axis], length // 2)
    even, odd = (index_map.window(shape, {axis: (i, length // 2)}, {axis: 2}) for i in (0, 1))
    totals = parallel_scan(reindex(value, even) + reindex(value, odd), halved, along)
    whole_pairs = [Segment(first, length, 0, 1, period=2) for first in (1, 2)]
    even_cells = [Segment(0, length, 0, 2, period=2)]
    before = reindex(totals, index_map.along_axes(halved, {axis: (length, whole_pairs)}))
    return before + reindex(value, index_map.along_axes(shape, {axis: (length, even_cells)}))


def _scan_by_doubling(value: Node, shape: Shape, axis: int) -> Node:
    """Each round doubles how far back the sum in a cell reaches."""
    reach = 1
    while reach < shape[axis]:
        value += reindex(value, index_map.window(shape, {axis: (-reach, shape[axis])}))
        reach *= 2
    return value


def _infer(attrs: Cumulative, operand: Type) -> Type:
    require(attrs.axis < len(operand.shape or ()), "there is no such axis")
    return operand


def _transpose(node: Node, g: Node, position: int) -> Node:
    axis, backward = node.attribute(Cumulative)
    return cumsum(g, node.field_shape, axis, backward=not backward)


def _batch(node: Node, operands: Sequence[Node], size: int) -> Node:
    axis, backward = node.attribute(Cumulative)
    batch = with_batch_axis(operands[0], node.field_shape, size)
    return cumsum(batch, (size, *node.field_shape), axis + 1, backward=backward)


define(
    Movement(
        name="cumsum",
        attributes=Cumulative,
        infer=_infer,
        evaluate=lambda attrs, _, operand: attrs.evaluate(operand),
        transpose=_transpose,
        batch=_batch,
        any_dtype=True,
    )
)
