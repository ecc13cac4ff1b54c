"""The order of the stages, and the memory of what they store."""

import pytest

from revstep.compiler.codegen import c, triton
from revstep.compiler.ir import movement
from revstep.compiler.ir.arrays import Kind
from revstep.compiler.ir.movement import Scatter
from revstep.compiler.ir.node import apply
from revstep.compiler.passes.buffers import allocate_buffers
from revstep.compiler.passes.expand import expand_scatters
from revstep.compiler.passes.order import order_for_launches, order_for_locality
from tests.compiler import graphs
from tests.compiler.graphs import assert_equivalent, fused, roll, state, step


def chain(value, length):
    """A value behind `length` stages."""
    for _ in range(length):
        value = roll(apply("sin", value), 1)
    return value


TWO_CHAINS = step(chain(state(5), 3), chain(state(7, number=1), 1))


def shapes(staged):
    return [[stage.shape[0] for stage in group] for group in staged.groups]


def test_a_cpu_finishes_one_chain_before_it_starts_the_next():
    assert shapes(fused(TWO_CHAINS)) == [[5, 7], [5, 7], [5], [5]]
    ordered = order_for_locality(fused(TWO_CHAINS))
    assert shapes(ordered) == [[7], [7], [5], [5], [5], [5]]
    assert_equivalent(TWO_CHAINS, ordered)


def test_a_gpu_runs_each_stage_as_late_as_it_can():
    ordered = order_for_launches(fused(TWO_CHAINS))
    assert shapes(ordered) == [[5], [5], [7, 5], [7, 5]]
    assert_equivalent(TWO_CHAINS, ordered)


@pytest.mark.parametrize(("target", "size"), [(c, 2 * 24 * 8), (triton, 2 * 16 * 8)])
def test_a_chain_of_any_length_takes_turns_in_two_buffers(target, size):
    graph = step(chain(state(16), 7))
    staged = allocate_buffers(fused(graph), target.padded_bytes)
    assert (len(staged.buffers.arrays), len(staged.buffers.offsets)) == (7, 2)
    assert staged.buffers.size == size
    assert_equivalent(graph, staged)


def test_a_value_that_is_an_output_needs_no_scratch():
    first = apply("sin", state(5))
    graph = step(first, ys=[roll(first, 1)])
    staged = allocate_buffers(fused(graph), c.padded_bytes)
    assert staged.buffers.arrays[first].kind is Kind.NEXT
    assert staged.buffers.size == 0
    assert_equivalent(graph, staged)


def test_a_scatter_keeps_a_row_for_each_point_and_one_of_zeros():
    graph = step(ys=[movement.scatter(state(2), (2,), Scatter(0, True, 0, (101, 7)))])
    staged = allocate_buffers(fused(expand_scatters(graph)), c.padded_bytes)
    assert [array.shape for array in staged.buffers.zeroed] == [(3, 7)]
    inputs = graphs.random_inputs(graph, objects=[graphs.points([700, 3], (101, 7))])
    assert_equivalent(graph, staged, inputs)
