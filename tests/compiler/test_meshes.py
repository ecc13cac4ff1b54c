"""CSR gathers inside a step, whose rows C sums in slices."""

import math

import pytest
import torch
import torch.nn.functional as F

import revstep
from revstep.compiler.ir import slices
from tests.compiler.support import assert_fused_matches
from tests.loop.support import leaf, plain_loop

ROWS = 83

LENGTHS = {
    "even": lambda: torch.randint(4, 9, (ROWS,)),
    "mostly empty": lambda: (torch.arange(ROWS) % 29 == 3) * 2,
    "skewed": lambda: torch.randint(0, 4, (ROWS,)).index_put(
        (torch.tensor([0, 13, 21, 47, 81, 82]),), torch.tensor([37, 23, 301, 17, 19, 43])
    ),
}


def pattern(kind, lowest=0):
    lengths = LENGTHS[kind]()
    columns = (torch.rand(int(lengths.sum())) ** 4 * (ROWS - lowest)).long() + lowest
    return F.pad(lengths.cumsum(0), (1, 0)), columns


def by_edges(offsets, columns):
    rows = torch.repeat_interleave(offsets.diff())
    return lambda u, w=1: torch.zeros_like(u).index_add(-1, rows, w * u[..., columns])


def step(u, around, weights):
    return (0.1 * around(u, weights) + 0.01 * around(u * u)).sin()


@pytest.mark.parametrize("kind", LENGTHS)
def test_each_entry_has_a_place_and_few_are_unused(kind):
    offsets, columns = pattern(kind)
    layout = slices.of(offsets)
    assert len(layout.places.unique()) == len(columns)
    assert layout.places.max() < layout.size <= 6 * len(columns) + 5 * (ROWS + slices.HEIGHT)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("kind", LENGTHS)
def test_rows_of_any_lengths(fused, kind, dtype):
    if fused.backend != "c":
        pytest.skip("only C has slices")
    offsets, columns = pattern(kind)
    gather = revstep.CSR(offsets, columns, ROWS)
    u, weights = leaf(3, ROWS, dtype=dtype), leaf(len(columns), dtype=dtype)
    source = revstep.explain(step, u, gather, weights, steps=3).source
    assert "sliced_sum(" in source
    assert "segment_sum(" not in source

    def run(solve):
        around = by_edges(offsets, columns) if solve is plain_loop else gather
        return solve(step, u, around, weights, steps=3)

    assert_fused_matches(run, (u, weights), fused)


def test_unused_places_add_nothing():
    """They read the first cell and the first weight."""
    offsets, columns = pattern("skewed", lowest=1)
    u, weights = torch.rand(3, ROWS).double(), torch.rand(len(columns)).double()
    u[:, 0] = weights[0] = math.nan
    gather = revstep.CSR(offsets, columns, ROWS)
    actual = revstep.loop(step, u, gather, weights, steps=1, backend="c")
    assert actual[:, 1:].isfinite().all()
    expected = step(u, by_edges(offsets, columns), weights)
    torch.testing.assert_close(actual, expected, equal_nan=True)
