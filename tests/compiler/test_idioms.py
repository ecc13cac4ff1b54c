"""Spellings that are common in simulators fuse whole, and have PyTorch's gradient."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Normal

import revstep
from revstep.compiler.debug import find_fault
from revstep.compiler.frontend import tracing
from revstep.compiler.frontend.partition import partition
from revstep.core.errors import Unsupported
from tests.compiler.support import assert_fused_matches
from tests.loop.support import leaf, plain_loop

ROWS = torch.tensor([4, 0])
CELLS = [
    nn.GRUCell(5, 3).double(),
    nn.GRUCell(5, 3, bias=False).double(),
    nn.RNNCell(5, 3).double(),
    nn.RNNCell(5, 3, nonlinearity="relu").double(),
]


def without_self_interaction(u, k):
    distances = (u[:, None] - u).square().sum(-1)
    distances.fill_diagonal_(torch.inf)
    return u + (k / (1 + distances)).sum(1, keepdim=True)


def follows_its_operand(u, k):
    v = u * 1
    wide, same, scale = torch.broadcast_tensors(v[0], u, k)
    v += 1
    return wide * same * scale + v


def cell_step(cell):
    return lambda u, k: cell(torch.cat([u, u[:, :2] * k], 1), u) + cell(u[0].repeat(2)[1:], u[1])


STEPS = {
    "type": lambda u, k: (u * k).type(torch.DoubleTensor) * (u > 0).type(torch.float32),
    "axis": lambda u, k: u * k - u.mean(axis=1, keepdims=True) + u.max(axis=0).values,
    "index_fill": lambda u, k: (u * k).index_fill_(0, ROWS, 2.0).index_fill(1, ROWS[1:], -1),
    "index_fill from the end": lambda u, k: (u * k).index_fill(0, -1 - ROWS, 2.0),
    "index_copy": lambda u, k: u.index_copy(0, ROWS, u[1:3] * k),
    "scatter": lambda u, k: u.scatter(0, ROWS[:, None].expand(2, 3), u[1:3] * k),
    "scatter a number": lambda u, k: (u * k).scatter_(0, ROWS[None], value=0.5),
    "fill_diagonal": without_self_interaction,
    "broadcast_tensors": follows_its_operand,
    "log_prob": lambda u, k: Normal(u.roll(1, 0), k.exp()).log_prob(u).tanh(),
    **{f"cell {i}": cell_step(cell) for i, cell in enumerate(CELLS)},
}


@pytest.mark.parametrize("name", STEPS)
def test_it_fuses_whole(name):
    step, u, k = STEPS[name], leaf(7, 3), leaf()
    assert partition(tracing.trace(step, u, k).trace, strong_zero=False).whole is not None
    assert find_fault(step, u, k, run_kernels=False) is None


@pytest.mark.long
@pytest.mark.parametrize("name", STEPS)
def test_kernels(name, fused):
    if fused.device != "cpu":
        pytest.skip("the steps capture tensors on the CPU")
    u, k = leaf(7, 3), leaf()
    inputs = (u, k, *(weight for cell in CELLS for weight in cell.parameters()))
    assert_fused_matches(lambda solve: solve(STEPS[name], u, k, steps=2), inputs, fused)


@pytest.mark.long
def test_a_distribution_draws_as_in_the_plain_loop(fused):
    u, k = leaf(7, 3, device=fused.device), leaf(device=fused.device)

    def step(u, k):
        return Normal(u.sin(), k.exp()).rsample()

    assert_fused_matches(lambda solve: solve(step, u, k, steps=3), (u, k), fused)


@pytest.mark.long
def test_broadcasting_under_a_transform_keeps_each_gradient():
    def total(p, k, solve):
        def step(u):
            a, b, c = torch.broadcast_tensors(u, p, k)
            return (a * b).sin() + c

        return solve(step, torch.ones_like(p), steps=3).sum()

    gradient, given = torch.func.grad(total, (0, 1)), (leaf(7).detach(), leaf().detach())
    torch.testing.assert_close(gradient(*given, revstep.loop), gradient(*given, plain_loop))


def test_one_hot_has_a_fixed_shape_if_it_is_given_the_count():
    def step(u):
        return u + F.one_hot(u.argmax(1), 3) + F.one_hot(u.argmin(1), num_classes=3)

    tracing.trace(step, leaf(7, 3))
    with pytest.raises(Unsupported, match="depends on values"):
        tracing.trace(lambda u: u + F.one_hot(u.argmax(1)).sum(), leaf(7, 3))
