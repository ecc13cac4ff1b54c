"""Kernels have functions in one dtype, arithmetic in four, and booleans only in registers."""

import pytest
import torch

from revstep.compiler.ir.arrays import Kind
from revstep.compiler.ir.evaluate import evaluate
from revstep.compiler.ir.node import apply
from revstep.compiler.ir.pointwise import cast, where
from revstep.compiler.ir.verify import verify
from revstep.compiler.passes.legalize_types import legalize_types
from revstep.core.errors import Unsupported
from tests.compiler import graphs
from tests.compiler.graphs import F64, by_name, param, roll, state, step, x

U = state(5)


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.float32, torch.bool], ids=str)
def test_an_input_of_another_dtype_is_converted_when_it_is_bound(dtype):
    graph = step(U * cast(x(5, dtype=dtype), F64))
    legal = legalize_types(graph, F64)
    assert {array.dtype for array in legal.inputs()} == {F64}
    assert "cast" not in graphs.operations(legal)
    graphs.assert_equivalent(graph, legal)


def test_a_mask_is_moved_as_a_number_and_stored_as_bytes():
    mask = roll(param(5, dtype=torch.bool) | (U > 0), 1)
    graph = step(where(mask, U, 0), ys=[mask])
    legal = legalize_types(graph, F64)
    verify(legal)
    assert {node.dtype for node in legal.nodes() if node.op in ("array", "reindex")} == {F64}
    inputs = graphs.random_inputs(graph)
    expected = by_name(evaluate(graph, inputs))
    expected[Kind.Y, 0] = expected[Kind.Y, 0].to(torch.uint8)
    torch.testing.assert_close(by_name(evaluate(legal, inputs)), expected)


@pytest.mark.parametrize(
    "value",
    [
        cast(x(5, dtype=torch.int64) * 2, F64),
        cast(cast(U, torch.float32), F64),
        where(x(5, dtype=torch.int64) > 0, U, 0),
        roll(x(5, dtype=torch.int32), 1),
    ],
    ids=["integer product", "rounding", "comparison", "movement"],
)
def test_arithmetic_stays_in_its_own_dtype(value):
    graph = step(ys=[value])
    legal = legalize_types(graph, F64)
    assert {node.dtype for node in legal.nodes()} == {node.dtype for node in graph.nodes()}
    graphs.assert_equivalent(graph, legal)


def test_a_function_of_float32_is_computed_in_float64_and_rounded():
    graph = step(ys=[apply("sin", x(5, dtype=torch.float32))])
    legal = legalize_types(graph, F64)
    assert [node.dtype for node in legal.nodes() if node.op == "sin"] == [F64]
    inputs = graphs.random_inputs(graph)
    torch.testing.assert_close(evaluate(legal, inputs), evaluate(graph, inputs))


def test_a_function_of_a_wider_dtype_than_the_states_is_unsupported():
    with pytest.raises(Unsupported, match=r"`sin` in the state's torch\.float32"):
        legalize_types(step(ys=[apply("sin", x(5))]), torch.float32)
