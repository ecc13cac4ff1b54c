"""Spells one stage as a C function, on the helpers in kernels/include/grid.h and its kin.

The function walks its part of the grid row by row. Along a row, `y` is the first cell of a vector,
and `NY` the row's length. c_regions.py says where a vector needs masks.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Container, Mapping
from typing import NamedTuple

import torch

from revstep.compiler.codegen.c_indices import (
    along_row,
    last_axis,
)
from revstep.compiler.codegen.c_loops import Loop, divide_into_loops
from revstep.compiler.codegen.c_regions import Region, Regions
from revstep.compiler.codegen.c_types import c_type, pointer_type
from revstep.compiler.codegen.code import indented, plus
from revstep.compiler.ir import index_map
from revstep.compiler.ir.arrays import Access, Array, Kind
from revstep.compiler.ir.blocks import BlockStore
from revstep.compiler.ir.cumulative import LoweredCumsum
from revstep.compiler.ir.index_map import IndexMap, Shape
from revstep.compiler.ir.indexed import BAD_INDEX, IndexedLoad, IndexedStore
from revstep.compiler.ir.leaves import Scalar
from revstep.compiler.ir.loads import (
    GatherLoad,
    PartialReductionLoad,
    SegmentSumLoad,
    SlotLoad,
    SlotStore,
)
from revstep.compiler.ir.namer import Namer
from revstep.compiler.ir.node import Constant, Node, Pointwise
from revstep.compiler.ir.row_maps import row_shifts
from revstep.compiler.ir.schedule import Body, Store
from revstep.compiler.ir.tables import Table

# As many as AVX2 has registers.
_MOST_WAITING_STORES = 16

# Rows of up to this many bytes are mostly edges. A stage of more than so many values then has no
# copy for the interior, so that its code fits a core's cache of decoded instructions.
_SHORT_ROW_BYTES = 128
_MOST_COPIED_VALUES = 400

# A loop of no more values than this gains a twentieth by being unrolled.
_MOST_UNROLLED_VALUES = 32

# A window spans at most the widest vector, and gains nothing on a row of fewer than eight of those.
_WINDOW_BYTES = 64
_LEAST_SLID_BYTES = 8 * _WINDOW_BYTES

# Rows of one cache line, in an x or an array of this size, are asked for so many rows ahead. That
# takes a quarter off the time of a finite element's stage, which reads 200 such lines in turn.
_LINE_BYTES = 64
_LEAST_UNCACHED_BYTES = 2**22
_ROWS_AHEAD = 2

_NOT_FINITE = {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN"}

# How many lanes of the vector at `y` have a cell.
_LANE_COUNT = "EDGE ? NY - y : LANES"


class _Lanes(NamedTuple):
    """How the lanes of a vector find their cells through tables.

    Attributes:
        field: Two arguments: the first lane's entry of the batch, and the distance to the next's.
        position: The first lane's position in the tables.
        step: The distance to the next lane's position.
    """

    field: str
    position: str
    step: int


class Pointer(NamedTuple):
    """An argument of a stage's function: the address of a cell of an array."""

    array: Array
    cell: int


def pointers(body: Body) -> list[Pointer]:
    """The arguments of a stage's function."""
    scalars = (value.attrs for value in body.values if isinstance(value.attrs, Scalar))
    return [
        *itertools.starmap(Pointer, _origins(body).items()),
        *(Pointer(Array.of_scalars(scalar.dtype), scalar.number) for scalar in scalars),
    ]


class Options(NamedTuple):
    """What a stage's code depends on in the rest of its step.

    Attributes:
        real: The working dtype.
        peeled: Whether the ends of a row and the rim get copies of the code.
        taped: The arrays that are likely to be slices of the tape.
    """

    real: torch.dtype
    peeled: bool
    taped: Container[Array]


