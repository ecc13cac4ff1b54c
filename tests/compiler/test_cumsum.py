"""`cumsum` at every short length, on a long axis, and through values that are not finite."""

import math

import pytest
import torch

import revstep
from tests.compiler.single_calls import assert_call_fuses


@pytest.mark.parametrize("length", [2, 3, 4, 5, 7, 8, 10, 19, 64])
def test_each_length_sums_as_in_pytorch(length):
    u = torch.randn(length, 3, dtype=torch.float64)
    assert_call_fuses(lambda u: (u.cumsum(0), u.T.cumsum(1)), u, values=["infinities", "NaNs"])


def test_infinities_of_both_signs_give_nan_from_the_second_on():
    u = torch.randn(23, dtype=torch.float64)
    u[5], u[14] = math.inf, -math.inf
    assert_call_fuses(lambda u: u.cumsum(0), u)


@pytest.mark.long
def test_a_long_axis_takes_few_stages():
    u = torch.rand(1_000_003, dtype=torch.float64, requires_grad=True)
    plan = revstep.explain(lambda u: u.cumsum(0), u, steps=1, backend="c")
    assert int(plan.kernels.split()[0]) < 2 * math.log2(len(u))
    result, expected = revstep.loop(lambda u: u.cumsum(0), u, steps=1, backend="c"), u.cumsum(0)
    cotangent = torch.rand_like(u)
    torch.testing.assert_close(result, expected)
    torch.testing.assert_close(*(torch.autograd.grad(r, u, cotangent) for r in (result, expected)))
