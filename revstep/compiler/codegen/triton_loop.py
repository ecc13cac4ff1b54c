"""Spells one loop as Triton statements, for one tile of its cells.

All loads come before all stores, so that they overlap. A mask of None stands for every lane.
"""

import contextlib
import itertools
import math
import re
from collections import ChainMap
from collections.abc import Iterator
from typing import NamedTuple

from revstep.compiler.codegen.binding import SCALARS, SCRATCH
from revstep.compiler.codegen.tiling import Tiling
from revstep.compiler.codegen.triton_cells import Cells
from revstep.compiler.ir.graph import Array, Name, Node, topological
from revstep.compiler.ir.operations import OPERATIONS
from revstep.compiler.passes.lowering import (
    ACCUMULATED,
    TABLE,
    Body,
    Indirect,
    Inlined,
    Memory,
    cells_from,
)
from revstep.compiler.passes.stages import Place
from revstep.core.tensors import ALIGNMENT


class Layout(NamedTuple):
    """Where a pass's arrays are: in its scratch, or at their positions in a row of addresses."""

    memory: Memory
    arrays: list[Name]
    itemsize: int


class TritonLoop:
    """One step of one tile. Its statements use the variables `tile` and `row`."""

    def __init__(self, body: Body, tiling: Tiling, layout: Layout, suffix: str) -> None:
        self._body, self._tiling, self._layout, self._suffix = body, tiling, layout, suffix
        self._real, self._block = f"tl.float{8 * layout.itemsize}", f"[{tiling.cells}]"
        self._known: ChainMap[str, str] = ChainMap()
        self._numbers = itertools.count()
        self._lines: list[str] = []

    def statements(self) -> list[str]:
        sizes = [math.prod(array.shape) for array in self._body.arrays()]
        wide = 2 * max(self._tiling.programs * self._tiling.cells, *sizes) >= 2**31
        cells = Cells.of_tile(self._let, self._tiling, wide)
        names = self._evaluate(self._body.values, cells)
        stores = [self._store(target, names[value], cells) for target, value in self._body.stores]
        return self._lines + stores

    def _name(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}{self._suffix}"

    def _let(self, text: str, prefix: str) -> str:
        if text not in self._known:
            self._known[text] = self._name(prefix)
            self._emit(self._known[text], text)
        return self._known[text]

    def _variable(self, text: str, prefix: str) -> str:
        """A name that will be assigned to again, and so is shared with no equal expression."""
        self._emit(name := self._name(prefix), text)
        return name

    def _emit(self, name: str, text: str) -> None:
        self._lines.append(f"{name} = {text}")

    @contextlib.contextmanager
    def _nested(self, header: str) -> Iterator[None]:
        """An indented block, whose names end with it."""
        outer, self._lines, self._known = self._lines, [], self._known.new_child()
        yield
        self._lines = [*outer, header, *(f"    {line}" for line in self._lines)]
        self._known = self._known.parents

    def _evaluate(self, values: list[Node], cells: Cells) -> dict[Node, str]:
        names: dict[Node, str] = {}
        for value in values:
            names[value] = self._let(self._value(value, names, cells), "v")
        return names

    def _value(self, value: Node, names: dict[Node, str], cells: Cells) -> str:
        match value.op:
            case "load":
                return self._read(value.detail, cells)
            case "within":
                return self._mask(cells.within(value.detail))
            case "fold":
                place, stride, count = value.detail
                first = self._pointers(place, cells)
                return f"partial_sum({first}, {self._mask(cells.inside)}, {stride}, {count})"
            case "take" | "spread" | "sum":
                return self._indirect(value.op, value.detail, cells)
            case "inline take":
                return self._inline_take(value.detail, cells)
            case "inline spread":
                return self._inline_spread(value.detail, cells)
            case "constant":
                return self._constant(value.detail)
            case "scalar":
                number = f"tl.load({self._external(SCALARS, False)} + {value.detail})"
                return f"tl.broadcast_to({number}, {self._block})"
            case "div" if value.args[1].op in ("constant", "scalar"):  # as PyTorch does on a GPU
                dividend, divisor = (names[arg] for arg in value.args)
                return f"{dividend} * {self._let(f'm.reciprocal({divisor})', 'v')}"
        return OPERATIONS[value.op].triton.format(*(names[arg] for arg in value.args))

    def _constant(self, text: str) -> str:
        if text == "-0.0":  # Triton takes any zero for a positive one
            return f"tl.zeros({self._block}, {self._real}) * -1"
        number = text if math.isfinite(float(text)) else f"float({text!r})"
        return f"tl.full({self._block}, {number}, {self._real})"

    def _mask(self, mask: str | None) -> str:
        return mask or self._let(f"tl.full({self._block}, True, tl.int1)", "inside")

    def _row(self, name: Name) -> str:
        """The variable for the row of addresses in which to find an array."""
        return "row"

    def _external(self, name: Name, aligned: bool, row: str | None = None) -> str:
        element = "tl.int32" if name[0].startswith(TABLE) else self._real
        loader = "aligned_array" if aligned else "array"
        arguments = f"{row or self._row(name)}, {self._layout.arrays.index(name)}, {element}"
        return self._let(f"{loader}({arguments})", f"{name[0]}{name[1]}_")

    def _base(self, array: Array, row: str | None = None) -> str:
        if (offset := self._layout.memory.offsets.get(array)) is not None:
            return f"{self._external(SCRATCH, True)} + {offset}"
        # Every entry of a stack is aligned if its size is a multiple of the alignment.
        aligned = math.prod(array.shape) * self._layout.itemsize % ALIGNMENT == 0
        return self._external(array[:2], aligned, row)

    def _pointers(self, place: Place, cells: Cells, row: str | None = None) -> str:
        offsets, constant = cells.offsets(place.array.shape, place.view)
        pointers = self._let(f"{self._base(place.array, row)} + ({offsets})", "p")
        return f"{pointers} + {constant}" if constant else pointers

    def _read(self, place: Place, cells: Cells) -> str:
        return _load(self._pointers(place, cells), cells.within(place.view))

    def _entry(self, shape: tuple[int, ...], lead: int, cells: Cells) -> tuple[str, str]:
        """Where each cell's batch entry starts in a field of `shape`, and its place in tables."""
        span = cells_from(cells.shape, lead)
        start = f"{cells.number} // {span} * {cells_from(shape, lead)}"
        return start, self._let(f"{cells.number} % {span}", "at")

    def _lookup(self, access: Indirect, table: str, at: str, mask: str | None) -> str:
        return self._let(_load(f"{self._base(access.arrays[table])} + {at}", mask), table)

    def _slot(self, access: Indirect, at: str, cells: Cells) -> tuple[str, str]:
        """Each cell's place among the rows that hold a point, and whether its row is one."""
        width = cells.shape[-1]
        slot = self._lookup(access, "slots", f"{at} // {width}", cells.inside)
        return f"{slot} * {width} + {at} % {width}", f"{slot} > 0"

    def _indirect(self, op: str, access: Indirect, cells: Cells) -> str:
        start, at = self._entry(access.arrays["field"].shape, access.lead, cells)
        field, inside = f"{self._base(access.arrays['field'])} + {start}", cells.inside
        if op == "take":
            return _load(f"{field} + {self._lookup(access, 'index', at, inside)}", inside)
        if op == "spread":
            place, kept = self._slot(access, at, cells)
            return _load(f"{field} + {place}", kept)
        names = {part: self._base(array) for part, array in access.arrays.items()}
        weights = "None"
        if "weights" in names:
            *batch, entries = access.arrays["weights"].shape
            span = cells_from(cells.shape, len(batch))
            weights = f"{names['weights']} + {cells.number} // {span} * {entries}"
        names.setdefault("ends", f"{names['starts']} + 1")
        spans = (_load(f"{names[end]} + {at}", inside) for end in ("starts", "ends"))
        tables = f"{names['indices']}, {weights}, {names.get('order')}"
        return f"segment_sum({field}, {', '.join(spans)}, {tables})"

    def _operand(self, inlined: Inlined, number: str, mask: str | None, wide: bool) -> str:
        """An inlined operand's value at the cells with this `number`."""
        cells = Cells(self._let, inlined.shape, self._let(number, "cell"), mask, wide)
        return self._evaluate(topological([inlined.operand]), cells)[inlined.operand]

    def _inline_take(self, inlined: Inlined, cells: Cells) -> str:
        start, at = self._entry(inlined.shape, inlined.tables.lead, cells)
        index = self._lookup(inlined.tables, "index", at, cells.inside)
        return self._operand(inlined, f"{start} + {index}", cells.inside, cells.wide)

    def _inline_spread(self, inlined: Inlined, cells: Cells) -> str:
        """Each cell sums its own points. A tile that has none skips the loop."""
        tables = inlined.tables
        start, at = self._entry(inlined.shape, tables.lead, cells)
        place, kept = self._slot(tables, at, cells)
        end = self._lookup(tables, "ends", place, kept)
        entry = self._variable(self._lookup(tables, "starts", place, kept), "entry")
        total = self._variable(self._constant("0.0"), "total")
        trips = self._variable(f"tl.max({end} - {entry})", "trips")
        with self._nested(f"while {trips} > 0:"):
            live = self._let(f"{entry} < {end}", "live")
            member = self._lookup(tables, "members", entry, live)
            term = self._operand(inlined, f"{start} + {member}", live, cells.wide)
            self._emit(total, f"{total} + tl.where({live}, {term}, 0)")
            self._emit(entry, f"{entry} + 1")
            self._emit(trips, f"{trips} - 1")
        return total

    def _store(self, target: Place | Indirect, value: str, cells: Cells) -> str:
        """The statement that stores `value`. What it must first load is emitted now."""
        if isinstance(target, Indirect):
            start, at = self._entry(target.arrays["field"].shape, target.lead, cells)
            place = self._lookup(target, "places", at, cells.inside)
            pointers = f"{self._base(target.arrays['field'])} + {start} + {place}"
            return _put(pointers, value, f"{self._mask(cells.inside)} & ({place} >= 0)")
        if target.array.kind != ACCUMULATED:
            return _put(self._pointers(target, cells), value, cells.inside)
        if target.array.shape == target.view.source:
            return self._accumulate(self._pointers(target, cells), value, cells.inside)
        terms = f"tl.where({cells.inside}, {value}, 0)" if cells.inside else value
        return self._accumulate(f"{self._base(target.array)} + tile", f"tl.sum({terms})", None)

    def _accumulate(self, pointers: str, term: str, mask: str | None) -> str:
        return _put(pointers, f"{self._let(_load(pointers, mask), 'sum')} + {term}", mask)


