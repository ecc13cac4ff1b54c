"""Sharded solves, alone and inside a step, against dense solves and the plain loop."""

import pytest
import torch
from torch.distributed.tensor import DTensor

import incompressible
import revstep
from tests.distributed import problems
from tests.distributed.problems import Given, Problem, field, whole
from tests.distributed.test_failures import assert_all_raise
from tests.loop.support import plain_scan, plain_while

long = pytest.mark.long


def dense_solve(operator, b, *args, **_):
    """By the pseudo-inverse, which is the solution of least norm."""
    units = torch.eye(b.numel()).view(-1, *b.shape)
    matrix = torch.vmap(lambda unit: operator(unit, *args))(units).flatten(1).T
    return (torch.linalg.pinv(matrix, rtol=1e-10) @ b.flatten()).view(b.shape)


def iterated(f, x, *args, **_):
    for _ in range(60):
        x = f(x, *args)
    return x


def diffuse(u, k, scale):
    down, across = k * (u.roll(-1, 0) - u), k * (u.roll(-1, 1) - u)
    return u - scale * (down - down.roll(1, 0) + across - across.roll(1, 1))


def drift(u, k, scale):
    """It is not symmetric, has walls, and has a total."""
    return 3 * u - k * torch.cat([u[1:], u[-1:] * 0]) + scale * u.mean()


def alone(mesh, kind):
    given = field(7, 5), field(7, 5, mean=1, scale=0.1), Given(torch.tensor(0.6))
    weights, found = torch.randn(7, 5), []
    for is_sharded in (True, False):
        b, k, scale = inputs = [g.on(mesh) if is_sharded else g.whole("cpu") for g in given]
        solve = revstep.solve if is_sharded else dense_solve
        if kind == "cg":
            x = solve(diffuse, b, k, scale, preconditioner=lambda r, k=k: r / (1 + 2 * k))
        elif kind == "bicgstab":
            x = solve(drift, b, k, scale, method="bicgstab", x0=b.detach() / 2)
        else:
            contraction = lambda x, b, k, scale: b + 0.3 * (scale * k * x.roll(1, 0)).sin()  # noqa: E731
            x = (revstep.fixed_point if is_sharded else iterated)(contraction, b.detach(), *inputs)
        assert isinstance(x, DTensor) == is_sharded
        gradients = torch.autograd.grad((whole(x) * weights).sum(), inputs)
        found.append(list(map(whole, (x, *gradients))))
    torch.testing.assert_close(*found, rtol=1e-7, atol=1e-8)


@pytest.mark.parametrize(
    ("kind", "mesh"),
    [
        pytest.param(kind, mesh, marks=() if (kind, mesh) == ("bicgstab", "2") else long)
        for kind in ("cg", "bicgstab", "fixed point")
        for mesh in ("2", "3", "4", "2x2")
    ],
)
def test_a_solve_of_its_own(ranks, kind, mesh):
    ranks.run(mesh, alone, kind)


def flow(solve):
    """Its operator is singular."""
    state = tuple(field(7, 5, scale=0.2) for _ in range(3))

    def step(state, gain, force):
        state = incompressible.step(state, gain * force, solve)
        return state, (state[0], state[2].square().sum())

    force = field(2, 7, 5, axes=(1, 2), scale=0.1)
    return Problem(step, state, (force,), Given(torch.rand(4)), steps=4)


def implicit(solve):
    """Two solves, of operators that vary with the state, from guesses. A shard may be empty."""

    def step(state, _, k):
        u, time = state
        dt = 1 / (1 + u.abs().max())
        half = solve(diffuse, u.sin(), k + u.square(), dt, x0=torch.zeros_like(u))
        u = solve(lambda x: drift(x, half.tanh(), time), half + u, method="bicgstab", x0=half)
        return (u, time + dt), None

    state = (field(5, 3), Given(torch.tensor(0.1)))
    return Problem(step, state, (field(5, 3, mean=1, scale=0.1),), steps=3)


def from_zeros(solve):
    """The guess and the right-hand side are whole, and only the operator is sharded."""

    def step(u, _, b):
        return solve(diffuse, b, 1 + u.square(), 0.3, x0=torch.zeros(5, 3)), None

    return Problem(step, field(5, 3), (field(5, 3, axes=()),), steps=2)


