"""Each reason to store a value, and each reason not to."""

import pytest

from revstep.compiler.ir import index_map, movement
from revstep.compiler.ir.arrays import Kind
from revstep.compiler.ir.movement import Gather
from revstep.compiler.ir.node import apply
from revstep.compiler.ir.pointwise import where
from revstep.compiler.ir.tables import Table
from revstep.compiler.passes import fuse as fusion
from revstep.compiler.passes.differentiate import differentiate
from revstep.compiler.passes.expand import expand_reductions, inline_points
from revstep.compiler.passes.fuse import fuse_adjoint
from revstep.compiler.passes.split_stages import split_stages
from tests.compiler import graphs
from tests.compiler.graphs import assert_equivalent, fused, roll, state, step, window

U, V = state(37), state(37, number=1)
CHEAP, COSTLY = U * U + 1, apply("exp", U)
POINTS = [graphs.points([7, 0, 36], (37,))]


def stored(graph, **costs):
    """The values that fusion stores, once its result is known to be right."""
    staged = fused(graph, **costs)
    assert_equivalent(graph, staged, graphs.random_inputs(graph, objects=POINTS))
    return [value for stage in staged.stages() for value in stage.stores]


def test_a_value_is_stored_before_its_cells_are_spread_apart():
    (spread,) = index_map.inverses(index_map.window((74,), {0: (0, 37)}, {0: 2}))
    assert stored(step(ys=[movement.reindex(CHEAP, spread)])) == [CHEAP]


def test_a_reshape_reads_memory_and_copies_nothing():
    field = state(5, 7)
    assert stored(step(ys=[roll(movement.reshape(field, (35,)), 1)])) == []
    assert stored(step(ys=[movement.reshape(field * 2, (35,))])) == [field * 2]


def at_points(value):
    return movement.gather(value, (37,), Gather(Table.POINTS, 0, 0, (3,)))


def test_pointwise_work_is_one_stage():
    assert stored(step(COSTLY * V, COSTLY + 1)) == []
    assert len(fused(step(COSTLY * V, COSTLY + 1)).stages()) == 1


def test_a_cheap_value_is_computed_again_at_its_neighbours():
    assert stored(step(CHEAP - roll(CHEAP, 1))) == []


def test_a_costly_value_is_stored_for_its_neighbours():
    assert stored(step(COSTLY - roll(COSTLY, 1))) == [COSTLY]


def test_cheap_work_becomes_costly_as_stencils_nest():
    values = [CHEAP]
    for _ in range(5):
        values.append(roll(values[-1], 1) - roll(values[-1], -1))
    assert stored(step(values[-1])) == [values[2]]
    assert stored(step(values[-1]), load=0, hidden_alone=28) == [values[4]]


def test_more_readers_make_less_work_worth_storing():
    value = U * V + U * U
    assert stored(step(value - roll(value, 1))) == []
    assert stored(step(movement.sum_of(roll(value, i) for i in range(5)))) == [value]


def test_a_division_counts_for_more_than_a_product():
    for value, expected in ((U * V, []), (U / V, [U / V])):
        assert stored(step(value - roll(value, 1))) == expected


def test_a_stage_costs_more_for_each_cell_of_a_small_grid():
    for cells, count in ((5, 0), (997, 1)):
        value = apply("exp", state(cells))
        assert len(stored(step(value - roll(value, 1)), stage=600)) == count


def test_work_that_is_the_same_in_every_cell_is_free():
    value = U * apply("exp", graphs.broadcast(graphs.param(), 37))
    assert stored(step(value - roll(value, 1))) == []


def test_a_sum_of_many_stored_values_frees_their_buffers():
    terms = [apply("sin", U * float(k)) for k in range(2, 6)]
    total = movement.sum_of(roll(term, 1) for term in terms)
    assert stored(step(total * V)) == terms
    assert stored(step(total * V), most_streams=4) == [*terms, total]


def test_a_costly_value_that_is_only_padded_is_not_stored():
    interior = apply("exp", window(U, 1, 35))
    assert stored(step(window(interior, -1, 37))) == []
    assert stored(step(window(interior, -1, 37) + window(interior, 0, 37))) == [interior]


def test_the_operand_of_a_sum_or_a_gather_is_stored_unless_it_is_an_input():
    assert stored(step(ys=[at_points(CHEAP)])) == [CHEAP]
    assert stored(step(ys=[at_points(U)])) == []
    assert stored(expand_reductions(step(ys=[movement.reduce_sum(CHEAP, (37,), [0])]))) == [CHEAP]


def test_an_inline_gather_stores_only_a_costly_operand():
    assert stored(inline_points(step(ys=[at_points(CHEAP)]))) == []
    assert stored(inline_points(step(ys=[at_points(COSTLY)]))) == [COSTLY]


