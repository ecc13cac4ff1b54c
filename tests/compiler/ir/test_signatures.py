"""Stages share a function only if they do the same to their arguments."""

import pytest

from tests.compiler.support import assert_fused_matches
from tests.loop.support import leaf


def shares(f):
    """Two stages read all of `f` through one sum, and each another row of it."""
    w = f[0]
    for row in (1, 2):
        t = f * w
        w = 0.1 * t.sum(0) * t[row]
        for _ in range(6):
            w = w.sin() + 0.1 * w
    return f + w


@pytest.mark.omit(when=lambda fused: fused.backend != "c", because="only C shares functions")
def test_a_sum_over_rows_beside_one_of_those_rows(fused):
    f = leaf(16, 521)
    assert_fused_matches(lambda solve: solve(shares, f, steps=1), (f,), fused)