def in_a_step(mesh, build, backend="auto"):
    found = []
    for tape in (None, revstep.Tape(slots=2)):
        torch.manual_seed(0)
        problem = build(revstep.solve)
        tensors = problems.made(problem, lambda given: given.on(mesh))
        found.append(problems.results(revstep.scan, problem, tensors, tape=tape, backend=backend))
    tensors = problems.made(problem, lambda given: given.whole("cpu"))
    expected = problems.results(plain_scan, build(dense_solve), tensors)
    torch.testing.assert_close(found[0], expected, rtol=1e-6, atol=1e-7)
    torch.testing.assert_close(found[1], found[0], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("build", "mesh"),
    [
        pytest.param(build, mesh, marks=() if (build, mesh) == (flow, "2") else long)
        for build in (flow, implicit, from_zeros)
        for mesh in ("2", "3", "4", "2x2")
    ],
)
def test_solves_inside_a_step(ranks, build, mesh):
    ranks.run(mesh, in_a_step, build)


@long
@pytest.mark.interpreter
def test_in_tritons_interpreter(ranks):
    ranks.run("2", in_a_step, implicit, "triton")


def until(mesh):
    """The right-hand side is captured."""
    given, found = (field(7, 5), field(7, 5)), []
    for loop, solve in ((revstep.while_loop, revstep.solve), (plain_while, dense_solve)):
        u, b = inputs = [g.whole("cpu") if loop is plain_while else g.on(mesh) for g in given]

        def step(state, solve=solve, b=b):
            u, time = state
            return solve(diffuse, b, 1 + u.square(), 0.3), time + 1

        last, time = loop(lambda state: state[1] < 3, step, (u, torch.zeros(())))
        gradients = torch.autograd.grad(whole(last).sin().sum(), inputs)
        found.append(list(map(whole, (last, time, *gradients))))
    torch.testing.assert_close(*found, rtol=1e-7, atol=1e-8)


@long
def test_in_a_while_loop(ranks):
    ranks.run("3", until)


def partly_active(mesh):
    """Gradients reach u only by way of another leaf, and never reach the time or its y."""

    def build(solve):
        def step(state, x):
            u, v, time = state
            return (solve(diffuse, u + v, 1.0, time), v.sin() * x, time + 0.1), (time, u.sum())

        u, v = (Given(torch.randn(5, 3), 0, grad=False) for _ in range(2))
        state = (u, v, Given(torch.tensor(0.1), grad=False))
        return Problem(step, state, xs=Given(torch.rand(6)), steps=6)

    problem = build(revstep.solve)
    tensors = problems.made(problem, lambda given: given.on(mesh))
    state, ys = revstep.scan(problem.step, tensors[0], tensors[2])
    assert [leaf.requires_grad for leaf in (*state, *ys)] == [True, True, False, False, True]
    tape = revstep.Tape(slots=2 + mesh.get_rank())
    found = problems.results(revstep.scan, problem, tensors, every=4, tape=tape)
    tensors = problems.made(problem, lambda given: given.whole("cpu"))
    plain = problem._replace(step=build(dense_solve).step)
    torch.testing.assert_close(found, problems.results(plain_scan, plain, tensors, every=4))


@long
def test_only_some_leaves_have_gradients(ranks):
    ranks.run("4", partly_active)


def singular_with_a_replicated_leaf(mesh):
    """The adjoint's b is out of range, so it takes random probes, on which replicas must agree."""

    def operator(x):
        return diffuse(x[0], 1.0, 1.0) - x[0], 2 * x[1]

    u, weights = torch.randn(7, 5), torch.randn(7, 5)
    given, found = (Given(u - u.mean(), 0), Given(torch.randn(3))), []
    for b in ([g.on(mesh) for g in given], [g.whole("cpu") for g in given]):
        x, rest = revstep.solve(operator, tuple(b))
        gradients = torch.autograd.grad((whole(x) * weights).sum() + rest.sum(), b)
        found.append(list(map(whole, gradients)))
    torch.testing.assert_close(*found, rtol=1e-6, atol=1e-7)


@long
def test_a_singular_adjoint_with_a_replicated_leaf(ranks):
    ranks.run("2", singular_with_a_replicated_leaf)


def failing(mesh, how):
    b = field(7, 5).on(mesh)
    if how == "steps":
        revstep.solve(drift, b, 1.0, 0.6, method="bicgstab", max_steps=2)
    elif how == "second derivative":
        last = revstep.loop(lambda u: revstep.solve(diffuse, u, 1.0, 0.6), b, steps=2)
        torch.autograd.grad(last.sum(), b, create_graph=True)
    elif how == "tolerance":
        revstep.solve(drift, b, 1.0, 0.6, rtol=1e-3 * (1 + mesh.get_rank()))
    else:
        revstep.solve(lambda x: x + 0.1 * x.cumsum(0), b)


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("steps", "did not converge: at step 2"),
        pytest.param("second derivative", "only first derivatives", marks=long),
        ("tolerance", "disagree about the step"),
        ("operator", "all of a sharded axis"),
        ("operator", f"`solve`, at {__file__}:"),
    ],
)
def test_a_failure_raises_on_every_rank(ranks, how, words):
    assert_all_raise(ranks.outcomes("2", failing, how), words)
