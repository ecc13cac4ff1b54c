"""A loop whose kernels have another layout than the user's gives what the plain loop does."""

import functools

import pytest
import torch

import revstep
from revstep.compiler import pipeline
from revstep.core import cache, errors
from tests.compiler.support import assert_fused_matches
from tests.conftest import Target
from tests.loop.support import TAPES, leaf, plain_scan, scan

N = 211
ENDS = torch.randint(N, (2, 401), generator=torch.Generator().manual_seed(0))
in_c = functools.partial(revstep.scan, backend="c")


def springs(state, push, stiffness):
    x, v = state
    force = stiffness * (x[ENDS[0]] - x[ENDS[1]]).tanh()
    v = 0.9 * v.index_add(0, ENDS[1], force).index_add(0, ENDS[0], -force) + push
    return (x + 0.1 * v, v), x


def inputs():
    return leaf(N, 1, 3), leaf(N, 1, 3), leaf(401, 1, 3), leaf(4, N, 1, 3)


def loss(solve, x, v, stiffness, pushes):
    (x, v), ys = solve(springs, (x, v), pushes, stiffness)
    return (x * v.roll(1, 0)).sum() + ys.cumsum(1).sin().sum()


@TAPES
def test_values_and_gradients(tape):
    x, v, stiffness, pushes = tensors = inputs()
    report = revstep.explain(springs, (x, v), stiffness, xs=pushes, backend="c")
    assert f"NY = {N}" in report.source
    assert f"[{N}, 1, 3]" in report.tape

    def run(solve):
        return solve(springs, (x, v), pushes, stiffness)

    (state, ys), _ = assert_fused_matches(run, tensors, Target("c", "cpu"), scan, tape=tape)
    assert all(result.is_contiguous() for result in (*state, ys))


def test_func_grad():
    tensors = inputs()
    gradient = torch.func.grad(loss, argnums=(1, 2, 3, 4))
    torch.testing.assert_close(gradient(in_c, *tensors), gradient(plain_scan, *tensors))


@pytest.mark.long
def test_tangents_batches_and_second_derivatives():
    x, v, stiffness, pushes = inputs()
    tangent, batch = torch.randn_like(stiffness), leaf(2, 401, 1, 3)

    def results(solve):
        gradient = torch.func.grad(lambda k: loss(solve, x, v, k, pushes))
        return torch.func.jvp(gradient, (stiffness,), (tangent,)), torch.vmap(gradient)(batch)

    torch.testing.assert_close(results(in_c), results(plain_scan))


def test_pytorch_takes_over_from_a_failed_reverse_kernel(monkeypatch):
    monkeypatch.delenv(errors.STRICT_VARIABLE)
    monkeypatch.setattr(pipeline, "fuse_adjoint", None)
    cache.clear()
    tensors = inputs()
    with pytest.warns(RuntimeWarning, match="bug in revstep"):
        actual = torch.autograd.grad(loss(revstep.scan, *tensors), tensors)
    torch.testing.assert_close(actual, torch.autograd.grad(loss(plain_scan, *tensors), tensors))


@pytest.mark.parametrize("change", [lambda p: p.mul_(2), lambda p: p.data.mul_(2)])
def test_a_changed_parameter_never_gives_a_wrong_gradient(change):
    tensors = inputs()
    expected = torch.autograd.grad(loss(plain_scan, *tensors), tensors)
    total = loss(in_c, *tensors)
    version = tensors[2]._version
    with torch.no_grad():
        change(tensors[2])
    if tensors[2]._version == version:
        torch.testing.assert_close(torch.autograd.grad(total, tensors), expected)
    else:
        with pytest.raises(RuntimeError, match="modified"):
            total.backward()


@pytest.mark.long
def test_the_advection_op_keeps_its_layout_for_tangents():
    c, u, kappa = leaf(1009, 3), leaf(1009, 3), leaf()

    def tangent(backend):
        run = functools.partial(revstep.advection_diffusion, dt=0.01, steps=3, backend=backend)
        return torch.func.jvp(lambda c: run(c, u, kappa), (c,), (u,))

    torch.testing.assert_close(tangent("c"), tangent("torch"))
