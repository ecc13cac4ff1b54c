"""The first value and gradient in a new process with empty caches, without the time of imports."""

import functools

import pytest
import torch

import compressible
import revstep
from bench import long_steps, measure

STEPS = 500


def light_step(u, kappa, roll=torch.roll):
    """That of the README."""
    neighbours = roll(u, 1, 0) + roll(u, -1, 0) + roll(u, 1, 1) + roll(u, -1, 1)
    return u + kappa * (neighbours - 4 * u) + 0.01 * u * (1 - u)


def light(system, n=128):
    u0, kappa = torch.rand(n, n), torch.tensor(0.1, requires_grad=True)
    if system == "jax scan":
        import jax

        def loss(kappa, u):
            def body(u, _):
                return light_step(u, kappa, jax.numpy.roll), None

            return (jax.lax.scan(body, u, length=STEPS)[0] ** 2).sum()

        start = jax.numpy.asarray(u0.numpy())
        return lambda: float(jax.jit(jax.grad(loss))(0.1, start))

    step = torch.compile(light_step, dynamic=False) if system == "torch.compile" else light_step

    def run():
        if system == "revstep":
            u = revstep.loop(step, u0, kappa, steps=STEPS, backend="c")
        else:
            u = u0
            for _ in range(STEPS):
                u = step(u, kappa)
        return float(torch.autograd.grad(u.square().sum(), kappa)[0])

    return run


def light_at_a_new_size(system):
    light(system)()
    return light(system, 131)


def compressible_model():
    return functools.partial(compressible.value_and_gradient, 64)


def long_step(make):
    u, rate = torch.rand(64, 64), torch.tensor(0.5, requires_grad=True)
    step = make(1000)
    return lambda: revstep.loop(step, u, rate, steps=4, backend="c").square().sum().backward()


def first_call(rounds, prepare, *args):
    return min(measure.cold(prepare, *args)["first s"] for _ in range(rounds))


@pytest.mark.parametrize("system", ["revstep", "plain loop", "torch.compile", "jax scan"])
@pytest.mark.parametrize("prepare", [light, light_at_a_new_size])
def test_light(record, prepare, system):
    if system == "jax scan":
        pytest.importorskip("jax")
    seconds = first_call(1 if system == "torch.compile" else 3, prepare, system)
    record(f"first call: {prepare.__name__.replace('_', ' ')}", system, seconds)


def test_compressible(record):
    record("first call: compressible, N = 64", "revstep", first_call(3, compressible_model))


@pytest.mark.parametrize("make", [long_steps.repeated_stages, long_steps.differing_stages])
def test_a_thousand_stages(record, make):
    group = f"first call: 1,000 {make.__name__.replace('_', ' ')}"
    record(group, "revstep", first_call(1, long_step, make))
