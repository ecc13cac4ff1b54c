"""A field that is built slab by slab costs a store for each slab."""

import pytest
import torch

from revstep.compiler.debug import find_fault
from revstep.compiler.ir.arrays import Kind
from revstep.compiler.pipeline import CompiledStep
from tests.compiler.graphs import F64
from tests.compiler.passes.test_layout import traced_step
from tests.compiler.support import assert_fused_matches
from tests.loop.support import leaf, scan


def unbound(u, x, p):
    levels, rates = list(u.unbind(1)), (p * x).exp().unbind(1)
    for z in range(1, len(levels)):
        levels[z] = levels[z] - levels[z - 1].sin() / rates[z]
    return torch.stack(levels, 1), torch.stack(levels[::-1]).cos()


def assigned(u, x, p):
    v, w = p.clone(), torch.zeros_like(u)
    for z in range(u.shape[1]):
        v[:, z] = u[:, z] * v[:, z - 1].tanh() if z else x[:, 0]
    for z in reversed(range(1, u.shape[1] - 1)):
        w[1:, z] += v[:-1, z] - w[1:, z + 1].tanh()
        w[0, z] = 2
    return w + v, None


def used_halfway(u, x, p):
    v = u * p
    for z in range(u.shape[1]):
        v[:, z] = x[:, z] + (v.sum(1) if z == 4 else v[:, z - 1].tanh())
    return v, (v > 0).long().flip(1)


@pytest.mark.parametrize("step", [unbound, assigned, used_halfway])
def test_values_and_derivatives(step):
    assert find_fault(step, leaf(5, 13), leaf(5, 13), xs=leaf(1, 5, 13), run_kernels=False) is None


@pytest.mark.parametrize("step", [unbound, assigned])
def test_the_work_grows_with_the_cells(step):
    def work(levels):
        graph, _ = traced_step(step, leaf(5, levels), leaf(5, levels))
        code = CompiledStep(graph, F64, "c", strong_zero=False)
        active = code.active(frozenset({(Kind.STATE, 0), (Kind.PARAM, 0)}))
        reverse = code.reverse(active, active.intersection(code.results))
        return code.forward(True).work.fixed + reverse.kernel.work.fixed

    assert work(26) < 2.5 * work(13)


@pytest.mark.long
@pytest.mark.parametrize("step", [unbound, assigned])
def test_kernels(step, fused):
    u, p, xs = (leaf(*shape, device=fused.device) for shape in [(5, 13), (5, 13), (2, 5, 13)])
    assert_fused_matches(lambda solve: solve(step, u, xs, p), (u, p, xs), fused, scan)


def run_slabs():
    _, ys = scan(unbound, leaf(5, 13), leaf(1, 5, 13), leaf(5, 13), backend="triton")
    ys.sum().backward()


@pytest.mark.long
@pytest.mark.compiles
def test_stacks_compile_for_every_target():
    from tests.harness.compiled import TARGETS, compile_launches

    assert {binary.target for binary in compile_launches(run_slabs, lean=False)} == set(TARGETS)
