"""A few steps at a time, as training takes them, where the fixed cost of a call shows."""

import functools

import pytest
import torch

import revstep


def step(u, kappa):
    """The README's example."""
    neighbours = u.roll(1, 0) + u.roll(-1, 0) + u.roll(1, 1) + u.roll(-1, 1)
    return u + kappa * (neighbours - 4 * u) + 0.01 * u * (1 - u)


def plain_loop(step, u, *args, steps):
    for _ in range(steps):
        u = step(u, *args)
    return u


SYSTEMS = {
    "loop, with compile": lambda: functools.partial(revstep.loop, revstep.compile(step)),
    "loop": lambda: functools.partial(revstep.loop, step),
    "a plain loop over compile": lambda: functools.partial(plain_loop, revstep.compile(step)),
    "torch.compile": lambda: functools.partial(plain_loop, torch.compile(step)),
    "plain loop": lambda: functools.partial(plain_loop, step),
}


@pytest.mark.parametrize("system", SYSTEMS)
@pytest.mark.parametrize(("size", "steps"), [(32, 4), (32, 32), (128, 4)])
def test_short_rollout(compare, system, size, steps):
    torch.manual_seed(0)
    u, kappa = torch.rand(size, size), torch.tensor(0.1, requires_grad=True)

    def gradient(solve):
        return torch.autograd.grad(solve(u, kappa, steps=steps).square().sum(), kappa)

    run = functools.partial(gradient, SYSTEMS[system]())
    expected = gradient(SYSTEMS["plain loop"]())
    for _ in range(4):
        torch.testing.assert_close(run(), expected, rtol=1e-4, atol=0)
    compare(f"short rollout, {size} x {size}, {steps} steps", system, run)
