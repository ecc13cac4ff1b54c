"""Work on the cells that a varying mask selects fuses, and the other cells never show."""

import pytest
import torch

import revstep
from revstep.compiler.debug import find_fault
from revstep.compiler.frontend import tracing
from revstep.compiler.frontend.partition import partition
from revstep.core.errors import Unsupported
from tests.compiler.support import assert_fused_matches
from tests.loop.support import TAPES, assert_drop_in, leaf, plain_loop


def caps(u, k):
    v, top = u * 1, u.roll(1, 0)
    v[v > top] = top[v > top]
    return v


def singular_elsewhere(u, k):
    v, positive = u * 1, u > 0
    v[positive] = (u[positive].log() * k).tanh() + k / (1 + u[positive].sqrt()) ** k
    return v


def bounces(u, k):
    v = u * 1
    v[u[:, 0] < 0, 1] *= -k
    v[u[:, 1] > 0, :2] += 0.5
    v[u[:, 2] > 0.5, 2] = 0.25
    return v


def by_rows(u, k):
    v, rows = u * 1, u.sum(1) > 0
    v[rows] = v[rows] * u[0] / (1 + u[rows, :1].abs())
    v[~rows & (u[:, 0] > 0)] = k * u[1]
    return v


def reduces(u, k):
    return u - 0.1 * u[u > 0].sqrt().mean() + 0.01 * (k * u[u < 0]).exp().sum()


def counts(u, k):
    n = torch.zeros(u.shape, dtype=torch.int64)
    n[u > 0] += 2
    return u * k + n + (u[u < 0] < -0.5).sum() / 64


def selects_nothing(u, k):
    v = u * k
    v[u > 99] = 1 / u[u > 99]
    return v + u[u > 99].sum()


FORMS = [caps, singular_elsewhere, bounces, by_rows, reduces, counts, selects_nothing]


def all_forms(u, k):
    for form in FORMS:
        u = form(u, k).sin()
    return u


def inputs():
    return leaf(19, 3), torch.tensor(0.7, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("step", FORMS)
def test_each_form_fuses_whole(step):
    u, k = inputs()
    assert partition(tracing.trace(step, u, k).trace, strong_zero=False).whole is not None
    assert find_fault(step, u, k, run_kernels=False) is None


@pytest.mark.long
@TAPES
def test_kernels_follow_a_changing_mask(tape, fused):
    u, k = (t.detach().to(fused.device).requires_grad_() for t in inputs())
    for _ in range(2):  # the second call is verified on placeholders
        assert_fused_matches(
            lambda solve: solve(all_forms, u, k, steps=4), (u, k), fused, tape=tape
        )


@pytest.mark.long
def test_tangents_and_second_derivatives_ignore_the_other_cells():
    u, k = (t.detach() for t in inputs())

    def derivatives(solve):
        def total(k):
            return solve(singular_elsewhere, u, k, steps=3).square().sum()

        return torch.func.jvp(total, (k,), (k,)), torch.func.grad(torch.func.grad(total))(k)

    torch.testing.assert_close(derivatives(revstep.loop), derivatives(plain_loop))


def assigns(value):
    def step(u):
        v = u * 1
        v[u > 0] = value(u)
        return v

    return step


def without_a_gradient(u):
    with torch.no_grad():
        return u[u > 0] * 2


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lambda u: u * len(u[u > 0]), "`len` on cells that a varying mask selects"),
        (lambda u: u * u[u > 0].shape[0], "`shape` on cells"),
        (lambda u: u * torch.numel(u[u > 0] * 2), "`numel` on cells"),
        (lambda u: u * u[u > 0].max(), "`max` on cells"),
        (lambda u: u * u[u > 0][0], "`getitem` on cells"),
        (assigns(lambda u: u[u > 0].flip(0)), "`flip` on cells"),
        (assigns(lambda u: u[u.flip(0) > 0]), "masks may differ"),
        (assigns(lambda u: u[u > 0] * u[u.flip(0) > 0]), "masks may differ"),
        (assigns(lambda u: u[u > 0] * u[:1, 0]), "must fit their count"),
        (assigns(lambda u: (7 // (u.long() * 0 + 2)[u > 0]) * u[u > 0]), "divides integers"),
        (assigns(without_a_gradient), "no_grad"),
    ],
)
def test_what_depends_on_the_count_runs_in_pytorch(step, reason):
    u = leaf(7, 3)
    with pytest.raises(Unsupported, match=reason):
        tracing.trace(step, u)
    with pytest.warns(RuntimeWarning, match="plain PyTorch"):
        assert_drop_in(lambda solve: solve(step, u, steps=3), (u,), backend="auto")


def test_a_selection_is_no_output():
    with pytest.raises(Unsupported, match="cells that a varying mask selects"):
        tracing.trace(lambda u, _: (u, u[u > 0]), leaf(7), scan=True)
