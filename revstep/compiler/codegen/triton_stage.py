"""Spells one stage as Triton statements, for one tile of its cells.

A mask of None stands for every lane.
"""

import contextlib
import itertools
import math
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import torch

from revstep.compiler.codegen.code import indented, plus, times
from revstep.compiler.codegen.tiling import Interior, Tiling, power_of_two, terms_at_once
from revstep.compiler.codegen.triton_cells import Cells
from revstep.compiler.ir.arrays import Access, Array, Kind
from revstep.compiler.ir.blocks import BlockStore, WholeReductionLoad
from revstep.compiler.ir.index_map import IndexMap, Shape
from revstep.compiler.ir.indexed import BAD_INDEX, IndexedLoad, IndexedStore
from revstep.compiler.ir.leaves import Scalar
from revstep.compiler.ir.loads import (
    ComputedGather,
    ComputedScatter,
    GatherLoad,
    PartialReductionLoad,
    SegmentSumLoad,
    SlotLoad,
    SlotStore,
)
from revstep.compiler.ir.namer import Namer
from revstep.compiler.ir.node import Constant, Node, Pointwise, topological
from revstep.compiler.ir.schedule import Body, Schedule, Store
from revstep.core.tensors import ALIGNMENT

# No load can move above a store, so stores come last, where they keep no loads from overlapping.
# But their values hold registers until then, so a stage with many makes them in groups.
_STORES_AT_ONCE = 16


class Setting(NamedTuple):
    """What the code of a stage takes from the kernel around it.

    Attributes:
        suffix: Ends each of its names, as Triton gives a name one type in a whole kernel.
        tile: The variable that holds its tile's number.
        row: The variable that points to its step's row of addresses.
        vectorised: Whether its accesses may be several cells wide.
        apart: Whether they go through `load_apart` and `store_apart`.
        zero: A variable that is 0, to be added to its lanes' numbers.
        interior: Where its tile lies, if that is known.
        counters: By each leaf that an earlier launch has advanced, where its values are. They
            are numbered by `steps_left`, which both launches count down from the same `steps`.
    """

    suffix: str
    tile: str
    row: str = "row"
    vectorised: bool = False
    apart: bool = False
    zero: str | None = None
    interior: Interior | None = None
    counters: Mapping[Array, int] = {}


