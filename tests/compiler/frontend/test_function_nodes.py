"""A custom Function or a script that cannot be traced is one call in PyTorch, or is refused."""

import threading

import numpy as np
import pytest
import torch
from torch.autograd import Function, forward_ad

import revstep
from revstep.compiler.debug import find_fault
from revstep.compiler.frontend import tracing
from revstep.core.errors import Unsupported
from tests.loop.support import assert_drop_in, leaf, plain_loop, torchscript
from tests.support import applying

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


def function(forward, backward=lambda ctx, g: g, **members):
    methods = {"forward": forward, "backward": backward, **members}
    return type("Custom", (Function,), {name: staticmethod(f) for name, f in methods.items()})


class InNumPy(Function):
    @staticmethod
    def forward(ctx, u, scale, shape):
        ctx.slope = scale * np.cos(u.detach().numpy())
        return torch.from_numpy(scale * np.sin(u.detach().numpy())).view(shape)

    @staticmethod
    def backward(ctx, g):
        return torch.from_numpy(g.numpy() * ctx.slope).clamp(-0.3, 0.3), None, None


class ToATolerance(Function):
    """The fixed point of x = tanh(x / 2 + b), and the last residual."""

    @staticmethod
    def forward(ctx, b, squash):
        x = torch.zeros_like(b)
        while (residual := ((x := squash(x / 2 + b)) - squash(x / 2 + b)).abs().max()) > 1e-9:
            pass
        ctx.save_for_backward(x)
        ctx.mark_non_differentiable(residual)
        return x, residual

    @staticmethod
    def backward(ctx, g, _):
        slope = 1 - ctx.saved_tensors[0] ** 2
        return g * slope / (1 - slope / 2), None


def branching(u: torch.Tensor, scale: float):
    return u.sin() * scale if bool(u.sum() > 0) else u.cos()


def nodes(kind):
    table = leaf(3, 5).detach()
    if kind == "script":
        torchscript(torch.sin, table)  # or skip
        script = torch.jit.script(branching)
        return lambda u: script(u, scale=0.5)
    looked_up = function(lambda ctx, u: u.sort().values * table)
    return {
        "NumPy": lambda u, bound=applying(InNumPy): bound(u, 0.7, u.shape),  # noqa: B008
        "tolerance": lambda u: ToATolerance.apply(u, lambda x: x.tanh())[0],
        "captures": lambda u: looked_up.apply(u),
    }[kind]


def around(node):
    def step(u, k):
        v = node((u + k * (u.roll(1, 1) - u)).sin())
        return (u + k * v * v.roll(1, 0)).tanh()

    return step


@pytest.mark.parametrize("kind", ["NumPy", "tolerance", "captures", "script"])
def test_the_rest_of_the_step_fuses(kind):
    u, k, step = leaf(3, 5), leaf(3, 5), around(nodes(kind))
    assert revstep.explain(step, u, k, steps=4).kernels.count("fused") == 2
    assert find_fault(step, u, k, run_kernels=False) is None
    results = (solve(step, u, k, steps=4) for solve in (fused_loop, plain_loop))
    seed = leaf(3, 5).detach()
    torch.testing.assert_close(*((r, torch.autograd.grad(r, (u, k), seed)) for r in results))


def fused_loop(*args, **options):
    return revstep.loop(*args, **options, backend="c", tape=revstep.Tape(slots=2))


def test_changing_what_forward_captures_is_an_error():
    table = leaf(3, 5).detach()
    looked_up = function(lambda ctx, u: u.sort().values * table)
    result = fused_loop(around(applying(looked_up)), leaf(3, 5), leaf(3, 5), steps=3)
    table += 1
    with pytest.raises(RuntimeError, match="inplace"):
        result.sum().backward()


def test_a_script_on_parameters_is_hoisted():
    u, k = leaf(3, 5), leaf(3, 5)
    script = torchscript(lambda k: k.sort().values, k)
    traced = tracing.trace(lambda u: u * script(k), u)
    assert [i.name for i in traced.trace.instructions] == ["state", "param", "mul"]


