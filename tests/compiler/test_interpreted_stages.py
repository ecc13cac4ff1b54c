"""A step of too many distinct stages starts as bytecode, and is built once that pays."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F

import revstep
from revstep.core.errors import BackendUnavailableError
from revstep.kernels.c import generated, tiered
from tests.loop.support import leaf, plain_scan, scan, value_and_gradients

fused_scan = functools.partial(scan, backend="c")


def stencil(u, x, k, field):
    flux = k * (u.roll(1, -1) - u.roll(-2, 0)).tanh() * field
    edge = F.pad(flux[..., 1:-1] + 1, (2, 0))
    u = torch.where(
        (u > x) & (edge < 1), u + math.sqrt(0.02) * edge, u.flip(-1) / (2 + flux * flux)
    )
    return u - 0.1 * flux.roll(1, 0), flux[..., ::3] * 0.3


def strided(u, x, k, field):
    v = (u * k).sin().transpose(0, -1)
    u = u.clone()
    u[1::2, ..., 1:] += v.transpose(0, -1)[1::2, ..., :-1] * field[:1, ..., 1:]
    return torch.maximum(u, x).roll(3, -1), (u * x).sum() + (u > 0).long()[0, 0]


@pytest.fixture
def interpret(monkeypatch):
    """A function that has later steps interpreted, at these costs."""

    def start(costs):
        revstep.release_memory()
        monkeypatch.setattr(tiered, "most_functions", lambda: 0)
        monkeypatch.setattr(tiered.Costs, "of", lambda *_: costs)

    yield start
    revstep.release_memory()


@pytest.fixture
def programs(monkeypatch):
    """Those whose functions have been put to use."""
    used = []
    use_functions = generated.GeneratedRoutine.use_functions

    def noting(routine, program):
        used.append(program)
        use_functions(routine, program)

    monkeypatch.setattr(generated.GeneratedRoutine, "use_functions", noting)
    return used


def problem(step, shape, dtype=torch.float64):
    u, xs, k, field = (leaf(*s, dtype=dtype) for s in (shape, (3, *shape), (), shape))

    def run(solve):
        return solve(step, u, xs, k, field)

    def results(solve=fused_scan):
        return value_and_gradients(run, solve, (u, xs, k, field), lambda result: result)[:2]

    return results


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.mark.parametrize(
    ("step", "shape", "dtype"),
    [
        (stencil, (37, 19), torch.float64),
        long(stencil, (5, 67, 32), torch.float32),
        long(stencil, (211, 523), torch.float64),
        long(stencil, (1031,), torch.float64),
        long(stencil, (3, 5, 7, 11), torch.float32),
        long(strided, (13, 11, 17), torch.float64),
        long(strided, (41, 1049), torch.float32),
    ],
)
def test_the_bits_are_those_of_built_stages(step, shape, dtype, interpret, programs):
    results = problem(step, shape, dtype)
    built = results()
    programs.clear()
    interpret(tiered.Costs(step=0, spelling=1, building=1))
    torch.testing.assert_close(results(), built, rtol=0, atol=0)
    assert len(programs) == 2
    assert all(program.bytecode for program in programs)


def test_stages_are_built_once_that_pays(interpret, programs, monkeypatch):
    monkeypatch.setattr(generated, "is_cached", lambda program: False)
    interpret(tiered.Costs(step=1, spelling=1, building=7))
    results = problem(stencil, (37, 19))
    expected = results(plain_scan)
    for count in (2, 2, 4, 4):
        torch.testing.assert_close(results(), expected)
        assert len(programs) == count
    assert not programs[-1].bytecode


def test_cached_stages_are_used_sooner(interpret, programs):
    results = problem(stencil, (37, 19))
    results()
    programs.clear()
    interpret(tiered.Costs(step=1, spelling=4, building=math.inf))
    for count in (2, 4):
        results()
        assert len(programs) == count


def test_stages_that_cannot_be_built_stay_interpreted(interpret, monkeypatch):
    attempts = []

    def fail(routine, program):
        attempts.append(program)
        raise BackendUnavailableError("the disk is full")

    interpret(tiered.Costs(step=1, spelling=4, building=0))
    results = problem(stencil, (37, 19))
    expected = results()
    monkeypatch.setattr(generated.GeneratedRoutine, "use_functions", fail)
    for _ in range(2):
        torch.testing.assert_close(results(), expected, rtol=0, atol=0)
    assert len(attempts) == 2
