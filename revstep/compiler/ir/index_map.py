"""Index maps that treat each axis apart: rolls, slices, pads, flips, transposes and broadcasts.

A map says which cell of a source field each cell of its result reads. A cell that reads nothing is
masked, and is zero. Where a function may find every cell masked, it returns None for the map.

Maps are closed under composition, and each one's transpose is a sum of a few more. Axes of length
one are dropped on both sides, so that `u[None]` is `u` and a column vectorises as a row does.
"""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

Shape: TypeAlias = tuple[int, ...]


class Segment(NamedTuple):
    """The indices in range(start, stop), which read the source from `first` on."""

    start: int
    stop: int
    first: int = 0
    step: int = 0  # −1, 0 or 1

    @property
    def length(self) -> int:
        """How many indices it has."""
        return self.stop - self.start

    @property
    def last(self) -> int:
        """The source's index that its last index reads."""
        return self.at(self.stop - 1)

    def at(self, index: int) -> int:
        """The source's index that `index` reads."""
        return self.first + self.step * (index - self.start)


class AxisMap(NamedTuple):
    """One axis of a map's result. Indices that are in no segment are masked."""

    source_axis: int | None  # the axis that it runs along; None for a broadcast
    segments: tuple[Segment, ...]

    def covered(self) -> int:
        """How many of its indices are not masked."""
        return sum(segment.length for segment in self.segments)


class IndexMap(NamedTuple):
    """A field of shape `shape`, read from one of shape `source`. `normalized` makes one."""

    source: Shape
    shape: Shape
    axes: tuple[AxisMap, ...]  # one for each axis of `shape`
    fixed: tuple[int, ...]  # by source axis: its one index if it is a fixed axis, and otherwise 0

    def is_identity(self) -> bool:
        """Whether each cell reads itself."""
        return self.source == self.shape and self.axes == _whole_axes(self.shape)

    def is_masked(self) -> bool:
        """Whether any cell is masked."""
        return any(axis.covered() < n for axis, n in zip(self.axes, self.shape, strict=True))

    def fixed_axes(self) -> list[int]:
        """The source's axes that are read at one index only."""
        followed = {axis.source_axis for axis in self.axes}
        return [axis for axis in range(len(self.source)) if axis not in followed]


def squeezed(shape: Iterable[int]) -> Shape:
    """A shape without its axes of length one."""
    return tuple(n for n in shape if n != 1)


def resized(shape: Shape, axes: Iterable[int], length: int) -> Shape:
    """A shape with some of its axes given a new length."""
    chosen = set(axes)
    return tuple(length if axis in chosen else n for axis, n in enumerate(shape))


def strides(shape: Shape) -> list[int]:
    """The strides of a contiguous field, in cells."""
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def identity(shape: Shape) -> IndexMap:
    """The map in which each cell reads itself. `shape` has no axis of length one."""
    return IndexMap(shape, shape, _whole_axes(shape), (0,) * len(shape))


def _whole_axes(shape: Shape) -> tuple[AxisMap, ...]:
    return tuple(AxisMap(axis, (Segment(0, n, 0, 1),)) for axis, n in enumerate(shape))


def normalized(
    source: Shape, shape: Shape, axes: Sequence[AxisMap], fixed: Sequence[int] = ()
) -> IndexMap | None:
    """A map in normal form, from shapes that may have axes of length one.

    In that form segments are sorted and merged, and an axis that reads one index is a broadcast.
    """
    indices = list(fixed or [0] * len(source))
    long_axes = [axis for axis, n in enumerate(source) if n != 1]
    kept = []
    for axis, n in zip(axes, shape, strict=True):
        segments = sorted(segment for segment in axis.segments if segment.length > 0)
        if not segments:
            return None
        ends = {index for segment in segments for index in (segment.first, segment.last)}
        if axis.source_axis is not None and len(ends) > 1:
            indices[axis.source_axis] = 0
            rising = (s._replace(step=1) if s.length == 1 else s for s in segments)
            kept.append(AxisMap(long_axes.index(axis.source_axis), _merged(rising)))
            continue
        if axis.source_axis is not None:
            indices[axis.source_axis] = segments[0].first
        if n != 1:
            kept.append(AxisMap(None, _merged(Segment(s.start, s.stop) for s in segments)))
    fixed = tuple(indices[axis] for axis in long_axes)
    return IndexMap(squeezed(source), squeezed(shape), tuple(kept), fixed)


def _merged(segments: Iterable[Segment]) -> tuple[Segment, ...]:
    merged: list[Segment] = []
    for segment in segments:
        if merged and _continues(merged[-1], segment):
            before = merged.pop()
            segment = Segment(before.start, segment.stop, before.first, segment.first - before.last)
        merged.append(segment)
    return tuple(merged)


