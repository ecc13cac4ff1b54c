"""Spells one loop as Triton statements, for a tile of cells in row-major order."""

import math

from revstep.compiler import views
from revstep.compiler.graph import Array, Node
from revstep.compiler.lowering import ACCUMULATED, Body, Indirect, Memory, cells_from
from revstep.compiler.operations import OPERATIONS
from revstep.compiler.stages import Place
from revstep.compiler.views import View

# One cell for each thread, which leaves a heavy loop all of a thread's registers.
CELLS = 128


def tiles(shape: views.Shape) -> int:
    return math.ceil(math.prod(shape) / CELLS)


class TritonLoop:
    """`lines` find their tile's number in `tile`. Their other names end in `suffix`."""

    def __init__(self, body: Body, memory: Memory, real: str, suffix: str) -> None:
        self._shape, self._memory, self._real, self._suffix = body.shape, memory, real, suffix
        self._known: dict[str, str] = {}
        self.lines: list[str] = []
        sizes = [math.prod(shape) for shape in (body.shape, *(a.shape for a in body.arrays()))]
        wide = ".to(tl.int64)" if 2 * max(sizes) + CELLS >= 2**31 else ""
        self._cell = self._let(f"tile{wide} * {CELLS} + tl.arange(0, {CELLS})", "cell")
        self._inside = self._let(f"{self._cell} < {sizes[0]}", "inside")
        names: dict[Node, str] = {}
        for value in body.values:
            names[value] = self._let(self._value(value, names), "v")
        for target, value in body.stores:
            self.lines.append(self._store(target, names[value]))

    def _let(self, text: str, prefix: str) -> str:
        if text not in self._known:
            self._known[text] = f"{prefix}{len(self._known)}{self._suffix}"
            self.lines.append(f"{self._known[text]} = {text}")
        return self._known[text]

    def _value(self, value: Node, names: dict[Node, str]) -> str:
        match value.op:
            case "load":
                return f"get({self._address(value.detail)}, {self._within(value.detail.view)})"
            case "within":
                return self._within(value.detail)
            case "fold":
                place, stride, count = value.detail
                return f"fold({self._address(place)}, {self._inside}, {stride}, {count})"
            case "take" | "spread" | "sum":
                return self._indirect(value.op, value.detail)
            case "constant":
                finite = math.isfinite(float(value.detail))
                number = value.detail if finite else f"float({value.detail!r})"
                return f"tl.full([{CELLS}], {number}, {self._real})"
            case "scalar":
                return f"tl.broadcast_to(tl.load(scalars + {value.detail}), [{CELLS}])"
        return OPERATIONS[value.op].triton.format(*(names[arg] for arg in value.args))

    def _index(self, axis: int) -> str:
        return self._let(
            f"{self._cell} // {cells_from(self._shape, axis + 1)} % {self._shape[axis]}", "i"
        )

    def _within(self, view: View) -> str:
        tests = [self._inside]
        for a, (axis, n) in enumerate(zip(view.axes, view.shape, strict=True)):
            if axis.covered() < n:
                i = self._index(a)
                spans = (f"({i} >= {p.start}) & ({i} < {p.stop})" for p in axis.pieces)
                tests.append(f"({' | '.join(spans)})")
        return self._let(" & ".join(tests), "ok") if tests[1:] else self._inside

    def _base(self, array: Array) -> str:
        offset = self._memory.offsets.get(array)
        return array.name if offset is None else f"scratch + {offset}"

    def _address(self, place: Place) -> str:
        array, view = place
        if view.is_identity():
            return f"{self._base(array)}, {self._cell}"
        strides, terms = views.strides(array.shape), []
        for a, (source, pieces) in enumerate(view.axes):
            if source is not None:
                i, index = self._index(a), ""
                for start, _, first, step in pieces:
                    here = f"{i} * {step} + {first - step * start}"
                    index = f"tl.where({i} >= {start}, {here}, {index})" if index else here
                terms.append(f"{self._let(index, 'j')} * {strides[source]}")
        fixed = sum(i * stride for i, stride in zip(view.fixed, strides, strict=True))
        return f"{self._base(array)} + {fixed}, {' + '.join(terms) or f'{self._cell} * 0'}"

    def _entry(self, access: Indirect) -> tuple[str, str]:
        """Where each cell's batch entry of the field starts, and the cell's place in the tables."""
        field, span = access.arrays["field"], cells_from(self._shape, access.lead)
        start = f"{self._cell} // {span} * {cells_from(field.shape, access.lead)}"
        return f"{self._base(field)} + {start}", self._let(f"{self._cell} % {span}", "at")

    def _indirect(self, op: str, access: Indirect) -> str:
        names, inside = {p: self._base(array) for p, array in access.arrays.items()}, self._inside
        field, at = self._entry(access)
        if op == "take":
            return f"get({field}, get({names['index']}, {at}, {inside}), {inside})"
        if op == "spread":
            width = self._shape[-1]
            slot = self._let(f"get({names['slots']}, {at} // {width}, {inside})", "slot")
            return f"get({field}, {slot} * {width} + {at} % {width}, {slot} > 0)"
        weights = "None"
        if "weights" in names:
            *batch, entries = access.arrays["weights"].shape
            span = cells_from(self._shape, len(batch))
            weights = f"{names['weights']} + {self._cell} // {span} * {entries}"
        names.setdefault("ends", f"{names['starts']} + 1")
        spans = (f"get({names[end]}, {at}, {inside})" for end in ("starts", "ends"))
        tables = f"{names['indices']}, {weights}, {names.get('order')}"
        return f"sum_rows({field}, {', '.join(spans)}, {tables})"

    def _store(self, target: Place | Indirect, value: str) -> str:
        inside = self._inside
        if isinstance(target, Indirect):
            field, at = self._entry(target)
            place = self._let(
                f"get({self._base(target.arrays['places'])}, {at}, {inside})", "place"
            )
            return f"tl.store({field} + {place}, {value}, mask={inside} & ({place} >= 0))"
        if target.array.kind != ACCUMULATED:
            return (
                f"tl.store({self._address(target).replace(',', ' +', 1)}, {value}, mask={inside})"
            )
        if target.array.shape == target.view.source:
            return f"accumulate({self._address(target)}, {inside}, {value})"
        return f"add_tile({target.array.name} + tile, {inside}, {value})"
