"""How a loop's cells are shared out among Triton programs.

The constants are estimates from an H100's resources, and have not been tuned on a card.
"""

import math
from typing import NamedTuple

from revstep.compiler.ir.views import Shape
from revstep.compiler.passes.lowering import Body

WARPS = 4
THREADS = 32 * WARPS

# A grid of fewer cells needs a thread for each of them to fill the card.
_LARGE_CELLS = 2**17

# What a thread takes of each field of a large grid: the widest load.
_THREAD_BYTES = 16

# A loop of more values than this needs all of a thread's registers for one cell.
_LIGHT_VALUES = 160

# A tile's rows are this long where the grid allows: the neighbours that they share then come from
# the L1 cache, and a warp still reads whole lines.
_ROW_BYTES = 256

# The most that overhanging tiles may add to a grid's cells.
_MOST_OVERHANG = 1.1

# A long sum into few cells takes this few to a program, whose threads share their terms.
_FOLD_CELLS, _LONG_FOLD = 16, 32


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
        return math.prod(self.counts)


def most_programs(shape: Shape) -> int:
    """A bound for any loop over `shape` that sums a gradient by tiles."""
    return Tiling(shape, THREADS).programs


def sums_by_tile(shape: Shape) -> bool:
    """Whether a uniform parameter's gradient is summed for each tile, and not for each cell.

    That saves a field's traffic, but a small grid waits longer for the reduction than for a field.
    """
    return math.prod(shape) >= _LARGE_CELLS


def choose(body: Body, itemsize: int) -> Tiling:
    shape, operations = body.shape, {value.op for value in body.values}
    if math.prod(shape) < _LARGE_CELLS:
        long_fold = any(v.op == "fold" and v.detail[2] >= _LONG_FOLD for v in body.values)
        return Tiling(shape, _FOLD_CELLS if long_fold else THREADS)
    cells = THREADS
    if len(body.values) <= _LIGHT_VALUES and operations.isdisjoint(("sum", "take", "fold")):
        cells *= _THREAD_BYTES // itemsize
    boxes = (_box(shape, cells, row // itemsize) for row in (_ROW_BYTES, _ROW_BYTES // 2))
    for box in boxes if len(shape) > 1 else ():
        fits = box.programs * cells <= _MOST_OVERHANG * math.prod(shape)
        if fits and box.programs <= most_programs(shape):
            return box
    return Tiling(shape, cells)


def _box(shape: Shape, cells: int, row: int) -> Tiling:
    """Rows of length `row`, stacked evenly along the two axes before the last."""
    extents = [1] * (len(shape) - 1) + [row]
    axes = list(range(len(shape) - 1))[-2:]
    while math.prod(extents) < cells:
        axis = max(reversed(axes), key=lambda a: (shape[a] >= 8 * extents[a], -extents[a]))
        extents[axis] *= 2
    return Tiling(shape, cells, tuple(extents))
