"""How few operations an adjoint takes, and where it must not save any."""

import math
from collections import Counter

import pytest
import torch

from revstep.compiler.ir import movement
from revstep.compiler.ir.arrays import Kind
from revstep.compiler.ir.environment import Environment
from revstep.compiler.ir.evaluate import evaluate
from revstep.compiler.ir.node import apply
from revstep.compiler.ir.pointwise import where
from revstep.compiler.passes.differentiate import differentiate
from tests.compiler.graphs import F64, roll, state, step, x

U, X = state(7), x(7)
S0 = Kind.STATE, 0


def adjoint_of(value):
    return differentiate(step(value), frozenset([S0]), frozenset([S0]), {})


def gradients(value, u, cotangent):
    """The adjoint's, and autograd's."""
    u = u.clone().requires_grad_()
    inputs = {S0: u, (Kind.X, 0): torch.linspace(-1, 2, 7, dtype=u.dtype)}
    (result,) = evaluate(step(value), Environment(inputs)).values()
    inputs[Kind.NEXT_GRAD, 0] = cotangent
    (ours,) = evaluate(adjoint_of(value), Environment(inputs)).values()
    return ours.detach(), torch.autograd.grad(result, u, cotangent)[0]


COUNTS = {
    "a mean": (movement.sum_of(roll(U, i) for i in range(3)) * 0.2, {"add": 2, "mul": 1}),
    "a square": (apply("square", U) * 3, {"mul": 2}),
    "a product with itself": (U * U, {"mul": 2}),
    "signs": (-(X - roll(U, 1)) - (-U), {"add": 1}),
    "a negative product": (U - U * X, {"fnma": 1}),
    "a stencil": (roll(U, 1) * 3 - U * 4 + roll(U, 2), {"fma": 2}),
    "an upwind pair": (
        where(X > 0, U, roll(U, 1)) * X + where(X > 0, roll(U, 1), U),
        {"gt": 1, "mul": 1, "where": 2, "add": 1},
    ),
}


@pytest.mark.parametrize("name", COUNTS)
def test_operations_of_an_adjoint(name):
    value, expected = COUNTS[name]
    nodes = adjoint_of(value).nodes()
    assert Counter(node.op for node in nodes if node.args and node.op != "reindex") == expected
    torch.testing.assert_close(*gradients(value, *torch.randn(2, 7, dtype=F64)))


@pytest.mark.parametrize(
    "value",
    [U * 2 - U, U - U, U * 0 + U * X, (U * 1e-200) * X * 1e-200, where(X > 0, U * 3, U / X) / 4],
    ids=["unequal terms", "equal terms", "zero", "tiny factors", "a choice"],
)
def test_infinities_and_nans_are_autograds(value):
    cotangent = torch.tensor([math.inf, -math.inf, math.nan, 0, 1e300, -1e-300, 1], dtype=F64)
    ours, expected = gradients(value, torch.randn(7, dtype=F64), cotangent)
    torch.testing.assert_close(ours, expected, rtol=1e-14, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, F64], ids=str)
def test_no_constant_is_rounded(dtype):
    u = state(7, dtype=dtype)
    nodes = adjoint_of(u + u * 0.01 + roll(u * 0.1, 1) * 0.3).nodes()
    constants = [node.attrs.value for node in nodes if node.op == "constant"]
    assert torch.tensor(sorted(constants), dtype=dtype).equal(
        torch.tensor([0.01, 0.1, 0.3], dtype=dtype)
    )


def test_dividing_by_a_power_of_two_multiplies():
    assert U / -4 is U * -0.25
    assert {(U / divisor).op for divisor in (3, 0, math.inf, math.nan, 2.0**-1074)} == {"div"}
