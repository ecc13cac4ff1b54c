"""`scan(at=...)`: outputs at listed steps."""

import functools

import numpy as np
import pytest
import torch

import revstep
from revstep import Tape
from revstep.kernels import routine
from tests.compiler.support import assert_fused_matches
from tests.loop.support import assert_drop_in, leaf, plain_scan, scan

STEPS = 11
TAPES = pytest.mark.parametrize("tape", [None, Tape(slots=2)], ids=["full", "2 slots"])
LISTS = pytest.mark.parametrize("at", [[1], [2, 3, 7], [4, 11], [9, 2, 2, 5]], ids=str)


def step(state, x, k):
    u, before = state
    return (u + 0.1 * k * (u.roll(1) - before).tanh() * x, u), {"probe": u[2] * k, "all": u.sin()}


def with_a_transform(state, x, k):
    (u, before), y = step(state, x, k)
    return (torch.fft.irfft(0.9 * torch.fft.rfft(u), 7), before), y


def problem(at, function=step, device="cpu"):
    u, v, xs, k = inputs = [leaf(*s, device=device) for s in ((7,), (7,), (STEPS, 7), ())]
    return lambda solve: solve(function, (u, v), xs, k, at=at), inputs


@TAPES
@LISTS
def test_in_pytorch(at, tape):
    assert_drop_in(*problem(at), scan, tape=tape)


@TAPES
@LISTS
@pytest.mark.omit(
    when=lambda fused, at: fused.interpreted and len(at) != 3, because="the interpreter is slow"
)
def test_fused(fused, at, tape):
    assert_fused_matches(*problem(at, device=fused.device), fused, scan, tape=tape)


@TAPES
@pytest.mark.omit(when=lambda fused: fused.interpreted, because="the interpreter is slow")
def test_partly_fused(fused, tape):
    run, inputs = problem([2, 3, 7], with_a_transform, fused.device)
    assert_fused_matches(run, inputs, fused, scan, whole=False, tape=tape)


def test_a_pass_is_one_native_call(monkeypatch):
    calls = []
    execute = routine.execute
    monkeypatch.setattr(routine, "execute", lambda *args: calls.append(1) or execute(*args))
    run, inputs = problem([2, 3, 7])
    _, ys = run(functools.partial(revstep.scan, backend="c", tape=Tape(slots=STEPS)))
    torch.autograd.grad(ys["probe"].sum(), inputs)
    assert len(calls) == 2


@pytest.mark.parametrize("backend", ["c", "torch"])
def test_under_transforms(backend):
    u, xs, k = (leaf(*shape).detach() for shape in ((7,), (STEPS, 7), (3,)))

    def derivatives(solve):
        def loss(k):
            return solve(step, (u, u), xs, k, at=[7, 2])[1]["all"].cumsum(0).square().sum()

        return torch.vmap(torch.func.jacfwd(torch.func.grad(loss)))(k)

    ours = derivatives(functools.partial(revstep.scan, backend=backend))
    torch.testing.assert_close(ours, derivatives(plain_scan))


def test_a_compiled_step_follows_each_calls_list():
    fast = revstep.compile(lambda u, x: (u.sin() + x, 2 * u))
    u, xs = leaf(7), leaf(STEPS, 7)
    for at in 3 * [[2, 5], [3, 5], [5, 2]]:
        ours, plain = (solve(fast, u, xs, at=at)[1] for solve in (revstep.scan, plain_scan))
        torch.testing.assert_close(ours, plain)
        torch.testing.assert_close(*(torch.autograd.grad(y[0].sum(), u) for y in (ours, plain)))


@pytest.mark.parametrize("backend", ["c", "torch"])
def test_any_sequence_of_integers_will_do(backend):
    def counts(at):
        count = lambda u, _: (u + 1, u + 1)  # noqa: E731
        return revstep.scan(count, torch.zeros(()), None, steps=9, at=at, backend=backend)[1]

    for at in ((3, 6), range(3, 7, 3), np.array([3, 6]), torch.tensor([3, 6]), iter([3, 6])):
        assert counts(at).tolist() == [3, 6]
    assert counts([]).shape == (0,)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"at": [0, 3]}, ValueError, "at has step 0, but steps count from 1"),
        ({"at": [-1]}, ValueError, "at has step -1"),
        ({"at": [3, 6]}, ValueError, "at has step 6, but the scan takes 5"),
        ({"at": [2], "every": 2}, ValueError, "at or every, not both"),
        ({"at": 3}, TypeError, "at must be a sequence of steps"),
        ({"at": {1, 2}}, TypeError, "at must be a sequence of steps"),
        ({"at": [1, 2.5]}, TypeError, r"at\[1\] must be an integer"),
        ({"at": torch.tensor([True, False])}, TypeError, r"at\[0\] must be an integer"),
        ({"at": torch.ones(2, 2).long()}, ValueError, "at must have one axis"),
    ],
)
def test_a_bad_list_is_refused(options, error, message):
    for call in (revstep.scan, revstep.explain):
        with pytest.raises(error, match=message):
            call(lambda u, _: (u, u), torch.ones(3), xs=None, steps=5, **options)


@pytest.mark.parametrize("kept", [{}, {"every": 3}, {"at": [5, 1, 2]}], ids=["all", "every", "at"])
def test_a_reverse_scan_takes_xs_from_the_last(kept, target):
    u, xs = (torch.randn(shape, dtype=torch.float64, device=target.device) for shape in (5, (7, 5)))
    inputs = u.requires_grad_(), xs.requires_grad_()

    def step(u, x):
        u = u.roll(1).sin() + x["push"]
        return u, (u * x["push"], None)

    last, by_x = u, {}
    for t in reversed(range(7)):
        last, (by_x[t], _) = step(last, {"push": xs[t]})
    places = {"every": [1, 4], "at": [2, 6, 5]}.get(next(iter(kept), None), range(7))
    expected = last, torch.stack([by_x[t] for t in places])
    options = {"reverse": True, "backend": target.backend, **kept}
    state, (ys, nothing) = revstep.scan(step, u, {"push": xs}, **options)
    assert nothing is None
    torch.testing.assert_close((state, ys), expected)
    seeds = [torch.randn_like(output) for output in expected]
    gradients = [torch.autograd.grad(each, inputs, seeds) for each in ((state, ys), expected)]
    torch.testing.assert_close(*gradients)