def _continues(before: Segment, after: Segment) -> bool:
    """Whether two segments are the parts of one."""
    step = after.first - before.last
    steady = all(part.length == 1 or part.step == step for part in (before, after))
    return before.stop == after.start and abs(step) <= 1 and steady


def along_axes(
    source: Shape, changes: Mapping[int, tuple[int, Sequence[Segment]]]
) -> IndexMap | None:
    """The map that gives some axes a new length and segments, and leaves the rest."""
    shape = list(source)
    axes = list(_whole_axes(source))
    for axis, (length, segments) in changes.items():
        shape[axis] = length
        axes[axis] = AxisMap(axis % len(source), tuple(segments))
    return normalized(source, tuple(shape), axes)


def window(source: Shape, ranges: Mapping[int, tuple[int, int]]) -> IndexMap | None:
    """A slice: along some axes, a first index and a length. Cells beyond the source are masked."""
    changes = {}
    for axis, (first, length) in ranges.items():
        inside = Segment(max(0, -first), min(length, source[axis] - first), max(0, first), 1)
        changes[axis] = (length, [inside])
    return along_axes(source, changes)


def select(source: Shape, axis: int, index: int) -> IndexMap:
    """The map that reads one index, which must exist, along an axis."""
    selected = window(source, {axis: (index, 1)})
    assert selected is not None
    return selected


def broadcast(source: Shape, shape: Shape) -> IndexMap | None:
    """PyTorch's broadcast of one shape to another."""
    source = (1,) * (len(shape) - len(source)) + source
    changes = {axis: (n, [Segment(0, n)]) for axis, n in enumerate(shape) if n != source[axis]}
    return along_axes(source, changes)


def batched(index_map: IndexMap, size: int) -> IndexMap:
    """The same map for each entry along a new first axis, of length `size` > 1."""
    axes = [AxisMap(0, (Segment(0, size, 0, 1),))]
    for axis in index_map.axes:
        moved = None if axis.source_axis is None else axis.source_axis + 1
        axes.append(AxisMap(moved, axis.segments))
    source, shape = (size, *index_map.source), (size, *index_map.shape)
    return IndexMap(source, shape, tuple(axes), (0, *index_map.fixed))


def from_strides(
    source: Shape, source_strides: Shape, shape: Shape, view_strides: Shape, offset: int
) -> IndexMap | None:
    """The map of an `as_strided` view. None for one that merges axes or skips cells, say."""
    unused = {source_strides[axis]: axis for axis, n in enumerate(source) if n != 1}
    if 0 in unused or len(unused) != len(squeezed(source)):
        return None  # the source's cells overlap in memory
    corner = [0] * len(source)
    for stride in sorted(unused, reverse=True):
        corner[unused[stride]], offset = divmod(offset, stride)
    if offset or not all(0 <= index < n for index, n in zip(corner, source, strict=True)):
        return None
    axes = []
    for n, stride in zip(shape, view_strides, strict=True):
        if n == 1 or stride == 0:
            axes.append(AxisMap(None, (Segment(0, n),)))
            continue
        axis = unused.pop(stride, None)
        if axis is None or corner[axis] + n > source[axis]:
            return None
        axes.append(AxisMap(axis, (Segment(0, n, corner[axis], 1),)))
    return normalized(source, shape, axes, corner)


def compose(outer: IndexMap, inner: IndexMap) -> IndexMap | None:
    """The map that reads through `outer` what `inner` has read."""
    fixed = list(inner.fixed)
    for number in outer.fixed_axes():
        axis = inner.axes[number]
        found = _chained([Segment(0, 1, outer.fixed[number])], axis.segments)
        if not found:
            return None
        if axis.source_axis is not None:
            fixed[axis.source_axis] = found[0].first
    axes = []
    for axis in outer.axes:
        if axis.source_axis is not None:
            below = inner.axes[axis.source_axis]
            axis = AxisMap(below.source_axis, _chained(axis.segments, below.segments))
        axes.append(axis)
    return normalized(inner.source, outer.shape, axes, fixed)


def _chained(outers: Sequence[Segment], inners: Sequence[Segment]) -> tuple[Segment, ...]:
    """`compose`, along one axis."""
    segments = []
    for outer, inner in itertools.product(outers, inners):
        start, stop = outer.start, outer.stop
        if outer.step:
            ends = (inner.start, inner.stop - 1)
            low, high = sorted(outer.start + outer.step * (end - outer.first) for end in ends)
            start, stop = max(start, low), min(stop, high + 1)
        elif not inner.start <= outer.first < inner.stop:
            continue
        if start < stop:
            segments.append(
                Segment(start, stop, inner.at(outer.at(start)), outer.step * inner.step)
            )
    return tuple(segments)


