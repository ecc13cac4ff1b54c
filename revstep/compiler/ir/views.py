"""Finds the index maps of an `as_strided` view.

Most views are one map of their base. One that merges or splits axes, or takes a diagonal, is a map
of the base's memory under another shape. So a view is a chain of maps, each of which reads the
result of the one before, reshaped to its own source.
"""

import itertools
import math

from revstep.compiler.ir import index_map
from revstep.compiler.ir.index_map import AxisMap, IndexMap, Segment, Shape, from_strides


def chain_from_strides(
    source: Shape, source_strides: Shape, shape: Shape, view_strides: Shape, offset: int
) -> list[IndexMap] | None:
    """The maps of a view. None if there are none, as for windows that overlap."""
    direct = from_strides(source, source_strides, shape, view_strides, offset)
    if direct is not None:
        return [direct]
    memory = _in_memory_order(source, source_strides)
    if memory is None:
        return None
    size = math.prod(source)
    refolded = _of_memory(size, shape, view_strides, offset)
    if refolded is not None:
        return [memory, refolded]
    # Its rows may start anywhere in memory, as those of `packed[3:15].view(3, 4)` do.
    span = max(n * stride for n, stride in zip(shape, view_strides, strict=True) if n > 1)
    part = index_map.window((size,), {0: (offset, span)})
    refolded = _of_memory(span, shape, view_strides, 0)
    if part is None or refolded is None:
        return None
    return [memory, part, refolded]


def _in_memory_order(source: Shape, strides: Shape) -> IndexMap | None:
    """The transpose that makes a field contiguous. None if its memory has gaps or overlaps."""
    order = sorted((axis for axis, n in enumerate(source) if n > 1), key=lambda a: -strides[a])
    shape = tuple(source[axis] for axis in order)
    if [strides[axis] for axis in order] != index_map.strides(shape):
        return None
    axes = [AxisMap(axis, (Segment(0, source[axis], 0, 1),)) for axis in order]
    return index_map.normalized(source, shape, axes)


def _of_memory(size: int, shape: Shape, strides: Shape, offset: int) -> IndexMap | None:
    """The view as a map of `size` cells, which are given an axis for each of its strides.

    An axis's stride must divide those before it, so it is their greatest common divisor.
    """
    moving = [stride for n, stride in zip(shape, strides, strict=True) if n > 1 and stride]
    divisors = itertools.accumulate([size, *sorted(moving, reverse=True), 1], math.gcd)
    source = tuple(outer // inner for outer, inner in itertools.pairwise(divisors))
    return from_strides(source, tuple(index_map.strides(source)), shape, strides, offset)
