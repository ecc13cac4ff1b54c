"""What a trace holds, and what the user is told about a step that has none."""

import functools
import gc
import math
import warnings

import pytest
import torch

import revstep
from revstep.compiler.frontend import tracing
from revstep.compiler.frontend.instructions import Constant
from revstep.compiler.frontend.tracer import Tracer
from revstep.core import cache
from revstep.core.errors import Unsupported
from tests.loop.support import leaf, plain_loop

OUTSIDE = torch.zeros(5, dtype=torch.float64)


def names(step, *args):
    return [instruction.name for instruction in tracing.trace(step, *args).trace.instructions]


def evaluate(result, state):
    """The next state, from running each instruction in PyTorch."""
    inputs = {
        "state": [state],
        "param": result.params,
        "scalar": result.scalars,
        "object": result.objects,
    }
    values = []
    for instruction in result.trace.instructions:
        if instruction.input is None:
            values.append(instruction.run(values.__getitem__))
        else:
            values.append(inputs[instruction.input.kind][instruction.input.number])
    return values[result.trace.results[0]]


def test_work_on_constants_is_hoisted():
    kappa = leaf(5)
    result = tracing.trace(lambda u: u * kappa.cumsum(0).exp(), leaf(5))
    assert [i.name for i in result.trace.instructions] == ["state", "param", "mul"]
    assert torch.equal(result.params[0], kappa.cumsum(0).exp())
    assert result.params[0].requires_grad


def test_only_numbers_that_are_written_or_decide_the_kernel_are_constants():
    def step(u, dt, count, shift, power):
        return (u * 0.5 * dt * count).roll(shift) ** power

    first = tracing.trace(step, leaf(5), 0.25, 7, 1, 2)
    assert first.scalars == [0.25, 7]
    assert tracing.trace(step, leaf(5), 0.75, 9, 1, 2).trace == first.trace
    assert tracing.trace(step, leaf(5), 0.25, 7, 3, 2).trace != first.trace
    assert tracing.trace(step, leaf(5), 0.25, 7, 1, 3).trace != first.trace


def test_a_norms_order_is_a_constant():
    result = tracing.trace(lambda u, p: u / torch.linalg.vector_norm(u, ord=p), leaf(5), 1.5)
    assert not result.scalars


def test_constants_that_python_calls_equal_are_told_apart():
    assert len({Constant.of(value) for value in (0, 0.0, -0.0, False)}) == 4
    assert Constant.of(math.nan) == Constant.of(float("nan"))
    assert Constant.of(0.1).value == 0.1


def write_through_a_view(u):
    v = u + 1
    row = v[0]
    v.T[1] *= 3
    return v + row


def write_into_zeros(u):
    v = torch.zeros(3, 3, dtype=u.dtype)
    inner = v[1:]
    inner += u[:-1]
    return v


def write_into_a_constant(u):
    v = torch.arange(9, dtype=u.dtype).view(3, 3)
    v[0] = u[1]
    return v


def write_at_points(u):
    v = u.clone()
    v[[0, 2], [1, 1]] = u[0, :2]
    return v.index_add(dim=0, index=torch.tensor([1, 1]), source=u[:2])


def write_by_mask(u):
    v = u.clone()
    v[u > 0] = 2
    return v


@pytest.mark.parametrize(
    "step",
    [
        write_through_a_view,
        write_into_zeros,
        write_into_a_constant,
        write_at_points,
        write_by_mask,
        lambda u: u.index_add(0, torch.tensor([1]), u[:1], alpha=2),
        lambda u: u.scatter_add(0, torch.tensor([[1, 0]]), u),
        lambda u: u + u.max(0).values,
    ],
)
def test_a_trace_computes_the_step_for_another_state(step):
    result = tracing.trace(step, leaf(3, 3))
    other = leaf(3, 3).detach()
    before = other.clone()
    assert torch.equal(evaluate(result, other), step(other))
    assert torch.equal(other, before)


def test_a_view_is_read_again_only_after_a_write():
    def step(u):
        v = u + 1
        row = v[0]
        before = row * row
        v += 1
        return u + before + row

    assert names(step, leaf(3, 3)).count("view") == 2


def test_zeros_are_no_parameter():
    assert "param" not in names(write_into_zeros, leaf(3, 3))


@pytest.mark.parametrize(
    ("step", "reason", "hint"),
    [
        (lambda u: u + u.nonzero().sum(), "`nonzero`, at .* depends on values", "torch.where"),
        (lambda u: u + u[None, u > 0].sum(), "`getitem` by a mask that depends on", "torch.where"),
        (lambda u: u + u[: u.argmax()].sum(), "`getitem` with a slice that", "torch.where"),
        (lambda u: u * u.sum().item(), "`item`, at .* gives Python something", "in tensors"),
        (lambda u: OUTSIDE.mul_(u), "`mul` in place on x, or on a tensor that outlives", "clone"),
        (lambda u: (u + 1).unsqueeze_(0)[0], "`unsqueeze`, at .* a shape in place", "view"),
        (lambda u: torch.sin(u, out=u + 1), "`sin`, at .* into `out`", "result"),
        (lambda u: u.as_strided((5,), (1,)), "`as_strided`, at .* memory", "slices"),
        (lambda u: torch.eye(5, dtype=u.dtype).to_sparse() @ u, "not dense", "revstep.CSR"),
        (lambda u: torch.rrelu(u, training=True), "draws random numbers", "as xs"),
    ],
)
def test_a_refusal_has_a_reason_and_a_hint(step, reason, hint):
    with pytest.raises(Unsupported, match=reason) as caught:
        tracing.trace(step, leaf(5).detach())
    assert hint in str(caught.value).splitlines()[0].partition("; ")[2]
    assert str(caught.value) == f"{caught.value.reason}; {caught.value.hint}"


def test_a_cleared_cache_verifies_nothing():
    u = leaf(5)
    revstep.loop(torch.sin, u, steps=2, backend="c")
    assert tracing.trace(torch.sin, u).cache_entry is None
    cache.clear()
    assert tracing.trace(torch.sin, u).cache_entry is not None


@pytest.mark.parametrize("step", [torch.sin, lambda u: u * u.sum().item()], ids=["fused", "eager"])
def test_a_tracer_and_its_tensors_need_no_garbage_collection(step):
    gc.collect()
    gc.disable()
    try:
        with warnings.catch_warnings(action="ignore"):
            for _ in range(2):
                revstep.loop(step, leaf(5), steps=2)
        assert not any(type(found) is Tracer for found in gc.get_objects())
    finally:
        gc.enable()


def test_tracing_under_a_transform_leaves_a_named_generator_as_it_was():
    def tangent(solve):
        generator = torch.Generator().manual_seed(1)
        step = lambda u: u * torch.rand(5, generator=generator)  # noqa: E731
        return torch.func.jvp(lambda u: solve(step, u, steps=3), (torch.ones(5),), (torch.ones(5),))

    fused = functools.partial(revstep.loop, backend="c")
    torch.testing.assert_close(tangent(fused), tangent(plain_loop))
