"""Nodes are typed, shared and legible."""

import math

import pytest
import torch

from revstep.compiler.ir import index_map, movement
from revstep.compiler.ir.evaluate import evaluate
from revstep.compiler.ir.movement import Gather, Reduction
from revstep.compiler.ir.node import InvalidGraphError, Type, apply, constant, make, topological
from revstep.compiler.ir.pointwise import cast, where
from revstep.compiler.ir.tables import Table
from tests.compiler.graphs import F64, by_name, random_inputs, roll, state, step, x

U = state(3)
COUNTS = x(3, dtype=torch.int64)

ILL_TYPED = {
    r"add\(float64\[3\], float64\[5,7\]\): .* one shape": lambda: U + state(5, 7, number=1),
    "one dtype": lambda: U * state(3, number=1, dtype=torch.float32),
    r"add\(float64\[3\], int64\[3\]\)": lambda: U + COUNTS,
    "not defined for this dtype": lambda: apply("sin", COUNTS),
    r"add\(bool": lambda: (U > 0) + (U < 1),
    "a condition must be boolean": lambda: where(U, U, 0),
    "wrong count": lambda: make("neg", (U, U)),
    "must be whole": lambda: COUNTS * 0.5,
    "a number needs a node": lambda: where(U > 0, 1, 0),
    "attributes must be IndexMap": lambda: make("reindex", (U,), (0, 1)),
    "source shape": lambda: movement.reindex(U, index_map.window((5,), {0: (1, 3)})),
    "no such axis": lambda: make("reduce_sum", (U,), Reduction((1,))),
    "must be materialized": lambda: make("reduce_sum", (constant(1, F64),), Reduction((0,))),
    "batch axes must stay": lambda: make("gather", (U,), Gather(Table.POINTS, 0, 1, (2, 4))),
    "no axis of length one": lambda: state(1, 3),
    "no such operation": lambda: make("sine", (U,)),
}


@pytest.mark.parametrize("message", ILL_TYPED)
def test_an_ill_typed_node_cannot_be_made(message):
    with pytest.raises(InvalidGraphError, match=message):
        ILL_TYPED[message]()


def test_types_are_inferred():
    assert (U * 2).type == Type(F64, (3,))
    assert (COUNTS * 2 - COUNTS).type == Type(torch.int64, (3,))
    assert (COUNTS > 0).type == Type(torch.bool, (3,))
    assert cast(COUNTS, torch.float32).type == Type(torch.float32, (3,))
    assert (constant(2, F64) * 3).type == Type(F64, None)
    assert repr(U > 0) == "<gt bool[3]>"


def test_integers_are_exact():
    large = 2**53 + 1
    graph = step(U, ys=[COUNTS + large, movement.reduce_sum(COUNTS, (3,), [0])])
    inputs = random_inputs(graph)
    counts, results = inputs.tensors["x", 0], by_name(evaluate(graph, inputs))
    assert torch.equal(results["y", 0], counts + large)
    assert torch.equal(results["y", 1], counts.sum())


def test_equal_nodes_are_one_object_and_unequal_constants_are_not():
    assert roll(U, 1) * 2 is roll(U, -2) * 2.0
    assert constant(math.nan, F64) is constant(math.nan, F64)
    assert constant(0.0, F64) is not constant(-0.0, F64)
    assert constant(1, F64) is not constant(1, torch.float32)


def test_construction_simplifies():
    assert U + 0 is U
    assert U + -0.0 is not U
    assert apply("strict_add", U, 0) is not U
    assert apply("neg", -U) is U
    assert roll(roll(U, 1), 2) is U
    assert cast(cast(U > 0, F64), torch.bool) is (U > 0)


def test_topological_order_needs_no_recursion_and_stops_at_leaves():
    chain = [U]
    for _ in range(3000):
        chain.append(apply("sin", chain[-1]))
    assert topological([chain[-1]]) == chain
    assert topological([chain[5]], {chain[3]}) == chain[3:6]
