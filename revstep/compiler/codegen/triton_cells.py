"""Index arithmetic in generated Triton: which cell each lane has, and where views send it.

A tile is a flat block of lanes, whatever its rank: given two axes, Triton 3.6 spreads a warp's
shifted loads down the columns. A mask of None stands for every lane.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

from revstep.compiler.codegen.tiling import Tiling
from revstep.compiler.ir import views
from revstep.compiler.ir.views import Piece, Shape, View
from revstep.compiler.passes.lowering import cells_from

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
        lane, indices, tests = let(f"tl.arange(0, {count})", "lane"), [], []
        if extents is None:
            number = let(f"{tile} * {count} + {lane}", "cell")
            if math.prod(shape) % count:
                tests.append(f"{number} < {math.prod(shape)}")
        else:
            for axis, (length, extent) in enumerate(zip(shape, extents, strict=True)):
                first = _times(_index(tile, tiling.counts, axis), extent)
                indices.append(let(f"{first} + {_index(lane, extents, axis)}", "i"))
                if length % extent:
                    tests.append(f"({indices[-1]} < {length})")
            number = let(" + ".join(map(_times, indices, views.strides(shape))), "cell")
        inside = let(" & ".join(tests), "inside") if tests else None
        return cls(let, shape, number, inside, wide, indices)

    def index(self, axis: int) -> str:
        if self.indices:
            return self.indices[axis]
        return self.let(_index(self.number, self.shape, axis), "i")

    def within(self, view: View) -> str | None:
        """The lanes that have a cell at which `view` is not void."""
        tests = []
        for a, (axis, length) in enumerate(zip(view.axes, view.shape, strict=True)):
            if axis.covered() < length:
                spans = (_span(self.index(a), piece, length) for piece in axis.pieces)
                tests.append(f"({' | '.join(spans)})")
        if not tests:
            return self.inside
        if self.inside:
            tests.append(self.inside)
        return self.let(" & ".join(tests), "ok")

    def offsets(self, shape: Shape, view: View) -> tuple[str, int]:
        """Where `view` reads an array of this shape: an offset for each lane, plus a constant.

        A view that only shifts starts from the cell's own number, which is less arithmetic.
        """
        strides = views.strides(shape)
        shifts = shape == view.shape and all(
            source == a and all(piece.step == 1 for piece in pieces)
            for a, (source, pieces) in enumerate(view.axes)
        )
        terms = [self.number] if shifts else []
        constant = sum(i * stride for i, stride in zip(view.fixed, strides, strict=True))
        for a, (source, pieces) in enumerate(view.axes):
            if source is None:
                continue
            if len(pieces) > 1 or pieces[0].step != 1:
                terms.append(_times(self._piecewise(a, pieces, shifts), strides[source]))
                continue
            constant += (pieces[0].first - pieces[0].start) * strides[source]
            if not shifts:
                terms.append(_times(self.index(a), strides[source]))
        return " + ".join(terms) or f"{self.number} * 0", constant

    def _piecewise(self, axis: int, pieces: tuple[Piece, ...], shifts: bool) -> str:
        """The index that the pieces read, or its distance from the cell's own."""
        i, text = self.index(axis), ""
        for start, _, first, step in pieces:
            here = f"{first - start}" if shifts else f"{i} * {step} + {first - step * start}"
            text = f"tl.where({i} >= {start}, {here}, {text})" if text else here
        return self.let(f"{text}.to(tl.int64)" if shifts and self.wide else text, "j")


def _index(number: str, shape: Shape, axis: int) -> str:
    stride = cells_from(shape, axis + 1)
    return f"{number} % {shape[axis]}" if stride == 1 else f"{number} // {stride} % {shape[axis]}"


def _times(index: str, stride: int) -> str:
    return index if stride == 1 else f"{index} * {stride}"


def _span(index: str, piece: Piece, length: int) -> str:
    """The test that an index lies in a piece, which does not cover its whole axis."""
    tests = [f"({index} >= {piece.start})"] if piece.start else []
    if piece.stop < length:
        tests.append(f"({index} < {piece.stop})")
    return " & ".join(tests)
