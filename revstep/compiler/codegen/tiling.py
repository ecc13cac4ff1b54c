"""How a stage's cells are shared out among Triton programs.

The constants are estimates from an H100's resources, and have not been tuned on a card.
"""

import math
from typing import NamedTuple

from revstep.compiler.ir.index_map import Shape
from revstep.compiler.ir.indexed import IndexedLoad
from revstep.compiler.ir.loads import GatherLoad, PartialReductionLoad, SegmentSumLoad
from revstep.compiler.ir.schedule import Body

WARPS = 4
THREADS = 32 * WARPS

# A grid of fewer cells needs a thread for each of them to fill the card.
_LARGE_CELLS = 2**17

# What a thread takes of each field of a large grid: the widest load.
_THREAD_BYTES = 16

# A stage of more values than this needs all of a thread's registers for one cell.
_LIGHT_VALUES = 160

# A tile's rows are this long where the grid allows: the neighbours that they share then come from
# the L1 cache, and a warp still reads whole lines.
_ROW_BYTES = 256

# The most that overhanging tiles may add to a grid's cells.
_MOST_OVERHANG = 1.1

# A long sum into few cells takes this few to a program, whose threads share their terms.
_LONG_SUM_CELLS = 16
_LONG_SUM_TERMS = 32


class Tiling(NamedTuple):
    """A program takes `cells` cells: a box with these `extents`, or else consecutive ones."""

    shape: Shape
    cells: int
    extents: Shape | None = None

    @property
    def counts(self) -> Shape:
        """How many tiles lie along each axis."""
        if self.extents is None:
            return (math.ceil(math.prod(self.shape) / self.cells),)
        return tuple(math.ceil(n / e) for n, e in zip(self.shape, self.extents, strict=True))

    @property
    def programs(self) -> int:
        """How many tiles there are."""
        return math.prod(self.counts)


def most_programs(shape: Shape) -> int:
    """A bound for any stage over `shape` that sums a gradient by tiles."""
    return Tiling(shape, THREADS).programs


def sums_by_tile(shape: Shape) -> bool:
    """Whether a uniform parameter's gradient is summed for each tile, and not for each cell.

    That saves a field's traffic, but a small grid waits longer for the reduction than for a field.
    """
    return math.prod(shape) >= _LARGE_CELLS


def choose(body: Body, itemsize: int) -> Tiling:
    """A box if the grid is large and one fits it, and otherwise consecutive cells."""
    shape = body.shape
    if math.prod(shape) < _LARGE_CELLS:
        return Tiling(shape, _LONG_SUM_CELLS if _has_long_sum(body) else THREADS)
    cells = THREADS * _THREAD_BYTES // itemsize if _is_light(body) else THREADS
    if len(shape) > 1:
        for row_bytes in (_ROW_BYTES, _ROW_BYTES // 2):
            box = _box(shape, cells, row_bytes // itemsize)
            fits = box.programs * cells <= _MOST_OVERHANG * math.prod(shape)
            if fits and box.programs <= most_programs(shape):
                return box
    return Tiling(shape, cells)


def _has_long_sum(body: Body) -> bool:
    sums = (value.attrs for value in body.values if isinstance(value.attrs, PartialReductionLoad))
    return any(load.reduction.terms >= _LONG_SUM_TERMS for load in sums)


def _is_light(body: Body) -> bool:
    """Whether a thread has the registers for several cells, and gains by loading them at once."""
    indirect = (GatherLoad, IndexedLoad, PartialReductionLoad, SegmentSumLoad)
    is_direct = not any(isinstance(value.attrs, indirect) for value in body.values)
    return is_direct and len(body.values) <= _LIGHT_VALUES


def _box(shape: Shape, cells: int, row: int) -> Tiling:
    """Rows of length `row`, stacked evenly along the two axes before the last."""
    extents = [1] * (len(shape) - 1) + [row]
    stacking_axes = list(range(len(shape) - 1))[-2:]

    def preference(axis: int) -> tuple[bool, int, int]:
        """An axis that still has room for several tiles, then the thinner, then the later."""
        return shape[axis] >= 8 * extents[axis], -extents[axis], axis

    while math.prod(extents) < cells:
        extents[max(stacking_axes, key=preference)] *= 2
    return Tiling(shape, cells, tuple(extents))
