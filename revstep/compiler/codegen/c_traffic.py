"""Models the bytes that a sweep moves between a CPU's caches, and chooses the shape of its tiles.

Taken stage by stage, a sweep moves each array once for every stage that uses it. In tiles it moves
each once in all its steps, provided that the rows in flight fit the cache. Times are for one step,
in additions on one cell.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from revstep.compiler.codegen.c_tiles import Tiling
from revstep.compiler.ir import index_map
from revstep.compiler.ir.arrays import Kind
from revstep.compiler.ir.schedule import Body, Sweep


class _Cache(NamedTuple):
    """The bytes that a thread may keep in a cache, and the time of one that it misses."""

    size: int
    miss_time: float


# A core's own, and its share of the last level.
_CACHES = (_Cache(384 * 2**10, 0.1), _Cache(4 * 2**20, 0.8))

# That of two threads, with the wait for the neighbour's rows that follows it.
_BARRIER_TIME = 16_000

# How much of each field a task takes, so that calls and the start of each stream cost little.
_TILE_BYTES = 16 * 2**10

_DEPTHS = (1, 2, 4, 8)

# The kinds of array that are in other memory at each step, and so are moved once in any order.
_OF_ONE_STEP = (Kind.X, Kind.X_GRAD, Kind.Y, Kind.Y_GRAD, Kind.NOISE, Kind.TAPE, Kind.SAVED)


def barrier_time(team: int) -> float:
    """The time of one barrier."""
    return _BARRIER_TIME * math.log2(team)


class Traffic:
    """The model of one sweep, whose bodies have rows, on a team of one size."""

    def __init__(self, bodies: list[Body], sweep: Sweep, team: int, dtype: torch.dtype) -> None:
        self._sweep = sweep
        self._team = team
        largest = max((body.shape for body in bodies), key=math.prod)
        self._grid = largest[-1 - len(sweep.reach) : -1]
        self._rows = math.prod(self._grid)
        row_bytes = math.prod(largest) // self._rows * dtype.itemsize
        self._tile_rows = math.ceil(_TILE_BYTES / row_bytes)

        uses = [array for body in bodies for array in body.arrays()]
        is_reverse = any(array.kind is Kind.NEXT_GRAD for array in uses)
        passing = (*_OF_ONE_STEP, Kind.STATE) if is_reverse else _OF_ONE_STEP
        uses = [array for array in uses if array.kind not in passing]
        self._bytes_by_stage = sum(array.nbytes for array in uses) / team
        self._bytes = sum(array.nbytes for array in set(uses)) / team

    def best_tiling(self) -> Tiling | None:
        """The one with the least time in traffic and barriers. None if there is none to save."""
        if self._team == 1 and self.time(None) == 0:
            return None
        barriers = 2 * barrier_time(self._team)
        return min(self._tilings(), key=lambda tiling: self.time(tiling) + barriers / tiling.depth)

    def time(self, tiling: Tiling | None) -> float:
        """That of its traffic in these tiles, or with none stage by stage."""
        total = 0.0
        for size, miss_time in _CACHES:
            if self._bytes <= size:
                continue
            if tiling is not None and self._bytes_in_flight(tiling) <= size:
                overlap = self._band_with_skew(tiling) / tiling.band
                total += miss_time * self._bytes * overlap / tiling.depth
            else:
                total += miss_time * self._bytes_by_stage
        return total

    def _tilings(self) -> Iterator[Tiling]:
        """Those of one step, and those of more whose wedges take at most half of a strip."""
        length = self._grid[-1]
        for depth in _DEPTHS if self._sweep.spans_steps else (1,):
            if depth > 1 and 4 * depth * self._lag() * self._team > self._rows:
                return
            if self._bytes <= _CACHES[0].size:
                yield Tiling(self._grid, depth, self._rows, length)
            elif not any(self._sweep.reach[:-1]):
                yield Tiling(self._grid, depth, self._tile_rows, length)
            else:  # a tile is whole slabs, or the part of one that is in a band
                yield Tiling(
                    self._grid, depth, math.ceil(self._tile_rows / length) * length, length
                )
                bands = 2
                while length >= bands * max(self._tile_rows, 2):
                    yield Tiling(self._grid, depth, length, math.ceil(length / bands))
                    bands *= 2

    def _lag(self) -> int:
        """How many rows a step's last stage is behind its first."""
        return sum(
            map(math.prod, zip(self._sweep.reach, index_map.strides(self._grid), strict=True))
        )

    def _band_with_skew(self, tiling: Tiling) -> int:
        return min(self._grid[-1], tiling.band + tiling.depth * self._sweep.reach[-1])

    def _bytes_in_flight(self, tiling: Tiling) -> float:
        rows = (tiling.depth + 1) * self._lag() + tiling.rows
        share = rows / self._rows * self._band_with_skew(tiling) / self._grid[-1]
        return share * self._bytes * self._team
