"""A `no_grad` block fuses as `detach` does, wherever the two are the same."""

import pytest
import torch

import revstep
from revstep.compiler.debug import find_fault
from revstep.compiler.frontend import tracing
from revstep.core.errors import Unsupported
from tests.compiler.frontend.test_assumptions import falls_back, under_another_mode
from tests.loop.support import assert_drop_in, leaf, plain_loop


def results_and_views(u, k):
    with torch.no_grad():
        scale = (k * u).abs() + k * 2
        first, rest = u[:1], u[1:]
    return k * u / scale + first * rest.sum()


def writes_inside_and_after(u, k):
    with torch.no_grad():
        v = u * k
        tail = v[1:]
        tail += u[:-1]
        v[0] = u[2]
    w = v * u
    v = v.clone()
    v += k * u
    return v + w


def enabled_again(u, k):
    with torch.no_grad():
        v = u * k
        with torch.enable_grad():
            w = v * u * k
        z = w * 2
    return w + z * u


@pytest.mark.parametrize("step", [results_and_views, writes_inside_and_after, enabled_again])
def test_no_gradient_passes_through_the_block(step):
    u, k = leaf(5), leaf()
    tracing.trace(step, u, k)
    assert find_fault(step, u, k, run_kernels=False) is None


def test_a_known_step_with_a_block():
    u, k = leaf(5), leaf()
    for _ in range(2):
        run = lambda solve: solve(enabled_again, u, k, steps=3)  # noqa: E731
        assert_drop_in(run, (u, k), backend="c", tolerance=1e-10)
    assert tracing.trace(enabled_again, u, k).cache_entry is None


def test_tangents_pass_through_the_block():
    u, k = leaf(5).detach(), leaf().detach()

    def slope(solve):
        return torch.func.jvp(lambda u: solve(enabled_again, u, k, steps=2), (u,), (u.cos(),))

    with falls_back("grad mode"):
        torch.testing.assert_close(slope(revstep.loop), slope(plain_loop))
    assert torch.is_grad_enabled()


def test_a_function_is_not_taken_for_a_block():
    def step(u):
        with torch.no_grad():
            v = u * 2
        return under_another_mode(u) * v

    with pytest.raises(Unsupported, match="inside a Function"):
        tracing.trace(step, leaf(5))


@pytest.mark.parametrize(
    "block",
    [
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: torch.device("cpu"),
    ],
    ids=["no_grad", "inference_mode", "autocast", "device"],
)
@pytest.mark.filterwarnings("ignore:revstep")
def test_a_trace_that_ends_inside_a_block_leaves_no_setting_behind(block):
    def step(u, k):
        with block():
            scale = 2.0 if u.abs().max() > 0 else 1.0
        return (u @ u * u * k / scale).sin()

    u, k = torch.linspace(0, 1, 5), torch.tensor(0.7)

    def slope(solve):
        return torch.func.grad(lambda k: solve(step, u, k, steps=2).sum())(k)

    torch.testing.assert_close(slope(revstep.loop), slope(plain_loop))
    assert torch.is_grad_enabled()
    assert not torch.is_autocast_enabled("cpu")
    assert not torch.is_inference_mode_enabled()
