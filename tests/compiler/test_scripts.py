"""TorchScript functions that are traced, call by call, into the step's kernels."""

from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

import revstep
from revstep.compiler.debug import find_fault
from revstep.compiler.frontend import tracing
from revstep.compiler.frontend.partition import partition
from tests.compiler.frontend.test_function_nodes import function
from tests.compiler.support import assert_fused_matches
from tests.loop.support import leaf, plain_loop, torchscript

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


def scripted(source):
    torchscript(torch.sin, torch.ones(1))  # or skip
    return torch.jit.script(source)


def stencil(u, k, dt: float = 0.1, mask: torch.Tensor | None = None):
    out = torch.zeros_like(u)
    out[1:-1] = u[2:] - u[:-2]
    out[0] = 1.0
    out[u > 0] = 0
    out[:, 1] += 2 / (3 + u[:, 0].abs())
    rows, _ = u.shape
    for i in range(2):
        out = out + dt / rows * F.pad(u, (1, 0))[:, :-1].roll(i, 0) ** 2
    if mask is not None:
        out = out * mask
    return torch.add(out, 1 - k, alpha=0.5)


def layers(u, k):
    parts = [F.gelu(u), F.leaky_relu(u, 0.2), F.silu(u).clamp(max=0.3), torch.softmax(u, 1)]
    parts.append(torch.ones(u.size(1), dtype=u.dtype, device=u.device) * k.float().double())
    parts.append(torch.einsum("ij,ij->ij", [u, k.detach()]) + u.max(0, keepdim=True)[0])
    return torch.stack(parts).mean(0) + u[:, torch.tensor([4, 0, 0, 2, 1])]


class Cell(NamedTuple):
    leak: torch.Tensor
    threshold: float


def several(u, cell: Cell):
    v = cell.leak * u
    return torch.where(v > cell.threshold, 0.0, v), torch.gt(v, torch.as_tensor(0.0)).to(u.dtype)


def heaviside(u):
    return (u > 0).to(u)


def form(kind):
    table = leaf(5).detach()
    if kind == "traced":
        example = (leaf(3, 5), leaf(3, 5))
        return torchscript(lambda u, k: u.view(u.shape[0], -1) * table * 0.5 + k.sin(), *example)
    if kind == "several":
        script = scripted(several)
        return lambda u, k: torch.add(*script(u, Cell(k, 0.2)))
    if kind == "in a Function":
        script = scripted(heaviside)
        spike = function(lambda ctx, u: script(u), lambda ctx, g: g * script(g)).apply
        return lambda u, k: spike(u) * k
    if kind == "keywords":
        script = scripted(stencil)
        return lambda u, k: script(u, table, mask=k)
    return scripted({"stencil": stencil, "layers": layers}[kind])


@pytest.mark.parametrize(
    "kind", ["stencil", "keywords", "layers", "traced", "several", "in a Function"]
)
def test_forms(kind):
    u, k, script = leaf(3, 5), leaf(3, 5), form(kind)
    step = lambda u, k: script(u, k)  # noqa: E731
    found = partition(tracing.trace(step, u, k).trace, strong_zero=False)
    assert found.whole is not None, found.unfused
    assert find_fault(step, u, k, run_kernels=False) is None


def test_a_new_float_meets_the_same_kernels(fused):
    u, k = leaf(3, 5, device=fused.device), leaf(3, 5, device=fused.device)
    script = scripted(stencil)
    for dt in (0.1, 0.3):
        assert_fused_matches(lambda solve, dt=dt: solve(script, u, k, dt, steps=3), (u, k), fused)
    assert len({tracing.trace(script, u, k, dt).trace for dt in (0.1, 0.3)}) == 1


@pytest.mark.long
def test_the_tangent_of_a_parameter_fuses():
    u, k, script = leaf(3, 5).detach(), leaf(3, 5).detach(), scripted(stencil)

    def tangent(solve, **options):
        return torch.func.jvp(lambda k: solve(script, u, k, steps=3, **options), (k,), (u,))

    with torch.jit.optimized_execution(False):
        torch.testing.assert_close(tangent(revstep.loop, backend="c"), tangent(plain_loop))


def without_grad(u):
    with torch.no_grad():
        v = u.sin()
    return u * v


def by_flag(u):
    return u * 2 if u.requires_grad else u * 3


def reversing(u):
    parts = [u, u.sin()]
    parts.reverse()
    return parts[0]


@pytest.mark.parametrize("source", [without_grad, by_flag, reversing])
def test_what_the_graph_does_not_say_plainly_is_left_to_pytorch(source):
    script = scripted(source)
    traced = tracing.trace(lambda u: script(u), leaf(5))
    assert "it needs" in traced.trace.instructions[-1].body
