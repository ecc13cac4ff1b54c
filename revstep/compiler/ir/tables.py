"""The index tables of gathers and scatters.

They are run-time data, so one kernel serves any points or CSR pattern of the same size. A trace
numbers those objects, and a graph names a table by its object's number and its `Table`.
"""

import enum
import functools
import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from revstep.compiler.ir import slices
from revstep.compiler.ir.index_map import Shape, squeezed
from revstep.kernels.csr.pattern import Pattern

# Tables hold 32-bit indices.
MOST_CELLS = 2**31 - 64

# C reads a pattern's tables and MEMBERS in whole vectors, so they are padded by this many entries.
_OVERHANG = 16


class Table(enum.StrEnum):
    """A table that is derived from a list of points, or from a CSR pattern.

    A scatter sorts its points by cell, and sums each cell's run of points. It keeps in memory only
    the field's rows that hold a point, each in a slot. Slot 0 stays zero, for all the other rows.
    """

    POINTS = enum.auto()  # by point: its cell

    # By point, in sorted order. Only a cell's last point has a run to sum and a place.
    MEMBERS = enum.auto()  # which point it is
    STARTS = enum.auto()  # where its run starts, to add all of the cell's points
    LAST_STARTS = enum.auto()  # the same, to assign only the last
    ENDS = enum.auto()  # where its run ends
    PLACES = enum.auto()  # where its sum goes in the slots, or −1

    SLOTS = enum.auto()  # by row of the field: its slot

    CELL_OFFSETS = enum.auto()  # by cell of the field: where its run starts; then the last's end

    # By cell of the slots: its run, as above.
    CELL_STARTS = enum.auto()
    CELL_LAST_STARTS = enum.auto()
    CELL_ENDS = enum.auto()

    # A CSR pattern's arrays, and its transpose's.
    OFFSETS = enum.auto()
    INDICES = enum.auto()
    TRANSPOSED_OFFSETS = enum.auto()
    TRANSPOSED_INDICES = enum.auto()
    TRANSPOSED_ORDER = enum.auto()  # by entry of the transpose: which entry of the pattern it is
    ENTRY_ROWS = enum.auto()  # by entry: its row

    # The same two matrices in the order of slices.py.
    SLICES = enum.auto()
    SLICED_INDICES = enum.auto()
    SLICED_ORDER = enum.auto()  # by place: which entry of the pattern is there
    TRANSPOSED_SLICES = enum.auto()
    TRANSPOSED_SLICED_INDICES = enum.auto()
    TRANSPOSED_SLICED_ORDER = enum.auto()