def inverses(index_map: IndexMap) -> list[IndexMap]:
    """Maps whose sum is the transpose of this one, once its broadcast axes have been summed.

    A map that reads no cell twice has one. A reflected or replicated edge needs more.
    """
    broadcasts = [number for number, axis in enumerate(index_map.axes) if axis.source_axis is None]
    summed = resized(index_map.shape, broadcasts, 1)
    choices = [[AxisMap(None, (Segment(index, index + 1),))] for index in index_map.fixed]
    for number, axis in enumerate(index_map.axes):
        if axis.source_axis is not None:
            layers = _disjoint_layers(_inverted(axis.segments))
            choices[axis.source_axis] = [AxisMap(number, tuple(layer)) for layer in layers]
    maps = (normalized(summed, index_map.source, axes) for axes in itertools.product(*choices))
    return [inverse for inverse in maps if inverse is not None]


def _inverted(segments: Sequence[Segment]) -> list[Segment]:
    """Segments that lead from the source's indices back, those of the longest first."""
    inverted = []
    for segment in sorted(segments, key=lambda segment: -segment.length):
        if segment.step > 0:
            inverted.append(Segment(segment.first, segment.last + 1, segment.start, 1))
        elif segment.step < 0:
            inverted.append(Segment(segment.last, segment.first + 1, segment.stop - 1, -1))
        else:
            copies = range(segment.start, segment.stop)
            inverted += [Segment(segment.first, segment.first + 1, index, 1) for index in copies]
    return inverted


def _disjoint_layers(segments: Sequence[Segment]) -> list[list[Segment]]:
    """The segments, each in the first group in which it overlaps no other."""
    layers: list[list[Segment]] = []
    for segment in segments:
        for layer in layers:
            if all(other.stop <= segment.start or segment.stop <= other.start for other in layer):
                layer.append(segment)
                break
        else:
            layers.append([segment])
    return layers


def source_cells(index_map: IndexMap) -> Tensor:
    """For each cell, the row-major number of the source's cell that it reads, or −1 if masked."""
    source_strides = strides(index_map.source)
    corner = sum(i * stride for i, stride in zip(index_map.fixed, source_strides, strict=True))
    cells = torch.tensor(corner, device="cpu")
    for axis, n in zip(index_map.axes, index_map.shape, strict=True):
        stride = 0 if axis.source_axis is None else source_strides[axis.source_axis]
        offsets = [-1] * n
        for segment in axis.segments:
            for index in range(segment.start, segment.stop):
                offsets[index] = segment.at(index) * stride
        row = cells.new_tensor(offsets)
        cells = cells[..., None]
        cells = torch.where((cells < 0) | (row < 0), -1, cells + row)
    return cells


def read(index_map: IndexMap, source: Tensor) -> Tensor:
    """What a map reads from a CPU tensor. This defines its meaning, and is not meant to be fast."""
    cells = source_cells(index_map)
    return torch.where(cells >= 0, source.flatten()[cells], source.new_zeros(()))


def transpose(index_map: IndexMap, cotangent: Tensor) -> Tensor:
    """The cotangent of a map's source, given its result's.

    Along a broadcast axis that is not masked, `cotangent` may be partial sums, of any count.
    """
    for number, (axis, n) in enumerate(zip(index_map.axes, index_map.shape, strict=True)):
        if axis.source_axis is not None:
            length = index_map.source[axis.source_axis]
            cotangent = _transpose_along(cotangent, number, axis.segments, length)
            continue
        if axis.covered() < n:
            parts = [cotangent.narrow(number, s.start, s.length) for s in axis.segments]
            cotangent = torch.cat(parts, number)
        cotangent = cotangent.sum(number, keepdim=True)
    axes = index_map.axes
    cotangent = cotangent.permute(sorted(range(len(axes)), key=lambda a: axes[a].source_axis or 0))
    fixed_axes = index_map.fixed_axes()
    if not fixed_axes:
        return cotangent.reshape(index_map.source)
    whole = cotangent.new_zeros(index_map.source)
    index = [i if axis in fixed_axes else slice(None) for axis, i in enumerate(index_map.fixed)]
    part = whole[tuple(index)]
    part.copy_(cotangent.reshape(part.shape))
    return whole


def _transpose_along(
    cotangent: Tensor, axis: int, segments: tuple[Segment, ...], length: int
) -> Tensor:
    if segments == (Segment(0, length, 0, 1),) and cotangent.shape[axis] == length:
        return cotangent
    total = cotangent.new_zeros(resized(tuple(cotangent.shape), [axis], length))
    for segment in segments:
        part = cotangent.narrow(axis, segment.start, segment.length)
        if segment.step < 0:
            part = part.flip(axis)
        elif segment.step == 0:
            part = part.sum(axis, keepdim=True)
        total.narrow(axis, min(segment.first, segment.last), part.shape[axis]).add_(part)
    return total
