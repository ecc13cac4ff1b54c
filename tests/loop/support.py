"""The plain Python loop that `loop` and `scan` replace."""

import functools

import pytest
import torch
from torch.utils import _pytree as pytree

import revstep

loop = functools.partial(revstep.loop, backend="torch")
scan = functools.partial(revstep.scan, backend="torch")

TAPES = pytest.mark.parametrize("tape", [None, revstep.Tape(slots=2)], ids=["full", "2 slots"])
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def torchscript(function, *inputs):
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this release of PyTorch has no TorchScript")
    return torch.jit.trace(function, inputs)


def leaf(*shape, **options):
    return torch.randn(shape, **{"dtype": torch.float64, "requires_grad": True, **options})


def plain_loop(step, state, *args, steps):
    for _ in range(steps):
        state = step(state, *args)
    return state


def plain_while(cond, step, state, *args):
    while cond(state, *args):
        state = step(state, *args)
    return state


def plain_scan(step, state, xs, *args, steps=None, every=1, at=None):
    ys = []
    for t in range(steps or len(pytree.tree_leaves(xs)[0])):
        state, y = step(state, pytree.tree_map_only(torch.Tensor, lambda x, t=t: x[t], xs), *args)
        ys.append(y)
    kept = ys[every - 1 :: every] if at is None else [ys[number - 1] for number in at]
    return state, pytree.tree_map(lambda *y: None if y[0] is None else torch.stack(y), *kept)


def value_and_gradients(run, solver, inputs, pick):
    torch.manual_seed(1)
    result = run(solver)
    outputs = [t for t in pytree.tree_leaves(pick(result)) if t is not None and t.requires_grad]
    noise = torch.Generator().manual_seed(2)
    cotangents = [torch.randn(t.shape, dtype=t.dtype, generator=noise).to(t) for t in outputs]
    gradients = torch.autograd.grad(outputs, inputs, cotangents, allow_unused=True)
    return result, gradients, torch.rand(3)


def assert_drop_in(
    run, inputs, solver=loop, pick=lambda result: result, tolerance=1e-12, **options
):
    """`run(solver)` gives the plain loop's values exactly, and its gradients and random state."""
    plain = plain_loop if solver is loop else plain_scan
    ours = value_and_gradients(run, functools.partial(solver, **options), inputs, pick)
    theirs = value_and_gradients(run, plain, inputs, pick)
    torch.testing.assert_close(ours[0::2], theirs[0::2], rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(ours[1], theirs[1], rtol=tolerance, atol=tolerance, equal_nan=True)
    flags = (
        pytree.tree_map_only(torch.Tensor, lambda t: t.requires_grad, r[0]) for r in (ours, theirs)
    )
    assert next(flags) == next(flags)
    return ours
