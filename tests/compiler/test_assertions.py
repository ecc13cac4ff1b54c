"""A step that checks its values fuses, and raises what the plain loop would.

PYTEST_DONT_REWRITE, so that the steps' `assert` has the bytecode that a user's has.
"""

import contextlib
import functools

import pytest
import torch

import revstep
from revstep.compiler.debug import find_fault
from revstep.compiler.frontend import tracing
from revstep.core.errors import BackendUnavailableError, Unsupported
from tests.compiler.support import assert_fused_matches
from tests.loop.support import TAPES, leaf, plain_loop, plain_scan, scan


def asserts(u):
    assert (u < 9).all(), f"the peak is {u.max()}"
    assert not u.isnan().any()


def raises(u):
    if u.max() >= 9 or torch.any(torch.isnan(u)).item():
        raise FloatingPointError(f"the peak is {u.max()}" if u.ndim else "")


def returns_early(u):
    with torch.no_grad():
        if bool((u < 9).sum()):
            return
        raise ValueError


def checked(check):
    def step(u):
        check(u)
        return u + 1 + 0.1 * u.roll(1).sin()

    return step


@pytest.mark.parametrize("check", [asserts, raises, returns_early])
def test_a_check_is_traced(check):
    assert tracing.trace(checked(check), leaf(7)).has_checks
    assert find_fault(checked(check), leaf(7), run_kernels=False) is None


def iterates(u):
    for _ in range(50):
        if u.abs().max() < 0.1:
            return
        u = u / 2
    raise RuntimeError("no convergence")


def prints(u):
    if u.max() > 9:
        print("large")


@pytest.mark.parametrize("check", [iterates, prints, lambda u: bool(u[0] > 0)])
def test_any_other_branch_is_refused(check):
    with pytest.raises(Unsupported, match="gives Python something"):
        tracing.trace(checked(check), leaf(7))


@TAPES
def test_gradients(tape, fused):
    u, step = leaf(7, device=fused.device), checked(raises)
    assert_fused_matches(lambda solve: solve(step, u, steps=5), (u,), fused, tape=tape)


@pytest.mark.parametrize("start", [0.0, 20.0])
def test_the_steps_own_exception_is_raised(start):
    u, step = leaf(7) + start, checked(raises)
    messages = []
    for solve in (plain_loop, functools.partial(revstep.loop, backend="c"), revstep.loop):
        with pytest.raises(FloatingPointError) as caught:
            solve(step, u, steps=12)
        messages.append(str(caught.value))
    assert len(set(messages)) == 1


def test_tracing_raises_for_no_state_that_the_loop_never_has():
    def step(t, x):
        assert t == x
        return t + 1, None

    assert tracing.trace(step, torch.tensor(0.0), xs=torch.arange(3.0)).has_checks


@pytest.mark.long
def test_a_step_that_catches_its_exception_is_run_again():
    def step(u, _):
        u = u + 1 + 0.01 * torch.randn(u.shape)
        with contextlib.suppress(FloatingPointError):
            raises(u)
            return u.sin() * 0.1 + u, u.sum()
        return u * 0.1, u.sum()

    u, results = leaf(7), []
    for solve in (plain_scan, revstep.scan):
        torch.manual_seed(0)
        with pytest.warns(RuntimeWarning) if solve is revstep.scan else contextlib.nullcontext():
            _, ys = solve(step, u, None, steps=15)
        results.append((ys, torch.autograd.grad(ys.sum(), u), torch.rand(3)))
    torch.testing.assert_close(*results)
    with pytest.raises(BackendUnavailableError, match="checks failed"):
        scan(step, u, None, steps=15, backend="c")


@pytest.mark.long
@pytest.mark.parametrize("kind", ["transposed", "complex", "draws", "sorts"])
def test_the_extra_leaf_stays_hidden(kind, fused):
    def step(u):
        assert (u.abs() < 99).all()
        if kind in ("draws", "sorts"):
            u = u + torch.rand(u.shape, device=u.device)
        if kind == "sorts":
            u = u.sort(0).values
        return (u + u.roll(1, 0) * u[:, :1]).sin() / 2

    dtype = torch.complex128 if kind == "complex" else torch.float64
    u = (0.3 * leaf(211, 3, dtype=dtype, device=fused.device)).detach().requires_grad_()
    assert_fused_matches(lambda solve: solve(step, u, steps=3), (u,), fused, whole=kind != "sorts")


def test_a_transform_sees_the_check_in_pytorch():
    u, step = leaf(7).detach(), checked(raises)
    expected = torch.func.grad(lambda u: plain_loop(step, u, steps=3).sum())(u)
    with pytest.warns(RuntimeWarning, match="plain PyTorch"):
        actual = torch.func.grad(lambda u: revstep.loop(step, u, steps=3).sum())(u)
    torch.testing.assert_close(actual, expected)
