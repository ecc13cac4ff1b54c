"""Tiles a sweep: gives each row of each stage, at each of several steps, a thread and a turn.

Each thread has a strip of the grid, and takes it one tile of rows at a time. A row belongs to the
tile that it lies in, or to the latest of the tiles that it depends on. So each stage lags its
producers by its reach, and the tiles are parallelograms in a wavefront.

A row that depends on another thread's waits for the next phase, in which the strips are moved by
half their width. That leaves a trapezoid of each strip, then a wedge around each cut, and diamonds
if the wedges meet. Every cell is computed once, and each accumulator is added to in the order of
the steps, so the results have the same bits in any tiling.
"""

import math
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from revstep.compiler.ir import row_maps
from revstep.compiler.ir.index_map import AxisMap, IndexMap, Shape
from revstep.compiler.ir.row_maps import Storage, storage_of, written_as
from revstep.compiler.ir.schedule import Body
from revstep.kernels.c.tasks import (
    CALL,
    COLUMNS,
    END_COLUMN,
    END_ROW,
    FIRST_ROW,
    LEVEL,
    PHASE,
    SHARE,
    Tasks,
)

Integers: TypeAlias = NDArray[np.int64]

# In the place of a map's last axis, so that maps that reach the same rows are equal.
_ANY_COLUMNS = AxisMap(None, ())


class Tiling(NamedTuple):
    """The shape of a sweep's tiles.

    Attributes:
        grid: The axes, but the last, that its stages share. Those of other sizes are scaled to it.
        depth: How many steps it takes.
        rows: How many consecutive rows of the grid make a tile.
        band: The grid's last axis is cut into bands of this length, which are swept in turn.
    """

    grid: Shape
    depth: int
    rows: int
    band: int


def tiled(bodies: Mapping[int, Body], tiling: Tiling, team: int) -> Tasks:
    """The tasks of a sweep, whose bodies are given by their calls' numbers, in the order to run."""
    tiler = _Tiler(list(bodies.values()), tiling, team)
    lists, turns = [], []
    for level in range(tiling.depth):
        for call, body in bodies.items():
            phase, share, turn = tiler.place(body)
            changes = (np.diff(phase) != 0) | (np.diff(share) != 0) | (np.diff(turn) != 0)
            firsts = np.flatnonzero(np.append(True, changes))
            tasks = np.zeros((len(firsts), COLUMNS), np.int64)
            tasks[:, PHASE], tasks[:, SHARE] = phase[firsts], share[firsts]
            tasks[:, CALL], tasks[:, LEVEL] = call, level
            tasks[:, FIRST_ROW], tasks[:, END_ROW] = firsts, np.append(firsts[1:], len(phase))
            tasks[:, END_COLUMN] = body.shape[-1]
            lists.append(tasks)
            turns.append(turn[firsts])
        tiler.end_step()
    return np.concatenate(lists)[np.argsort(np.concatenate(turns), kind="stable")]


class _Dependence(NamedTuple):
    """A body's use of a storage that the sweep writes, with the row that each of its own meets."""

    storage: Storage
    rows: Integers
    writes: bool


