"""Index arithmetic in generated Triton: which cell each lane has, and where index maps send it.

A tile is a flat block of lanes, whatever its rank: given two axes, Triton 3.6 spreads a warp's
shifted loads down the columns. A mask of None stands for every lane.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from revstep.compiler.codegen.code import axis_index, plus, times
from revstep.compiler.codegen.tiling import Interior, Tiling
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
    ranges: Mapping[int, range] = field(default_factory=dict)  # that hold some axes' indices

    @classmethod
    def of_tile(
        cls, let: Let, tile: str, lane: str, tiling: Tiling, wide: bool, interior: Interior | None
    ) -> "Cells":
        """The cells of a tile, whose number is a variable or 0. It may be an interior one."""
        shape, count, extents, share = tiling
        if wide and share is None:
            tile = f"tl.cast({tile}, tl.int64)"
        consecutive = lane if tile == "0" else f"{tile} * {count} + {lane}"
        if share is not None:
            return cls._of_share(let, let(consecutive, "own"), tiling, wide)
        ranges = interior.indices if interior else {}
        indices = []
        tests = []
        if extents is None:
            number = let(consecutive, "cell")
            if math.prod(shape) % count and not interior:
                tests.append(f"{number} < {math.prod(shape)}")
        else:
            for axis, (length, extent) in enumerate(zip(shape, extents, strict=True)):
                first = times(axis_index(tile, tiling.counts, axis, "//"), extent)
                indices.append(let(f"{first} + {axis_index(lane, extents, axis, '//')}", "i"))
                if length % extent and axis not in ranges:
                    tests.append(f"({indices[-1]} < {length})")
            number = let(" + ".join(map(times, indices, index_map.strides(shape))), "cell")
        inside = let(" & ".join(tests), "inside") if tests else None
        return cls(let, shape, number, inside, wide, indices, ranges)

    @classmethod
    def _of_share(cls, let: Let, own: str, tiling: Tiling, wide: bool) -> "Cells":
        """The cells whose numbers within this program's share are in the variable `own`."""
        assert tiling.share is not None
        shape, covered, (axis, entries) = tiling.shape, tiling.covered, tiling.share
        program = "tl.program_id(0).to(tl.int64)" if wide else "tl.program_id(0)"
        indices = [let(axis_index(own, covered, i, "//"), "i") for i in range(len(shape))]
        indices[axis] = let(f"{times(program, entries)} + {indices[axis]}", "entry")
        if wide:
            indices = [let(f"{index}.to(tl.int64)", "i") for index in indices]
        number = let(" + ".join(map(times, indices, index_map.strides(shape))), "cell")
        tests = []
        if math.prod(covered) % tiling.cells:
            tests.append(f"({own} < {math.prod(covered)})")
        if shape[axis] % entries:
            tests.append(f"({indices[axis]} < {shape[axis]})")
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
            if axis.covered() == length:
                continue
            spans = [self._contains(s, number) for s in self._reached(axis.segments, number)]
            if not spans:
                return self.let(f"tl.full({self.number}.shape, False, tl.int1)", "masked")
            if all(spans):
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
            segments = self._reached(segments, number) or segments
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
                test = self._contains(segment, axis)
            text = f"tl.where({test}, {here}, {text})" if text else here
        if relative and self.wide:
            text += ".to(tl.int64)"
        return self.let(text, "shift" if relative else "index")

    def _range(self, axis: int) -> range:
        return self.ranges.get(axis, range(self.shape[axis]))

    def _reached(self, segments: tuple[Segment, ...], axis: int) -> tuple[Segment, ...]:
        """The segments in which a cell may lie."""
        known = self._range(axis)
        return tuple(s for s in segments if s.start < known.stop and known.start < s.stop)

    def _contains(self, segment: Segment, axis: int) -> str:
        """The test that a cell lies in a segment. It is empty if they all do."""
        known = self._range(axis)
        tests = []
        if segment.start > known.start:
            tests.append(f"({self.index(axis)} >= {segment.start})")
        if segment.stop < known.stop:
            tests.append(f"({self.index(axis)} < {segment.stop})")
        if segment.period > 1:
            phase = segment.start % segment.period
            tests.append(f"({self.index(axis)} % {segment.period} == {phase})")
        return " & ".join(tests)


def _only_shifts(mapping: IndexMap) -> bool:
    """Whether it is a roll, or a shift that masks what it does not reach."""
    return mapping.source == mapping.shape and all(
        axis.source_axis == number and all(map(_is_shift, axis.segments))
        for number, axis in enumerate(mapping.axes)
    )


def _is_shift(segment: Segment) -> bool:
    return segment.step == 1 and segment.period == 1
