"""Sums and maxima that C carries out in the stage that computes their operand."""

import pytest
import torch

import revstep
from tests.compiler.support import assert_fused_matches
from tests.conftest import Target
from tests.loop.support import leaf

C = Target("c", "cpu")

FORMS = {
    "sum": lambda u: (u * u.roll(1, -1)).sum() / 2000,
    "rows": lambda u: u.sin().mean(-1, keepdim=True),
    "outer and last axes": lambda u: u.square().mean((0, 2), keepdim=True),
    "negative maximum": lambda u: (-1 - u.square()).amax(),
    "minimum of rows": lambda u: (2 + u.cos()).amin(-1, keepdim=True),
    "ties": lambda u: u.clamp(max=0.3).amax((1, 2), keepdim=True),
    "narrower floats": lambda u: u.detach().round().float().sum().to(u.dtype) / 2000,
}


def step(u, form):
    return 0.5 * u + 0.3 * (u * form(u)).tanh()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_values_and_gradients(form, dtype):
    u = leaf(3, 37, 53).detach().to(dtype).requires_grad_()
    assert "_of_lanes" in revstep.explain(step, u, FORMS[form], steps=3).source
    assert_fused_matches(lambda solve: solve(step, u, FORMS[form], steps=3), (u,), C)


@pytest.mark.parametrize("cell", [(0, 0), (17, 30), (36, 52)])
def test_a_maximum_keeps_a_nan_from_any_lane(cell):
    u = torch.rand(37, 53)
    u[cell] = torch.nan
    last = revstep.loop(lambda u: u * u.amax(-1, keepdim=True), u, steps=1, backend="c")
    assert last.isnan().sum(-1).tolist() == [53 * (row == cell[0]) for row in range(37)]


def test_any_team_and_any_tape_give_the_same_bits():
    u = torch.randn(211, 307, requires_grad=True)

    def gradient(threads, tape):
        torch.set_num_threads(threads)
        last = revstep.loop(lambda u: u.sin() - u.square().mean(), u, steps=5, tape=tape)
        return torch.autograd.grad(last.square().sum(), u)[0]

    first, *others = gradient(1, None), gradient(3, None), gradient(2, revstep.Tape(slots=2))
    assert all(torch.equal(first, other) for other in others)
