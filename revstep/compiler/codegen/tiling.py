"""How a stage's cells are shared out among Triton programs.

The constants are estimates from an H100's resources, and have not been tuned on a card.
"""

import itertools
import math
from typing import NamedTuple

from revstep.compiler.ir.arrays import Access
from revstep.compiler.ir.blocks import BlockStore
from revstep.compiler.ir.index_map import IndexMap, Shape, resized
from revstep.compiler.ir.indexed import IndexedLoad
from revstep.compiler.ir.loads import GatherLoad, PartialReductionLoad, SegmentSumLoad
from revstep.compiler.ir.schedule import Body, JoinedPhases

WARP_THREADS = 32

# A program that takes several phases has the most threads that may each use every register.
JOINED_WARPS = 8
JOINED_THREADS = JOINED_WARPS * WARP_THREADS

# Each of them takes this many cells of a light stage at once, so that their loads overlap.
_JOINED_CELLS = 4

# No tile has fewer lanes. A sum over long segments needs some to share them out.
_FEWEST_LANES = 16

# No tile of a large grid has fewer cells.
_LEAST_CELLS = 128

# A grid of fewer cells needs a thread for each of them to fill the card.
_LARGE_CELLS = 2**17

# A stage of more values than this needs all of a thread's registers for one cell.
_LIGHT_VALUES = 160

# The most that overhanging tiles may add to a grid's cells.
_MOST_OVERHANG = 1.1

# An axis has code for its interior if that is at least this share of its tiles. Along a
# short one, nearly every tile would otherwise take the code for the edges.
_LEAST_INTERIOR = 0.75

# A long sum into few cells takes this few to a program, whose threads share their terms.
_LONG_SUM_CELLS = 16
_LONG_SUM_TERMS = 32
_TERMS_AT_ONCE = 64


class Preference(NamedTuple):
    """The tiles of a light stage on a large grid. The defaults are the model's choice.

    Attributes:
        warps: Of a program.
        thread_bytes: What a thread takes of each field. 16 is the widest load.
        row_bytes: The length of a tile's rows, where the grid allows. The neighbours that they
            share then come from the L1 cache, and a warp still reads whole lines.
    """

    warps: int = 4
    thread_bytes: int = 16
    row_bytes: int = 256


# What a search tries: the default, and a change or two of each kind.
PREFERENCES = (
    Preference(),
    Preference(warps=8),
    Preference(thread_bytes=8),
    Preference(thread_bytes=32),
    Preference(row_bytes=128),
    Preference(row_bytes=1024),
)


class Share(NamedTuple):
    """A program's part of a grid: so many `entries` along one axis."""

    axis: int
    entries: int


class Tiling(NamedTuple):
    """A tile has `cells` cells: a box with these `extents`, or else consecutive ones.

    With a `share`, each program has tiles of its own, which are consecutive within its part.
    """

    shape: Shape
    cells: int
    extents: Shape | None = None
    share: Share | None = None

    @property
    def covered(self) -> Shape:
        """The shape that the tiles cover."""
        if self.share is None:
            return self.shape
        return resized(self.shape, [self.share.axis], self.share.entries)

    @property
    def counts(self) -> Shape:
        """How many tiles lie along each axis."""
        if self.extents is None:
            return (math.ceil(math.prod(self.covered) / self.cells),)
        return tuple(math.ceil(n / e) for n, e in zip(self.shape, self.extents, strict=True))

    @property
    def tiles(self) -> int:
        """How many tiles there are."""
        return math.prod(self.counts)


class Interior(NamedTuple):
    """The tiles in which some axes need no masks and have no seams. Both are by those axes.

    Attributes:
        tiles: Their positions among the `counts` of the tiling.
        indices: A range that holds all their cells' indices.
    """

    tiles: dict[int, range]
    indices: dict[int, range]


def most_tiles(shape: Shape) -> int:
    """A bound for any stage over `shape` that sums a gradient by tiles."""
    return Tiling(shape, _LEAST_CELLS).tiles


def is_large(shape: Shape) -> bool:
    """Whether a grid has several cells for each thread of the card."""
    return math.prod(shape) >= _LARGE_CELLS


