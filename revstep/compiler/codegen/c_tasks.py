"""Divides a schedule's work among a team of threads, as the tasks of kernels/c/tasks.py.

Each sweep is either taken stage by stage, with the schedule's barriers, or in the tiles of
c_tiles.py. A model of time decides. Its unit is one addition on one cell, about 0.05 ns.
"""

import math

import numpy as np

from revstep.compiler.codegen import c_tiles
from revstep.compiler.codegen.c_traffic import Traffic, barrier_time
from revstep.compiler.ir.schedule import Body, Division, Schedule, Sweep
from revstep.kernels.c import tasks
from revstep.kernels.c.tasks import (
    CALL,
    COLUMNS,
    END_COLUMN,
    END_ROW,
    FIRST_COLUMN,
    FIRST_ROW,
    PHASE,
    SHARE,
    Plan,
    Tasks,
)

_LINE_BYTES = 64

# Threads take columns if they would have fewer rows than this, and unequal counts of them.
_LEAST_ROWS = 4

# A call of a stage.
_TASK_COST = 800


def plan(schedule: Schedule, team: int) -> Plan:
    """The quickest plan, by the model, for a team of this size."""
    planner = _Planner(schedule, team)
    pieces = []
    depth = 1
    start = 0  # of the phases that have no tasks yet
    for sweep in schedule.sweeps:
        tiled = planner.tiled_if_quicker(sweep)
        if tiled is not None:
            pieces += [planner.stage_by_stage(range(start, sweep.phases.start)), tiled.tasks]
            depth, start = tiled.depth, sweep.phases.stop
    pieces.append(planner.stage_by_stage(range(start, len(schedule.phases))))

    phases = 0
    for piece in pieces:
        piece[:, PHASE] += phases
        phases = piece[:, PHASE].max(initial=phases - 1) + 1
    is_tiled = len(pieces) > 1
    return Plan(depth, team, np.concatenate(pieces), is_tiled or not schedule.threads_keep_apart)


def divided(division: Division, team: int, line: int) -> Tasks:
    """A task for each thread that has a part of a stage. `line` counts a cache line's cells."""
    rows, width, block, serial, by_columns = division
    ends = np.arange(team + 1)
    parts = np.zeros((team, COLUMNS), np.int64)
    parts[:, SHARE] = ends[:-1]
    parts[:, END_ROW], parts[:, END_COLUMN] = rows, width
    if serial:
        return parts[:1]
    if block or (not by_columns and (rows >= _LEAST_ROWS * team or rows % team == 0)):
        cuts = rows // max(1, block) * ends // team * max(1, block)
        parts[:, FIRST_ROW], parts[:, END_ROW] = cuts[:-1], cuts[1:]
    else:
        cuts = np.minimum(math.ceil(width / line) * ends // team * line, width)
        parts[:, FIRST_COLUMN], parts[:, END_COLUMN] = cuts[:-1], cuts[1:]
    has_cells: Tasks = parts[cuts[:-1] < cuts[1:]]
    return has_cells


class _Planner:
    """Makes and weighs the tasks of one schedule, for one size of team."""

    def __init__(self, schedule: Schedule, team: int) -> None:
        self._schedule = schedule
        self._team = team
        self._calls = {body: number for number, body in enumerate(schedule.bodies())}
        self._cell_costs = np.array([body.cell_cost() for body in self._calls])
        self._parts: dict[Division, Tasks] = {}

    def stage_by_stage(self, phases: range) -> Tasks:
        """The tasks of some of the schedule's phases, which are numbered from 0."""
        return tasks.merged(
            self._whole(body, number - phases.start)
            for number in phases
            for body in self._schedule.phases[number]
        )

    def tiled_if_quicker(self, sweep: Sweep) -> Plan | None:
        """The plan of a sweep in tiles, if that beats taking it stage by stage."""
        bodies = [body for number in sweep.phases for body in self._schedule.phases[number]]
        by_rows = {self._calls[body]: body for body in bodies if body.has_rows()}
        riders = [self._whole(body, 0) for body in bodies if not body.has_rows()]
        traffic = Traffic(list(by_rows.values()), sweep, self._team, self._schedule.dtype)
        tiling = traffic.best_tiling()
        if tiling is None:
            return None
        tiles = tasks.merged([*riders, c_tiles.tiled(by_rows, tiling, self._team)])
        in_tiles = self._time(tiles) / tiling.depth + traffic.time(tiling)
        by_stage = self._time(self.stage_by_stage(sweep.phases)) + traffic.time(None)
        return Plan(tiling.depth, self._team, tiles) if in_tiles < by_stage else None

    def _whole(self, body: Body, phase: int) -> Tasks:
        division = body.division()
        if division not in self._parts:
            line = _LINE_BYTES // self._schedule.dtype.itemsize
            self._parts[division] = divided(division, self._team, line)
        parts = self._parts[division].copy()
        parts[:, PHASE], parts[:, CALL] = phase, self._calls[body]
        return parts

    def _time(self, work: Tasks) -> float:
        """That of arithmetic, calls and barriers. A phase lasts as long as its largest share."""
        rows = work[:, END_ROW] - work[:, FIRST_ROW]
        cells = rows * (work[:, END_COLUMN] - work[:, FIRST_COLUMN])
        costs = cells * self._cell_costs[work[:, CALL]] + _TASK_COST
        phases = int(work[:, PHASE].max()) + 1
        shares = np.bincount(
            work[:, PHASE] * self._team + work[:, SHARE], costs, phases * self._team
        )
        barriers = phases * barrier_time(self._team)
        return float(shares.reshape(phases, self._team).max(1).sum()) + barriers
