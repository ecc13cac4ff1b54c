"""The targets: the passes, costs and emitter that the pipeline uses for each back end."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

from revstep.compiler.codegen import c, triton
from revstep.compiler.codegen.code import Code
from revstep.compiler.ir.graph import Graph
from revstep.compiler.ir.index_map import IndexMap, Shape
from revstep.compiler.ir.labels import Labels
from revstep.compiler.ir.schedule import Schedule, StagedGraph
from revstep.compiler.passes import rolling
from revstep.compiler.passes.barriers import find_independent_steps, place_barriers
from revstep.compiler.passes.columns import divide_by_columns
from revstep.compiler.passes.expand import (
    expand_cumsums,
    expand_reductions,
    expand_scatter_adds,
    expand_scatters,
    inline_points,
    slice_csr_gathers,
    store_cumsums,
    sum_by_cell,
)
from revstep.compiler.passes.extents import find_streamed
from revstep.compiler.passes.fusion_costs import Costs
from revstep.compiler.passes.inline_stages import inline_stages
from revstep.compiler.passes.join import join_small_phases
from revstep.compiler.passes.loop_launches import plan_loop_launches
from revstep.compiler.passes.order import order_for_launches, order_for_locality
from revstep.compiler.passes.overlap import overlap_steps
from revstep.compiler.passes.program_reductions import reduce_in_programs
from revstep.compiler.passes.rolled_stores import store_rolled
from revstep.compiler.passes.row_reductions import reduce_in_rows
from revstep.compiler.passes.slabs import store_stacks
from revstep.compiler.passes.split_stages import split_stages
from revstep.compiler.passes.sweeps import find_sweeps
from revstep.compiler.passes.time_loops import find_time_loop
from revstep.core.backends import Backend


@dataclass(frozen=True)
class Target:
    """All in which the pipeline differs from one back end to another.

    Attributes:
        needs_long_rows: It vectorises along the last axis only, so `lay_out` may transpose.
        accumulator_shape: The shape in which the cotangents of a parameter's read are summed.
        sums_by_tile: How it groups those into partial sums depends on all else that a stage does.
        follows_tracks: The host finds every address, so a leaf can stay wherever it lies.
        expand: The passes that leave only operations that its stages can carry out.
        costs: What `fuse` weighs against computing a value again.
        order: The passes that merge, order and group the stages.
        padded_bytes: The room that an array of scratch takes, given its size.
        plan: The passes that complete the schedule.
        plan_inner: Those that complete the schedule of an inner loop's body.
        emit: Its emitter.
    """

    needs_long_rows: bool
    accumulator_shape: Callable[[IndexMap], Shape]
    sums_by_tile: bool
    follows_tracks: bool
    expand: tuple[Callable[[Graph], Graph], ...]
    costs: Costs
    order: tuple[Callable[[StagedGraph], StagedGraph], ...]
    padded_bytes: Callable[[int], int]
    plan: tuple[Callable[[Schedule], Schedule], ...]
    plan_inner: tuple[Callable[[Schedule], Schedule], ...]
    emit: Callable[[Schedule, Labels | None], Code]


def roll_up(schedule: Schedule) -> Schedule:
    """`rolling.roll_up`, for C. A GPU is better served by one long launch."""
    return rolling.roll_up(schedule, c.padded_bytes)


def _unless_it_has_loops(plan: Callable[[Schedule], Schedule]) -> Callable[[Schedule], Schedule]:
    """A pass that would have one launch serve several steps, which no inner loop's can."""

    @functools.wraps(plan)
    def guarded(schedule: Schedule) -> Schedule:
        return schedule if schedule.loops() else plan(schedule)

    return guarded


_PLAN_LAUNCHES = (
    _unless_it_has_loops(find_time_loop),
    join_small_phases,
    _unless_it_has_loops(overlap_steps),
    plan_loop_launches,
)

TARGETS: dict[Backend, Target] = {
    "c": Target(
        needs_long_rows=True,
        accumulator_shape=c.accumulator_shape,
        sums_by_tile=False,
        follows_tracks=False,
        expand=(
            store_stacks,
            reduce_in_rows,
            expand_reductions,
            sum_by_cell,
            slice_csr_gathers,
            expand_scatters,
            expand_scatter_adds,
            store_cumsums,
        ),
        costs=Costs(
            load=1, store=6, stage=600, hidden=0, hidden_alone=0, most_streams=10, border=0.05
        ),
        order=(split_stages, store_rolled, order_for_locality),
        padded_bytes=c.padded_bytes,
        plan=(roll_up, divide_by_columns, find_streamed, place_barriers, find_sweeps),
        plan_inner=(
            roll_up,
            divide_by_columns,
            place_barriers,
            find_sweeps,
            find_independent_steps,
        ),
        emit=c.emit,
    ),
    "triton": Target(
        needs_long_rows=False,
        accumulator_shape=triton.accumulator_shape,
        sums_by_tile=True,
        follows_tracks=True,
        expand=(
            store_stacks,
            expand_cumsums,
            inline_points,
            reduce_in_programs,
            expand_reductions,
            expand_scatters,
            expand_scatter_adds,
        ),
        costs=Costs(
            load=0,
            store=6,
            stage=0,
            hidden=6,
            hidden_alone=28,
            most_streams=math.inf,
        ),
        order=(split_stages, inline_stages, order_for_launches),
        padded_bytes=triton.padded_bytes,
        plan=_PLAN_LAUNCHES,
        plan_inner=_PLAN_LAUNCHES,
        emit=triton.emit,
    ),
}
