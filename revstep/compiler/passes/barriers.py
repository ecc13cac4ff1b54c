"""Places the barriers of a step on a CPU, where threads share each body's cells.

A thread takes the same cells of every body that is divided in the same way. If two such bodies use
an array through the same index map, each thread meets only its own cells of it, in program order.
So it does if both are divided by columns, and use the array's own column in any of its rows. Any
other two uses of an array, of which one writes, have a barrier between them. The exception is two
writes to an output, whose parts are disjoint.
"""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from revstep.compiler.ir import index_map
from revstep.compiler.ir.arrays import Array, Kind
from revstep.compiler.ir.index_map import IndexMap
from revstep.compiler.ir.schedule import Body, Division, Schedule


class _SharedUse(NamedTuple):
    """A read or write of an array, with all that decides which thread touches which cell."""

    array: Array
    map: IndexMap | None
    division: Division
    writes: bool


def place_barriers(schedule: Schedule) -> Schedule:
    """The same bodies in the same order, with a barrier only where the next one needs it."""
    phases: list[list[Body]] = [[]]
    pending: dict[Array, set[_SharedUse]] = defaultdict(set)  # since the last barrier
    for body in schedule.bodies():
        uses = _uses(body)
        if any(_may_race(earlier, use) for use in uses for earlier in pending[use.array]):
            phases.append([])
            pending.clear()
        phases[-1].append(body)
        for use in uses:
            pending[use.array].add(use)
    return replace(schedule, phases=tuple(map(tuple, phases)))


def _uses(body: Body) -> list[_SharedUse]:
    division = body.division()
    reads = [_SharedUse(*use, division, writes=False) for use in body.reads()]
    return reads + [_SharedUse(*use, division, writes=True) for use in body.writes()]


def _may_race(first: _SharedUse, second: _SharedUse) -> bool:
    """Whether two uses of one array may touch a cell from two threads, and one of them write it."""
    if not (first.writes or second.writes):
        return False
    return not (_stay_on_one_thread(first, second) or _write_disjoint_parts(first, second))


def _stay_on_one_thread(first: _SharedUse, second: _SharedUse) -> bool:
    """One of them writes, so a map that they share gives each cell of the array to one thread."""
    if _keeps_to_own_columns(first) and _keeps_to_own_columns(second):
        return first.division.width == second.division.width
    return first.map is not None and (first.map, first.division) == (second.map, second.division)


def _keeps_to_own_columns(use: _SharedUse) -> bool:
    """Whether threads take columns, and each cell uses the array's column of the same number."""
    if use.map is None or not use.division.by_columns:
        return False
    if use.map.source[-1:] != (use.division.width,):
        return False
    return use.map.axes[-1] == index_map.identity(use.map.source).axes[-1]


def _write_disjoint_parts(first: _SharedUse, second: _SharedUse) -> bool:
    """Each cell of an output is written once in a step. Only scratch is written again."""
    return first.writes and second.writes and first.array.kind is not Kind.SCRATCH
