"""Light steps around one call that stays in PyTorch, where the Python between the parts shows."""

import functools

import pytest
import torch

import revstep
from bench.ordinary_steps import Case, Problem
from bench.test_ordinary import SYSTEMS, plain_scan

pytestmark = pytest.mark.filterwarnings("ignore:revstep. part of this step")

STEPS = 300


class SquareInNumPy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, u):
        ctx.save_for_backward(u)
        return torch.from_numpy(u.detach().numpy() ** 2)

    @staticmethod
    def backward(ctx, g):
        return 2 * g * ctx.saved_tensors[0]


def diffusion(call, cells):
    """A five-point stencil, less a little of `call(u)`."""
    start, kappa = torch.rand(cells, cells), torch.tensor(0.1, requires_grad=True)

    def step(u, _):
        around = u.roll(1, 0) + u.roll(-1, 0) + u.roll(1, 1) + u.roll(-1, 1)
        return u + kappa * (around - 4 * u) - 0.001 * call(u), None

    return Problem(step, lambda: start, STEPS, [kappa])


def recurrent_layer(cells):
    start = torch.randn(32, cells)
    weight = (torch.randn(cells, cells) / cells**0.5).requires_grad_()

    def step(h, _):
        return 0.9 * h + 0.1 * (h @ weight).tanh(), None

    return Problem(step, lambda: start, STEPS, [weight])


CASES = {
    "a stencil and a sort": functools.partial(diffusion, lambda u: u.sort().values),
    "a stencil and two FFTs": functools.partial(
        diffusion, lambda u: torch.fft.irfft2(torch.fft.rfft2(u)[:, :9], u.shape)
    ),
    "a stencil and a Function in NumPy": functools.partial(diffusion, SquareInNumPy.apply),
    "a recurrent layer": recurrent_layer,
}


@pytest.mark.parametrize("system", SYSTEMS)
@pytest.mark.parametrize("cells", [64, 256])
@pytest.mark.parametrize("name", CASES)
def test_partly_fused(compare, name, cells, system):
    case = Case(functools.partial(CASES[name], cells), extent="part")
    with case.problem() as problem:
        run = functools.partial(problem.gradients, SYSTEMS[system])
        if system == "revstep":
            assert problem.extent(revstep.explain) == case.extent
            case.check(run(), problem.gradients(plain_scan))
        compare(f"{name}, width {cells}, {STEPS} steps", system, run, 3)
