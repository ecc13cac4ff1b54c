"""`cumsum` along short and long axes, in each dtype, and through values that are not finite."""

import math
from types import SimpleNamespace

import pytest
import torch

from revstep.compiler.debug import find_fault
from revstep.compiler.frontend import tracing
from revstep.compiler.frontend.partition import partition
from revstep.compiler.pipeline import CompiledStep
from tests.compiler.single_calls import assert_call_fuses
from tests.compiler.support import assert_fused_matches
from tests.loop.support import leaf, plain_scan, scan


@pytest.mark.parametrize("length", [2, 3, 4, 5, 19])
def test_each_length_sums_as_in_pytorch(length):
    u = torch.randn(length, 3, dtype=torch.float64)
    assert_call_fuses(lambda u: (u.cumsum(0), u.T.cumsum(1)), u, values=["infinities", "NaNs"])


def test_infinities_of_both_signs_give_nan_from_the_second_on():
    u = torch.randn(23, dtype=torch.float64)
    u[5], u[14] = math.inf, -math.inf
    assert_call_fuses(lambda u: u.cumsum(0), u)


@pytest.mark.parametrize("length", [5, 6, 7, 10, 19])
def test_the_parallel_scan_has_the_same_sums(length):
    u = leaf(length, 3)
    u.data[length // 2, 1] = math.inf
    assert find_fault(lambda u: u.cumsum(0), u, backend="triton", run_kernels=False) is None


def along_every_axis(state, _):
    u, counts = state
    fields = (u, u[0, 0], counts, counts.long(), u.float(), u.double(), torch.ones_like(u))
    return state, [
        field.cumsum(i, dtype=field.dtype) for field in fields for i in range(field.ndim)
    ]


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.float64, marks=pytest.mark.long)]
)
def test_c_kernels_round_and_wrap_as_pytorch_does(dtype):
    state = leaf(5, 7, 23, dtype=dtype), torch.randint(-(2**31), 2**31, (7, 23), dtype=torch.int32)
    actual = scan(along_every_axis, state, None, steps=1, backend="c")[1]
    expected = plain_scan(along_every_axis, state, None, steps=1)[1]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert find_fault(along_every_axis, state, xs=torch.ones(1)) is None


@pytest.mark.long
@pytest.mark.parametrize("shape", [(1_000_003,), (211, 331), (20_011, 3), (7, 101, 103)], ids=str)
def test_threads_share_large_fields(shape):
    def step(u):
        return sum((u * u).cumsum(axis) for axis in range(u.ndim)).sqrt() / 100

    u = leaf(*shape)
    target = SimpleNamespace(backend="c")
    assert_fused_matches(lambda solve: solve(step, u, steps=3), (u,), target)


@pytest.mark.long
def test_a_long_axis_takes_few_launches():
    step = tracing.trace(lambda u: u.cumsum(0), torch.ones(1_000_003)).trace
    code = CompiledStep(partition(step, strong_zero=False).whole, step.dtype, "triton", False)
    assert code.forward(with_y=False).launches < 2 * math.log2(1_000_003)
