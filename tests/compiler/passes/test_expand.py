"""Sums, gathers and scatters become what a stage can carry out."""

import pytest

from revstep.compiler.ir import movement
from revstep.compiler.ir.movement import Gather, Scatter
from revstep.compiler.ir.tables import Table
from revstep.compiler.passes.expand import expand_reductions, expand_scatters, inline_points
from tests.compiler import graphs
from tests.compiler.graphs import assert_equivalent, operations, state, step


@pytest.mark.parametrize(
    ("shape", "axes", "terms"),
    [
        ((11,), [0], [11]),
        ((67,), [0], [4, 16]),
        ((1031, 3), [0], [343, 3]),
        ((13, 71), [0, 1], [13, 4, 16]),
        ((20_011,), [0], [416, 48]),
    ],
    ids=str,
)
def test_a_sum_is_a_tree_of_short_sums(shape, axes, terms):
    graph = step(ys=[movement.reduce_sum(state(*shape), shape, axes)])
    expanded = expand_reductions(graph)
    assert [node.attrs.terms for node in expanded.nodes() if node.op == "partial_reduce"] == terms
    assert "reduce_sum" not in operations(expanded)
    assert_equivalent(graph, expanded)


POINTS = [graphs.points([7, 0, 7, 34, 7], (5, 7))]


@pytest.mark.parametrize("accumulate", [True, False])
@pytest.mark.parametrize(
    ("expand", "expected"),
    [(expand_scatters, ["segment_sum", "scatter_unique"]), (inline_points, ["inline_scatter"])],
)
def test_a_scatter_keeps_its_meaning(expand, expected, accumulate):
    graph = step(ys=[movement.scatter(state(2, 5), (2, 5), Scatter(0, accumulate, 1, (2, 5, 7)))])
    assert operations(expand(graph)) == ["array", *expected]
    assert_equivalent(graph, expand(graph), graphs.random_inputs(graph, objects=POINTS))


@pytest.mark.parametrize(("cells", "expected"), [(37, "inline_gather"), (19, "gather")])
def test_only_a_sparse_gather_is_inlined(cells, expected):
    graph = step(ys=[movement.gather(state(cells), (cells,), Gather(Table.POINTS, 0, 0, (5,)))])
    assert operations(inline_points(graph)) == ["array", expected]
    inputs = graphs.random_inputs(graph, objects=[graphs.points([7, 0, 7, 18, 1], (cells,))])
    assert_equivalent(graph, inline_points(graph), inputs)
