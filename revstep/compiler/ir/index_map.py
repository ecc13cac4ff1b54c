"""Index maps that treat each axis apart: rolls, slices, pads, repeats, transposes and broadcasts.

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

from revstep.core import cache

Shape: TypeAlias = tuple[int, ...]

# A step uses a few maps again and again, or a few for each row that it loops over.
_remembered = cache.memoized(16384)


class Segment(NamedTuple):
    """The indices in range(start, stop, period), which read the source `step` apart from `first`.

    A slice with a step has a `step`, and its transpose has that as its `period`. Segments with a
    period may interleave, as those of `repeat_interleave` do, but never share an index.
    """

    start: int
    stop: int
    first: int = 0
    step: int = 0
    period: int = 1

    @property
    def indices(self) -> range:
        """Its own indices."""
        return range(self.start, self.stop, self.period)

    @property
    def length(self) -> int:
        """How many indices it has."""
        return len(range(self.start, self.stop, self.period))

    @property
    def last(self) -> int:
        """The source's index that its last index reads."""
        return self.at(self.stop - 1)

    @property
    def origin(self) -> int:
        """Its index i reads the source at origin + i // period * step."""
        return self.first - self.start // self.period * self.step

    def at(self, index: int) -> int:
        """The source's index that `index` reads."""
        return self.first + self.step * ((index - self.start) // self.period)

    def is_consecutive(self) -> bool:
        """Whether it skips no index, of its own or of the source's."""
        return self.period == 1 and abs(self.step) <= 1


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

    @_remembered
    def is_masked(self) -> bool:
        """Whether any cell is masked."""
        return any(axis.covered() < n for axis, n in zip(self.axes, self.shape, strict=True))

    @_remembered
    def is_consecutive(self) -> bool:
        """Whether no segment skips indices, of its own or of the source's."""
        return all(segment.is_consecutive() for axis in self.axes for segment in axis.segments)

    @_remembered
    def is_periodic(self) -> bool:
        """Whether any segment has a period, and so spreads its source's cells apart."""
        return any(segment.period > 1 for axis in self.axes for segment in axis.segments)

    @_remembered
    def reads_one_cell(self) -> bool:
        """Whether every cell reads the same one, and none is masked."""
        return all(axis.source_axis is None for axis in self.axes) and not self.is_masked()

    @_remembered
    def corner(self) -> int:
        """The row-major number of the source's cell at the `fixed` indices."""
        return sum(i * stride for i, stride in zip(self.fixed, strides(self.source), strict=True))

    def fixed_axes(self) -> list[int]:
        """The source's axes that are read at one index only."""
        followed = {axis.source_axis for axis in self.axes}
        return [axis for axis in range(len(self.source)) if axis not in followed]


def squeezed(shape: Iterable[int]) -> Shape:
    """A shape without its axes of length one."""
    return tuple([n for n in shape if n != 1])


def resized(shape: Shape, axes: Iterable[int], length: int) -> Shape:
    """A shape with some of its axes given a new length."""
    chosen = set(axes)
    return tuple(length if axis in chosen else n for axis, n in enumerate(shape))


def strides(shape: Shape) -> list[int]:
    """The strides of a contiguous field, in cells."""
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


@_remembered
def identity(shape: Shape) -> IndexMap:
    """The map in which each cell reads itself. `shape` has no axis of length one."""
    return IndexMap(shape, shape, _whole_axes(shape), (0,) * len(shape))


@_remembered
def _whole_axes(shape: Shape) -> tuple[AxisMap, ...]:
    return tuple(AxisMap(axis, (Segment(0, n, 0, 1),)) for axis, n in enumerate(shape))


def normalized(
    source: Shape, shape: Shape, axes: Sequence[AxisMap], fixed: Sequence[int] = ()
) -> IndexMap | None:
    """A map in normal form, from shapes that may have axes of length one.

    In that form segments are sorted and merged, and each stops just after its last index. An axis
    that reads one index is a broadcast.
    """
    indices = list(fixed or [0] * len(source))
    long_axes = [axis for axis, n in enumerate(source) if n != 1]
    kept = []
    for axis, n in zip(axes, shape, strict=True):
        segments, only_index = _normalized_segments(axis, n)
        if not segments:
            return None
        if axis.source_axis is not None:
            indices[axis.source_axis] = only_index or 0
        if axis.source_axis is not None and only_index is None:
            kept.append(AxisMap(long_axes.index(axis.source_axis), segments))
        elif n != 1:
            kept.append(AxisMap(None, segments))
    fixed = tuple([indices[axis] for axis in long_axes])
    return IndexMap(squeezed(source), squeezed(shape), tuple(kept), fixed)


@_remembered
def _normalized_segments(axis: AxisMap, length: int) -> tuple[tuple[Segment, ...], int | None]:
    """An axis's segments in normal form, and the source's index if they all read the same."""
    segments = sorted(_trimmed(segment) for segment in axis.segments if segment.length > 0)
    if not segments:
        return (), None
    ends = {index for segment in segments for index in (segment.first, segment.last)}
    if axis.source_axis is not None and len(ends) > 1:
        return _merged(s._replace(step=1) if s.length == 1 else s for s in segments), None
    return _broadcast_axis(segments, length).segments, segments[0].first


def _trimmed(segment: Segment) -> Segment:
    if segment.period == 1:
        return segment
    period = segment.period if segment.length > 1 else 1
    return segment._replace(stop=segment.indices[-1] + 1, period=period)


def _broadcast_axis(segments: Sequence[Segment], length: int) -> AxisMap:
    """An axis that masks what these segments do, and reads the same cell everywhere else."""
    if sum(segment.length for segment in segments) == length:
        return AxisMap(None, (Segment(0, length),))
    return AxisMap(None, _merged(Segment(s.start, s.stop, period=s.period) for s in segments))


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
    adjacent = before.stop == after.start and before.period == after.period == 1
    return adjacent and abs(step) <= 1 and steady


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


def window(
    source: Shape, ranges: Mapping[int, tuple[int, int]], steps: Mapping[int, int] | None = None
) -> IndexMap | None:
    """A slice: along some axes, a first index and a length. Cells beyond the source are masked.

    `steps` has the positive step along any of those axes where it is not 1.
    """
    changes = {}
    for axis, (first, length) in ranges.items():
        wanted = Segment(0, length, first, steps.get(axis, 1) if steps else 1)
        changes[axis] = (length, _chained((wanted,), (Segment(0, source[axis], 0, 1),)))
    return along_axes(source, changes)


@_remembered
def select(source: Shape, axis: int, index: int) -> IndexMap:
    """The map that reads one index, which must exist, along an axis."""
    selected = window(source, {axis: (index, 1)})
    assert selected is not None
    return selected


@_remembered
def within_slab(index_map: IndexMap, axis: int) -> IndexMap | None:
    """The same map, from just the part of its source that it selects along a fixed axis."""
    source = resized(index_map.source, [axis], 1)
    return normalized(source, index_map.shape, index_map.axes, index_map.fixed)


@_remembered
def broadcast(source: Shape, shape: Shape) -> IndexMap | None:
    """PyTorch's broadcast of one shape to another."""
    source = (1,) * (len(shape) - len(source)) + source
    changes = {axis: (n, [Segment(0, n)]) for axis, n in enumerate(shape) if n != source[axis]}
    return along_axes(source, changes)


def permutation(source: Shape, order: Sequence[int]) -> IndexMap:
    """The map of `permute(order)`. `source` has no axis of length one."""
    whole = _whole_axes(source)
    shape = tuple(source[axis] for axis in order)
    return IndexMap(source, shape, tuple(whole[axis] for axis in order), (0,) * len(source))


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
    """The map of an `as_strided` view. None for one that merges or splits axes, say."""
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
        divisor = max((other for other in unused if stride % other == 0), default=None)
        if divisor is None:
            return None
        axis = unused.pop(divisor)
        segment = Segment(0, n, corner[axis], stride // divisor)
        if segment.last >= source[axis]:
            return None
        axes.append(AxisMap(axis, (segment,)))
    return normalized(source, shape, axes, corner)


@_remembered
def compose(outer: IndexMap, inner: IndexMap) -> IndexMap | None:
    """The map that reads through `outer` what `inner` has read."""
    fixed = list(inner.fixed)
    for number in outer.fixed_axes():
        axis = inner.axes[number]
        found = _chained((Segment(0, 1, outer.fixed[number]),), axis.segments)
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


@_remembered
def _chained(outers: tuple[Segment, ...], inners: tuple[Segment, ...]) -> tuple[Segment, ...]:
    """`compose`, along one axis."""
    found = itertools.starmap(_chained_pair, itertools.product(outers, inners))
    return tuple(segment for segment in found if segment is not None)


def _chained_pair(outer: Segment, inner: Segment) -> Segment | None:
    """The part of `outer` that reads indices of `inner`, made to read what those do."""
    if outer.step == 0:
        return outer._replace(first=inner.at(outer.first)) if outer.first in inner.indices else None
    # Number the indices of `outer` from 0. Those from `low` to `high` read within `inner`'s ends.
    ends = (inner.start - outer.first, inner.stop - 1 - outer.first)
    near, far = ends if outer.step > 0 else reversed(ends)
    low, high = max(0, -(-near // outer.step)), min(outer.length - 1, far // outer.step)
    # Of those, one in every `cycle` meets an index of `inner`, or else none does.
    cycle = inner.period // math.gcd(outer.step, inner.period)
    for number in range(low, min(low + cycle, high + 1)):
        middle = outer.first + number * outer.step
        if middle in inner.indices:
            start, stop = outer.indices[number], outer.indices[high] + 1
            step = inner.step * (cycle * outer.step // inner.period)
            return Segment(start, stop, inner.at(middle), step, cycle * outer.period)
    return None


@_remembered
def inverses(index_map: IndexMap) -> tuple[IndexMap, ...]:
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
    return tuple(inverse for inverse in maps if inverse is not None)


def _inverted(segments: Sequence[Segment]) -> list[Segment]:
    """Segments that lead from the source's indices back, those of the longest first."""
    inverted = []
    for segment in sorted(segments, key=lambda segment: -segment.length):
        start, stop, first, step, period = segment
        if step > 0:
            inverted.append(Segment(first, segment.last + 1, start, period, step))
        elif step < 0:
            inverted.append(Segment(segment.last, first + 1, stop - 1, -period, -step))
        else:
            inverted += [Segment(first, first + 1, index, 1) for index in segment.indices]
    return inverted


def _disjoint_layers(segments: Sequence[Segment]) -> list[list[Segment]]:
    """The segments, each in the first group in which it overlaps no other."""
    layers: list[list[Segment]] = []
    for segment in segments:
        own = segment._replace(first=segment.start, step=segment.period)
        for layer in layers:
            if not any(_chained_pair(own, other) for other in layer):
                layer.append(segment)
                break
        else:
            layers.append([segment])
    return layers


def source_cells(index_map: IndexMap) -> Tensor:
    """For each cell, the row-major number of the source's cell that it reads, or −1 if masked."""
    source_strides = strides(index_map.source)
    cells = torch.tensor(index_map.corner(), device="cpu")
    for axis, n in zip(index_map.axes, index_map.shape, strict=True):
        stride = 0 if axis.source_axis is None else source_strides[axis.source_axis]
        offsets = [-1] * n
        for segment in axis.segments:
            for index in segment.indices:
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
    if not index_map.source and not index_map.is_masked():
        return cotangent.sum()
    axes = index_map.axes
    broadcasts = [number for number, axis in enumerate(axes) if axis.source_axis is None]
    for number in broadcasts:
        if axes[number].covered() < index_map.shape[number]:
            parts = [_at_indices(cotangent, number, s.indices) for s in axes[number].segments]
            cotangent = torch.cat(parts, number)
    if broadcasts:
        cotangent = cotangent.sum(broadcasts, keepdim=True)
    for number, axis in enumerate(axes):
        if axis.source_axis is not None:
            length = index_map.source[axis.source_axis]
            cotangent = _transpose_along(cotangent, number, axis.segments, length)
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
        part = _at_indices(cotangent, axis, segment.indices)
        if segment.step < 0:
            part = part.flip(axis)
        elif segment.step == 0:
            part = part.sum(axis, keepdim=True)
        low, high = sorted((segment.first, segment.last))
        _at_indices(total, axis, range(low, high + 1, abs(segment.step) or 1)).add_(part)
    return total


def _at_indices(tensor: Tensor, axis: int, indices: range) -> Tensor:
    return tensor[(slice(None),) * axis + (slice(indices.start, indices.stop, indices.step),)]
