"""Barriers stand where the dependences need them. `races` checks those cell by cell."""

import itertools
from dataclasses import replace

import pytest

from revstep.compiler.ir import index_map, movement
from revstep.compiler.ir.node import apply
from revstep.compiler.passes import fuse
from revstep.compiler.passes.barriers import place_barriers
from revstep.compiler.pipeline import CompiledStep
from tests.compiler import races
from tests.compiler.graphs import (
    F64,
    assert_equivalent,
    broadcast,
    param,
    roll,
    state,
    step,
)
from tests.harness.launch_plans import planned_as

U, V = state(13, 17), state(13, 17, number=1)
SINE = apply("sin", U)


def scheduled(graph, backend="c"):
    schedule = CompiledStep(graph, F64, backend, strong_zero=False).forward(True).schedule
    assert_equivalent(graph, schedule)
    races.assert_no_races(schedule, backend)
    return schedule


def without_barrier(schedule, number):
    """The schedule with the barrier after this phase taken out."""
    phases = list(schedule.phases)
    phases[number : number + 2] = [phases[number] + phases[number + 1]]
    return replace(schedule, phases=tuple(phases))


def assert_every_barrier_is_needed(schedule):
    for number in range(len(schedule.phases) - 1):
        with pytest.raises(AssertionError):
            races.assert_no_races(without_barrier(schedule, number), "c")


def sizes(schedule):
    return [len(phase) for phase in schedule.phases]


def test_reading_a_neighbours_store_needs_a_barrier():
    schedule = scheduled(step(roll(SINE, 1) * SINE))
    assert sizes(schedule) == [1, 1]
    assert_every_barrier_is_needed(schedule)


def test_a_run_of_tiny_stages_stays_on_one_thread():
    value = state(37)
    for _ in range(6):
        value = roll(apply("sin", value), 1) * apply("sin", value)
    schedule = scheduled(step(value))
    assert sizes(schedule) == [7]
    assert all(body.division().serial for body in schedule.bodies())


def test_reading_a_sums_operand_needs_a_barrier():
    schedule = scheduled(step(U, ys=[movement.reduce_sum(SINE, U.shape, [0])]))
    assert sizes(schedule) == [1, 1]
    assert_every_barrier_is_needed(schedule)


def test_independent_stages_need_none():
    assert sizes(scheduled(step(SINE, state(5, number=1) * 2))) == [2]


def test_the_fields_of_one_output_need_none(monkeypatch):
    monkeypatch.setattr(fuse, "_SMALL_GRAPH", 0)
    places = [index_map.window((1, 13, 17), {0: (-i, 2)}) for i in range(2)]
    both = movement.disjoint_sum_of(map(movement.reindex, (SINE, apply("cos", V)), places))
    assert sizes(scheduled(step(ys=[both]))) == [2]


def test_reading_ones_own_cells_needs_none(monkeypatch):
    """The last stage reads the first's neighbours, but only its own cells of the second."""
    monkeypatch.setattr(fuse, "_SMALL_GRAPH", 0)
    second = apply("cos", roll(SINE, 1))
    third = apply("exp", V)
    schedule = scheduled(step(roll(second, 1) * third, ys=[third * 2]))
    assert max(sizes(schedule)) > 1
    assert_every_barrier_is_needed(schedule)


def test_overwriting_a_buffer_that_neighbours_read_needs_a_barrier(monkeypatch):
    """The second chain depends on nothing in the first, but takes over its buffer."""
    monkeypatch.setattr(fuse, "_SMALL_GRAPH", 0)
    schedule = scheduled(step(-roll(SINE, 1), -roll(apply("cos", V), 1)))
    assert len(schedule.buffers.offsets) == 1
    assert sizes(schedule) == [1, 1, 1, 1]
    assert_every_barrier_is_needed(schedule)


def test_stages_that_threads_divide_differently_need_a_barrier():
    """With 37 rows and 11 threads, a stage is shared by columns unless it sums along its rows."""
    u = state(37, 64)
    exponential = apply("exp", u)
    graph = step(exponential * broadcast(param(), 37, 64) + roll(apply("detach", u), 1))
    code = CompiledStep(graph, F64, "c", strong_zero=False)
    names = frozenset([("state", 0), ("param", 0)])
    (body,) = code.reverse(names, frozenset(code.results)).kernel.schedule.bodies()
    assert body.division().block

    first, second = scheduled(step(roll(exponential, 1) * exponential)).bodies()
    own = tuple(v for v in second.values if v.op == "load" and v.attrs.map.is_identity())
    for stores, phases in [((), 1), (body.stores[-1:], 2)]:
        reader = replace(second, values=own, stores=stores)
        schedule = place_barriers(replace(code.forward(True).schedule, phases=((first, reader),)))
        assert len(schedule.phases) == phases
        merged = replace(schedule, phases=((first, reader),))
        race = races.find_race(merged, lambda body: races.cpu_owners(body, 11, 4))
        assert (race is not None) == (phases == 2)


@pytest.mark.parametrize("length", [1, 3])
def test_on_a_gpu_every_group_is_a_launch(length):
    *_, value = itertools.accumulate(
        range(length), lambda v, _: roll(apply("sin", v), 1), initial=U
    )
    with planned_as("large"):
        schedule = scheduled(step(value), "triton")
    assert sizes(schedule) == [1] * (length + 1)
    assert races.find_race(without_barrier(schedule, 0), races.gpu_owners()) is not None


@pytest.mark.parametrize(("shift", "phases"), [(0, 1), (1, 2)])
def test_threads_keep_their_columns_of_wide_rows(shift, phases):
    sine = apply("sin", state(11, 521))
    total = movement.sum_of(movement.slices(roll(sine, shift, axis=1), sine.shape, 0))
    schedule = scheduled(step(roll(sine, 1), ys=[total]))
    assert len(schedule.phases) == phases
    assert_every_barrier_is_needed(schedule)


@pytest.mark.parametrize(("axis", "needs_barrier"), [(0, False), (1, True)])
def test_a_sum_of_rows_keeps_the_columns_too(axis, needs_barrier):
    sine = apply("sin", state(11, 521))
    total = movement.reduce_sum(sine, sine.shape, [axis])
    for _ in range(9):
        total = apply("cos", total)
    schedule = scheduled(step(ys=[total]))
    assert (len(schedule.phases) > 1) == needs_barrier
