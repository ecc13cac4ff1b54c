"""Solves inside the step of a loop."""

import functools

import pytest
import torch
from torch.func import grad, jvp, vmap

import revstep
from revstep import Tape
from tests.api.solves.support import (
    assert_same_with_gradients,
    dense,
    inputs,
    logged,
    not_interpreted,
    only_native,
    transport,
)
from tests.support import assert_matches, slow_are_long

STEPS = 4


def stepper(solve):
    """Its operator captures a value of the step's, and a parameter."""

    def step(u, k, wind):
        conductivity = k + 0.3 * u.tanh()
        x = solve(lambda x: transport(x, conductivity, wind), u + 0.1 * u.sin())
        return x - 0.1 * x * x.roll(1, 0)

    return step


def plain(step, u, *args):
    for _ in range(STEPS):
        u = step(u, *args)
    return u


def bicgstab(backend="auto", **options):
    return functools.partial(revstep.solve, method="bicgstab", backend=backend, **options)


@not_interpreted
def test_every_tape_gives_the_same_bits(target):
    sources = inputs(target.device, wind=0.8)
    step = stepper(bicgstab(target.backend))
    gradients = []
    for tape in (None, Tape(slots=2)):
        with only_native(target):
            u = revstep.loop(step, *sources, steps=STEPS, tape=tape, backend=target.backend)
            gradients.append(torch.autograd.grad(u.sum(), sources, retain_graph=True))
        assert_same_with_gradients(u, plain(stepper(dense), *sources), sources)
    assert all(map(torch.equal, *gradients))


@not_interpreted
@pytest.mark.parametrize("k_needs_grad", [False, True])
def test_the_rest_fuses_and_the_reverse_pass_solves_only_adjoints(fused, k_needs_grad):
    """Warnings are errors. The last pressure is the next first guess."""
    u, k, wind = inputs(fused.device)
    k, wind = k.requires_grad_(k_needs_grad), wind.detach()

    def step(state, solve):
        u, last = state
        p = solve(transport, u + 0.1 * u.sin(), k, wind, x0=last)
        return u - 0.5 * (p - p.roll(1, 0)), p

    state = (u, torch.zeros_like(u))
    last = revstep.loop(step, state, revstep.solve, steps=STEPS)[0]
    with logged() as records:
        torch.autograd.grad(last.sum(), u, retain_graph=True)
    assert [record.args[0] for record in records] == ["the adjoint of solve"] * STEPS
    expected = plain(step, state, lambda *args, x0: dense(*args))[0]
    assert_same_with_gradients(last, expected, (u, k) if k_needs_grad else (u,))


@not_interpreted
def test_an_implicit_step_by_a_fixed_point(target):
    def step(u, rate, iterate):
        return iterate(lambda new: u - 0.2 * rate * new.sin(), u)

    def unrolled(f, x):
        return functools.reduce(lambda x, _: f(x), range(40), x)

    u, rate, _ = inputs(target.device)
    ours = functools.partial(revstep.fixed_point, backend=target.backend)
    last = revstep.loop(step, u, rate, ours, steps=STEPS, backend=target.backend)
    assert_same_with_gradients(last, plain(step, u, rate, unrolled), (u, rate))


TRANSFORMS = {
    "jvp": lambda f, u, k: jvp(f, (u, k), (k, u))[1],
    "vmap of grad": lambda f, u, k: vmap(grad(f, 1), (0, None))(torch.stack([u, k]), k),
    "grad of grad": lambda f, u, k: grad(lambda k: (grad(f, 1)(u, k) * u).sum())(k),
}


@pytest.mark.parametrize("outer", ["torch", pytest.param("c", marks=pytest.mark.long)])
@pytest.mark.parametrize("inner", ["torch", pytest.param("c", marks=pytest.mark.long)])
@pytest.mark.parametrize("name", slow_are_long(TRANSFORMS, {"grad of grad"}))
def test_a_transform_of_the_loop(name, inner, outer):
    """The operator captures k from outside the step, which is the hardest way to reach it."""
    u, k, _ = (tensor.detach() for tensor in inputs())

    def loss(solve, loop, u, k):
        return loop(lambda u: solve(lambda x: transport(x, k, 0.8), u.sin()), u).square().sum()

    loop = functools.partial(revstep.loop, steps=STEPS, backend=outer)
    actual = TRANSFORMS[name](functools.partial(loss, bicgstab(inner), loop), u, k)
    assert_matches(actual, TRANSFORMS[name](functools.partial(loss, dense, plain), u, k), 1e-7)


