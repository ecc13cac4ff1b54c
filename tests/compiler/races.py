"""Checks a schedule's barriers against its dependences, cell by cell.

It shares no reasoning with the passes. It lists the cells that each thread reads and writes in each
phase, and looks for one that a thread writes and another touches.
"""

import itertools
import math
from collections import defaultdict

import torch

from revstep.compiler.codegen import c_tasks
from revstep.compiler.ir import index_map
from revstep.compiler.ir.arrays import Kind
from revstep.kernels.c.tasks import END_COLUMN, END_ROW, FIRST_COLUMN, FIRST_ROW, SHARE


def cpu_owners(body, team, line):
    """The thread that takes each cell of a body, when it is not part of a sweep in tiles."""
    rows, width, *_ = body.division()
    owners = torch.full((rows, width), -1)
    for task in c_tasks.divided(body.division(), team, line):
        owners[task[FIRST_ROW] : task[END_ROW], task[FIRST_COLUMN] : task[END_COLUMN]] = task[SHARE]
    return owners.reshape(body.shape)


def gpu_owners():
    """On a GPU any two cells, of one body or of two, may be different threads'."""
    firsts = itertools.count(step=2**32)
    return lambda body: next(firsts) + torch.arange(math.prod(body.shape)).reshape(body.shape)


def find_race(schedule, owners_of):
    """The first array with a cell that two threads use between barriers, and one writes."""
    for phase in schedule.phases:
        touches = defaultdict(list)
        for body in phase:
            owners = owners_of(body)
            for uses, writes in ((body.reads(), False), (body.writes(), True)):
                for use in uses:
                    if use.array.kind is not Kind.TABLE:
                        touches[use.array].append((writes, *_cells(use, owners, writes)))
        for array, uses in touches.items():
            if _has_race(uses):
                return array
    return None


def _cells(use, owners, writes):
    """The cells that a use touches, each with the thread that does."""
    if use.map is not None:
        cells = index_map.source_cells(use.map)
        return cells[cells >= 0], owners[cells >= 0]
    every = torch.arange(math.prod(use.array.shape))
    if writes:  # to places that a table keeps distinct, from threads that are unknown
        return every, torch.full_like(every, -1)
    # Any thread may read any cell. Two of them stand for all.
    return every.repeat(2), torch.stack([owners.min(), owners.max()]).repeat_interleave(len(every))


def _has_race(uses):
    cells, threads = (torch.cat([use[i] for use in uses]) for i in (1, 2))
    written = torch.cat([cells for writes, cells, _ in uses if writes] or [cells[:0]])
    if not len(written):
        return False
    blank = torch.zeros(int(cells.max()) + 1, dtype=torch.int64)
    lowest, highest = (
        blank.scatter_reduce(0, cells, threads, how, include_self=False) for how in ("amin", "amax")
    )
    return bool((lowest != highest)[written].any())


def assert_no_races(schedule, backend):
    if backend == "triton":
        assert find_race(schedule, gpu_owners()) is None
        return
    for team, lanes in ((2, 4), (3, 2), (7, 8)):
        race = find_race(schedule, lambda body, t=team, n=lanes: cpu_owners(body, t, n))
        assert race is None, f"{race}, on {team} threads"
