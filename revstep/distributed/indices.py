"""Sets of indices along the axes of a field, and how a rank lays out those that it holds.

A set is a Python integer, whose bit i says whether it has index i. A *region* has a set for each
axis, and stands for all the cells of their product.
"""

import functools
import operator
import re
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from revstep.compiler.ir import index_map
from revstep.compiler.ir.index_map import IndexMap, Segment, Shape

Region: TypeAlias = tuple[int, ...]

# The indices that a rank holds of one axis, in the order of its memory.
Runs: TypeAlias = tuple[range, ...]

# The same for each axis of a field.
Extent: TypeAlias = tuple[Runs, ...]

# Two runs are joined across a gap of up to this many indices, so that a slice with a step is one.
_SMALL_GAP = 3


def of_range(indices: range) -> int:
    """The set of a range's indices."""
    if abs(indices.step) == 1 and indices:
        return ((1 << len(indices)) - 1) << min(indices[0], indices[-1])
    return sum(1 << index for index in indices)


def of_runs(runs: Iterable[range]) -> int:
    """The set of some ranges' indices."""
    return functools.reduce(operator.or_, map(of_range, runs), 0)


def whole(shape: Shape) -> Region:
    """All the cells of a field."""
    return tuple(of_range(range(length)) for length in shape)


def union(region: Region | None, other: Region) -> Region:
    """The smallest region that holds both. None is the empty one."""
    return other if region is None else tuple(map(operator.or_, region, other))


def ranges_of(indices: int) -> list[range]:
    """A set's stretches of consecutive indices, in ascending order."""
    return [range(*ones.span()) for ones in re.finditer("1+", f"{indices:b}"[::-1])]


def read_by(indices: int, segments: Iterable[Segment]) -> int:
    """The indices of its source that an axis with these segments reads, at `indices`."""
    found = 0
    for segment in segments:
        own = indices & of_range(segment.indices)
        if segment.step == segment.period == 1:
            found |= own >> segment.start << segment.first
        else:
            for stretch in ranges_of(own):
                for index in stretch:
                    found |= 1 << segment.at(index)
    return found


def filled(indices: int) -> list[range]:
    """`ranges_of`, with small gaps filled in."""
    runs: list[range] = []
    for run in ranges_of(indices):
        if runs and run.start - runs[-1].stop <= _SMALL_GAP:
            run = range(runs.pop().start, run.stop)
        runs.append(run)
    return runs


def laid_out(indices: int, length: int) -> Runs:
    """Runs that hold a set, and at least two indices, as a graph has no shorter axes.

    Around the seam of a periodic axis they start after the widest gap, so that neighbours on the
    grid are neighbours in memory.
    """
    if indices.bit_count() < 2:
        first = min(max(indices.bit_length() - 1, 0), length - 2)
        return (range(first, first + 2),)
    runs = filled(indices)
    if runs[0].start > 0 or runs[-1].stop < length:
        return tuple(runs)
    first = max(range(len(runs)), key=lambda i: (runs[i].start - runs[i - 1].stop) % length)
    return (*runs[first:], *runs[:first])


def entire(shape: Shape) -> Extent:
    """The extent of a rank that holds all of a field."""
    return tuple((range(length),) for length in shape)


def shape_of(extent: Extent) -> Shape:
    """The shape of the array that has these indices."""
    return tuple(sum(map(len, runs)) for runs in extent)


def place(runs: Runs, stretch: range) -> slice:
    """Where some consecutive indices lie among `runs`, which must hold them."""
    (segment,) = (s for s in _segments(runs) if s.first <= stretch.start <= s.last)
    return slice(stretch.start - segment.origin, stretch.stop - segment.origin)


def select(shape: Shape, extent: Extent) -> IndexMap:
    """The map that reads, from a whole field, the array of a rank that holds `extent` of it."""
    changes = {
        axis: (length, _segments(runs))
        for axis, (length, runs) in enumerate(zip(shape_of(extent), extent, strict=True))
    }
    mapping = index_map.along_axes(shape, changes)
    assert mapping is not None
    return mapping


def embed(shape: Shape, extent: Extent) -> IndexMap:
    """The inverse of `select`. It masks the cells that the rank does not hold."""
    changes = {}
    for axis, runs in enumerate(extent):
        segments = [Segment(s.first, s.last + 1, s.start, 1) for s in _segments(runs)]
        changes[axis] = (shape[axis], segments)
    mapping = index_map.along_axes(shape_of(extent), changes)
    assert mapping is not None
    return mapping


def _segments(runs: Sequence[range]) -> list[Segment]:
    """Segments that lead from places in memory to indices on the grid."""
    segments = []
    start = 0
    for run in runs:
        segments.append(Segment(start, start + len(run), run.start, 1))
        start += len(run)
    return segments
