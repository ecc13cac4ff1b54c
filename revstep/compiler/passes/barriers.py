"""Places the barriers of a step on a CPU, where threads share each body's cells.

A thread takes the same cells of every body that is divided in the same way. If two such bodies use
an array through the same index map, each thread meets only its own cells of it, in program order.
So it does if both are divided by columns, and use the array's own column in any of its rows. Any
other two uses of an array, of which one writes, have a barrier between them. The exception is two
writes to an output, whose parts are disjoint. Maps that differ only in their fixed indices count as
one, since they reach the same cells or none in common.

A run of phases that each take less time than their barrier becomes one phase, on one thread.
An inner loop has barriers of its own, and so is a phase by itself.
"""

import itertools
import math
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from revstep.compiler.ir import index_map
from revstep.compiler.ir.arrays import CARRIED, Array, Kind
from revstep.compiler.ir.index_map import IndexMap
from revstep.compiler.ir.schedule import Body, Division, Schedule

# A phase is tiny below this many additions. So many in a row are worth their data's move.
_TINY_WORK = 10_000
_LEAST_RUN = 4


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
        is_beside_loop = bool(phases[-1]) and any(other.loop for other in (body, phases[-1][-1]))
        races = (_may_race(earlier, use) for use in uses for earlier in pending[use.array])
        if is_beside_loop or any(races):
            phases.append([])
            pending.clear()
        phases[-1].append(body)
        for use in uses:
            pending[use.array].add(use)
    merged: list[tuple[Body, ...]] = []
    for is_tiny, group in itertools.groupby(phases, _is_tiny):
        run = list(group)
        if is_tiny and len(run) >= _LEAST_RUN:
            merged.append(tuple(replace(body, serial=True) for phase in run for body in phase))
        else:
            merged += map(tuple, run)
    return replace(schedule, phases=tuple(merged))


def find_independent_steps(schedule: Schedule) -> Schedule:
    """Sets `threads_keep_apart` if no thread touches what another does, from step to step too."""
    if len(schedule.phases) > 1 or schedule.loops():
        return schedule
    by_array: dict[Array, set[_SharedUse]] = defaultdict(set)
    for use in (use for body in schedule.bodies() for use in _uses(body)):
        array = use.array._replace(kind=CARRIED.get(use.array.kind, use.array.kind))
        by_array[array].add(use._replace(array=array))
    pairs = (pair for uses in by_array.values() for pair in itertools.combinations(uses, 2))
    is_serial = all(body.division().serial for body in schedule.bodies())
    keep_apart = is_serial or not any(itertools.starmap(_may_race, pairs))
    return replace(schedule, threads_keep_apart=keep_apart)


def _is_tiny(phase: list[Body]) -> bool:
    """Whether it is not worth sharing. A body with rows can join a sweep, and need no barrier."""
    if any(body.has_rows() or not _has_known_cost(body) for body in phase):
        return False
    return sum(math.prod(body.shape) * body.cell_cost() for body in phase) < _TINY_WORK


def _has_known_cost(body: Body) -> bool:
    if body.cumsums or body.loop:
        return False
    return all(value.op != "load_segment_sum" for value in body.values)


def _uses(body: Body) -> list[_SharedUse]:
    division = body.division()
    return [
        _SharedUse(array, mapping and _in_any_slab(mapping), division, writes)
        for uses, writes in ((body.reads(), False), (body.writes(), True))
        for array, mapping in uses
    ]


def _in_any_slab(mapping: IndexMap) -> IndexMap:
    return mapping._replace(fixed=(0,) * len(mapping.fixed)) if any(mapping.fixed) else mapping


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
