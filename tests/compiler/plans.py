"""Checks a CPU's plan of tasks against the order of the plain loop, cell by cell.

It shares no reasoning with the planner. Any two uses of a cell, of which one writes, must be in
different phases or in one share, and in the order of the steps and their stages.
"""

import math
from collections import defaultdict

import numpy as np

from revstep.compiler.ir import index_map
from revstep.compiler.ir.arrays import Access, Kind

# Each kind that is one of a pair of buffers, with the pair and the turn that it has at step 0.
PAIRS = {
    Kind.STATE: ("state", 0),
    Kind.NEXT: ("state", 1),
    Kind.NEXT_GRAD: ("cotangent", 0),
    Kind.STATE_GRAD: ("cotangent", 1),
}


def moments(bodies, plan):
    """By level and call: the phase, the share and the task's number at each cell."""
    found = {
        (level, call): np.full((math.prod(body.shape[:-1]), *body.shape[-1:], 1, 3), -1)
        for level in range(plan.depth)
        for call, body in enumerate(bodies)
    }
    for number, (phase, share, call, level, top, bottom, left, right) in enumerate(plan.tasks):
        cells = found[level, call][top:bottom, left:right]
        assert (cells == -1).all(), "a cell is computed twice"
        cells[...] = phase, share, number
    assert all((cells >= 0).all() for cells in found.values()), "a cell is never computed"
    return {key: cells.reshape(-1, 3) for key, cells in found.items()}


def memory(array, level):
    if array.kind in PAIRS:
        pair, turn = PAIRS[array.kind]
        return pair, array.number, (turn + level) % 2
    return array


def touches(use, when):
    """The cells of an array that a use touches, with a moment for each. A cell may repeat."""
    if use.map is None:
        when = np.unique(when, axis=0)
        cells = np.arange(math.prod(use.array.shape))
        return cells.repeat(len(when)), np.tile(when, (len(cells), 1))
    cells = index_map.source_cells(use.map).numpy().ravel()
    if Access(*use).is_reducing():  # a whole block of rows adds to one sum
        cells = cells // (Access(*use).rows_per_sum() * use.map.source[-1])
    return cells[cells >= 0], when[cells >= 0]


def is_ordered(earlier, later):
    """Whether each touch of `earlier` surely precedes those of `later` that are of its cell."""
    size = 1 + max(earlier[0].max(initial=0), later[0].max(initial=0))
    cells, when = later
    for phase, share in np.unique(earlier[1][:, :2], axis=0):
        own = (earlier[1][:, 0] == phase) & (earlier[1][:, 1] == share)
        last = np.full(size, -1)
        np.maximum.at(last, earlier[0][own], earlier[1][own, 2])
        follows = (when[:, 0] == phase) & (when[:, 1] == share) & (when[:, 2] > last[cells])
        if ((last[cells] >= 0) & ~follows & (when[:, 0] <= phase)).any():
            return False
    return True


def find_disorder(schedule, plan):
    """The first array that a plan may use out of order, or None."""
    bodies = schedule.bodies()
    history = defaultdict(list)
    for (level, call), when in moments(bodies, plan).items():
        uses = [(use, False) for use in bodies[call].reads()]
        uses += [(use, True) for use in bodies[call].writes()]
        new = []
        for use, writes in uses:
            if use.array.kind in (Kind.TABLE, Kind.PARAM, Kind.X):
                continue
            touched, place = touches(use, when), memory(use.array, level)
            for earlier, wrote in history[place]:
                if (wrote or writes) and not is_ordered(earlier, touched):
                    return use.array
            new.append((place, touched, writes))
        for place, touched, writes in new:
            history[place].append((touched, writes))
    return None
