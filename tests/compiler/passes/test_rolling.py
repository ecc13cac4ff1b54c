"""A loop that was unrolled into one stage is cut into pieces, which share a few functions."""

import pytest
import torch

from bench import long_steps
from revstep.compiler.debug import find_fault
from revstep.compiler.ir.arrays import Kind
from revstep.compiler.ir.signatures import signature
from revstep.compiler.passes import rolling
from revstep.compiler.pipeline import CompiledStep
from tests.compiler import races
from tests.compiler.graphs import F64
from tests.compiler.passes.test_layout import traced_step
from tests.compiler.passes.test_slabs import assigned, unbound
from tests.compiler.support import assert_fused_matches
from tests.loop.support import leaf, scan


def adi_in_place(u, x, p):
    return long_steps.adi_in_place(u * p, 0.4), None


def adi_stacked(u, x, p):
    return long_steps.adi_stacked(u * p, 0.4), None


def branching(u, x, p):
    """Its masks and integers pass from one turn of the loop to the next."""
    rising, count = u > 0, (x > 0).long()
    for turn in range(15 + len(u)):
        u = torch.where(rising, 0.9 * u + 1e-5 * turn * count, (u + p).sin())
        rising, count = rising ^ (u > x), count + rising
    return u, count


def uniform_pivots(u, x, p):
    """Its pivots and their signs are the same in every cell of a row."""
    pivot = x[0, 1].expand_as(u[0])
    rows = [u[0]]
    for row in u[1:]:
        pivot = (1.7 * pivot + p[1, 0]).sin() * 0.9
        rows.append(torch.where(pivot > 0.3, row - pivot * rows[-1], x[0] * rows[-1]))
    return torch.stack(rows), pivot


def schedules(step, *shape):
    graph, _ = traced_step(step, leaf(*shape), leaf(*shape))
    code = CompiledStep(graph, F64, "c", strong_zero=False)
    active = code.active(frozenset({(Kind.STATE, 0), (Kind.PARAM, 0)}))
    reverse = code.reverse(active, active.intersection(code.results))
    return code.forward(True).schedule, reverse.kernel.schedule


@pytest.fixture
def short_loops(monkeypatch):
    """Rolls up loops of a few turns, whether or not that saves any code."""
    monkeypatch.setattr(rolling, "_LOOP_LEVELS", 12)
    monkeypatch.setattr(rolling, "_LOOP_SLABS", 5)
    monkeypatch.setattr(rolling, "_MOST_CODE", 100)


@pytest.mark.usefixtures("short_loops")
@pytest.mark.parametrize(
    ("step", "shape"),
    [
        (adi_in_place, (13, 13)),
        (branching, (5, 3)),
        (uniform_pivots, (5, 3)),
        pytest.param(adi_stacked, (13, 11), marks=pytest.mark.long),
        pytest.param(unbound, (5, 13), marks=pytest.mark.long),
        pytest.param(assigned, (5, 13), marks=pytest.mark.long),
    ],
)
def test_values_derivatives_and_barriers(step, shape):
    u, p, xs = leaf(*shape), leaf(*shape), leaf(1, *shape)
    assert find_fault(step, u, p, xs=xs, run_kernels=False) is None
    for schedule in schedules(step, *shape):
        assert len(schedule.bodies()) > 3
        races.assert_no_races(schedule, "c")


@pytest.mark.parametrize("step", [adi_stacked, pytest.param(adi_in_place, marks=pytest.mark.long)])
def test_a_long_solve_has_little_code_and_few_barriers(step):
    for schedule in schedules(step, 101, 101):
        sizes = {signature(body): len(body.values) for body in schedule.bodies()}
        assert sum(sizes.values()) < 900
        assert len(schedule.phases) <= 8


@pytest.mark.usefixtures("short_loops")
def test_a_recurrence_that_is_the_same_in_every_cell_is_computed_in_one():
    forward, _ = schedules(uniform_pivots, 13, 5)
    sines = [body.shape for body in forward.bodies() for value in body.values if value.op == "sin"]
    assert sines.count(()) == 12
    assert len(sines) < 2 * 12


def test_a_cells_own_physics_stays_whole():
    def lattice(f, x, p):
        density = sum(f.unbind())
        return torch.stack([g + (density - g) * k for g, k in zip(f, p, strict=True)]), None

    forward, _ = schedules(lattice, 27, 37)
    assert len(forward.bodies()) == 1


@pytest.mark.long
@pytest.mark.parametrize("step", [adi_in_place, adi_stacked, branching, uniform_pivots, assigned])
def test_kernels(step, fused):
    n = 53 if fused.backend == "c" else 13
    u, p, xs = (leaf(*shape, device=fused.device) for shape in [(n, n), (n, n), (2, n, n)])
    assert_fused_matches(lambda solve: solve(step, u, xs, p), (u, p, xs), fused, scan)
