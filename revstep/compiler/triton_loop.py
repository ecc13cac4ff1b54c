"""Spells one loop as Triton statements, for one tile of its cells.

A tile is a flat block of lanes, whatever its rank: given two axes, Triton 3.6 spreads a warp's
shifted loads down the columns. All loads come before all stores, so that they overlap.
"""

import math

from revstep.compiler import views
from revstep.compiler.binding import SCALARS, SCRATCH
from revstep.compiler.graph import Array, Name, Node
from revstep.compiler.lowering import ACCUMULATED, TABLE, Body, Indirect, Memory, cells_from
from revstep.compiler.operations import OPERATIONS
from revstep.compiler.stages import Place
from revstep.compiler.tiling import Tiling
from revstep.compiler.views import Piece, View
from revstep.kernels.step_table import ALIGNMENT

_NUMBERS = ("constant", "scalar")


class TritonLoop:
    """`lines` find their tile's number in `tile`, and the addresses of `arrays` in `row`.

    Their other names end in `suffix`. A mask of None stands for every lane.
    """

    def __init__(
        self,
        body: Body,
        tiling: Tiling,
        memory: Memory,
        arrays: list[Name],
        itemsize: int,
        suffix: str,
    ) -> None:
        self._shape, self._tiling, self._memory = body.shape, tiling, memory
        self._arrays, self._itemsize, self._suffix = arrays, itemsize, suffix
        self._real = f"tl.float{8 * itemsize}"
        self._known: dict[str, str] = {}
        self.lines: list[str] = []
        sizes = [math.prod(array.shape) for array in body.arrays()]
        wide = 2 * max(tiling.programs * tiling.cells, *sizes) >= 2**31
        self._tile = "tile.to(tl.int64)" if wide else "tile"
        self._lane = self._let(f"tl.arange(0, {tiling.cells})", "lane")
        self._cell, self._inside = self._locate()
        names: dict[Node, str] = {}
        for value in body.values:
            names[value] = self._let(self._value(value, names), "v")
        stores = [self._store(target, names[value]) for target, value in body.stores]
        self.lines += stores

    def _let(self, text: str, prefix: str) -> str:
        if text not in self._known:
            self._known[text] = f"{prefix}{len(self._known)}{self._suffix}"
            self.lines.append(f"{self._known[text]} = {text}")
        return self._known[text]

    def _locate(self) -> tuple[str, str | None]:
        """Each lane's cell in row-major order, and the mask of lanes that have one."""
        shape, cells, extents = self._tiling
        if extents is None:
            cell = self._let(f"{self._tile} * {cells} + {self._lane}", "cell")
            tests = [f"({cell} < {math.prod(shape)})"] if math.prod(shape) % cells else []
        else:
            indices = [self._index(axis) for axis in range(len(shape))]
            cell = self._let(" + ".join(map(_times, indices, views.strides(shape))), "cell")
            sides = zip(indices, shape, extents, strict=True)
            tests = [f"({i} < {n})" for i, n, extent in sides if n % extent]
        return cell, self._all(tests, "inside")

    def _all(self, tests: list[str], prefix: str) -> str | None:
        return self._let(" & ".join(tests), prefix) if tests else None

    def _index(self, axis: int) -> str:
        shape, _, extents = self._tiling
        if extents is None:
            return self._let(f"{self._cell} // {cells_from(shape, axis + 1)} % {shape[axis]}", "i")
        counts, extent = self._tiling.counts, extents[axis]
        first = f"{self._tile} // {cells_from(counts, axis + 1)} % {counts[axis]} * {extent}"
        within = f"{self._lane} // {cells_from(extents, axis + 1)} % {extent}"
        return self._let(f"{first} + {within}", "i")

    def _value(self, value: Node, names: dict[Node, str]) -> str:
        block = f"[{self._tiling.cells}]"
        match value.op:
            case "load":
                return _load(self._pointers(value.detail), self._within(value.detail.view))
            case "within":
                return self._mask(self._within(value.detail))
            case "fold":
                place, stride, count = value.detail
                return (
                    f"fold({self._pointers(place)}, {self._mask(self._inside)}, {stride}, {count})"
                )
            case "take" | "spread" | "sum":
                return self._indirect(value.op, value.detail)
            case "constant":
                finite = math.isfinite(float(value.detail))
                number = value.detail if finite else f"float({value.detail!r})"
                if value.detail == "-0.0":  # Triton takes any zero for a positive one
                    return f"tl.zeros({block}, {self._real}) * -1"
                return f"tl.full({block}, {number}, {self._real})"
            case "scalar":
                number = f"tl.load({self._external(SCALARS, False)} + {value.detail})"
                return f"tl.broadcast_to({number}, {block})"
            case "div" if value.args[1].op in _NUMBERS:  # as PyTorch divides on a GPU
                dividend, divisor = (names[arg] for arg in value.args)
                reciprocal = self._let(f"m.reciprocal({divisor})", "v")
                return f"{dividend} * {reciprocal}"
        return OPERATIONS[value.op].triton.format(*(names[arg] for arg in value.args))

    def _mask(self, mask: str | None) -> str:
        return mask or self._let(f"tl.full([{self._tiling.cells}], True, tl.int1)", "inside")

    def _within(self, view: View) -> str | None:
        tests = []
        for a, (axis, n) in enumerate(zip(view.axes, view.shape, strict=True)):
            if axis.covered() < n:
                spans = (_span(self._index(a), piece, n) for piece in axis.pieces)
                tests.append(f"({' | '.join(spans)})")
        if tests and self._inside:
            tests.append(self._inside)
        return self._all(tests, "ok") or self._inside

    def _external(self, name: Name, aligned: bool) -> str:
        element = "tl.int32" if name[0].startswith(TABLE) else self._real
        loader = "aligned_array" if aligned else "array"
        return self._let(f"{loader}(row, {self._arrays.index(name)}, {element})", f"{name[0]}_")

    def _base(self, array: Array) -> str:
        if (offset := self._memory.offsets.get(array)) is not None:
            return f"{self._external(SCRATCH, True)} + {offset}"
        # Every entry of a stack is aligned if its size is a multiple of the alignment.
        return self._external(array[:2], math.prod(array.shape) * self._itemsize % ALIGNMENT == 0)

    def _pointers(self, place: Place) -> str:
        """Where the view keeps the array's shape, they are the cell's own plus a shift."""
        array, view = place
        strides = views.strides(array.shape)
        shifts = array.shape == view.shape and all(
            source == a and all(piece.step == 1 for piece in pieces)
            for a, (source, pieces) in enumerate(view.axes)
        )
        terms = [self._cell] if shifts else []
        constant = sum(i * stride for i, stride in zip(view.fixed, strides, strict=True))
        for a, (source, pieces) in enumerate(view.axes):
            if source is None:
                continue
            if len(pieces) == 1 and pieces[0].step == 1:
                constant += (pieces[0].first - pieces[0].start) * strides[source]
                if not shifts:
                    terms.append(_times(self._index(a), strides[source]))
                continue
            i, index = self._index(a), ""
            for start, _, first, step in pieces:
                here = f"{first - start}" if shifts else f"{i} * {step} + {first - step * start}"
                index = f"tl.where({i} >= {start}, {here}, {index})" if index else here
            if shifts and self._tile != "tile":
                index += ".to(tl.int64)"
            terms.append(_times(self._let(index, "j"), strides[source]))
        offsets = " + ".join(terms) or f"{self._lane} * 0"
        pointers = self._let(f"{self._base(array)} + ({offsets})", "p")
        return f"{pointers} + {constant}" if constant else pointers

    def _entry(self, access: Indirect) -> tuple[str, str]:
        """Where each cell's batch entry of the field starts, and the cell's place in the tables."""
        field, span = access.arrays["field"], cells_from(self._shape, access.lead)
        start = f"{self._cell} // {span} * {cells_from(field.shape, access.lead)}"
        return f"{self._base(field)} + {start}", self._let(f"{self._cell} % {span}", "at")

    def _indirect(self, op: str, access: Indirect) -> str:
        names, inside = {p: self._base(array) for p, array in access.arrays.items()}, self._inside
        field, at = self._entry(access)
        if op == "take":
            index = self._let(_load(f"{names['index']} + {at}", inside), "index")
            return _load(f"{field} + {index}", inside)
        if op == "spread":
            width = self._shape[-1]
            slot = self._let(_load(f"{names['slots']} + {at} // {width}", inside), "slot")
            return _load(f"{field} + {slot} * {width} + {at} % {width}", f"{slot} > 0")
        weights = "None"
        if "weights" in names:
            *batch, entries = access.arrays["weights"].shape
            span = cells_from(self._shape, len(batch))
            weights = f"{names['weights']} + {self._cell} // {span} * {entries}"
        names.setdefault("ends", f"{names['starts']} + 1")
        spans = (_load(f"{names[end]} + {at}", inside) for end in ("starts", "ends"))
        tables = f"{names['indices']}, {weights}, {names.get('order')}"
        return f"sum_rows({field}, {', '.join(spans)}, {tables})"

    def _store(self, target: Place | Indirect, value: str) -> str:
        """The statement that stores `value`. What it must first load goes into `lines`."""
        mask = self._inside
        if isinstance(target, Indirect):
            field, at = self._entry(target)
            place = self._let(_load(f"{self._base(target.arrays['places'])} + {at}", mask), "place")
            pointers, mask = f"{field} + {place}", f"{self._mask(mask)} & ({place} >= 0)"
        elif target.array.kind == ACCUMULATED and target.array.shape != target.view.source:
            pointers = f"{self._base(target.array)} + tile"
            terms = f"tl.where({mask}, {value}, 0)" if mask else value
            value, mask = f"{self._let(_load(pointers, None), 'sum')} + tl.sum({terms})", None
        else:
            pointers = self._pointers(target)
            if target.array.kind == ACCUMULATED:
                value = f"{self._let(_load(pointers, mask), 'sum')} + {value}"
        return (
            f"tl.store({pointers}, {value}, {mask})" if mask else f"tl.store({pointers}, {value})"
        )


def _load(pointers: str, mask: str | None) -> str:
    return f"tl.load({pointers}, {mask}, other=0)" if mask else f"tl.load({pointers})"


def _times(index: str, stride: int) -> str:
    return index if stride == 1 else f"{index} * {stride}"


def _span(index: str, piece: Piece, length: int) -> str:
    """The test that an index lies in a piece, which does not cover its whole axis."""
    tests = [f"({index} >= {piece.start})"] if piece.start else []
    if piece.stop < length:
        tests.append(f"({index} < {piece.stop})")
    return " & ".join(tests)
