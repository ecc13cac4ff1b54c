"""Joins phases into one launch, where no program would read what another one writes.

A program can wait for its own threads, but not for other programs. So phases can be joined if one
program takes all their cells, as on a small grid or at the top of a sum's tree. They also can if
their grids have an axis whose entries never meet, as an ensemble's members or a batch of small
grids do not: each program then takes a share of those entries.

In a time loop, one program may be many steps ahead of another. So it must keep to its own entries
in the state and its cotangents too, and not only in what a step passes from stage to stage.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

from revstep.compiler.codegen import tiling
from revstep.compiler.ir import index_map, loads
from revstep.compiler.ir.arrays import CARRIED, Access, Array, Kind
from revstep.compiler.ir.blocks import BlockStore
from revstep.compiler.ir.index_map import Segment, Shape
from revstep.compiler.ir.indexed import IndexedStore
from revstep.compiler.ir.loads import (
    ComputedGather,
    ComputedScatter,
    GatherLoad,
    Indirect,
    PartialReductionLoad,
    SegmentSumLoad,
    SlotLoad,
    SlotStore,
)
from revstep.compiler.ir.node import topological
from revstep.compiler.ir.schedule import Body, JoinedPhases, Schedule
from revstep.compiler.passes import launch_costs

_Phases: TypeAlias = Sequence[Sequence[Body]]


def carried_kinds(schedule: Schedule) -> set[Kind]:
    """The kinds of array in which a step reads what the one before has written."""
    written = {use.array.kind for body in schedule.bodies() for use in body.writes()}
    return {kind for kind, source in CARRIED.items() if source in written}


def join_whole_step(schedule: Schedule) -> Schedule | None:
    """All the main phases joined, so that the steps can be too, if that is possible and pays."""
    numbers = schedule.main_phases
    phases = schedule.phases[numbers.start :]
    if not phases or _values(phases) > launch_costs.MOST_JOINED_VALUES:
        return None
    ways = [JoinedPhases(numbers), *_by_entries(schedule)]
    best = min(ways, key=lambda joined: _joined_time(phases, joined))
    apart = sum(map(_launched_time, phases)) + len(phases) * launch_costs.HOST
    return replace(schedule, joined=(best,)) if _joined_time(phases, best) <= apart else None


def join_small_phases(schedule: Schedule) -> Schedule:
    """Joins each stretch of phases that one program takes faster than launches would."""
    if schedule.has_time_loop:
        return schedule
    stretches = [range(0)]
    for number, phase in enumerate(schedule.phases):
        if _joined_time([phase], JoinedPhases(range(1))) >= _launched_time(phase):
            continue
        last = stretches[-1]
        values = _values(schedule.phases[last.start : number + 1])
        if last.stop == number and values <= launch_costs.MOST_JOINED_VALUES:
            stretches[-1] = range(last.start, number + 1)
        else:
            stretches.append(range(number, number + 1))
    # All the phases together would be taken for a time loop, which has been ruled out.
    joined = [JoinedPhases(r) for r in stretches if 1 < len(r) < len(schedule.phases)]
    return replace(schedule, joined=tuple(joined))


def _values(phases: _Phases) -> int:
    return sum(len(body.values) for phase in phases for body in phase)


def _launched_time(phase: Sequence[Body]) -> float:
    total = sum(math.prod(body.shape) * body.cell_cost() for body in phase)
    longest = max(body.cell_cost() for body in phase)
    return launch_costs.LAUNCH + max(longest, total / launch_costs.CARD_THREADS)


def _joined_time(phases: _Phases, joined: JoinedPhases) -> float:
    waits = work = 0.0
    for body in (body for phase in phases for body in phase):
        tiles = tiling.choose_joined(body, joined)
        waits += tiles.tiles * launch_costs.TILE
        work += tiles.tiles * math.ceil(tiles.cells / tiling.JOINED_THREADS) * body.cell_cost()
        sums_by_tile = any(isinstance(t, Access) and t.is_reducing() for t, _ in body.stores)
        if sums_by_tile and joined.programs * tiles.tiles > tiling.most_tiles(body.shape):
            return math.inf
    threads = joined.programs * tiling.JOINED_THREADS
    return max(waits + work, threads * work / launch_costs.CARD_THREADS)


def _by_entries(schedule: Schedule) -> Iterator[JoinedPhases]:
    """The ways to give each program a share of an axis, with about a cell for each thread."""
    numbers = schedule.main_phases
    bodies = [body for number in numbers for body in schedule.phases[number]]
    is_shared = _shared_arrays(schedule)
    for entries in sorted(set.intersection(*(set(body.shape) for body in bodies))):
        largest = max(math.prod(body.shape) for body in bodies) // entries
        share = max(1, tiling.JOINED_THREADS // tiling.power_of_two(largest))
        joined = JoinedPhases(numbers, entries, share)
        if joined.programs == 1:
            continue
        if all(_all_local(_accesses(body), body.shape, joined, is_shared) for body in bodies):
            yield joined


def _shared_arrays(schedule: Schedule) -> Callable[[Array], bool]:
    """The test for the arrays through which one stage or step passes values to another."""
    kinds = carried_kinds(schedule)
    kinds |= {CARRIED[kind] for kind in kinds}
    read = {use.array for body in schedule.bodies() for use in body.reads()}
    passed = read.intersection(use.array for body in schedule.bodies() for use in body.writes())
    return lambda array: array in passed or (array.kind in kinds and array not in schedule.counters)


def _accesses(body: Body) -> list[object]:
    return [*(value.attrs for value in body.values), *(target for target, _ in body.stores)]


def _all_local(
    accesses: Iterable[object],
    grid: Shape,
    joined: JoinedPhases,
    is_shared: Callable[[Array], bool],
) -> bool:
    """Whether each cell of a grid touches shared arrays only within its own entry."""
    for access in accesses:
        if isinstance(access, PartialReductionLoad):  # the other terms lie along another axis
            access = access.first
        if isinstance(access, Access):
            is_local = not is_shared(access.array) or _follows_entries(access, grid, joined)
        elif isinstance(access, ComputedGather | ComputedScatter):
            operands = [node.attrs for node in topological([access.operand])]
            if _has_batch(access, grid, joined):
                is_local = _all_local(operands, access.operand_shape, joined, is_shared)
            else:  # it may reach any entry, which a grid with no axis of entries stands for
                is_local = _all_local(operands, (), joined, is_shared)
        elif isinstance(access, GatherLoad | SlotLoad | SegmentSumLoad | SlotStore):
            shared = filter(is_shared, loads.arrays_of(access))
            has_batch = _has_batch(access, grid, joined)
            is_local = all(has_batch and _starts_with_entries(a.shape, joined) for a in shared)
        elif isinstance(access, Indirect):
            is_local = not any(map(is_shared, loads.arrays_of(access)))
        else:
            is_local = not isinstance(access, BlockStore | IndexedStore)
        if not is_local:
            return False
    return True


def _follows_entries(access: Access, grid: Shape, joined: JoinedPhases) -> bool:
    """Whether the cells of entry i reach those of the array's entry i, under whatever shape."""
    array, mapping = access
    if joined.entries not in grid or joined.entries not in array.shape:
        return False
    source_axis, segments = mapping.axes[joined.axis_of(grid)]
    if source_axis is None or segments != (Segment(0, joined.entries, 0, 1),):
        return False
    stride = index_map.strides(array.shape)[joined.axis_of(array.shape)]
    is_whole_axis = mapping.source[source_axis] == joined.entries
    return is_whole_axis and index_map.strides(mapping.source)[source_axis] == stride


def _has_batch(
    access: ComputedGather | ComputedScatter | GatherLoad | SlotLoad | SegmentSumLoad | SlotStore,
    grid: Shape,
    joined: JoinedPhases,
) -> bool:
    """Whether an indirect access does the same for each of the entries."""
    return access.batch_axes > 0 and grid[:1] == (joined.entries,)


def _starts_with_entries(shape: Shape, joined: JoinedPhases) -> bool:
    return len(shape) > 1 and shape[0] == joined.entries