class _Tiler:
    """Places the bodies of a sweep, one after another.

    A row's turn is its band and then its front, the tile within that band. Each is at least that of
    every row that it depends on in its phase.

    When a row is computed is a *stamp* of two integers. One orders by phase, thread and front, and
    the other by phase, thread in reverse, and band. So the maximum of some stamps tells their last
    phase, whether one thread had all those of that phase, and their last front and band.
    """

    def __init__(self, bodies: list[Body], tiling: Tiling, team: int) -> None:
        self._tiling = tiling
        self._team = team
        self._positions = {shape: self._position(shape) for shape in {b.shape for b in bodies}}
        self._turns = 1 + max(int(tile.max()) for _, tile in self._positions.values())
        self._source_rows: dict[IndexMap, Integers] = {}

        # By storage, the stamps of each row's last write and of its reads. A last column stands for
        # masked rows, and stays zero.
        self._written: dict[Storage, Integers] = {}
        self._read: dict[Storage, Integers] = {}
        shared = _shared_storages(bodies, across_steps=tiling.depth > 1)
        self._dependences = {body: self._dependences_of(body, shared) for body in bodies}

    def place(self, body: Body) -> tuple[Integers, Integers, Integers]:
        """The phase, thread and turn of each row of the next body."""
        position, tile = self._positions[body.shape]
        after = np.zeros_like(tile)
        for storage, rows, writes in self._dependences[body]:
            np.maximum(after, self._written[storage].take(rows, 1), out=after)
            if writes:
                np.maximum(after, self._read[storage].take(rows, 1), out=after)
        if (block := body.division().block) > 1:  # its rows share a sum, so they stay together
            after = after.reshape(2, -1, block).max(2).repeat(block, 1)
            position, tile = position[::block].repeat(block), tile[:, ::block].repeat(block, 1)

        rest, turn = np.divmod(after, self._turns)
        (phase, _), threads = np.divmod(rest, self._team)
        has_others = (threads != self._both_ways(self._home(position, phase))).any(0)
        waits = (after[0] > 0) & has_others
        waits |= self._balancing_wedge(position, phase + waits, max(1, block))
        phase += waits
        thread = self._home(position, phase)
        turn = np.where(waits, tile, np.maximum(tile, turn))

        stamps = (phase * self._team + self._both_ways(thread)) * self._turns + turn
        for storage, rows, writes in self._dependences[body]:
            latest = self._written[storage] if writes else self._read[storage]
            for half in range(2):
                np.maximum.at(latest[half], rows, stamps[half])
            latest[:, row_maps.MASKED] = 0
        front, band = turn
        return phase, thread, band * self._turns + front

    def end_step(self) -> None:
        """The next step reads what this one wrote, and may write over what this one read."""
        for storage in self._written:
            result = written_as(storage)
            if result != storage and result in self._written:
                self._written[storage] = self._written[result].copy()
                np.maximum(self._read[result], self._read[storage], out=self._read[result])

    def _balancing_wedge(
        self, position: Integers, phase: Integers, block: int
    ) -> NDArray[np.bool_]:
        """Rows at the grid's ends that should wait too, so that the first thread has a wedge.

        On a periodic grid it has one already. Without it, two threads lose a tenth of their speed.
        """
        beside_cut = np.count_nonzero((phase == 1) & (self._home(position, phase) == 1))
        count = beside_cut // (2 * block) * block
        rows = np.arange(len(phase))
        waits: NDArray[np.bool_] = (phase == 0) & ((rows < count) | (rows >= len(rows) - count))
        return waits

    def _both_ways(self, thread: Integers) -> Integers:
        return np.stack([thread, self._team - 1 - thread])

    def _home(self, position: Integers, phase: Integers) -> Integers:
        """The thread whose strip has these rows of the grid, in these phases."""
        halves = 2 * self._team * position // math.prod(self._tiling.grid)
        return (halves + phase % 2) // 2 % self._team

    def _position(self, shape: Shape) -> tuple[Integers, Integers]:
        """For each row of a body: the grid's row that it lies at; its front and band, from 1."""
        grid, _, rows, band = self._tiling
        indices = np.indices(shape[:-1]).reshape(len(shape) - 1, -1)[-len(grid) :]
        lengths = shape[-1 - len(grid) : -1]
        scaled = [
            (2 * index + 1) * n // (2 * length)
            for index, n, length in zip(indices, grid, lengths, strict=True)
        ]
        position: Integers = np.ravel_multi_index(scaled, grid)
        return position, 1 + np.stack([position // rows, scaled[-1] // band])

    def _dependences_of(self, body: Body, shared: set[Storage]) -> list[_Dependence]:
        found = {}
        for uses, writes in ((body.reads(), False), (body.writes(), True)):
            for array, mapping in uses:
                storage = storage_of(array)
                if storage not in shared:
                    continue
                count = row_maps.source_row_count(mapping)
                assert mapping is not None
                assert count is not None, "a sweep's dependences are from row to row"
                if storage not in self._written:
                    self._written[storage] = np.zeros((2, count + 1), np.int64)
                    self._read[storage] = np.zeros((2, count + 1), np.int64)
                across_rows = mapping._replace(axes=(*mapping.axes[:-1], _ANY_COLUMNS))
                if across_rows not in self._source_rows:
                    self._source_rows[across_rows] = row_maps.source_rows(mapping)
                rows = self._source_rows[across_rows]
                found[storage, across_rows, writes] = _Dependence(storage, rows, writes)
        return list(found.values())


def _shared_storages(bodies: list[Body], across_steps: bool) -> set[Storage]:
    """The storages through which one body can depend on another, or on itself a step before."""
    written = {storage_of(use.array) for body in bodies for use in body.writes()}
    users = Counter(
        storage for body in bodies for storage in {storage_of(array) for array in body.arrays()}
    )
    if across_steps:
        return {storage for storage in users if written_as(storage) in written}
    return {storage for storage in written if users[storage] > 1}
