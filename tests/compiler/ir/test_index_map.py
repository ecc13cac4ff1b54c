"""The algebra of index maps, against PyTorch doing the same moves."""

import functools

import pytest
import torch
from hypothesis import strategies as st

from revstep.compiler.ir import index_map
from revstep.compiler.ir.index_map import AxisMap, Segment, squeezed
from revstep.compiler.ir.views import chain_from_strides
from tests.compiler.graphs import cell_numbers
from tests.compiler.strategies import chains, for_examples, quick_and_long, shapes


def composed(chain):
    maps = (move.map for move in chain)
    return functools.reduce(lambda a, b: a and b and index_map.compose(b, a), maps)


def moved(tensor, chain):
    return functools.reduce(lambda t, move: move.apply(t), chain, tensor).squeeze()


@quick_and_long(100, 10_000, parts=2)
def test_composing_maps_is_doing_their_moves_in_turn(seed, examples):
    def check(case):
        shape, chain = case
        source = 1 + cell_numbers(shape)
        expected, mapping = moved(source, chain), composed(chain)
        if mapping is None:
            assert not expected.any()
            return
        assert (mapping.source, mapping.shape) == (squeezed(shape), expected.shape)
        assert torch.equal(index_map.read(mapping, source), expected)
        assert mapping.is_masked() == (not expected.all())
        if mapping.is_consecutive():
            assert mapping.is_identity() == torch.equal(expected, source.squeeze())
        assert index_map.normalized(*mapping) == mapping

    for_examples(chains(), seed, examples, check)


@quick_and_long(100, 10_000, parts=2)
def test_the_transpose_and_the_inverses_give_autograds_gradient(seed, examples):
    def check(case):
        shape, chain = case
        mapping = composed(chain)
        if mapping is None:
            return
        source = torch.zeros(shape, dtype=torch.float64, requires_grad=True)
        cotangent = torch.randint(-99, 99, mapping.shape).double()
        expected = torch.autograd.grad(moved(source, chain), source, cotangent)[0].squeeze()
        assert torch.equal(index_map.transpose(mapping, cotangent), expected)

        summed = cotangent * (index_map.source_cells(mapping) >= 0)
        for number, axis in enumerate(mapping.axes):
            if axis.source_axis is None:
                summed = summed.sum(number, keepdim=True)
        terms = (index_map.read(inverse, summed) for inverse in index_map.inverses(mapping))
        assert torch.equal(sum(terms), expected)

    for_examples(chains(), seed, examples, check)


@quick_and_long(30, 2000, parts=1)
def test_a_batched_map_reads_each_entry_as_the_map_does(seed, examples):
    def check(case):
        mapping = composed(case[1])
        if mapping is not None:
            batch = cell_numbers((3, *mapping.source))
            expected = torch.stack([index_map.read(mapping, entry) for entry in batch])
            assert torch.equal(index_map.read(index_map.batched(mapping, 3), batch), expected)

    for_examples(chains(), seed, examples, check)


@st.composite
def views(draw):
    """A tensor with its axes in any order in memory, and some views of it in a row."""
    shape = draw(shapes(least_rank=1))
    order = draw(st.permutations(range(len(shape))))
    whole = torch.empty_permuted(shape, order, dtype=torch.int64).copy_(cell_numbers(shape))
    view, is_simple = whole, True
    for _ in range(draw(st.integers(1, 4))):
        view = view[None] if view.ndim == 0 else view
        axis = draw(st.integers(0, view.ndim - 1))
        first = draw(st.integers(0, view.shape[axis] - 1))
        simple, other = ["slice", "select", "swap", "expand", "skip"], ["diagonal", "flat", "split"]
        kind = draw(st.sampled_from(simple + other))
        is_simple &= kind in simple
        view = {
            "slice": lambda t, a, i: t.narrow(a, i, (t.shape[a] - i + 1) // 2),
            "select": lambda t, a, i: t.select(a, i),
            "swap": lambda t, a, i: t.transpose(0, a),
            "expand": lambda t, a, i: t.expand(2, *t.shape),
            "skip": lambda t, a, i: t.transpose(0, a)[::2],
            "diagonal": lambda t, a, i: t.diagonal() if t.ndim > 1 else t,
            "flat": lambda t, a, i: t.view(-1) if t.is_contiguous() else t,
            "split": lambda t, a, i: t.unfold(a, i + 1, i + 1),
        }[kind](view, axis, first)
    return whole, view, is_simple


@quick_and_long(100, 10_000, parts=2)
def test_a_view_is_recognised_from_its_strides_or_refused(seed, examples):
    def check(case):
        whole, view, is_simple = case
        place = (tuple(view.shape), view.stride(), view.storage_offset())
        maps = chain_from_strides(tuple(whole.shape), whole.stride(), *place)
        if is_simple:
            assert len(maps) == 1
        if maps is not None:
            found = functools.reduce(lambda t, mapping: index_map.read(mapping, t), maps, whole)
            assert torch.equal(found, view.squeeze())

    for_examples(views(), seed, examples, check)


@pytest.mark.parametrize(
    ("shape", "strides", "offset", "count"),
    [
        ((3, 3), (5, 2), 0, 1),
        ((15,), (1,), 0, 2),
        ((5, 3), (3, 1), 0, 2),
        ((3,), (6,), 1, 2),
        ((3, 4), (4, 1), 2, 3),
        ((3, 4), (2, 1), 0, 0),
    ],
    ids=["skips", "merges", "splits", "diagonal", "packed", "overlaps"],
)
def test_how_many_maps_a_view_takes(shape, strides, offset, count):
    assert len(chain_from_strides((3, 5), (5, 1), shape, strides, offset) or ()) == count


def test_equal_maps_have_one_form():
    in_pieces = AxisMap(1, (Segment(2, 5, 2, 1), Segment(0, 1, 0, 0), Segment(1, 2, 1, -1)))
    single = AxisMap(0, (Segment(0, 1, 0, 1),))
    assert index_map.normalized((1, 5), (1, 5), [single, in_pieces]) == index_map.identity((5,))
