"""Small systems, and their dense solutions."""

import contextlib
import logging

import pytest
import torch

import revstep
from revstep.compiler.executor.solves import iteration
from tests.support import assert_matches

SHAPE = (5, 7)

# Triton's interpreter takes a tenth of a second for each iteration.
not_interpreted = pytest.mark.omit(when=lambda target: target.interpreted)


def diffusion(x, k):
    """−∇·k∇x on a periodic grid. It is symmetric, and gives zero for a constant."""
    down, across = k * (x.roll(-1, 0) - x), k * (x.roll(-1, 1) - x)
    return (down.roll(1, 0) - down) + (across.roll(1, 1) - across)


def transport(x, k, wind):
    """An implicit step of diffusion and upwind advection. With wind it is not symmetric."""
    return x + diffusion(x, k) + wind * (x - x.roll(1, 1))


def inputs(device="cpu", dtype=torch.float64, wind=0.0):
    """b, k and the wind, which all need gradients."""
    values = (torch.randn(SHAPE), 0.5 + torch.rand(SHAPE), torch.tensor(wind))
    return [value.to(device, dtype).requires_grad_() for value in values]


def matrix(operator, like, *args):
    """Column by column, in plain PyTorch."""
    units = torch.eye(like.numel(), dtype=like.dtype, device=like.device)
    return torch.stack([operator(unit.view_as(like), *args).flatten() for unit in units], 1)


def dense(operator, b, *args):
    return torch.linalg.solve(matrix(operator, b, *args), b.flatten()).view_as(b)


def least_norm(operator, b, *args):
    inverse = torch.linalg.pinv(matrix(operator, b, *args), rtol=1e-10)
    return (inverse @ b.flatten()).view_as(b)


def assert_same_with_gradients(actual, expected, sources, tolerance=1e-8):
    cotangent = torch.randn_like(expected)
    found = torch.autograd.grad(actual, sources, cotangent.to(actual), retain_graph=True)
    wanted = torch.autograd.grad(expected, sources, cotangent, retain_graph=True)
    for a, b in zip((actual, *found), (expected, *wanted), strict=True):
        if b.is_complex():
            a, b = torch.view_as_real(a.resolve_conj()), torch.view_as_real(b.resolve_conj())
        assert_matches(a, b, tolerance)


def solve_transport(b, k, wind, **options):
    return revstep.solve(transport, b, k, wind, **{"method": "bicgstab", **options})


@contextlib.contextmanager
def only_native(target):
    """On a target that fuses, no step may be taken from Python."""
    with pytest.MonkeyPatch.context() as patch:
        if target.backend != "torch":
            patch.setattr(iteration, "_run_steps", lambda *_: pytest.fail("it did not fuse"))
        yield


@contextlib.contextmanager
def logged():
    """Gives the list of the records of the solves inside it."""
    records, handler, logger = [], logging.Handler(), logging.getLogger("revstep.solve")
    handler.emit = records.append
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        yield records
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)
