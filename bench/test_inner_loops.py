"""Steps with loops inside them, beside the same `lax.scan`s in JAX, and the plain loops.

The loss is the sum of the last field's squares. Its gradient is by the first field and by `kappa`.
"""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import torch

import revstep
from bench import measure
from tests.loop.inner_steps import PLAIN

SYSTEMS = ["revstep", "plain loop", "jax scan", "jax scan, checkpoint"]


def implicit_diffusion(u, kappa, ops):
    """A backward Euler step down each column, by the Thomas algorithm. `kappa` is at the faces."""

    def eliminate(above, row):
        (upper, right), (top, bottom, value) = above, row
        pivot = 1 + top + bottom + top * upper
        new = (-bottom / pivot, (value + top * right) / pivot)
        return new, new

    def substitute(below, row):
        upper, right = row
        value = right - upper * below
        return value, value

    zeros = ops.zeros_like(u[0])
    _, rows = ops.scan(eliminate, (zeros, zeros), (kappa[:-1], kappa[1:], u))
    return ops.scan(substitute, zeros, rows, reverse=True)[1]


def subcycled_diffusion(u, kappa, ops):
    """A reaction, and then 20 short steps of diffusion."""

    def diffuse(v):
        around = ops.roll(v, 1, 0) + ops.roll(v, -1, 0) + ops.roll(v, 1, 1) + ops.roll(v, -1, 1)
        return v + 0.1 * kappa * (around - 4 * v)

    return ops.loop(diffuse, u + 0.1 * u * (1 - u), steps=20)


class Problem(NamedTuple):
    step: Callable
    shapes: tuple
    steps: int

    def arrays(self):
        rng = np.random.default_rng(0)
        return [rng.uniform(0.1, 1, shape) for shape in self.shapes]


PROBLEMS = {
    "tridiagonal": Problem(implicit_diffusion, ((60, 2000), (61, 2000)), steps=50),
    "subcycled": Problem(subcycled_diffusion, ((128, 128), (128, 128)), steps=50),
}


def jax_gradient(problem, checkpoint):
    jax = pytest.importorskip("jax")
    jax.config.update("jax_enable_x64", True)

    def loop(step, state, steps):
        return jax.lax.scan(lambda state, _: (step(state), None), state, length=steps)[0]

    ops = SimpleNamespace(
        loop=loop, scan=jax.lax.scan, roll=jax.numpy.roll, zeros_like=jax.numpy.zeros_like
    )

    def loss(u, kappa):
        step = functools.partial(problem.step, kappa=kappa, ops=ops)
        step = jax.checkpoint(step, prevent_cse=False) if checkpoint else step
        return (loop(step, u, problem.steps) ** 2).sum()

    compiled = jax.jit(jax.value_and_grad(loss, (0, 1)))
    inputs = list(map(jax.numpy.asarray, problem.arrays()))
    return lambda: jax.block_until_ready(compiled(*inputs)[1])


def gradient(name, system):
    problem = PROBLEMS[name]
    if system.startswith("jax"):
        return jax_gradient(problem, "checkpoint" in system)
    calls = PLAIN if system == "plain loop" else revstep
    ops = SimpleNamespace(
        loop=calls.loop, scan=calls.scan, roll=torch.roll, zeros_like=torch.zeros_like
    )
    inputs = [torch.tensor(array, requires_grad=True) for array in problem.arrays()]

    def run():
        last = calls.loop(problem.step, *inputs, ops, steps=problem.steps, backend="c")
        return torch.autograd.grad(last.square().sum(), inputs)

    return run


@functools.cache
def expected(name):
    return gradient(name, "plain loop")()


@pytest.mark.parametrize("system", SYSTEMS)
@pytest.mark.parametrize("name", PROBLEMS)
def test_inner_loops(compare, name, system):
    run = gradient(name, system)
    for actual, wanted in zip(run(), expected(name), strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-8, atol=1e-11 * wanted.abs().max())
    compare(name, system, run, {"plain loop": 1}.get(system, 5 if "jax" in system else 15))


@pytest.mark.parametrize("system", ["revstep", "jax scan"])
def test_first_call(record, system):
    figures = measure.cold(gradient, "tridiagonal", system)
    record("tridiagonal, first call with empty caches", system, figures.pop("first s"), **figures)