def test_an_indirect_value_is_stored_to_be_read_through_a_map():
    assert stored(step(ys=[window(at_points(U) * 2, 1, 2)])) == [at_points(U) * 2]


def test_costly_work_that_two_depths_share_is_stored_unless_it_is_a_mask():
    first = COSTLY * V
    assert stored(step(roll(first, 1) + COSTLY)) == [COSTLY, first]
    first = where(COSTLY > 1, V, U)
    assert stored(step(where(COSTLY > 1, roll(first, 1), V))) == [COSTLY, first]


@pytest.mark.parametrize(("small", "stages"), [(True, 1), (False, 2)])
def test_in_a_large_graph_only_values_that_share_costly_work_share_a_stage(
    small, stages, monkeypatch
):
    monkeypatch.setattr(fusion, "_SMALL_GRAPH", 120 if small else 0)
    graph = step(COSTLY * 2, apply("exp", V), ys=[COSTLY * 3])
    assert len(fused(graph).stages()) == stages
    assert_equivalent(graph, fused(graph))


def test_the_reverse_step_repeats_only_the_forward_stages_that_it_reads():
    linear = apply("exp", apply("detach", V))
    graph = step(apply("sin", roll(COSTLY, 1)) + roll(linear, 1))
    forward = fused(graph)
    assert set(stored(graph)) == {COSTLY, linear}
    names = frozenset([(Kind.STATE, 0)])
    adjoint = differentiate(graph, names, names, {})
    reverse = fuse_adjoint(adjoint, forward, graphs.COSTS)
    assert [(stage.stores, stage.outputs) for stage in reverse.groups[0]] == [((COSTLY,), ())]
    assert_equivalent(adjoint, reverse)


def test_pads_in_a_row_do_not_compound():
    value = state(5)
    for _ in range(4):
        value = window(apply("sin", value), 0, 2 * value.shape[0])
    for stage in fused(step(ys=[value])).stages():
        sines = [node for node in stage.nodes() if node.op == "sin" and node not in stage.reads]
        assert all(stage.shape[0] <= 2 * sine.shape[0] for sine in sines)


def test_a_sum_is_stored_in_the_place_of_its_terms():
    terms = [apply("sin", state(13) * float(k)) for k in range(2, 70)]
    total = movement.sum_of(terms) + roll(apply("cos", state(13)), 1)
    graph = step(total, ys=[term * term for term in terms])
    staged = fused(graph)
    assert sum(len(stage.stores) for stage in staged.stages()) == 2
    assert_equivalent(graph, staged)


def test_a_choice_is_stored_in_the_place_of_its_two_sides():
    sides = COSTLY, apply("exp", V)
    moved, chosen = sides[0] * sides[1], where(U > 0, *sides)
    assert set(stored(step(roll(moved, 1) + chosen))) == {moved, chosen}


def chain(value, length=50):
    for k in range(length):
        value = value * 0.5 + float(k)
    return value


def test_a_large_stage_is_divided_into_the_parts_that_it_adds():
    parts = chain(U), chain(V)
    graph = step(parts[0] + parts[1], ys=[parts[0] * U])
    first, last = (staged := split_stages(fused(graph))).groups
    assert {stage.stores for stage in first} == {(part,) for part in parts}
    assert [stage.reads for stage in last] == [parts]
    assert_equivalent(graph, staged)


def test_a_large_stage_stays_whole_if_its_parts_share_their_work():
    common = chain(U)
    assert len(split_stages(fused(step(chain(common) + chain(common * V)))).stages()) == 1


def test_two_stages_never_pass_the_same_part():
    value = apply("sin", chain(U) + chain(V))
    graph = step(apply("sin", roll(value, 1)), V)
    names = frozenset([(Kind.STATE, 0), (Kind.STATE, 1)])
    adjoint = differentiate(graph, names, names, {})
    staged = split_stages(fuse_adjoint(adjoint, fused(graph), graphs.COSTS))
    stores = [value for stage in staged.stages() for value in stage.stores]
    assert stores.count(chain(U)) == 1
    assert_equivalent(adjoint, staged)


def test_an_earlier_value_is_stored_if_that_saves_a_depth():
    earlier = apply("sin", roll(COSTLY, 1))
    later = apply("cos", roll(COSTLY, 2))
    assert set(stored(step(roll(earlier + roll(later, 1), 1)))) == {COSTLY, earlier, later}


def test_the_reverse_step_keeps_a_power_from_its_forward_stage():
    power = apply("pow", apply("abs", U), V)
    graph = step(apply("sin", roll(power + U, 1)))
    names = frozenset([(Kind.STATE, 0), (Kind.STATE, 1)])
    adjoint = differentiate(graph, names, names, {})
    reverse = fuse_adjoint(adjoint, fused(graph), graphs.COSTS)
    assert [
        power in stage.nodes() and power not in stage.reads for stage in reverse.stages()
    ].count(True) == 1
    assert_equivalent(adjoint, reverse)
