"""Step tables, their bindings, and the flushes that fall in them."""

import itertools

import numpy as np
import pytest
import torch

from revstep.kernels import accumulators, step_table
from revstep.kernels.advection import c_routines
from revstep.kernels.advection.problem import ParamFlags, Problem
from revstep.kernels.step_table import CODE, FORWARD, SOURCE, TARGET, TIME, Binding, Track
from revstep.tape import schedule

SCHEDULES = [(1, 1), (2, 1), (9, 1), (31, 2), (100, 5), (40, 39)]


def test_recorded_steps_run_through_the_slots_and_end_in_the_pair():
    rows = step_table.forward(5, 3, recorded=True)
    assert rows[:, [TIME, SOURCE, TARGET]].tolist() == [[5, 0, 1], [6, 1, 2], [7, 2, -1]]
    assert step_table.reverse(5, 3)[:, [TIME, SOURCE]].tolist() == [[7, 2], [6, 1], [5, 0]]


def test_a_table_is_the_callers_own():
    step_table.forward(0, 3, recorded=False)[:] = 9
    assert step_table.forward(0, 3, recorded=False)[:, SOURCE].tolist() == [-1, -2, -1]


@pytest.mark.parametrize("start", [0, 7])
@pytest.mark.parametrize(("steps", "slots"), SCHEDULES)
def test_every_step_of_a_schedule_finds_its_own_state(steps, slots, start):
    time_at, reversed_times = {0: start}, []
    for row in step_table.from_runs(start, schedule.runs(steps, slots)):
        assert time_at[row[SOURCE]] == row[TIME]
        if row[CODE] == FORWARD:
            time_at[row[TARGET]] = row[TIME] + 1
        else:
            reversed_times.append(row[TIME])
    assert reversed_times == list(reversed(range(start, start + steps)))
    assert max(time_at) <= slots


@pytest.mark.parametrize(("steps", "slots"), SCHEDULES)
def test_the_c_twin_makes_the_same_table(steps, slots):
    problem = Problem(torch.Size((3, 5)), torch.float64, ParamFlags(u=True, kappa=True, dt=True))
    runs = schedule.runs(steps, slots)
    for part in (runs, runs[len(runs) // 2 :]):
        twin = c_routines.load(problem).from_runs(part)
        assert np.array_equal(twin, step_table.from_runs(0, part))


def test_addresses_follow_the_bindings():
    stack, pair = torch.empty(2, 3), (torch.empty(3), torch.empty(3))
    bindings = [Binding(stack, TARGET, pair), Binding(stack), Binding(None)]
    found = step_table.addresses(step_table.forward(1, 2, recorded=True), bindings)
    assert found.tolist() == [
        [stack[1].data_ptr(), stack.data_ptr(), 0],
        [pair[1].data_ptr(), stack.data_ptr(), 0],
    ]


def test_a_track_takes_its_head_then_its_stack_then_its_ring():
    a, b, c, d, stack = *torch.empty(4, 3), torch.empty(2, 3)
    tracks = {
        Track((a,), stack, (b, c)): [a, *stack, b, c, b],
        Track((), None, (a, b, c, d)): [a, b, c, d, a, b],
        Track((a, b, c, d), stack, ()): [a, b, c, d, *stack],
    }
    bindings = [Binding(d), *(Binding.along(track, 5) for track in tracks)]
    found = step_table.addresses(step_table.forward(5, 6, recorded=False), bindings)
    expected = [[place.data_ptr() for place in places] for places in tracks.values()]
    assert found.T.tolist() == [[d.data_ptr()] * 6, *expected]
    bindings = [Binding.along(track, 10, direction=-1) for track in tracks]
    assert step_table.addresses(step_table.reverse(5, 6), bindings).T.tolist() == expected
    assert [[track.at(step).data_ptr() for step in range(6)] for track in tracks] == expected


@pytest.mark.parametrize("cuts", [(), (3,), (1, 2, 4), (6, 7, 12)], ids=str)
def test_flushes_fall_after_the_same_steps_however_a_pass_is_cut(cuts, monkeypatch):
    monkeypatch.setattr(accumulators, "FLUSH_STEPS", 3)
    sums = accumulators.Accumulators()
    recent = sums.add("k", torch.zeros(1))
    seen = []

    def execute(rows):
        for _ in rows:
            seen.append(recent.add_(1).item())

    for first, end in itertools.pairwise([0, *cuts, 13]):
        rows = step_table.reverse(0, end - first)
        sums.flushes(np.ones(len(rows), bool)).around(execute, rows)
    assert seen == [1, 2, 3] * 4 + [1]
    assert (sums.total("k").item(), sums.total("k").dtype) == (13, torch.float64)
