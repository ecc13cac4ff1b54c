"""Divides a C stage's grid into an interior and its borders, and spells the rows' variables.

The interior is a box in which most index maps keep to one segment of each axis, or are masked. Code
for it has plain loads. The rows outside it are the *rim*, and a vector that is outside it along a
row is at an *edge*. grid.h makes a copy of the cells' code for each case that it tells apart, in
which `RIM` and `EDGE` are constants.
"""

import itertools
from typing import NamedTuple

from revstep.compiler.codegen.c_indices import contains, last_axis, source_index
from revstep.compiler.codegen.code import axis_index, plus, times
from revstep.compiler.ir import index_map
from revstep.compiler.ir.index_map import AxisMap, IndexMap, Segment, Shape

# The share of an axis that a stretch needs for the interior to be confined to it.
_INTERIOR_SHARE = 0.75


class Stretch(NamedTuple):
    """Consecutive indices of an axis: one of its segments, or with none a gap between them."""

    start: int
    stop: int
    segment: Segment | None


class Region(NamedTuple):
    """How one index map lies across the grid.

    Attributes:
        row_test: Whether it is not masked in this row. None if it masks no row.
        is_on_rim: Whether it is masked in all other rows.
        columns: Its stretch along the interior's columns. None if it has several there.
    """

    row_test: str | None
    is_on_rim: bool
    columns: Stretch | None

    def bounds(self, segment: Segment) -> str:
        """The arguments for a segment's start and stop. In a masked row, they make it empty."""
        if self.row_test is None:
            return f"{segment.start}, {segment.stop}"
        return f"{segment.start}, {self.row_test} ? {segment.stop} : {segment.start}"

    def lanes(self, segment: Segment) -> str:
        """The mask of the lanes that are in a segment."""
        if segment.period == 1:
            return f"lanes_between(y, {self.bounds(segment)})"
        return f"lanes_spaced(y, {self.bounds(segment)}, {segment.period})"

    def chosen(self, edge: str, interior: str, masked: str) -> str:
        """Of three spellings of one value, the one that suits each copy of the code."""
        is_alike = self.columns is None or edge == interior
        text = edge if is_alike else f"EDGE ? {edge} : {interior}"
        return f"!RIM ? {masked} : {text}" if self.is_on_rim else text


