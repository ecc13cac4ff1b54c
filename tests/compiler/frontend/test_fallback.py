"""No stale kernel, no needless compiling, and an honest way out for what cannot be fused."""

import itertools
import warnings

import numpy as np
import pytest
import torch

import revstep
from revstep.kernels.c import toolchain
from tests.loop.support import assert_drop_in, leaf, loop, plain_loop, scan, torchscript
from tests.loop.test_drop_in import Scale
from tests.support import run_python

SCALE = 2.0


def test_new_values_compile_nothing_and_meet_no_stale_kernel(monkeypatch):
    def gradients(solve, u, a, dt, steps):
        step = lambda u: u + dt * SCALE * (a * u).roll(1, 0).sin()  # noqa: E731
        return torch.autograd.grad(solve(step, u, steps=steps).sum(), (u, a))

    gradients(revstep.loop, leaf(7), leaf(7), 0.25, 3)
    monkeypatch.setattr(toolchain.Compilation, "_start", lambda *_: pytest.fail("compiled again"))
    monkeypatch.setitem(globals(), "SCALE", -3.0)
    case = (leaf(7), leaf(7), 0.125, 11)
    torch.testing.assert_close(gradients(revstep.loop, *case), gradients(plain_loop, *case))


def test_a_changed_body_meets_no_stale_kernel():
    u, step = leaf(7), lambda u: u * 2
    assert torch.equal(revstep.loop(step, u, steps=2), u * 4)
    step.__code__ = (lambda u: u * 3).__code__
    assert torch.equal(revstep.loop(step, u, steps=2), u * 3 * 3)


def test_a_new_process_compiles_nothing():
    code = """
        import os, torch, revstep, revstep.check.workload as w
        from revstep.kernels.c import toolchain
        if os.environ["PYTHONHASHSEED"] == "2":
            toolchain.Compilation._start = lambda *_: os._exit(1)
        c = torch.rand(5, 7, requires_grad=True)
        step = lambda c: w.plain_step(w.plain_step(c, c, 0.1, 0.2).exp(), c, 0.3, 0.1)
        revstep.loop(step, c, steps=3, backend="c").sum().backward()
        """
    for seed in (1, 2):
        assert not run_python(code, PYTHONHASHSEED=seed).stderr


def detached(u):
    v = u.clone()
    with torch.no_grad():
        v.sin_()
    return u * v


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        ("operation", r"`cumprod`, at .*test_fallback\.py:\d+"),
        ("form", "`round`, at"),
        ("branch", "`bool`"),
        ("random", "random numbers"),
        ("no_grad", "`sin` under no_grad"),
        ("Function", "`Scale`, at"),
        ("TorchScript", "a scripted module.*before torch.jit"),
        ("dtype", "`half`"),
    ],
)
def test_one_warning_says_why_and_results_are_the_plain_loops(kind, reason):
    u, a = leaf(3, 5), leaf(3, 5)
    script = torchscript(torch.nn.Tanh(), u) if kind == "TorchScript" else None
    step = {
        "operation": lambda u: u.cumprod(0) * a,
        "form": lambda u: u.round(decimals=1) * a,
        "branch": lambda u: u * a if u.sum() > 0 else u + a,
        "random": lambda u: torch.rrelu(u * a, training=True),
        "no_grad": lambda u: detached(u) * a,
        "Function": lambda u: Scale.apply(u, a),
        "TorchScript": lambda u: script(u) * a,
        "dtype": lambda u: u.half().sin() * a,
    }[kind]
    with pytest.warns(RuntimeWarning, match=reason) as caught:
        assert_drop_in(lambda solve: solve(step, u, steps=5), (u, a), backend="auto")
    assert len([w for w in caught if "revstep" in str(w.message)]) == 1
    with pytest.raises(RuntimeError, match=reason):
        loop(step, u, steps=5, backend="c")
    assert revstep.explain(step, u, steps=5).backend == "torch"


class Clock:
    def __init__(self):
        self.now = 0

    def __call__(self, u):
        self.now += 1
        return u * (3 if self.now == 4 else 2)


def counting():
    count = itertools.count()
    return lambda u: u * (3 if next(count) == 3 else 2)


def noisy():
    np.random.seed(0)
    return lambda u: u * np.random.rand()


def accumulating():
    total = torch.zeros(3)
    return lambda u: u * total.add_(1)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("steps", [1, 2, 6])
@pytest.mark.parametrize("make", [Clock, counting, noisy, accumulating])
def test_a_step_with_a_memory_is_never_frozen_or_called_too_often(make, steps, mode):
    with mode(), warnings.catch_warnings(action="ignore"):
        u = torch.ones(3)
        assert torch.equal(revstep.loop(make(), u, steps=steps), plain_loop(make(), u, steps=steps))


@pytest.mark.parametrize("every", [1, 2, 3])
def test_steps_taken_while_tracing_keep_their_outputs_and_gradients(every):
    u, calls = leaf(5), []

    def step(u, _):
        calls.append(0)
        return u.sin(), u * u

    run = lambda solve: solve(step, u, None, steps=7, every=every)  # noqa: E731
    with pytest.warns(RuntimeWarning, match="changes from one call to the next"):
        assert_drop_in(run, (u,), scan, backend="auto")


def test_a_known_step_that_changes_course_is_traced_afresh():
    u, switch = leaf(7), torch.tensor(0)
    ways = [lambda u: u.sin() * 2, lambda u: u.sin() * 3, lambda u: u.sin() / u.sum().item()]
    step = lambda u: ways[int(switch)](u)  # noqa: E731
    with warnings.catch_warnings(action="ignore"):
        for way in (0, 0, 1, 0, 1, 2, 0):
            switch.fill_(way)
            torch.testing.assert_close(revstep.loop(step, u, steps=3), plain_loop(step, u, steps=3))
        switch.fill_(1)
        for other in (leaf(7, dtype=torch.float32), leaf(3, 7), leaf(7)):
            torch.testing.assert_close(revstep.loop(step, other, steps=1), step(other))
