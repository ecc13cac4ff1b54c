"""Sweeps in C, which take several steps in a wavefront, stream their tape and share many cores."""

import functools

import pytest
import torch
import torch.nn.functional as F

import revstep
from bench import sweep_steps
from revstep.compiler.codegen import c_tasks
from revstep.compiler.codegen.c_tiles import Tiling
from revstep.compiler.codegen.c_traffic import Traffic
from revstep.compiler.executor import forward_stepper
from revstep.kernels.c import threads
from tests.compiler.support import assert_fused_matches
from tests.conftest import Target
from tests.loop.support import leaf, loop, scan, value_and_gradients


def walled(u, k):
    new = u.clone()
    new[1:-1, 1:-1] += k[1:-1] * (u[2:, 1:-1] - u[:-2, 2:])
    new[0] = u[2]
    return new


STEPS = {
    "periodic": lambda u, k: u + k * (u.roll(2, 0) - u.roll(-1, 0) * u.roll(1, -1)),
    "no halo": lambda u, k: u + k * u.roll(1, -1),
    "far": lambda u, k: u + k * u.flip(0),
    "reflected": lambda u, k: u + k * F.pad(u[None], (0, 0, 2, 0), "reflect")[0, :-2],
    "walled": walled,
}


@pytest.mark.parametrize("shape", [(211, 64), (97, 141)], ids=str)
@pytest.mark.parametrize("name", STEPS)
def test_any_depth_and_thread_count(name, shape, monkeypatch):
    monkeypatch.setattr(forward_stepper, "_STREAMED_BYTES", 0)
    u, k, xs = leaf(*shape), leaf(shape[0], 1), leaf(21, *shape)
    step = lambda u, x, k: (0.5 * STEPS[name](u, k) + 0.1 * x, u)  # noqa: E731
    assert revstep.explain(step, u, k / 9, xs=xs).kernels.startswith("1 forward")
    for team in (1, 2, 3):
        torch.set_num_threads(team)
        run = lambda solve: solve(step, u, xs, k / 9)  # noqa: E731
        assert_fused_matches(run, (u, k, xs), Target("c", "cpu"), scan)


def damped(solver, **options):
    def step(state, k):
        first, *others = solver(state, sweep_steps.torch_assign, **options)
        return first - k * first.tanh(), *others

    return step


SOLVERS = {
    "Jacobi": (damped(sweep_steps.jacobi), (2, 263, 37)),
    "heat": (damped(sweep_steps.heat), (2, 23, 13, 19)),
    "cavity": (damped(sweep_steps.cavity, sweeps=2), (3, 131, 29)),
}


@pytest.fixture
def plans(monkeypatch):
    """The plans that are made, with every thread given work and every sweep in small tiles."""

    def small_tiles(traffic):
        return Tiling(traffic._grid, 3 if traffic._sweep.spans_steps else 1, 2, 5)

    made, plan = [], c_tasks.plan
    monkeypatch.setattr(c_tasks, "plan", lambda *given: made.append(plan(*given)) or made[-1])
    monkeypatch.setattr(threads, "_WORK_PER_THREAD", 1)
    monkeypatch.setattr(Traffic, "best_tiling", small_tiles)
    monkeypatch.setattr(Traffic, "time", lambda traffic, tiling: 0 if tiling else 1e18)
    revstep.release_memory()
    yield made
    revstep.release_memory()


@pytest.mark.parametrize("name", SOLVERS)
def test_tiles_give_the_same_bits_to_any_team(name, plans):
    step, (fields, *shape) = SOLVERS[name]
    *state, k = inputs = (*(leaf(*shape) for _ in range(fields)), leaf())

    def run(solve):
        return solve(step, tuple(0.1 * field for field in state), 0.1 * k, steps=11)

    torch.set_num_threads(1)
    expected = assert_fused_matches(run, inputs, Target("c", "cpu"))
    tapes = {2: revstep.Tape(slots=2), 16: revstep.Tape(slots=5), 37: None, 128: None}
    for team, tape in tapes.items():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch, "get_num_threads", lambda team=team: team)  # PyTorch keeps one
            solve = functools.partial(loop, backend="c", tape=tape)
            actual = value_and_gradients(run, solve, inputs, lambda result: result)[:2]
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert {plan.shares for plan in plans if plan.depth > 1} == {1, *tapes}