class Points:
    """Cells of a field. `index` has their numbers in row-major order, which have been checked."""

    def __init__(self, index: Tensor, shape: Shape) -> None:
        self.index = index
        self._shape = squeezed(shape) or (1,)

    def table(self, table: Table) -> Tensor:
        """One of their tables, which are computed when first needed."""
        if table is Table.POINTS:
            return self.index.flatten().int()
        if table is Table.MEMBERS:
            return F.pad(self._members.int(), (0, _OVERHANG))
        if table is Table.CELL_OFFSETS:
            counts = torch.bincount(self.index.flatten(), minlength=math.prod(self._shape))
            return F.pad(counts.cumsum(0, dtype=torch.int32), (1, 0))
        if table in self._by_sorted_point:
            return self._by_sorted_point[table]
        return self._by_cell[table]

    @functools.cached_property
    def _members(self) -> Tensor:
        """The points, in a stable order by cell."""
        cells = self.index.flatten()
        if not cells.is_cpu or math.prod(self._shape) > 2**16:
            return cells.argsort(stable=True)
        # NumPy sorts 16 bits by radix, ten times as fast as PyTorch sorts so few points.
        return torch.from_numpy(cells.numpy().astype(np.uint16).argsort(kind="stable"))

    @functools.cached_property
    def _by_sorted_point(self) -> dict[Table, Tensor]:
        cells = self.index.flatten()[self._members]
        width = self._shape[-1]
        rank = torch.arange(len(cells), device=cells.device)
        is_last = torch.searchsorted(cells, cells, right=True) == rank + 1
        rows = cells // width
        slot = (rows.diff(prepend=rows[:1] - 1) != 0).cumsum(0)
        tables = {
            Table.STARTS: torch.searchsorted(cells, cells).where(is_last, rank + 1),
            Table.LAST_STARTS: rank.where(is_last, rank + 1),
            Table.ENDS: rank + 1,
            Table.PLACES: (slot * width + cells % width).where(is_last, -1),
            Table.SLOTS: slot.new_zeros(math.prod(self._shape[:-1])).scatter_(0, rows, slot),
        }
        return {name: table.int() for name, table in tables.items()}

    @functools.cached_property
    def _by_cell(self) -> dict[Table, Tensor]:
        cells = self.index.flatten()[self._members]
        width = self._shape[-1]
        places = self.table(Table.SLOTS)[cells // width].long() * width + cells % width
        every = torch.arange(slot_count(len(cells), self._shape) * width + 1, device=cells.device)
        bounds = torch.searchsorted(places, every, out_int32=True)
        starts, ends = bounds[:-1], bounds[1:]
        return {
            Table.CELL_STARTS: starts,
            Table.CELL_LAST_STARTS: starts.maximum(ends - 1),
            Table.CELL_ENDS: ends,
        }


def slot_count(points: int, shape: Shape) -> int:
    """The most slots that a scatter of so many points into a field of this shape needs."""
    return 1 + min(points, math.prod(shape[:-1]))


def find(objects: Sequence[object], table: Table, number: int) -> Tensor:
    """A table of one of a trace's objects, as int32. It may have spare entries at its end."""
    owner = objects[number]
    if isinstance(owner, Points):
        return owner.table(table)
    assert isinstance(owner, Pattern)
    return owner.once(table, lambda: F.pad(_of_pattern(owner, table).int(), (0, _OVERHANG)))


def in_order(weights: Tensor, order: Tensor) -> Tensor:
    """A pattern's weights, in the order that one of its tables gives."""
    return weights.index_select(-1, order[:-_OVERHANG])


def _of_pattern(pattern: Pattern, table: Table) -> Tensor:
    match table:
        case Table.OFFSETS:
            return pattern.offsets
        case Table.INDICES:
            return pattern.indices
        case Table.ENTRY_ROWS:
            return pattern.entry_rows()
        case Table.TRANSPOSED_OFFSETS:
            return pattern.transpose().offsets
        case Table.TRANSPOSED_INDICES:
            return pattern.transpose().indices
        case Table.SLICES | Table.SLICED_INDICES | Table.SLICED_ORDER:
            return _sliced(pattern, transposed=False)[table]
        case Table.TRANSPOSED_SLICES:
            return _sliced(pattern, transposed=True)[Table.SLICES]
        case Table.TRANSPOSED_SLICED_INDICES:
            return _sliced(pattern, transposed=True)[Table.SLICED_INDICES]
        case Table.TRANSPOSED_SLICED_ORDER:
            return _sliced(pattern, transposed=True)[Table.SLICED_ORDER]
    order = pattern.transpose().order
    assert table is Table.TRANSPOSED_ORDER
    assert order is not None
    return order


def _sliced(pattern: Pattern, transposed: bool) -> dict[Table, Tensor]:
    def derive() -> dict[Table, Tensor]:
        rows, order = pattern, torch.arange(pattern.entries, device=pattern.device)
        if transposed:
            rows, order = pattern.transpose(), _of_pattern(pattern, Table.TRANSPOSED_ORDER)
        layout = slices.of(rows.offsets)
        return {
            Table.SLICES: layout.table.flatten(),
            Table.SLICED_INDICES: layout.arranged(rows.indices.int()),
            Table.SLICED_ORDER: layout.arranged(order.int()),
        }

    return pattern.once(("sliced", transposed), derive)