class TritonRecurrence(TritonLoop):
    """`steps` steps of one tile, whose rows of addresses are `width` apart and start at `first`.

    Each cell reads only its own part of the step before, which it keeps in a register, as it does
    its gradients' sums. What is the same at every step is computed once.
    """

    # The arrays that are the same at every step. Tables are too.
    _FIXED = ("scalars", "param", ACCUMULATED)

    def __init__(
        self, body: Body, tiling: Tiling, layout: Layout, suffix: str, carried: dict[Place, Place]
    ) -> None:
        super().__init__(body, tiling, layout, suffix)
        self._carried = carried
        self._registers: dict[Place, str] = {}  # by where the step stores the value
        self._varying = {f"row{suffix}"}
        self._before = [f"row{suffix} = first", f"left{suffix} = steps"]
        self._carries: list[str] = []
        self._after: list[str] = []

    def statements(self) -> list[str]:
        step, left = super().statements(), f"left{self._suffix}"
        step += [*self._carries, f"row{self._suffix} += width", f"{left} -= 1"]
        return [*self._before, f"while {left} > 0:", *(f"    {s}" for s in step), *self._after]

    def _emit(self, name: str, text: str) -> None:
        if self._varying.isdisjoint(re.findall(r"\w+", text)):
            self._before.append(f"{name} = {text}")
        else:
            self._varying.add(name)
            super()._emit(name, text)

    def _row(self, name: Name) -> str:
        return "first" if name[0].startswith((*self._FIXED, TABLE)) else f"row{self._suffix}"

    def _read(self, place: Place, cells: Cells) -> str:
        if place not in self._carried:
            return super()._read(place, cells)
        register = self._variable(
            _load(self._pointers(place, cells, "first"), cells.inside), "kept"
        )
        self._varying.add(register)
        self._registers[self._carried[place]] = register
        return register

    def _store(self, target: Place | Indirect, value: str, cells: Cells) -> str:
        if target in self._registers:
            self._carries.append(f"{self._registers[target]} = {value}")
        return super()._store(target, value, cells)

    def _accumulate(self, pointers: str, term: str, mask: str | None) -> str:
        total = self._variable(_load(pointers, mask), "sum")
        self._after.append(_put(pointers, total, mask))
        return f"{total} += {term}"


def _load(pointers: str, mask: str | None) -> str:
    return f"tl.load({pointers}, {mask}, other=0)" if mask else f"tl.load({pointers})"


def _put(pointers: str, value: str, mask: str | None) -> str:
    return f"tl.store({pointers}, {value}, {mask})" if mask else f"tl.store({pointers}, {value})"
