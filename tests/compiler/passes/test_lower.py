"""Index maps become loads, and masked cells stay zero."""

import pytest
import torch

from revstep.compiler.ir.evaluate import evaluate
from revstep.compiler.ir.node import apply
from revstep.compiler.passes.buffers import allocate_buffers
from revstep.compiler.passes.lower import lower
from tests.compiler import graphs
from tests.compiler.graphs import F64, fused, operations, roll, state, step, window

U, V = state(5), state(5, number=1)


def lowered(graph):
    schedule = lower(allocate_buffers(fused(graph), lambda size: size), F64)
    graphs.assert_equivalent(graph, schedule)
    return schedule


def test_a_value_is_computed_once_for_each_offset():
    square = U * U
    (body,) = lowered(step(roll(square, 1) - square + roll(roll(square, -1), 2))).bodies()
    assert operations(body) == ["load", "mul", "load", "mul", "sub", "add"]


def test_a_stored_value_is_loaded():
    costly = apply("exp", U)
    first, second = lowered(step(roll(costly, 1) * costly)).bodies()
    assert (operations(first), operations(second)) == (["load", "exp"], ["load", "load", "mul"])
    assert {use.array for use in second.reads()} == {use.array for use in first.writes()}


@pytest.mark.parametrize(
    ("value", "needs_mask"),
    [
        (U - V, False),
        (U * V + U * 2, False),
        (U + 1, True),
        (U * -2, True),
        (-U, True),
        (U / V, True),
        (apply("cos", U), True),
    ],
    ids=str,
)
def test_padding_is_masked_unless_masked_loads_give_positive_zero(value, needs_mask):
    graph = step(ys=[window(value, -1, 7)])
    schedule = lowered(graph)
    assert ("in_bounds" in operations(schedule.bodies()[0])) == needs_mask
    (padded,) = evaluate(schedule, graphs.random_inputs(graph)).values()
    assert not padded[[0, -1]].view(torch.int64).any()