def dirty(ctx, u):
    ctx.mark_dirty(u)
    return u.mul_(0.5)


def through_numpy(ctx, u):
    u.detach().numpy()[0] = 1
    return u * 0.5


def through_data(ctx, u):
    u.data.clamp_(-0.5, 0.5)
    return u * 0.5


def report(ctx, u, found):
    found["size"] = u.abs().max()
    return u * 0.5


def refused_steps():
    outside, counter = leaf(3, 5), torch.zeros((), dtype=torch.float64)
    with_object = function(lambda ctx, u, f: f(u), lambda ctx, g: (g, None))
    reporting = function(report, lambda ctx, g: (g, None))
    scaled = function(lambda ctx, u: u * scaled.scale)
    scaled.scale = 1.0

    def uses_a_local_in_backward(u):
        gate = u.detach().cos()
        return function(lambda ctx, u: u * 0.5, lambda ctx, g: g * gate).apply(u)

    def reads_a_report(u):
        found = {}
        return reporting.apply(u, found) / found["size"]

    def rebinds_a_closure(u):
        for power in (1, 2):
            u = with_object.apply(u, lambda v: v.sin() ** power)  # noqa: B023
        return u

    def sets_and_resets(u):
        scaled.scale = 0.5
        u = scaled.apply(u)
        scaled.scale = 1.0
        return u

    def applying(forward):
        custom = function(forward)
        return lambda u: custom.apply(u * 1)

    return {
        "mark_dirty": (applying(dirty), "in place"),
        "numpy": (applying(through_numpy), "not its own"),
        "data": (applying(through_data), "not its own"),
        "counter": (applying(lambda ctx, u: u * counter.add_(1)), "not its own"),
        "parameter": (applying(lambda ctx, u: u * outside), "needs a gradient"),
        "selection": (
            lambda u: u + applying(lambda ctx, u: u[u > 0])(u).sum(),
            "may depend on values",
        ),
        "number": (lambda u: u * function(lambda ctx, u: (u * 1, 3)).apply(u)[1], "gives Python"),
        "local": (uses_a_local_in_backward, "a tensor that varies"),
        "report": (reads_a_report, "in or around"),
        "closure": (rebinds_a_closure, "`power` in or around"),
        "reset": (sets_and_resets, "scale` in or around"),
    }


@pytest.mark.parametrize("kind", refused_steps())
def test_what_could_not_be_repeated_is_refused(kind):
    step, reason = refused_steps()[kind]
    with pytest.raises(Unsupported, match=reason):
        tracing.trace(step, leaf(3, 5))


@pytest.mark.parametrize("kind", ["mark_dirty", "numpy", "local", "report", "closure"])
def test_a_refused_step_runs_in_pytorch(kind):
    u, (step, _) = leaf(3, 5), refused_steps()[kind]
    with pytest.warns(RuntimeWarning, match="plain PyTorch"):
        assert_drop_in(lambda solve: solve(step, u, steps=3), (u,), backend="auto")


def test_forward_mode_uses_the_functions_own_rule():
    reversing = function(lambda ctx, u: u * 1, jvp=lambda ctx, t: -t)
    step, u = lambda u: reversing.apply(u).sin(), leaf(5).detach()

    def tangent(solve):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(solve(step, forward_ad.make_dual(u, u), steps=3)).tangent

    with pytest.warns(RuntimeWarning, match="in forward mode"):
        torch.testing.assert_close(tangent(revstep.loop), tangent(plain_loop))


def test_another_threads_function_is_left_alone():
    halving, results = function(lambda ctx, u: u / 2, lambda ctx, g: g / 2), []
    thread = threading.Thread(target=lambda: results.append(halving.apply(leaf(2))))

    def step(u):
        if not results:
            thread.start()
            thread.join()
        return u * 2

    with pytest.warns(RuntimeWarning, match="plain PyTorch"):
        revstep.loop(step, leaf(2), steps=1)
    assert results[0].grad_fn is not None
    assert "apply" not in vars(Function.__base__)