class Regions:
    """The interior of one stage, which shrinks as its maps are met, and the variables of a row.

    If `has_affine_rows`, the interior also leaves out the rows where a map wraps round or reflects.
    All its rows of one array are then at constant distances, and share a register.

    Attributes:
        variables: The declarations for every row.
        variables_by_case: Those that differ on the rim.
    """

    def __init__(self, shape: Shape, has_affine_rows: bool) -> None:
        self.variables: list[str] = []
        self.variables_by_case: list[str] = []
        self._shape = shape
        self._has_affine_rows = has_affine_rows
        self._interior = [range(length) for length in shape]
        self._names: dict[str, str] = {}  # of the variables, by their value

    def indices(self) -> list[str]:
        """The declarations of a row's indices."""
        outer = self._shape[:-1]
        indices = [axis_index("row", outer, axis, "/") for axis in range(len(outer))]
        if outer:  # the first is in range already
            indices[0] = indices[0].rpartition(" %")[0]
        return [f"const int64_t i{axis} = {index};" for axis, index in enumerate(indices)]

    def is_rim(self) -> str:
        """The test of whether a row is on the rim."""
        tests = []
        for axis, (inside, length) in enumerate(
            zip(self._interior[:-1], self._shape, strict=False)
        ):
            if inside.start > 0:
                tests.append(f"i{axis} < {inside.start}")
            if inside.stop < length:
                tests.append(f"i{axis} >= {inside.stop}")
        return " || ".join(tests) or "0"

    def columns(self) -> range:
        """Those of the interior."""
        return self._interior[-1]

    def of(self, mapping: IndexMap) -> Region:
        """Shrinks the interior until the map is uniform in it, where that leaves most of it."""
        partial = [n for n, axis in enumerate(mapping.axes[:-1]) if axis.covered() < self._shape[n]]
        stretches = {n: _main_stretch(mapping.axes[n], self._shape[n]) for n in partial}
        gaps = [n for n, found in stretches.items() if found and found.segment is None]
        settled = gaps[:1] or [n for n, found in stretches.items() if found]
        for number in settled:
            self._confine(number, stretches[number])

        row_test = None
        if partial:
            tests = (_covers(mapping.axes[number], number) for number in partial)
            row_test = self.variable("const int", "in_bounds", " && ".join(tests))
            if not gaps and settled == partial:
                row_test = f"(!RIM || {row_test})"
        columns = _main_stretch(last_axis(mapping), self._shape[-1])
        self._confine(-1, columns)
        return Region(row_test, bool(gaps), columns)

    def row_pointer(self, mapping: IndexMap, pointer_type: str, array: str, corner: int) -> str:
        """Where a map's row starts in the named array. A masked row gets one that exists."""
        strides = index_map.strides(mapping.source)
        general, affine = [f"{array}_ptr"], [f"{array}_ptr"]
        distance = corner
        for number, axis in enumerate(mapping.axes[:-1]):
            if axis.source_axis is None:
                continue
            stride = strides[axis.source_axis]
            index = source_index(axis, number, self._shape[number])
            general.append(times(index if index.isidentifier() else f"({index})", stride))
            stretch = _main_stretch(axis, self._shape[number]) if self._has_affine_rows else None
            if stretch is None or stretch.segment is None:
                affine.append(general[-1])
                continue
            self._confine(number, stretch)
            affine.append(times(f"i{number}", stretch.segment.step * stride))
            distance += stretch.segment.origin * stride

        declared_as, prefix = f"{pointer_type}const", f"{array}_row"
        anywhere = plus(" + ".join(general), corner)
        if not self._has_affine_rows:
            return self.variable(declared_as, prefix, anywhere)
        own = [times(f"i{n}", step) for n, step in enumerate(index_map.strides(self._shape)[:-1])]
        terms = [affine[0], "row * NY"] if own and affine[1:] == own else affine
        base = self.variable(declared_as, prefix, " + ".join(terms))
        if (affine, distance) == (general, 0):
            return base
        by_case = f"RIM ? {anywhere} : {plus(base, distance)}"
        return self._declared(self.variables_by_case, declared_as, prefix, by_case)

    def variable(self, declared_as: str, prefix: str, expression: str) -> str:
        """The name of a variable that is computed once for each row."""
        return self._declared(self.variables, declared_as, prefix, expression)

    def _declared(self, place: list[str], declared_as: str, prefix: str, expression: str) -> str:
        if expression not in self._names:
            name = self._names[expression] = f"{prefix}{len(self._names)}"
            place.append(f"{declared_as} {name} = {expression};")
        return self._names[expression]

    def _confine(self, axis: int, stretch: Stretch | None) -> None:
        if stretch is not None:
            inside = self._interior[axis]
            self._interior[axis] = range(
                max(inside.start, stretch.start), min(inside.stop, stretch.stop)
            )


def _main_stretch(axis: AxisMap, length: int) -> Stretch | None:
    """The stretch that is most of an axis, if there is one and no segment skips indices."""
    if not all(segment.is_consecutive() for segment in axis.segments):
        return None
    ends = [0, *(end for s in axis.segments for end in (s.start, s.stop)), length]
    start, stop = max(itertools.pairwise(ends), key=lambda span: span[1] - span[0])
    if stop - start < _INTERIOR_SHARE * length:
        return None
    segment = next((s for s in axis.segments if (s.start, s.stop) == (start, stop)), None)
    return Stretch(start, stop, segment)


def _covers(axis: AxisMap, number: int) -> str:
    spans = " || ".join(f"({contains(segment, number)})" for segment in axis.segments)
    return spans if len(axis.segments) == 1 else f"({spans})"