class CStage:
    """One stage's code. Its function takes a `Part` and the list of the body's `pointers`."""

    def __init__(self, body: Body, options: Options, namer: Namer) -> None:
        real, peeled, self._taped = options
        self._origins = _origins(body)
        self._scalars = [value.attrs for value in body.values if isinstance(value.attrs, Scalar)]
        self._body = body
        self._real = real
        self._namer = namer
        self._loops = divide_into_loops(body, real)
        # A stage of several loops is bound by arithmetic. Without copies or prefetches, one
        # function serves it in the forward step and in the reverse one.
        is_light = len(self._loops) == 1
        self._peeled = peeled and is_light
        self._shape = body.shape or (1,)
        self._width = self._shape[-1]

        # Spelling the cells' code fills these in.
        self._regions = Regions(self._shape, has_affine_rows=self._peeled and not body.cumsums)
        self._prologue: list[str] = []  # before the first row
        self._row_prologue: list[str] = []
        self._row_epilogue: list[str] = []

        self._names = {
            value: f"{namer.value_prefix(value, body.origins)}{number}"
            for number, value in enumerate(body.values)
        }
        self._invariants = body.invariants() if body.shape else set()
        self._windows: dict[str, tuple[int, int]] = {}
        invariants = [value for value in body.values if value in self._invariants]
        self._prologue += self._statements(invariants, {}, {})
        prefetches = self._prefetches() if is_light else []
        if self._peeled and self._width * real.itemsize >= _LEAST_SLID_BYTES:
            self._windows = self._find_windows()
        self._cell_codes = list(map(self._cell_code, self._loops))
        self._cell_codes[0][:0] = prefetches + [f"SLIDE_WINDOW({row})" for row in self._windows]
        self._cell_codes[-1] += map(self._copy_to_tape, body.streamed)
        self._row_epilogue += map(self._cumsum, body.cumsums)

    def function(self, name: str) -> str:
        """The function's definition."""
        arguments = [
            f"{pointer_type(array, self._real)}const {self._pointer(array)} = arguments[{i}];"
            for i, array in enumerate(self._origins)
        ]
        for scalar in self._scalars:
            element = c_type(scalar.dtype, self._real).element
            value = f"*({element} *)arguments[{len(arguments)}]"
            arguments.append(f"const {element} {self._namer.scalar(scalar)}_arg = {value};")
        row = [
            *self._regions.indices(),
            *self._regions.variables,
            *self._row_prologue,
            *self._loops_over_row(),
            *self._row_epilogue,
        ]
        constants = f"NY = {self._width}"
        if self._peeled:
            constants += f", UNROLL = {2 if len(self._body.values) <= _MOST_UNROLLED_VALUES else 1}"
        statements = [
            f"enum {{ {constants} }};",
            *arguments,
            *self._prologue,
            "for (uint64_t row = part.first_row; row < part.end_row; row++) {",
            *indented(row),
            "}",
        ]
        heading = f"void {name}(Part part, void *const *arguments) {{"
        return "\n".join([heading, *indented(statements), "}"])

    def _loops_over_row(self) -> list[str]:
        if len(self._loops) == 1:
            return self._loop(self._cell_codes[0])
        counts: dict[torch.dtype, int] = {}
        for loop in self._loops:
            for value, slot in loop.passed.items():
                counts[value.dtype] = max(counts.get(value.dtype, 0), slot + 1)
        lines = [f"{self._type(t)} passed_{self._type(t)}[{n}][CHUNK];" for t, n in counts.items()]
        for number, (loop, code) in enumerate(zip(self._loops, self._cell_codes, strict=True)):
            loads = not all(isinstance(value.operation, Pointwise) for value in loop.values)
            if loads or loop.stores or number in (0, len(self._loops) - 1):
                lines += ["{", *indented(self._loop(code)), "}"]
            else:
                lines += ["FOR_EACH_VECTOR_ALIKE {", *indented(code), "}"]
        return ["FOR_EACH_CHUNK {", *indented(lines), "}"]

    def _loop(self, code: list[str]) -> list[str]:
        columns = self._regions.columns()
        is_rim = self._regions.is_rim()
        is_short = self._width * self._real.itemsize <= _SHORT_ROW_BYTES
        if is_short and len(columns) < self._width and len(self._body.values) > _MOST_COPIED_VALUES:
            is_rim = "1"
        arguments = f"{is_rim}, {columns.start}, {columns.stop},"
        if not self._peeled:
            return [f"FOR_EACH_VECTOR({arguments}", *indented(code), ")"]
        arguments = f"{int(self._body.has_rows())}, {arguments}"
        windows = [
            f"OPEN_WINDOW({row}, {low}, {high})" for row, (low, high) in self._windows.items()
        ]
        variables = indented(self._regions.variables_by_case + windows)
        variables = ["ROW_VARIABLES(", *variables, "),"] if variables else ["ROW_VARIABLES(),"]
        return [f"FOR_EACH_VECTOR_PEELED({arguments}", *indented(variables + code), ")"]

    def _cell_code(self, loop: Loop) -> list[str]:
        values = [value for value in loop.values if value not in self._invariants]
        after: dict[Node, list[str]] = defaultdict(list)  # the statements that follow each
        for value, slot in loop.passed.items():
            after[value].append(f"{self._slot(value, slot)} = {self._names[value]};")
        # Many values that waited for the end to be stored would spill.
        is_early = len(loop.stores) > _MOST_WAITING_STORES or len(self._loops) > 1
        early = set(values) if is_early else set()
        last = []
        for store in loop.stores:
            if store.value in early and not isinstance(store.target, IndexedStore):
                after[store.value].append(self._store(store, self._names))
            else:
                last.append(store)
        lines = self._statements(values, after, loop.received)
        return lines + [self._store(store, self._names) for store in last]

    def _statements(
        self, values: list[Node], after: Mapping[Node, list[str]], slots: Mapping[Node, int]
    ) -> list[str]:
        """The definitions of some values, each after those of its operands that lie in `slots`."""
        lines = []
        unread = dict(slots)
        last_comment = None
        for value in values:
            comment = self._namer.comment(value, self._body.origins)
            if comment not in (None, last_comment):
                last_comment = comment
                lines.append(f"// {comment}")
            for arg in value.args:
                if arg in unread:
                    lines.append(self._definition(arg, self._slot(arg, unread.pop(arg))))
            lines.append(self._definition(value, self._expression(value, self._names)))
            lines += after.get(value, ())
            if isinstance(value.attrs, Access):
                lines += self._prefetch_later_row(value.attrs)
        return lines

    def _definition(self, value: Node, expression: str) -> str:
        return f"const {self._type(value.dtype)} {self._names[value]} = {expression};"

    def _slot(self, value: Node, slot: int) -> str:
        return f"passed_{self._type(value.dtype)}[{slot}][IN_CHUNK]"

    def _type(self, dtype: torch.dtype) -> str:
        return "mask" if dtype == torch.bool else f"vec{self._suffix(dtype)}"

    def _expression(self, value: Node, names: dict[Node, str]) -> str:
        t = self._suffix(value.dtype)
        if isinstance(value.operation, Pointwise):
            operands = (names[arg] for arg in value.args)
            return value.operation.c.format(
                *operands, t=self._suffix(value.args[-1].dtype), result=t
            )
        match value.attrs:
            case Constant(dtype=torch.bool) as truth:
                return f"uniform_mask({int(truth.value)})"
            case Constant(text):
                return f"splat{t}({_NOT_FINITE.get(text, text)})"
            case Scalar() as scalar:
                return f"splat{t}({self._namer.scalar(scalar)}_arg)"
            case IndexMap() as mapping:
                return self._in_bounds(mapping)
            case Access() as access:
                return self._load(access)
            case PartialReductionLoad() as load:
                kind, _, stride, terms = load.reduction
                return f"partial_{kind}{t}({self._whole_vector(load.first)}, {stride}, {terms})"
            case GatherLoad() as load:
                return self._gather(load)
            case IndexedLoad() as load:
                return f"LOAD_AT({t}, {self._indexed(load.field, names[value.args[0]])})"
            case SlotLoad() as load:
                return self._load_slots(load)
            case SegmentSumLoad() as load:
                return self._segment_sum(load)
        raise AssertionError(f"{value} has no spelling in C")

    # Index maps

    def _load(self, access: Access) -> str:
        t = self._suffix(access.array.dtype)
        if access.map.reads_one_cell():
            return f"splat{t}({self._pointer(access.array)}[{self._corner(access)}])"
        row = self._row_pointer(access)
        region = self._regions.of(access.map)
        edge = interior = zero = f"splat{t}(0)"
        for segment in last_axis(access.map).segments:
            offset, stride = along_row(access, segment)
            cells = f"{plus(row, offset)}, {stride}, y"
            arguments = f"{edge}, {cells}, {region.bounds(segment)}"
            if segment.length == self._width:
                edge = interior = self._in_row(region, f"load_cells{t}(EDGE, {cells}, NY)", t)
            elif segment.is_consecutive():
                is_first = edge == zero and not t
                only = f"load_only({cells}, {region.bounds(segment)})"
                edge = only if is_first else f"load_between{t}({arguments})"
                if region.columns and region.columns.segment == segment:
                    interior = self._in_row(region, f"load_strided{t}({cells})", t)
            else:
                edge = f"load_spaced{t}({arguments}, {segment.period})"
        if row in self._windows and (at := self._interior_offset(access)) is not None:
            interior = self._in_row(region, f"IN_WINDOW({row}, {at})", t)
        return region.chosen(edge, interior, zero)

    def _find_windows(self) -> dict[str, tuple[int, int]]:
        """The rows that window.h can slide along, each with its lowest and highest offset."""
        offsets: dict[str, set[int]] = defaultdict(set)
        for value in self._body.values:
            access = value.attrs
            if isinstance(access, Access) and (at := self._interior_offset(access)) is not None:
                offsets[self._row_pointer(access)].add(at)
        lanes = _WINDOW_BYTES // self._real.itemsize
        spans = {row: (min(at), max(at)) for row, at in offsets.items()}
        return {row: (low, high) for row, (low, high) in spans.items() if 0 < high - low <= lanes}

    def _interior_offset(self, access: Access) -> int | None:
        """The offset of an access along its row, in the interior.

        None unless it reads consecutive cells of the working dtype there.
        """
        if access.array.dtype != self._real or access.map.reads_one_cell():
            return None
        region = self._regions.of(access.map)
        if region.is_on_rim or region.columns is None or region.columns.segment is None:
            return None
        offset, stride = along_row(access, region.columns.segment)
        return offset if stride == 1 else None

    @staticmethod
    def _in_row(region: Region, load: str, t: str) -> str:
        return load if region.row_test is None else f"({region.row_test} ? {load} : splat{t}(0))"

    def _in_bounds(self, mapping: IndexMap) -> str:
        region = self._regions.of(mapping)
        edge = " | ".join(map(region.lanes, last_axis(mapping).segments))
        is_inside = region.columns is not None and region.columns.segment is not None
        interior = f"uniform_mask({region.row_test or 1 if is_inside else 0})"
        return region.chosen(edge, interior, "uniform_mask(0)")

    def _row_pointer(self, access: Access) -> str:
        array, mapping = access
        declared_as, name = pointer_type(array, self._real), self._namer.array(array)
        return self._regions.row_pointer(mapping, declared_as, name, self._corner(access))

    def _corner(self, access: Access) -> int:
        return access.map.corner() - self._origins[access.array]

    def _whole_vector(self, access: Access) -> str:
        """The arguments of `load_cells`, for an access that runs through the whole row."""
        (segment,) = last_axis(access.map).segments
        offset, stride = along_row(access, segment)
        return f"EDGE, {plus(self._row_pointer(access), offset)}, {stride}, y, NY"

    # Tables

    def _lanes(self, field: Array, batch_axes: int) -> _Lanes:
        pointer = self._pointer(field)
        size = math.prod(field.shape[batch_axes:])
        if batch_axes == len(self._shape):  # a single point, so the lanes run along the batch
            return _Lanes(f"{pointer} + (row * NY + y) * {size}, {size}", "0", 0)
        rows = math.prod(self._shape[batch_axes:-1])
        return _Lanes(f"{pointer} + row / {rows} * {size}, 0", f"row % {rows} * NY + y", 1)

    def _gather(self, load: GatherLoad) -> str:
        lanes = self._lanes(load.field, load.batch_axes)
        index = f"{self._pointer(load.indices)} + {lanes.position}"
        if load.indices.table is Table.ENTRY_ROWS and lanes.step:
            return f"gather_ascending({lanes.field}, {index}, {_LANE_COUNT})"
        return f"gather({lanes.field}, {index}, {lanes.step}, {_LANE_COUNT})"

    def _indexed(self, field: Array, index: str) -> str:
        """The arguments that the macros of indexed.h share."""
        size = math.prod(field.shape)
        return f"{self._pointer(field)}, {size}, {index}, {_LANE_COUNT}, {self._pointer(BAD_INDEX)}"

    def _load_slots(self, load: SlotLoad) -> str:
        rows = math.prod(self._shape[load.batch_axes : -1])
        slot = f"row / {rows} * {load.field.shape[-2]} + {self._pointer(load.slots)}[row % {rows}]"
        start = f"{self._pointer(load.field)} + ({slot}) * NY"
        row = self._regions.variable("real *const", f"{self._namer.array(load.field)}_row", start)
        return f"load_cells(EDGE, {row}, 1, y, NY)"

    def _segment_sum(self, load: SegmentSumLoad) -> str:
        lanes = self._lanes(load.field, load.batch_axes)
        starts = f"{self._pointer(load.starts)} + {lanes.position}"
        if load.slices is not None:
            return self._sliced_sum(load, load.slices)
        ends = f"{self._pointer(load.ends)} + {lanes.position}" if load.ends else f"{starts} + 1"
        weights = order = "0"
        weighting = 0  # as indirect.h numbers them: no weights, weights, or weights in an order
        if load.weights is not None:
            *batch, entries = load.weights.shape
            rows = math.prod(self._shape[len(batch) : -1])
            weights = f"{self._pointer(load.weights)} + row / {rows} * {entries}"
            weighting = 1
        if load.order is not None:
            order = self._pointer(load.order)
            weighting = 2
        segments = f"{starts}, {ends}, {lanes.step}, {_LANE_COUNT}"
        terms = f"{self._pointer(load.indices)}, {weights}, {weighting}, {order}"
        return f"segment_sum({lanes.field}, {segments}, {terms})"

    def _sliced_sum(self, load: SegmentSumLoad, slices: Array) -> str:
        size = math.prod(load.field.shape[load.batch_axes :])
        tables = ", ".join(map(self._pointer, (load.starts, slices, load.indices)))
        weights = "0, 0" if load.weights is None else f"{self._pointer(load.weights)}, 1"
        return f"sliced_sum({self._pointer(load.field)} + row * {size}, y, {tables}, {weights})"

    # Stores

    def _store(self, store: Store, names: dict[Node, str]) -> str:
        target, value = store.target, names[store.value]
        if isinstance(target, IndexedStore):
            return f"ADD_AT({self._indexed(target.field, names[target.indices])}, {value})"
        if isinstance(target, SlotStore):
            lanes = self._lanes(target.field, target.batch_axes)
            places = f"{self._pointer(target.places)} + {lanes.position}"
            return f"scatter({lanes.field}, {places}, {lanes.step}, {_LANE_COUNT}, {value});"
        if isinstance(target, BlockStore):
            return self._reduce_row(target, value)
        assert isinstance(target, Access), f"{target} has no spelling in C"
        if target.is_reducing():
            return self._add_to_row_sum(target, value)
        if len(last_axis(target.map).segments) > 1:
            return self._store_rolled(target, value)
        cells = self._whole_vector(target)
        t = self._suffix(target.array.dtype)
        if target.array.kind is Kind.PARAM_GRAD:
            value = f"load_cells{t}({cells}) + {value}"
        return f"store_cells{t}({cells}, {value});"

    def _store_rolled(self, target: Access, value: str) -> str:
        row = self._row_pointer(target)
        region = self._regions.of(target.map)
        t = self._suffix(target.array.dtype)
        edge = []
        interior = None
        for segment in last_axis(target.map).segments:
            offset, stride = along_row(target, segment)
            cells = f"{plus(row, offset)}, {stride}, y"
            edge.append(f"STORE_BETWEEN({t}, {cells}, {region.bounds(segment)}, {value})")
            if region.columns and region.columns.segment == segment:
                interior = f"store_cells{t}(0, {cells}, NY, {value});"
        if interior is None:
            return " ".join(edge)
        return f"if (EDGE) {{ {' '.join(edge)} }} else {interior}"

    def _add_to_row_sum(self, target: Access, value: str) -> str:
        """The sum stays in a register for as long as the rows share it."""
        accumulator, block = target.array, target.rows_per_sum()
        number = "row" if block == 1 else f"row / {block}"
        sums = f"{self._pointer(accumulator)} + {number} * {accumulator.shape[-1]}"
        name = f"{self._namer.array(accumulator)}_sum"
        if block == 1:
            self._row_prologue.append(f"vec {name} = load({sums});")
            self._row_epilogue.append(f"store({sums}, {name});")
        else:
            self._prologue.append(f"vec {name} = {{0}};")
            self._row_prologue.append(f"if (row % {block} == 0) {name} = load({sums});")
            self._row_epilogue.append(f"if (row % {block} == {block - 1}) store({sums}, {name});")
        return f"{name} += zero_overhang(EDGE, y, NY, {value});"

    def _reduce_row(self, target: BlockStore, value: str) -> str:
        field, (kind, size, _) = target
        assert size == self._width, "a block must be a row"
        t = self._suffix(field.dtype)
        name = f"{self._namer.array(field)}_{kind}"
        neutral = f"splat{t}({'0' if kind == 'sum' else '-INFINITY'})"
        self._row_prologue.append(f"vec{t} {name} = {neutral};")
        self._row_epilogue.append(f"{self._pointer(field)}[row] = {kind}_of_lanes{t}({name});")
        term = f"IN_ROW({t}, {value}, {neutral})"
        return f"{name} += {term};" if kind == "sum" else f"{name} = vec_maximum({name}, {term});"

    def _cumsum(self, cumsum: LoweredCumsum) -> str:
        """The statement that sums all the lines which start in a row."""
        sums, terms = cumsum.starts(cumsum.sums), cumsum.starts(cumsum.terms)
        (segment,) = last_axis(sums.map).segments
        _, stride = along_row(sums, segment)
        apart = index_map.strides(sums.array.shape)[cumsum.along.axis]
        wide = "double" if sums.array.dtype.is_floating_point else "uint64_t"
        rows = f"{self._row_pointer(sums)}, {self._row_pointer(terms)}"
        line = f"{-apart if cumsum.along.backward else apart}, {cumsum.length}"
        return f"CUMSUM({wide}, {rows}, {stride}, {line})"

    def _copy_to_tape(self, leaf: Array) -> str:
        tape = self._pointer(leaf._replace(kind=Kind.TAPE))
        row = self._row_pointer(Access.whole(leaf))
        return f"if ({tape}) stream({tape} + row * NY + y, load({row} + y));"

    def _prefetches(self) -> list[str]:
        """The tape comes from memory. Each field of it is asked for once."""
        leaders: dict[tuple[Array, Shape], Access] = {}
        for array, mapping in self._body.reads() + self._body.writes():
            if array not in self._taped or array.dtype != self._real or mapping is None:
                continue
            leader = leaders.get((array, mapping.fixed))
            is_ahead = leader is None or row_shifts(mapping) > row_shifts(leader.map)
            if is_ahead and last_axis(mapping).source_axis is not None:
                leaders[array, mapping.fixed] = Access(array, mapping)
        rows = map(self._row_pointer, leaders.values())
        division = self._body.division()
        if division.by_columns and division.rows > 1:  # further along the row is another thread's
            return [f"__builtin_prefetch({row} + NY + y);" for row in rows]
        return [f"prefetch({row} + y);" for row in rows]

    def _prefetch_later_row(self, access: Access) -> list[str]:
        """For a read of main memory whose short rows lie apart, which hardware does not foresee."""
        array, mapping = access
        is_short = self._width * self._real.itemsize <= _LINE_BYTES
        is_uncached = array.kind is Kind.X or array.nbytes >= _LEAST_UNCACHED_BYTES
        if not is_short or not is_uncached or len(self._shape) < 2:
            return []
        rows = mapping.axes[-2]
        if rows.source_axis is None or last_axis(mapping).source_axis is None:
            return []
        apart = index_map.strides(mapping.source)[rows.source_axis]
        if apart <= self._width:
            return []
        return [f"prefetch_to_l2({self._row_pointer(access)} + {_ROWS_AHEAD * apart});"]

    def _suffix(self, dtype: torch.dtype) -> str:
        return c_type(dtype, self._real).suffix

    def _pointer(self, array: Array) -> str:
        return f"{self._namer.array(array)}_ptr"


def _origins(body: Body) -> dict[Array, int]:
    """By array, the cell that its pointer is to: the first that a map's fixed indices select."""
    corners: dict[Array, list[int]] = {array: [] for array in body.arrays()}
    for array, mapping in body.reads() + body.writes():
        is_direct = mapping is not None and not Access(array, mapping).is_reducing()
        corners[array].append(mapping.corner() if mapping and is_direct else 0)
    return {array: min(found, default=0) for array, found in corners.items()}
