"""Calls that are several operations: by a rule of ours, or by PyTorch's decomposition."""

import pytest
import torch
import torch.nn.functional as F

import revstep
from revstep.compiler.frontend import tracing
from revstep.compiler.frontend.partition import partition
from revstep.compiler.frontend.rules import decomposed
from revstep.compiler.frontend.rules.registry import rules
from tests.compiler.single_calls import assert_call_fuses
from tests.compiler.support import assert_fused_matches
from tests.core.private_names import Passing
from tests.loop.support import leaf, loop, plain_loop, scan

ACTIVATIONS = "gelu silu mish softplus logsigmoid softsign leaky_relu elu selu hardtanh relu6"
RULES = {
    **{name: lambda a, b, name=name: getattr(F, name)(a) for name in ACTIVATIONS.split()},
    "gelu by tanh": lambda a, b: F.gelu(a, approximate="tanh"),
    "options": lambda a, b: F.softplus(a, 2, 1) + F.elu(b * 1, 0.5, True) + F.hardtanh(a, 0, 2),
    "losses": lambda a, b: F.mse_loss(a, b) + F.l1_loss(a, b, reduction="none"),
    "robust losses": lambda a, b: F.huber_loss(a, b, delta=0.5) + F.smooth_l1_loss(a, b, beta=0.0),
    "variances": lambda a, b: a.var(1, keepdim=True) + b.std(0, correction=0) + a.std(False),
    "softmax": lambda a, b: F.softmax(a, 1) + b.log_softmax(0) + a.logsumexp(0),
    "layer_norm": lambda a, b: F.layer_norm(a, (5,), b[0], b[1]),
    "rounded quotients": lambda a, b: a.div(0.3, rounding_mode="trunc") + 2 % (b * b + 1),
}
DECOMPOSED = {
    "views": lambda a, b: F.glu(torch.hstack([a, b])) + torch.trapezoid(a, b, dim=0),
    "several results": lambda a, b: torch.gradient(a * b, spacing=0.3),
    "kinks": lambda a, b: F.threshold(b, 0.5, 2.0) + F.softshrink(a),
    "in place inside": lambda a, b: F.rms_norm(a, (5,), b[0]),
}


@pytest.mark.parametrize("name", RULES | DECOMPOSED)
def test_a_call_at_ties_zeros_and_large_values(name):
    values = ("ties", "zeros", "large values")
    assert_call_fuses((RULES | DECOMPOSED)[name], leaf(3, 5), leaf(3, 5), values=values)


def test_no_call_has_both_a_rule_and_a_decomposition():
    assert decomposed.CALLS.isdisjoint(rules())


def test_logic_in_place_on_floats_is_not_fused():
    """Autograd does not see the write, and passes the cotangent on to what was overwritten."""
    trace = tracing.trace(lambda u: (2 * u).logical_not_(), leaf(5)).trace
    assert partition(trace, strong_zero=False).unfused


def smoothed(u, dx):
    return u + 0.1 * torch.gradient(u, spacing=dx)[1].tanh()


def test_a_decomposed_call_meets_no_stale_number_and_no_mode_sees_it():
    class Watching(Passing):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            assert not any(isinstance(arg, torch.Tensor) and arg.is_meta for arg in args)
            return func(*args, **(kwargs or {}))

    u = leaf(3, 5).detach()
    for dx in (0.3, 0.7, 0.7):
        with Watching():
            ours = loop(smoothed, u, dx, steps=2, backend="c")
        assert revstep.explain(smoothed, u, dx, steps=2).unfused is None
        torch.testing.assert_close(ours, plain_loop(smoothed, u, dx, steps=2))


@pytest.mark.long
def test_a_decomposed_call_under_transforms_and_in_a_partly_fused_step(fused):
    u = leaf(3, 5, device=fused.device)

    def tangents(solve, **options):
        run = torch.vmap(lambda u: solve(smoothed, u, 0.9, steps=2, **options))
        return torch.func.jvp(run, (torch.stack([u, -u]),), (torch.stack([u, u]).cos(),))

    torch.testing.assert_close(tangents(loop, backend=fused.backend), tangents(plain_loop))
    step = lambda u: torch.gradient(smoothed(u, 0.9).sort().values)[0]  # noqa: E731
    assert_fused_matches(lambda solve: solve(step, u, steps=2), (u,), fused, whole=False)


def rounded(state, _):
    a, b = state
    quotient = a.div(b, rounding_mode="floor")
    return state, (a % b, a.fmod(b), quotient, a.round(), a.floor(), a.ceil(), a.trunc())


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.float64, marks=pytest.mark.long)], ids=str
)
def test_remainders_are_exact(fused, dtype):
    """Also next to a multiple of the divisor, where the quotient rounds to a whole number."""
    b = torch.randn(40, dtype=dtype)
    multiples = b * torch.randint(-99, 99, b.shape)
    # On the emulator, libdevice's fmod in float32 is not exact for huge quotients.
    large = b.flip(0) * (1e3 if fused == ("triton", "cpu") else 1e18)
    a = torch.cat([multiples, multiples.nextafter(b), large, torch.arange(-20, 20) / 2])
    state = a.to(fused.device), b.repeat(4).to(fused.device)
    _, ys = scan(rounded, state, None, steps=1, backend=fused.backend)
    for actual, expected in zip(ys, rounded(state, None)[1], strict=True):
        assert torch.equal(actual[0], expected)


def run_rounded(dtype):
    a = torch.empty(70, dtype=dtype, requires_grad=True)
    step = lambda state, _: (state, sum(rounded(state, None)[1]).erfc())  # noqa: E731
    revstep.scan(step, (a, a), None, steps=1, backend="triton")[1].sum().backward()


@pytest.mark.long
@pytest.mark.compiles
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_rounding_compiles_for_every_target(dtype):
    from tests.harness.compiled import TARGETS, compile_launches

    assert {binary.target for binary in compile_launches(run_rounded, dtype)} == set(TARGETS)
