"""Spells one loop as a C function, on the pieces in kernels/include/grid.h.

Most vectors of a loop lie in the longest piece of every view that it reads, and take plain loads.
The rest run a second copy of the code, with EDGE set, that masks each piece.
"""

import itertools
import math

from revstep.compiler.ir import views
from revstep.compiler.ir.graph import BOOLEAN, Array, Node
from revstep.compiler.ir.operations import OPERATIONS
from revstep.compiler.ir.views import Axis, Piece, Shape, View
from revstep.compiler.passes.lowering import ACCUMULATED, TABLE, Body, Indirect, cells_from
from revstep.compiler.passes.stages import Place

# The share of an axis that a piece needs for the plain code to be written for it.
_USUAL = 0.75

_SPELLINGS = {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN"}
_WHOLE_ROW = Axis(None, (Piece(0, 1),))


class CLoop:
    """`text` names nothing outside it. It takes a Part, the body's arrays, `scalars`, and for each
    array in `kept` where on the tape to copy it."""

    def __init__(self, body: Body, kept: list[Array], light: bool) -> None:
        self._shape = body.shape or (1,)
        self.rows, self.width = math.prod(self._shape[:-1]), self._shape[-1]
        self._arrays = {array: f"a{i}" for i, array in enumerate(body.arrays())}
        self._per_row: dict[tuple[str, str], str] = {}
        self._plain_rows: dict[str, None] = {}
        self._plain = [0, self.width]
        self._scalars: dict[str, str] = {}
        self._before: list[str] = []
        self._after: list[str] = []
        names = {value: f"v{i}" for i, value in enumerate(body.values)}
        cells = [
            f"const {'mask' if v.op in BOOLEAN else 'vec'} {names[v]} = {self._value(v, names)};"
            for v in body.values
        ]
        cells += [self._store(target, names[value]) for target, value in body.stores]
        cells = [f"prefetch({self._row(place)} + y);" for place in _foremost(body)] + cells
        for i, array in enumerate(kept):
            here = f"{self._row(Place(array, views.identity(array.shape)))} + y"
            cells.append(f"if (tape{i}) stream(tape{i} + row * NY + y, load({here}));")
        self.scalars, self.by_rows = list(self._scalars), bool(self._after)

        parameters = [
            f"{'const int32_t' if array.kind.startswith(TABLE) else 'real'} *{name}"
            for array, name in self._arrays.items()
        ] + [f"real {name}" for name in self._scalars.values()]
        parameters += [f"real *tape{i}" for i in range(len(kept))]
        below = views.strides(self._shape[:-1])
        each = "FOR_EACH_VECTOR_PEELED" if light else "FOR_EACH_VECTOR"
        lines = [
            *(f"const int64_t i{a} = row / {k} % {self._shape[a]};" for a, k in enumerate(below)),
            *(f"{kind} {name} = {text};" for (kind, text), name in self._per_row.items()),
            *self._before,
            f"{each}({' & '.join(self._plain_rows) or 1}, {self._plain[0]}, {self._plain[1]},",
            *(f"    {line}" for line in cells),
            ")",
            *self._after,
        ]
        self.text = "\n".join(
            [
                f"STAGE void NAME({', '.join(['Part part', *parameters])}) {{",
                f"    enum {{ NY = {self.width} }};",
                "    for (uint64_t row = part.first_row; row < part.end_row; row++) {",
                *(f"        {line}" for line in lines),
                "    }\n}\n",
            ]
        )

    def _value(self, value: Node, names: dict[Node, str]) -> str:
        match value.op:
            case "load":
                return self._load(value.detail)
            case "within":
                return self._within(value.detail)
            case "fold":
                place, stride, count = value.detail
                across = self._across(place)[0][1]
                return f"partial_sum(EDGE, {self._row(place)}, {across}, y, NY, {stride}, {count})"
            case "take" | "spread" | "sum":
                return self._indirect(value.op, value.detail)
            case "constant":
                return f"splat({_SPELLINGS.get(value.detail, value.detail)})"
            case "scalar":
                number = f"scalars0[{value.detail}]"
                return f"splat({self._scalars.setdefault(number, f's{len(self._scalars)}')})"
        return OPERATIONS[value.op].c.format(*(names[arg] for arg in value.args))

    def _load(self, place: Place) -> str:
        row, (ok, usual) = self._row(place), self._regions(place.view)
        general, plain = "splat(0)", "splat(0)"
        pieces = _last(place.view).pieces
        for piece, (offset, stride) in zip(pieces, self._across(place), strict=True):
            start = f"{row} + {offset}" if offset else row
            general = (
                f"load_between({general}, {start}, {stride}, y, {piece.start}, {_stop(piece, ok)})"
            )
            if piece == usual:
                plain = f"load_strided({start}, {stride}, y)"
                if ok is None and piece[:2] == (0, self.width):
                    return f"load_cells(EDGE, {start}, {stride}, y, NY)"
        return general if usual is None else f"EDGE ? {general} : {plain}"

    def _within(self, view: View) -> str:
        ok, usual = self._regions(view)
        pieces = _last(view).pieces
        general = " | ".join(f"lanes_between(y, {p.start}, {_stop(p, ok)})" for p in pieces)
        return (
            general if usual is None else f"EDGE ? {general} : uniform_mask({int(usual in pieces)})"
        )

    def _regions(self, view: View) -> tuple[str | None, Piece | None]:
        """The flag of rows that are not void, if any are, and the piece that plain code reads.

        That is none of the view's if plain code finds it void, and None if no piece is usual.
        """
        tests, share = [], 1.0
        for a, (axis, n) in enumerate(zip(view.axes[:-1], view.shape, strict=False)):
            if axis.covered() < n:
                spans = (f"(i{a} >= {p.start} && i{a} < {p.stop})" for p in axis.pieces)
                tests.append(f"({' || '.join(spans)})")
                share *= axis.covered() / n
        ok = self._once("const int", " && ".join(tests), "ok") if tests else None
        if ok and share <= 1 - _USUAL:
            self._plain_rows[f"!{ok}"] = None
            return ok, Piece(0, 0)
        pieces = _last(view).pieces
        bounds = [0, *(end for piece in pieces for end in piece[:2]), self.width]
        start, stop = max(itertools.pairwise(bounds), key=lambda span: span[1] - span[0])
        if share < _USUAL or stop - start < _USUAL * self.width:
            return ok, None
        self._plain = [max(self._plain[0], start), min(self._plain[1], stop)]
        usual = next((piece for piece in pieces if piece[:2] == (start, stop)), Piece(0, 0))
        if ok and usual in pieces:
            self._plain_rows[ok] = None
        return ok, usual

    def _row(self, place: Place) -> str:
        """Where the row starts. A void row gets one that exists, and is masked."""
        (array, view), terms = place, []
        strides = views.strides(array.shape)
        for a, (source, pieces) in enumerate(view.axes[:-1]):
            if source is not None:
                index = "0" if Axis(a, pieces).covered() < view.shape[a] else ""
                for start, stop, first, step in pieces:
                    here = f"{first - step * start} + {step} * i{a}"
                    index = (
                        f"i{a} >= {start} && i{a} < {stop} ? {here} : {index}" if index else here
                    )
                terms.append(f"({index}) * {strides[source]}")
        terms += [str(i * stride) for i, stride in zip(view.fixed, strides, strict=True) if i]
        return self._once("real *const", " + ".join([self._arrays[array], *terms]), "r")

    def _across(self, place: Place) -> list[tuple[int, int]]:
        """For each piece of a row, cell y is at offset + stride * y."""
        source, pieces = _last(place.view)
        stride = 0 if source is None else views.strides(place.array.shape)[source]
        return [((p.first - p.step * p.start) * stride, p.step * stride) for p in pieces]

    def _indirect(self, op: str, access: Indirect) -> str:
        names = {part: self._arrays[array] for part, array in access.arrays.items()}
        if op == "spread":
            rows, kept = cells_from(self._shape[:-1], access.lead), access.arrays["field"].shape[-2]
            slot = f"row / {rows} * {kept} + {names['slots']}[row % {rows}]"
            row = self._once("real *const", f"{names['field']} + ({slot}) * NY", "r")
            return f"load_cells(EDGE, {row}, 1, y, NY)"
        field, cell, lane = self._lanes(access, access.arrays["field"])
        count = "EDGE ? NY - y : LANES"
        if op == "take":
            return f"gather({field}, {names['index']} + {cell}, {lane}, {count})"
        weights = "0"
        if "weights" in names:
            *batch, entries = access.arrays["weights"].shape
            weights = f"{names['weights']} + row / {self.rows // math.prod(batch)} * {entries}"
        ends = names.get("ends", f"{names['starts']} + 1")
        spans = f"{names['starts']} + {cell}, {ends} + {cell}, {lane}, {count}"
        how = f"{int('weights' in names) + int('order' in names)}, {names.get('order', 0)}"
        return f"segment_sum({field}, {spans}, {names['indices']}, {weights}, {how})"

    def _lanes(self, access: Indirect, field: Array) -> tuple[str, str, int]:
        """The first lane's batch entry of `field` with the step to the next lane's, then the same
        for its place in the tables."""
        name, size = self._arrays[field], cells_from(field.shape, access.lead)
        if access.lead == len(self._shape):
            return f"{name} + (row * NY + y) * {size}, {size}", "0", 0
        rows = cells_from(self._shape[:-1], access.lead)
        return f"{name} + row / {rows} * {size}, 0", f"row % {rows} * NY + y", 1

    def _store(self, target: Place | Indirect, value: str) -> str:
        if isinstance(target, Indirect):
            field, cell, lane = self._lanes(target, target.arrays["field"])
            places = f"{self._arrays[target.arrays['places']]} + {cell}"
            return f"scatter({field}, {places}, {lane}, EDGE ? NY - y : LANES, {value});"
        if target.array.kind == ACCUMULATED and target.array.shape != target.view.source:
            row = f"{self._arrays[target.array]} + row * {target.array.shape[-1]}"
            total = f"sum{len(self._after)}"
            self._before.append(f"vec {total} = load({row});")
            self._after.append(f"store({row}, {total});")
            return f"{total} += zero_overhang(EDGE, y, NY, {value});"
        where = f"EDGE, {self._row(target)}, {self._across(target)[0][1]}, y, NY"
        if target.array.kind == ACCUMULATED:
            value = f"load_cells({where}) + {value}"
        return f"store_cells({where}, {value});"

    def _once(self, kind: str, text: str, prefix: str) -> str:
        return self._per_row.setdefault((kind, text), f"{prefix}{len(self._per_row)}")


def _last(view: View) -> Axis:
    return view.axes[-1] if view.axes else _WHOLE_ROW


def _stop(piece: Piece, ok: str | None) -> str:
    return f"{ok} ? {piece.stop} : {piece.start}" if ok else str(piece.stop)


def _foremost(body: Body) -> list[Place]:
    """For each field of the tape that a loop reads or writes, the access that gets there first."""
    places: dict[tuple[Array, Shape], tuple[list[int], Place]] = {}
    for place in (*body.reads(), *(target for target, _ in body.stores)):
        if isinstance(place, Place) and place.array.kind in ("state", "next"):
            longest = (max(a.pieces, key=lambda p: p.stop - p.start) for a in place.view.axes[:-1])
            lead, key = [p.first - p.start for p in longest], (place.array, place.view.fixed)
            if _last(place.view).source is not None and (
                key not in places or lead > places[key][0]
            ):
                places[key] = (lead, place)
    return [place for _, place in places.values()]
