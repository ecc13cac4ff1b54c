"""The spellings that only C has, each in a built kernel."""

import pytest
import torch

import revstep
from tests.compiler.support import assert_fused_matches
from tests.conftest import Target
from tests.loop.support import leaf, scan

C = Target("c", "cpu")


def test_strided_rows():
    def step(u):
        turned = torch.cat([u[:, ::2], u[:, 1::2]], 1).flip(1)
        return torch.stack([u[:, :19] * u[:, ::3], turned[:, :19], u[:, 38:]], 2).flatten(1).sin()

    u = leaf(3, 57)
    assert_fused_matches(lambda solve: solve(step, u, steps=2), (u,), C)


@pytest.mark.parametrize(
    "shape", [(37, 41), *(pytest.param(s, marks=pytest.mark.long) for s in [(64, 64), (5, 1031)])]
)
def test_a_roll_of_costly_work_is_stored_rolled(shape):
    def step(f):
        g = (f * f.sum(0)).tanh()
        return torch.stack(
            [g[0].roll(1, 0), g[1].roll((1, -1), (0, 1)), g[2].roll((-2, 17), (0, 1))]
        )

    f = leaf(3, *shape)
    assert "STORE_BETWEEN" in revstep.explain(step, f, steps=11, backend="c").source
    assert_fused_matches(lambda solve: solve(step, f, steps=11), (f,), C)


def test_a_dense_scatter_with_even_and_uneven_cells():
    cells = torch.cat([torch.arange(40).repeat(3), torch.full((37,), 45), torch.arange(60, 67)])
    u, xs = leaf(67), leaf(2, len(cells))
    with torch.no_grad():
        xs[1, 120] = torch.nan

    def step(u, x):
        return u.index_add(0, cells, x * u[cells.flip(0)]), None

    assert_fused_matches(lambda solve: solve(step, u, xs), (u, xs), C, scan)


def test_erf_in_float32():
    special = torch.tensor([0, 1e-30, 3.92, 1e20, torch.inf, torch.nan])
    u = torch.cat([torch.linspace(-5, 5, 100_003), special, -special])
    actual = revstep.loop(torch.erf, u, steps=1, backend="c")
    expected = u.double().erf()
    torch.testing.assert_close(actual.double(), expected, rtol=4e-7, atol=0, equal_nan=True)
    assert torch.equal(actual[-6:-1].signbit(), u[-6:-1].signbit())
    assert not (actual.abs() > 1).any()


def test_sums_that_rows_share_do_not_depend_on_the_threads():
    u, weights = leaf(23, 22, 37), leaf(3)

    def step(u):
        return (weights[0] * u.roll(1, 0) + weights[1]).tanh() * weights[2]

    def gradient(threads):
        before = torch.get_num_threads()
        torch.set_num_threads(threads)
        try:
            return torch.autograd.grad(revstep.loop(step, u, steps=9, backend="c").sum(), weights)
        finally:
            torch.set_num_threads(before)

    assert "row % 2 == 0" in revstep.explain(step, u, steps=9, backend="c").source
    assert_fused_matches(lambda solve: solve(step, u, steps=9), (u, weights), C)
    assert torch.equal(*gradient(1), *gradient(3))
