"""`fixed_point` and its gradients, against autograd through the iteration."""

import pytest
import torch

import revstep
from tests.api.solves.support import assert_same_with_gradients, not_interpreted, only_native
from tests.support import assert_matches

F64 = torch.float64


def unrolled(f, x, *args, steps=200):
    for _ in range(steps):
        x = f(x, *args)
    return x


def layer(x, weight, bias):
    return torch.tanh(weight * x.roll(1) + bias)


@not_interpreted
@pytest.mark.parametrize("dtype", [F64, pytest.param(torch.float32, marks=pytest.mark.long)])
def test_values_and_gradients(target, dtype):
    weight = (torch.rand(13) - 0.3).to(target.device, dtype).requires_grad_()
    bias = torch.randn_like(weight, requires_grad=True)
    x0 = torch.zeros_like(weight, requires_grad=True)
    with only_native(target):
        x = revstep.fixed_point(lambda x, w: layer(x, w, bias), x0, weight, backend=target.backend)
        expected = unrolled(layer, x0, weight, bias)
        assert_same_with_gradients(x, expected, (weight, bias), 1e-8 if dtype == F64 else 1e-4)
        x.sum().backward()
    assert x0.grad is None


def test_a_root_on_every_target(target):
    a = torch.tensor([1.1, 0.9], dtype=F64, device=target.device, requires_grad=True)
    x = revstep.fixed_point(lambda x: (x + a / x) / 2, torch.ones_like(a), backend=target.backend)
    assert_same_with_gradients(x, a.sqrt(), (a,))


def test_a_pair_and_a_module_that_does_not_fuse():
    linear = torch.nn.Linear(131, 131, dtype=F64)

    def f(state):
        x, mean = state
        return torch.tanh(0.5 * linear(x) + 0.2 * mean), x.mean()

    x0 = (torch.zeros(131, dtype=F64), torch.zeros((), dtype=F64))
    with pytest.warns(RuntimeWarning, match="between kernels"):
        x, _ = revstep.fixed_point(f, x0)
    assert_same_with_gradients(x, unrolled(f, x0)[0], tuple(linear.parameters()))


@pytest.mark.parametrize("size", [0.0, 1e-25, 1e25])
def test_the_size_of_x_does_not_matter(size):
    b = size * torch.rand(5)
    x = revstep.fixed_point(lambda x: 0.5 * x + b, torch.zeros(5), backend="torch")
    assert_matches(x, 2 * b, 1e-4)


def test_a_fixed_point_at_zero():
    x = revstep.fixed_point(lambda x: 0.5 * x, torch.ones(5), max_steps=50, backend="torch")
    assert x.abs().max() < 1e-10


@not_interpreted
def test_derivatives_of_two_orders_and_both_modes(target):
    def solved(bias):
        x0 = torch.zeros_like(bias)
        return revstep.fixed_point(layer, x0, 0.5, bias, rtol=1e-14, backend=target.backend)

    bias = torch.randn(3, dtype=F64, device=target.device, requires_grad=True)
    assert torch.autograd.gradcheck(solved, bias, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(solved, bias)


def test_a_long_chain_reads_the_old_value_of_a_leaf_that_is_ready_sooner():
    """C divides such a stage into loops, of which an early one stores a leaf."""

    def f(state):
        x, y, z = state
        parts = ((y * z).sin(), x.sin(), (x.sin() * (x - a).sin()).sin())
        return tuple(0.2 * part + a for part in parts)

    a = 0.5 * torch.rand(37, 53, dtype=F64)
    x0 = (torch.zeros_like(a),) * 3
    found = revstep.fixed_point(f, x0, backend="c")
    torch.testing.assert_close(found, unrolled(f, x0, steps=30), rtol=0, atol=1e-9)
