"""Which stages make a sweep, and that its tiles keep every dependence. `plans` checks those."""

import numpy as np
import pytest

from revstep.compiler.codegen import c_tasks, c_tiles
from revstep.compiler.codegen.c_tiles import Tiling
from revstep.compiler.ir import index_map, movement
from revstep.compiler.ir.arrays import Kind
from revstep.compiler.ir.index_map import Segment
from revstep.compiler.ir.node import apply
from revstep.compiler.pipeline import CompiledStep
from revstep.kernels.c import tasks
from revstep.kernels.c.tasks import END_ROW, FIRST_ROW, PHASE, SHARE, Plan
from tests.compiler import plans
from tests.compiler.graphs import F64, broadcast, param, roll, state, step, window

N = 23
U, V = state(N, 5), state(N, 5, number=1)
CUBE = state(13, 12, 17)
SQUARE = state(N, N)
SWAP = index_map.permutation(SQUARE.shape, [1, 0])
TURN = index_map.from_strides((11, 9), (9, 1), (9, 11), (1, 9), 0)
FLIP = index_map.along_axes(U.shape, {0: (N, [Segment(0, N, N - 1, -1)])})
SPREAD = index_map.along_axes(U.shape, {0: (N, [Segment(0, N, 0, 1, period=2)])})


def sin(field):
    return apply("sin", field)


GRAPHS = {
    "pointwise": step(U * 2),
    "periodic": step(roll(U, 1) * roll(U, -2)),
    "bounded": step(U * window(U, -2, N) * window(U, 1, N)),
    "three stages": step(roll(sin(roll(sin(U), 1) * V), -1) * U, window(sin(V), 1, N)),
    "leaves swapped": step(roll(V, 1), roll(sin(U), -1)),
    "staggered": step(U * window(sin(window(U, 1, N - 1)), -1, N) * window(U, 1, N)),
    "flipped": step(U * movement.reindex(U, FLIP)),
    "spread": step(U * movement.reindex(U, SPREAD)),
    "three axes": step(
        roll(sin(roll(CUBE, 1) * broadcast(param(), *CUBE.shape)), 1, axis=1) * CUBE
    ),
}


def schedules(graph):
    code = CompiledStep(graph, F64, "c", strong_zero=False)
    names = frozenset(code.results)
    return code.forward(True).schedule, code.reverse(
        names | {(Kind.PARAM, 0)}, names
    ).kernel.schedule


def in_tiles(schedule, team, depth, rows, band=None):
    (sweep,) = schedule.sweeps
    assert sweep.spans_steps
    grid = schedule.bodies()[-1].shape[:-1]
    tiling = Tiling(grid, depth, rows, band or grid[-1])
    tiles = c_tiles.tiled(dict(enumerate(schedule.bodies())), tiling, team)
    return Plan(depth, team, tasks.merged([tiles]))


@pytest.mark.parametrize(
    ("team", "depth", "rows", "band"), [(1, 4, 3, 5), (2, 3, 2, 0), (7, 3, 9, 4)]
)
@pytest.mark.parametrize("name", GRAPHS)
def test_tiles_keep_every_dependence(name, team, depth, rows, band):
    for schedule in schedules(GRAPHS[name]):
        assert plans.find_disorder(schedule, in_tiles(schedule, team, depth, rows, band)) is None


def test_a_row_that_all_read_holds_all_back():
    schedule, _ = schedules(step(U * broadcast(window(U, 0, 1), N, 5)))
    assert plans.find_disorder(schedule, in_tiles(schedule, 3, 4, 2)) is None


def test_the_check_sees_a_missing_barrier_and_a_task_out_of_turn():
    schedule, _ = schedules(GRAPHS["periodic"])
    plan = in_tiles(schedule, 2, 3, 2)
    assert plans.find_disorder(schedule, plan._replace(tasks=plan.tasks[::-1])) is not None
    plan.tasks[:, PHASE] = 0
    assert plans.find_disorder(schedule, plan) is not None


@pytest.mark.parametrize(
    ("name", "reach"),
    [("pointwise", 0), ("bounded", 2), ("staggered", 1)],
)
def test_the_reach_of_a_sweep(name, reach):
    assert [sweep.reach for sweep in schedules(GRAPHS[name])[0].sweeps] == [(reach,)]


@pytest.mark.parametrize(
    "graph",
    [
        step(movement.reindex(SQUARE, SWAP)),
        step(roll(state(N), 1)),
        step(state(N, 9, 5), ys=[movement.reduce_sum(state(N, 9, 5), (N, 9, 5), [0])]),
        step(movement.reindex(movement.reshape(state(9, 11), (11, 9)), TURN)),
    ],
    ids=["transposed", "one axis", "a sum", "reshaped"],
)
def test_other_steps_are_taken_one_at_a_time(graph):
    schedule = CompiledStep(graph, F64, "c", strong_zero=False).forward(True).schedule
    assert not any(sweep.spans_steps for sweep in schedule.sweeps)
    for team in (1, 3):
        assert plans.find_disorder(schedule, c_tasks.plan(schedule, team)) is None


@pytest.mark.parametrize("team", [2, 16, 128])
def test_a_large_grid_is_shared_evenly_with_few_barriers(team):
    u = state(8192, 2048)
    for schedule in schedules(step(roll(sin(roll(sin(u), 1) * u), -1) * u)):
        plan = c_tasks.plan(schedule, team)
        assert len(schedule.phases) > 1
        assert plan.phases <= 2
        rows = np.bincount(plan.tasks[:, SHARE], plan.tasks[:, END_ROW] - plan.tasks[:, FIRST_ROW])
        assert len(rows) == team
        assert rows.max() < 1.05 * rows.mean()
