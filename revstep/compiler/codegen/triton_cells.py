"""Index arithmetic in generated Triton: which cell each lane has, and where index maps send it.

A tile is a flat block of lanes, whatever its rank: given two axes, Triton 3.6 spreads a warp's
shifted loads down the columns. A mask of None stands for every lane.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

from revstep.compiler.codegen.code import axis_index, plus, times
from revstep.compiler.codegen.tiling import Tiling
from revstep.compiler.ir import index_map
from revstep.compiler.ir.index_map import IndexMap, Segment, Shape

# Gives an expression a name with some prefix, or finds the name that it has.
Let: TypeAlias = Callable[[str, str], str]


@dataclass
class Cells:
    """One cell of a grid for each lane. The strings are names in the generated code."""

    let: Let
    shape: Shape
    number: str  # in row-major order
    inside: str | None  # the lanes that have a cell
    wide: bool  # offsets take 64 bits
    indices: list[str] = field(default_factory=list)  # along each axis, if known

    @classmethod
    def of_tile(cls, let: Let, tiling: Tiling, wide: bool) -> "Cells":
        """The cells of the tile whose number is in the variable `tile`."""
        shape, count, extents = tiling
        tile = "tile.to(tl.int64)" if wide else "tile"
        lane = let(f"tl.arange(0, {count})", "lane")
        indices = []
        tests = []
        if extents is None:
            number = let(f"{tile} * {count} + {lane}", "cell")
            if math.prod(shape) % count:
                tests.append(f"{number} < {math.prod(shape)}")
        else:
            for axis, (length, extent) in enumerate(zip(shape, extents, strict=True)):
                first = times(axis_index(tile, tiling.counts, axis, "//"), extent)
                indices.append(let(f"{first} + {axis_index(lane, extents, axis, '//')}", "i"))
                if length % extent:
                    tests.append(f"({indices[-1]} < {length})")
            number = let(" + ".join(map(times, indices, index_map.strides(shape))), "cell")
        inside = let(" & ".join(tests), "inside") if tests else None
        return cls(let, shape, number, inside, wide, indices)

    def index(self, axis: int) -> str:
        """Each cell's index along an axis."""
        if self.indices:
            return self.indices[axis]
        return self.let(axis_index(self.number, self.shape, axis, "//"), "i")

    def in_bounds(self, mapping: IndexMap) -> str | None:
        """The lanes that have a cell which a map does not mask."""
        tests = []
        for number, (axis, length) in enumerate(zip(mapping.axes, mapping.shape, strict=True)):
            if axis.covered() < length:
                spans = (_contains(s, self.index(number), length) for s in axis.segments)
                tests.append(f"({' | '.join(spans)})")
        if not tests:
            return self.inside
        if self.inside:
            tests.append(self.inside)
        return self.let(" & ".join(tests), "in_bounds")

    def offsets(self, mapping: IndexMap) -> tuple[str, int]:
        """Where a map reads its source: an offset for each lane, and a constant to add to them.

        A map that only shifts starts from the cell's own number, which is less arithmetic.
        """
        strides = index_map.strides(mapping.source)
        only_shifts = _only_shifts(mapping)
        terms = [self.number] if only_shifts else []
        constant = sum(index * stride for index, stride in zip(mapping.fixed, strides, strict=True))
        for number, (source_axis, segments) in enumerate(mapping.axes):
            if source_axis is None:
                continue
            stride = strides[source_axis]
            if len(segments) > 1 or not _is_shift(segments[0]):
                terms.append(times(self._piecewise(number, segments, only_shifts), stride))
                continue
            constant += segments[0].origin * stride
            if not only_shifts:
                terms.append(times(self.index(number), stride))
        return " + ".join(terms) or f"{self.number} * 0", constant

    def _piecewise(self, axis: int, segments: tuple[Segment, ...], relative: bool) -> str:
        """The index that the segments read, or its distance from the cell's own if `relative`."""
        index = self.index(axis)
        interleaved = any(segment.period > 1 for segment in segments)
        text = ""
        for segment in segments:
            count = index if segment.period == 1 else f"{index} // {segment.period}"
            here = plus(times(count, segment.step), segment.origin)
            if relative:
                here = str(segment.origin)
            test = f"{index} >= {segment.start}"  # enough if the segments follow one another
            if interleaved:
                test = _contains(segment, index, self.shape[axis])
            text = f"tl.where({test}, {here}, {text})" if text else here
        if relative and self.wide:
            text += ".to(tl.int64)"
        return self.let(text, "shift" if relative else "index")


def _only_shifts(mapping: IndexMap) -> bool:
    """Whether it is a roll, or a shift that masks what it does not reach."""
    return mapping.source == mapping.shape and all(
        axis.source_axis == number and all(map(_is_shift, axis.segments))
        for number, axis in enumerate(mapping.axes)
    )


def _is_shift(segment: Segment) -> bool:
    return segment.step == 1 and segment.period == 1


def _contains(segment: Segment, index: str, length: int) -> str:
    """The test that an index lies in a segment, which does not cover its whole axis."""
    tests = []
    if segment.start > 0:
        tests.append(f"({index} >= {segment.start})")
    if segment.stop < length:
        tests.append(f"({index} < {segment.stop})")
    if segment.period > 1:
        tests.append(f"({index} % {segment.period} == {segment.start % segment.period})")
    return " & ".join(tests)