class TritonStage:
    """One step of one tile. In a time loop it may use the variable `steps_left`.

    Every name that it defines ends in a number of its own, and then in the setting's suffix.
    """

    def __init__(
        self, body: Body, tiling: Tiling, schedule: Schedule, namer: Namer, setting: Setting
    ) -> None:
        self._body = body
        self._tiling = tiling
        self._schedule = schedule
        self._namer = namer
        self._setting = setting
        self._current_row = setting.row
        self._steps_left = "steps_left"
        self._positions = {array: i for i, array in enumerate(schedule.arguments)}
        self._block = f"[{tiling.cells}]"
        self._names: ChainMap[str, str] = ChainMap()  # by the expression that they hold
        self._numbers = itertools.count()
        self._lines: list[str] = []
        self._comment: str | None = None  # for the statements to come
        self._written_comment: str | None = None

    def statements(self) -> list[str]:
        """The stage's code. Call it once."""
        grids = [self._body.shape, *(array.shape for array in self._body.arrays())]
        wide = 2 * max(self._tiling.tiles * self._tiling.cells, *map(math.prod, grids)) >= 2**31
        setting = self._setting
        lanes = f"tl.arange(0, {self._tiling.cells})"
        lane = self._let(f"{lanes} + {setting.zero}" if setting.zero else lanes, "lane")
        cells = Cells.of_tile(self._let, setting.tile, lane, self._tiling, wide, setting.interior)
        names: dict[Node, str] = {}
        stores = self._body.stores
        for first in range(0, len(stores), _STORES_AT_ONCE):
            group = stores[first : first + _STORES_AT_ONCE]
            indices = [target.indices for target, _ in group if isinstance(target, IndexedStore)]
            needed = topological([*indices, *(store.value for store in group)], names)
            self._compute([value for value in needed if value not in names], names, cells)
            statements = [self._any_store(store, names, cells) for store in group]
            self._lines += statements
        return self._lines

    # Statements

    def _let(self, expression: str, prefix: str) -> str:
        """The name of an expression's value, which is computed unless it has been."""
        if expression not in self._names:
            self._names[expression] = self._variable(expression, prefix)
        return self._names[expression]

    def _variable(self, expression: str, prefix: str) -> str:
        """A new name, which may be assigned to again."""
        name = f"{prefix}{next(self._numbers)}{self._setting.suffix}"
        self._assign(name, expression)
        return name

    def _assign(self, name: str, expression: str) -> None:
        if self._comment != self._written_comment:
            self._written_comment = self._comment
            self._lines.append(f"# {self._comment}")
        self._lines.append(f"{name} = {expression}")

    @contextlib.contextmanager
    def _nested(self, heading: str) -> Iterator[None]:
        """An indented block, whose names end with it."""
        outer = self._lines
        self._lines = []
        self._names = self._names.new_child()
        yield
        self._lines = [*outer, heading, *indented(self._lines)]
        self._names = self._names.parents

    def _load_text(self, pointers: str, mask: str | None) -> str:
        """The text of a load, which is zero in masked lanes."""
        if self._setting.apart:
            return f"load_apart({pointers}, {mask})" if mask else f"load_apart({pointers})"
        return f"tl.load({pointers}, {mask}, other=0)" if mask else f"tl.load({pointers})"

    def _store_text(self, pointers: str, value: str, mask: str | None) -> str:
        store = "store_apart" if self._setting.apart else "tl.store"
        return f"{store}({pointers}, {value}, {mask})" if mask else f"{store}({pointers}, {value})"

    # Values

    def _compute(self, values: Iterable[Node], names: dict[Node, str], cells: Cells) -> None:
        """Emit some values, and add their names to those of the values before them."""
        origins = self._body.origins
        for value in values:
            self._comment = self._namer.comment(value, origins) or self._comment
            expression = self._expression(value, names, cells)
            names[value] = self._let(expression, self._namer.value_prefix(value, origins))

    def _expression(self, value: Node, names: dict[Node, str], cells: Cells) -> str:
        operands = [names[arg] for arg in value.args]
        if value.op == "div" and value.args[1].op in ("constant", "scalar"):
            reciprocal = self._let(f"m.reciprocal({operands[1]})", "v")  # as PyTorch on a GPU
            return f"{operands[0]} * {reciprocal}"
        if isinstance(value.operation, Pointwise):
            return value.operation.triton.format(*operands, result=element_type(value.dtype))
        match value.attrs:
            case Constant() as constant:
                return self._constant(constant)
            case Scalar(number, dtype):
                pointer = plus(self._argument(Array.of_scalars(dtype), aligned=False), number)
                return f"tl.broadcast_to(tl.load({pointer}), {self._block})"
            case IndexMap() as mapping:
                return self._mask(cells.in_bounds(mapping))
            case Access() as access:
                return self._read(access, cells)
            case PartialReductionLoad() as load:
                first = self._pointers(load.first, cells)
                kind, _, stride, count = load.reduction
                terms = f"{kind!r}, {stride}, {count}, {terms_at_once(load)}"
                return f"partial_reduce({first}, {self._mask(cells.inside)}, {terms})"
            case WholeReductionLoad(field, kind):
                count = math.prod(field.shape)
                terms = f"{self._base(field)}, {kind!r}, {count}, {power_of_two(count)}"
                return f"tl.broadcast_to(reduce_all({terms}), {self._block})"
            case GatherLoad() as load:
                return self._gather(load, cells)
            case IndexedLoad() as load:
                return self._load_text(*self._indexed(load.field, operands[0], cells))
            case SlotLoad() as load:
                return self._load_slots(load, cells)
            case SegmentSumLoad() as load:
                return self._segment_sum(load, cells)
            case ComputedGather() as computed:
                return self._computed_gather(computed, cells)
            case ComputedScatter() as computed:
                return self._computed_scatter(computed, cells)
        raise AssertionError(f"{value} has no spelling in Triton")

    def _constant(self, constant: Constant) -> str:
        text, dtype = constant
        if text == "-0.0":  # Triton takes any zero for a positive one
            return f"tl.zeros({self._block}, {element_type(dtype)}) * -1"
        number = text if math.isfinite(constant.value) else f"float({text!r})"
        return f"tl.full({self._block}, {number}, {element_type(dtype)})"

    def _mask(self, mask: str | None) -> str:
        """A mask as a value."""
        return mask or self._let(f"tl.full({self._block}, True, tl.int1)", "inside")

    # Addresses

    def _row(self, array: Array) -> str:
        """The variable for the row of addresses in which to find an array."""
        return self._current_row

    def _argument(
        self, array: Array, aligned: bool, row: str | None = None, dtype: torch.dtype | None = None
    ) -> str:
        """The address of one of the schedule's arguments."""
        loader = "aligned_array" if aligned and self._setting.vectorised else "array"
        place = f"{row or self._row(array)}, {self._positions[array]}"
        expression = f"{loader}({place}, {element_type(dtype or array.dtype)})"
        return self._let(expression, f"{self._namer.array(array)}_ptr")

    def _base(self, array: Array, row: str | None = None) -> str:
        """The address of any array."""
        if array.kind is Kind.SCRATCH:
            return self._in_workspace(self._schedule.buffers.offsets[array], array.dtype)
        if array in self._setting.counters:
            values = self._in_workspace(self._setting.counters[array], array.dtype)
            return f"{values} + {self._steps_left}"
        # Every entry of a stack is aligned if its size is a multiple of the alignment.
        aligned = array.nbytes % ALIGNMENT == 0
        return self._argument(array, aligned, row)

    def _in_workspace(self, offset: int, dtype: torch.dtype) -> str:
        """The address of an array of this dtype, so many bytes into the workspace."""
        workspace = self._argument(self._schedule.workspace, aligned=True, dtype=dtype)
        return plus(workspace, offset // dtype.itemsize)

    def _pointers(self, access: Access, cells: Cells, row: str | None = None) -> str:
        offsets, constant = cells.offsets(access.map)
        term = offsets if offsets.isidentifier() else f"({offsets})"
        expression = f"{self._base(access.array, row)} + {term}"
        return plus(self._let(expression, f"{self._namer.array(access.array)}_ptrs"), constant)

    def _read(self, access: Access, cells: Cells) -> str:
        return self._load_text(self._pointers(access, cells), cells.in_bounds(access.map))

    # Tables

    def _entry_start(self, field_shape: Shape, batch_axes: int, cells: Cells) -> str:
        """Where each cell's entry of the batch starts, in a field of this shape."""
        entry = f"{cells.number} // {math.prod(cells.shape[batch_axes:])}"
        return f"{entry} * {math.prod(field_shape[batch_axes:])}"

    def _entry_pointers(self, field: Array, batch_axes: int, cells: Cells) -> str:
        return f"{self._base(field)} + {self._entry_start(field.shape, batch_axes, cells)}"

    def _position(self, batch_axes: int, cells: Cells) -> str:
        """Each cell's position in the tables, which all entries of the batch share."""
        return self._let(f"{cells.number} % {math.prod(cells.shape[batch_axes:])}", "position")

    def _look_up(self, table: Array, position: str, mask: str | None) -> str:
        load = self._load_text(f"{self._base(table)} + {position}", mask)
        return self._let(load, f"{table.table}")

    def _in_slots(self, slots: Array, batch_axes: int, cells: Cells) -> tuple[str, str]:
        """Each cell's place in a scatter's slots, and whether its row has a slot."""
        position = self._position(batch_axes, cells)
        width = cells.shape[-1]
        slot = self._look_up(slots, f"{position} // {width}", cells.inside)
        return f"{slot} * {width} + {position} % {width}", f"{slot} > 0"

    def _gather(self, load: GatherLoad, cells: Cells) -> str:
        index = self._look_up(load.indices, self._position(load.batch_axes, cells), cells.inside)
        field = self._entry_pointers(load.field, load.batch_axes, cells)
        return self._load_text(f"{field} + {index}", cells.inside)

    def _indexed(self, field: Array, index: str, cells: Cells) -> tuple[str, str]:
        """The pointers to a field's cells at a computed index, and the mask of those in range."""
        bounds = f"{self._mask(cells.inside)}, {math.prod(field.shape)}"
        valid = self._let(f"valid_lanes({index}, {bounds}, {self._base(BAD_INDEX)})", "valid")
        return f"{self._base(field)} + {index}", valid

    def _load_slots(self, load: SlotLoad, cells: Cells) -> str:
        place, has_slot = self._in_slots(load.slots, load.batch_axes, cells)
        field = self._entry_pointers(load.field, load.batch_axes, cells)
        return self._load_text(f"{field} + {place}", has_slot)

    def _segment_sum(self, load: SegmentSumLoad, cells: Cells) -> str:
        position = self._position(load.batch_axes, cells)
        starts = f"{self._base(load.starts)} + {position}"
        ends = f"{self._base(load.ends)} + {position}" if load.ends else f"{starts} + 1"
        weights = order = "None"
        if load.weights is not None:
            weights = self._entry_pointers(load.weights, len(load.weights.shape) - 1, cells)
        if load.order is not None:
            order = self._base(load.order)
        field = self._entry_pointers(load.field, load.batch_axes, cells)
        bounds = f"{self._load_text(starts, cells.inside)}, {self._load_text(ends, cells.inside)}"
        return f"segment_sum({field}, {bounds}, {self._base(load.indices)}, {weights}, {order})"

    def _operand_at(
        self, computed: ComputedGather | ComputedScatter, index: str, mask: str | None, cells: Cells
    ) -> str:
        """The operand's value at one cell for each lane, in that lane's entry of the batch."""
        start = self._entry_start(computed.operand_shape, computed.batch_axes, cells)
        number = self._let(f"{start} + {index}", "cell")
        points = Cells(self._let, computed.operand_shape, number, mask, cells.wide)
        names: dict[Node, str] = {}
        self._compute(topological([computed.operand]), names, points)
        return names[computed.operand]

    def _computed_gather(self, computed: ComputedGather, cells: Cells) -> str:
        position = self._position(computed.batch_axes, cells)
        index = self._look_up(computed.indices, position, cells.inside)
        return self._operand_at(computed, index, cells.inside, cells)

    def _computed_scatter(self, computed: ComputedScatter, cells: Cells) -> str:
        """Each cell sums its own points. A tile that has none skips the loop."""
        place, has_slot = self._in_slots(computed.slots, computed.batch_axes, cells)
        end = self._look_up(computed.ends, place, has_slot)
        point = self._variable(self._look_up(computed.starts, place, has_slot), "point")
        total = self._variable(self._constant(Constant("0.0", computed.operand.dtype)), "total")
        trips = self._variable(f"tl.max({end} - {point})", "trips")
        with self._nested(f"while {trips} > 0:"):
            live = self._let(f"{point} < {end}", "live")
            member = self._look_up(computed.members, point, live)
            term = self._operand_at(computed, member, live, cells)
            self._assign(total, f"{total} + tl.where({live}, {term}, 0)")
            self._assign(point, f"{point} + 1")
            self._assign(trips, f"{trips} - 1")
        return total

    # Stores

    def _any_store(self, store: Store, names: dict[Node, str], cells: Cells) -> str:
        """The statement of a store. What it must first load is emitted now."""
        target, value = store.target, names[store.value]
        if isinstance(target, IndexedStore):
            pointers, valid = self._indexed(target.field, names[target.indices], cells)
            return f'tl.atomic_add({pointers}, {value}, {valid}, sem="relaxed")'
        if isinstance(target, BlockStore):
            return self._store_blocks(target, value, cells)
        return self._store(target, value, cells)

    def _store(self, target: Access | SlotStore, value: str, cells: Cells) -> str:
        if isinstance(target, SlotStore):
            position = self._position(target.batch_axes, cells)
            place = self._look_up(target.places, position, cells.inside)
            pointers = f"{self._entry_pointers(target.field, target.batch_axes, cells)} + {place}"
            return self._store_text(pointers, value, f"{self._mask(cells.inside)} & ({place} >= 0)")
        if target.is_reducing():  # it has a sum for each tile
            terms = f"tl.where({cells.inside}, {value}, 0)" if cells.inside else value
            pointer = f"{self._base(target.array)} + {self._setting.tile}"
            if self._tiling.share is not None:
                pointer += f" + {times('tl.program_id(0)', self._tiling.tiles)}"
            return self._accumulate(f"{pointer} + tl.arange(0, 1)", f"tl.sum({terms})", None)
        if target.array.kind is Kind.PARAM_GRAD:
            return self._accumulate(self._pointers(target, cells), value, cells.inside)
        return self._store_text(self._pointers(target, cells), value, cells.inside)

    def _store_blocks(self, target: BlockStore, value: str, cells: Cells) -> str:
        kind, size, shape = target.reduction
        place = f"{self._base(target.field)}, {self._setting.tile}"
        lanes = f"{value}, {self._mask(cells.inside)}"
        return f"store_blocks({place}, {lanes}, {kind!r}, {size}, {math.prod(shape)})"

    def _accumulate(self, pointers: str, term: str, mask: str | None) -> str:
        total = self._let(self._load_text(pointers, mask), "sum")
        return self._store_text(pointers, f"{total} + {term}", mask)


def element_type(dtype: torch.dtype) -> str:
    """A dtype's name in Triton."""
    return "tl.int1" if dtype == torch.bool else f"tl.{str(dtype).removeprefix('torch.')}"
