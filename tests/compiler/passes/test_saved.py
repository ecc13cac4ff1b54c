"""The smallest cut between a state and its adjoint, and the graphs that write and read it."""

import itertools
import random

import pytest
import torch

from revstep.compiler.ir.arrays import Kind
from revstep.compiler.ir.node import apply, topological
from revstep.compiler.ir.pointwise import where
from revstep.compiler.passes.min_cut import min_cut
from revstep.compiler.passes.saved import NotSavedError, read_saved, require_saved
from revstep.compiler.pipeline import CompiledStep
from tests.compiler.graphs import F64, param, roll, state, step, window, x

U, V, W = (state(37, number=i) for i in range(3))
K = param(37)
EVERYTHING = frozenset([*((Kind.STATE, i) for i in range(3)), (Kind.PARAM, 0)])


def cut_of(*next_state):
    code = CompiledStep(step(*next_state), F64, "c", strong_zero=False)
    return code.cut(code.active(EVERYTHING))


@pytest.mark.parametrize("seed", range(30))
def test_no_other_cut_is_cheaper(seed):
    choose = random.Random(seed)
    nodes = [U, V, W]
    for _ in range(6):
        nodes.append(apply("mul", choose.choice(nodes), choose.choice(nodes)))
    costs = {node: choose.randint(1, 9) for node in nodes}
    roots = choose.sample(nodes, 3)

    def is_cut(chosen):
        return all(node.args or node in chosen for node in topological(roots, chosen))

    subsets = (s for count in range(4) for s in itertools.combinations(costs, count))
    least = min(sum(map(costs.get, subset)) for subset in subsets if is_cut(subset))
    found = min_cut(costs, roots, least)
    assert is_cut(found)
    assert sum(map(costs.get, found)) == least
    assert min_cut(costs, roots, least - 1) is None


def test_a_sum_of_leaves_is_saved_in_their_place():
    total = roll(U, 1) + V * x(37)
    cut = cut_of(U + K * total, V)
    assert (list(cut.arrays), cut.leaves) == ([total], set())


def test_a_leaf_that_is_read_as_it_is_stays_a_leaf():
    cut = cut_of(K * (U + V), V, W * W)
    assert (list(cut.arrays), cut.leaves) == ([U + V], {2})


def test_a_mask_takes_a_byte():
    (array,) = cut_of(where(U > 0, U, roll(U, 1))).arrays.values()
    assert array.dtype == torch.uint8


@pytest.mark.parametrize(
    "next_state",
    [K * (U + roll(U, 1)), roll(U, 1), window(apply("sin", window(U, 1, 35)), -1, 37)],
    ids=["a tie", "nothing is read", "only a border is spared"],
)
def test_the_state_is_kept_unless_the_cut_is_smaller(next_state):
    assert cut_of(next_state) is None


def test_a_read_that_the_cut_misses_is_noticed():
    cut = cut_of(K * (U + V), V)
    require_saved(read_saved(step(K * (U + V)), cut), cut)
    with pytest.raises(NotSavedError):
        require_saved(read_saved(step(K * (U - V)), cut), cut)
