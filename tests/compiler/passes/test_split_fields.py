"""A stacked result is written field by field."""

from revstep.compiler.ir.node import apply
from revstep.compiler.passes.split_fields import split_fields
from tests.compiler.graphs import assert_equivalent, stack, state, step, window


def test_a_stack_is_never_computed():
    both = state(2, 11)
    u, v = window(both, 0, 1), window(both, 1, 1)
    graph = step(both + stack(u * v, apply("sin", u)) * 0.1)
    split = split_fields(graph)
    assert [output.target.map.fixed for output in split.outputs] == [(0, 0), (1, 0)]
    assert [node.op for node in split.nodes() if node.shape == (2, 11)] == ["array"]
    assert_equivalent(graph, split)


def test_a_short_axis_that_was_not_stacked_stays_whole():
    graph = step(state(2, 11) * 2)
    assert split_fields(graph).outputs == graph.outputs


def test_a_stack_of_few_cells_stays_whole():
    u = state(3)
    graph = step(u, ys=[stack(u, -u, u * u)])
    assert split_fields(graph).outputs == graph.outputs