def is_tunable(body: Body) -> bool:
    """Whether a `Preference` decides its tiles."""
    return is_large(body.shape) and _is_light(body)


def choose(body: Body, itemsize: int, preference: Preference) -> Tiling:
    """For a program to each tile: a box if the grid is large and one fits it."""
    shape = body.shape
    threads = preference.warps * WARP_THREADS
    if not is_large(shape):
        cells = _LONG_SUM_CELLS if _has_long_sum(body) else threads
        return Tiling(shape, max(cells, _largest_block(body)))
    cells = threads * preference.thread_bytes // itemsize if _is_light(body) else threads
    if len(shape) > 1 and not _largest_block(body):
        for row_bytes in (preference.row_bytes, preference.row_bytes // 2):
            box = _box(shape, cells, min(cells, row_bytes // itemsize))
            fits = box.tiles * cells <= _MOST_OVERHANG * math.prod(shape)
            if fits and box.tiles <= most_tiles(shape):
                return box
    return Tiling(shape, cells)


def choose_joined(body: Body, joined: JoinedPhases) -> Tiling:
    """For a program that takes all the tiles of its share in turn."""
    share = Share(joined.axis_of(body.shape), joined.share) if joined.programs > 1 else None
    covering = power_of_two(math.prod(Tiling(body.shape, 1, share=share).covered))
    most = JOINED_THREADS * _JOINED_CELLS if _is_light(body) else JOINED_THREADS
    if _has_long_sum(body):
        most = _LONG_SUM_CELLS
    cells = max(min(covering, most), _FEWEST_LANES, _largest_block(body))
    return Tiling(body.shape, cells, share=share)


def terms_at_once(load: PartialReductionLoad) -> int:
    """How many terms of a sum each cell takes at once. Its order depends on nothing else."""
    is_long = load.reduction.terms >= _LONG_SUM_TERMS
    return _TERMS_AT_ONCE if is_long and not is_large(load.reduction.first.shape) else 1


def interior(body: Body, tiling: Tiling) -> Interior | None:
    """Where a light stage on a large grid can do without masks, if it has any."""
    if not is_tunable(body):
        return None
    if tiling.extents is None:  # consecutive cells have an interior along the first axis only
        slab = math.prod(body.shape[1:])
        sizes = {0: (tiling.cells, slab)}
    else:
        sizes = {axis: (extent, 1) for axis, extent in enumerate(tiling.extents)}
    found = Interior({}, {})
    for axis, (tile_cells, index_cells) in sizes.items():
        indices = _seamless(body, axis)
        first = math.ceil(indices.start * index_cells / tile_cells)
        tiles = range(first, indices.stop * index_cells // tile_cells)
        if _LEAST_INTERIOR * tiling.counts[axis] <= len(tiles) < tiling.counts[axis]:
            found.tiles[axis] = tiles
            found.indices[axis] = indices
    return found if found.tiles else None


def power_of_two(count: int) -> int:
    """The smallest power of two that is at least `count`."""
    return 1 << (count - 1).bit_length()


def _seamless(body: Body, axis: int) -> range:
    """The longest range of indices in which no segment of the body's maps starts or stops."""
    seams = {0, body.shape[axis]}
    for attrs in (value.attrs for value in body.values):
        mapping = attrs.map if isinstance(attrs, Access) else attrs
        if isinstance(mapping, IndexMap):
            seams.update(i for s in mapping.axes[axis].segments for i in (s.start, s.stop))
    return max(itertools.starmap(range, itertools.pairwise(sorted(seams))), key=len)


def _largest_block(body: Body) -> int:
    """The most cells that it reduces together, which must be consecutive in one tile. Or 0."""
    sizes = (target.reduction.size for target, _ in body.stores if isinstance(target, BlockStore))
    return max(sizes, default=0)


def _has_long_sum(body: Body) -> bool:
    sums = (value.attrs for value in body.values if isinstance(value.attrs, PartialReductionLoad))
    return any(terms_at_once(load) > 1 for load in sums)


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
