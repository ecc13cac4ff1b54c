"""The leaves that a cotangent comes to reach, read off the adjoint for all of them."""

import pytest

from revstep.compiler.ir.arrays import Kind
from revstep.compiler.ir.node import apply
from revstep.compiler.passes.activity import with_reached_leaves
from revstep.compiler.pipeline import CompiledStep
from tests.compiler.graphs import F64, roll, state, step

A, B, C, D = (state(5, number=number) for number in range(4))
GRAPH = step(A * roll(B, 1), B + C, C * apply("detach", D), D * A, ys=[B * B])
LEAVES = [(Kind.STATE, number) for number in range(4)]
Y = (Kind.Y, 0)
ALL = frozenset([*LEAVES, Y])


def compiled(observer=None):
    return CompiledStep(GRAPH, F64, "c", strong_zero=False, observer=observer)


@pytest.mark.parametrize(
    ("seed", "reached"),
    [(LEAVES[0], LEAVES[:3]), (LEAVES[2], []), (LEAVES[3], LEAVES), (Y, LEAVES[1:3])],
)
def test_they_are_those_that_differentiating_finds(seed, reached):
    code, seeded = compiled(), frozenset([seed])
    assert with_reached_leaves(code.adjoint(ALL, ALL), seeded) == {seed, *reached}
    assert code.adjoint(ALL, seeded).outputs == compiled().adjoint(ALL, seeded).outputs


def test_seeds_that_reach_every_result_share_the_whole_adjoint():
    passes = []
    code = compiled(lambda name, _: passes.append(name))
    assert code.adjoint(ALL, ALL) is code.adjoint(ALL, frozenset([LEAVES[3], Y]))
    assert passes.count("differentiate") == 1
