"""A transposed stencil shifts one field, and weighs each term afterwards."""

import math

import pytest
import torch

from revstep.compiler.ir import leaves
from revstep.compiler.ir.arrays import Array, Kind
from revstep.compiler.ir.evaluate import evaluate
from revstep.compiler.passes.stencil_weights import weigh_after_shifts
from tests.compiler.graphs import (
    F64,
    assert_equivalent,
    broadcast,
    operations,
    param,
    random_inputs,
    roll,
    step,
    window,
)
from tests.compiler.support import assert_fused_matches

G = leaves.array(Array(Kind.NEXT_GRAD, 0, (7, 11), F64)) * param(7, 11)
NEAR, FAR = leaves.scalar(0, F64), leaves.scalar(1, F64)


@pytest.mark.parametrize("far", [FAR, broadcast(param(number=1), 7, 11)], ids=["number", "tensor"])
def test_only_the_field_is_shifted(far):
    graph = step(roll(G * NEAR, 1) - window(G * far, 2, 11, 1) + window(G * far, -3, 7))
    weighed = weigh_after_shifts(graph)
    shifts = [n for n in weighed.nodes() if n.op == "reindex" and n.args[0].shape == G.shape]
    assert {shift.args[0] for shift in shifts} == {G}
    assert {"fma", "fnma"} <= set(operations(weighed))
    assert_equivalent(graph, weighed)


@pytest.mark.parametrize("weight", [math.inf, math.nan])
def test_a_weight_that_is_not_finite_reaches_no_masked_cell(weight):
    graph = step(roll(G * NEAR, 1) + window(G * FAR, 2, 7))
    inputs = random_inputs(graph, scalars=(0.5, weight))
    actual = evaluate(weigh_after_shifts(graph), inputs)
    torch.testing.assert_close(actual, evaluate(graph, inputs), equal_nan=True)


def test_a_single_weight_stays_where_it_is():
    graph = step(roll(G * NEAR, 1) + roll(G * NEAR, -1))
    assert weigh_after_shifts(graph) is graph


def test_a_tie_in_the_steps_own_stencil_falls_as_it_did_forward(fused):
    def jump(u, a, b):
        return u + ((u * b).roll(-1) - (u * a).roll(1)).abs()

    u, a, b = (
        torch.full(shape, value, dtype=F64, device=fused.device, requires_grad=True)
        for shape, value in (((37,), 0.7), ((), 0.1), ((), 0.1))
    )
    assert_fused_matches(lambda solve: solve(jump, u, a, b, steps=1), (u, a, b), fused)