def test_a_fused_solve_in_a_step_that_is_not():
    sources = inputs(wind=0.8)
    u, k, wind = sources
    scaled = 2 * k

    def step(u, solve):
        return solve(lambda x: transport(x, scaled, wind), u.sin())

    last = revstep.loop(step, u, bicgstab(), steps=STEPS, backend="torch")
    assert_same_with_gradients(last, plain(step, u, dense), sources)


def test_a_failure_names_the_step_of_the_loop():
    def step(u, k):
        return revstep.solve(transport, u, k, 0.0, max_steps=2), None

    u, k, _ = inputs()
    ks = torch.stack([0 * k, 0 * k, 0 * k, k])
    with pytest.raises(RuntimeError, match=r"(?s)at step 2 of conj.*at step 3 of the loop"):
        revstep.scan(step, u, ks)


@pytest.mark.parametrize("backend", ["c", "torch"])
def test_two_derivatives_of_a_step_in_pytorch_whose_operator_works_on_a_capture(backend):
    u = torch.rand(3, dtype=torch.float64)
    k = torch.rand_like(u, requires_grad=True)

    def derivatives(x):
        (first,) = torch.autograd.grad(x.sum(), k, create_graph=True)
        return first, *torch.autograd.grad(first.sum(), k)

    def step(u):
        return revstep.solve(lambda x: x * (1 + k * k), u, backend=backend)

    found = derivatives(revstep.loop(step, u, steps=2, backend="torch"))
    torch.testing.assert_close(found, derivatives(u / (1 + k * k) ** 2))


def test_a_known_step_solves_nothing_while_it_is_traced():
    """It is verified on placeholders, and then follows its log. No value may go stale."""
    u, k, wind = inputs(wind=0.8)
    held = {"k": k, "shift": 0.1, "max_steps": 500}

    def step(u, solve):
        conductivity = held["k"] + held["shift"] * u.tanh()
        operator = functools.partial(transport, k=conductivity, wind=wind)
        x = solve(operator, u + 0.1 * u.sin(), max_steps=held["max_steps"])
        return x - 0.1 * x * x.roll(1, 0)

    def solves_in_a_checked_call():
        with logged() as records:
            last = revstep.loop(step, u, solve, steps=STEPS, backend="c")
        expected = plain(step, u, lambda operator, b, max_steps: dense(operator, b))
        assert_same_with_gradients(last, expected, (u, held["k"], wind))
        return len(records)

    solve = bicgstab(rtol=1e-13)
    assert solves_in_a_checked_call() > STEPS
    for _ in range(3):
        held["k"] = (held["k"].detach() * 1.1).requires_grad_()
        assert solves_in_a_checked_call() == STEPS
    held["shift"] = 0.2
    solves_in_a_checked_call()
    held["max_steps"] = 1
    with pytest.raises(RuntimeError, match="at step 1 of"):
        revstep.loop(step, u, solve, steps=STEPS, backend="c")


def test_a_check_before_a_solve_raises_its_own_error():
    u, k, _ = inputs()

    def step(u, x):
        b = u + x
        if not b.isfinite().all():
            raise ValueError("b has blown up")
        return revstep.solve(transport, b, k, 0.0), None

    revstep.scan(step, u, torch.zeros(STEPS), backend="c")
    for t in (0, 2):
        with pytest.raises(ValueError, match="blown up"):
            revstep.scan(step, u, torch.zeros(STEPS).index_fill(0, torch.tensor(t), torch.nan))


def test_strong_zero_names_the_solve():
    u, k, _ = inputs()
    with pytest.raises(RuntimeError, match="it has a solve"):
        revstep.loop(
            lambda u: revstep.solve(transport, u.sin(), k, 0.0), u, steps=STEPS, strong_zero=True
        )
