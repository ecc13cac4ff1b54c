"""The index tables of `take`, `collect`, `spread` and `gather`. They are run-time data."""

import functools
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from revstep.compiler.ir.views import Shape, squeezed
from revstep.kernels.csr.pattern import Pattern

# Tables hold 32-bit indices.
MOST_CELLS = 2**31 - 64

# C reads a pattern's tables in whole vectors.
_OVERHANG = 16


class Points:
    """Cells of a field of shape `shape`, by their checked places in row-major order."""

    def __init__(self, index: Tensor, shape: Shape) -> None:
        self.index, self._shape = index, squeezed(shape) or (1,)

    def table(self, role: str) -> Tensor:
        if role == "points":
            return self.index.flatten().int()
        return self._by_cell[role] if role.startswith("cell_") else self._sorted[role]

    @functools.cached_property
    def _by_cell(self) -> dict[str, Tensor]:
        """For each cell of the rows in slots, where its points start and end among `members`."""
        cells, width = self.index.flatten()[self._sorted["members"]], self._shape[-1]
        places = self._sorted["slots"][cells // width].long() * width + cells % width
        every = torch.arange(slots(len(cells), self._shape) * width + 1, device=cells.device)
        bounds = torch.searchsorted(places, every, out_int32=True)
        starts, ends = bounds[:-1], bounds[1:]
        return {"cell_all": starts, "cell_last": starts.maximum(ends - 1), "cell_ends": ends}

    @functools.cached_property
    def _sorted(self) -> dict[str, Tensor]:
        """In sorted order, the last of a cell's points sums `all` of them, or just that `last` one.

        Only rows that hold a point are kept in memory, each in a slot. Slot 0 stays zero.
        """
        cells, members = self.index.flatten().sort(stable=True)
        width, rank = self._shape[-1], torch.arange(len(cells), device=cells.device)
        last = torch.searchsorted(cells, cells, right=True) == rank + 1
        rows = cells // width
        slot = (rows.diff(prepend=rows[:1] - 1) != 0).cumsum(0)
        tables = {
            "members": members,
            "all": torch.searchsorted(cells, cells).where(last, rank + 1),
            "last": rank.where(last, rank + 1),
            "ends": rank + 1,
            "places": (slot * width + cells % width).where(last, -1),
            "slots": slot.new_zeros(math.prod(self._shape[:-1])).scatter_(0, rows, slot),
        }
        return {role: table.int() for role, table in tables.items()}


def slots(points: int, shape: Shape) -> int:
    """The most rows that `spread` keeps for so many points."""
    return 1 + min(points, math.prod(shape[:-1]))


def find(objects: Sequence[object], role: str, number: int) -> Tensor:
    source = objects[number]
    if isinstance(source, Points):
        return source.table(role)
    assert isinstance(source, Pattern)
    return source.once(
        ("table", role), lambda: F.pad(_of_pattern(source, role).int(), (0, _OVERHANG))
    )


def _of_pattern(pattern: Pattern, role: str) -> Tensor:
    if role in ("row_of", "column_of"):
        return pattern.entry_rows() if role == "row_of" else pattern.indices
    direction, _, part = role.partition("_")
    pattern = pattern.transpose() if direction == "columns" else pattern
    table: Tensor = getattr(pattern, part)
    return table
