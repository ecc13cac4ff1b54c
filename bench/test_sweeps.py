"""Steps of several light stages, beside JAX, the plain loop and plain nested loops in C.

The loss is the sum of the first field's squares, and the gradient is by every initial field.
"""

import ctypes
import functools
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

import revstep
from bench.sweep_steps import PROBLEMS, jax_assign, torch_assign
from tests.loop.support import plain_loop

SYSTEMS = ["revstep", "revstep.compile", "plain loop", "jax scan", "jax scan, checkpoint"]


def jax_gradient(problem, checkpoint):
    jax = pytest.importorskip("jax")
    jax.config.update("jax_enable_x64", True)

    def loss(state):
        body = lambda state, _: (problem.step(state, jax_assign), None)  # noqa: E731
        body = jax.checkpoint(body, prevent_cse=False) if checkpoint else body
        return (jax.lax.scan(body, state, length=problem.steps)[0][0] ** 2).sum()

    compiled, state = jax.jit(jax.value_and_grad(loss)), tuple(jax.numpy.asarray(problem.fields()))
    return lambda: jax.block_until_ready(compiled(state)[1])


def gradient(name, system):
    problem = PROBLEMS[name]
    if system.startswith("jax"):
        return jax_gradient(problem, "checkpoint" in system)
    state = tuple(torch.tensor(field, requires_grad=True) for field in problem.fields())
    step = revstep.compile(problem.step) if system == "revstep.compile" else problem.step
    loop = plain_loop if system == "plain loop" else functools.partial(revstep.loop, backend="c")

    def run():
        last = loop(step, state, torch_assign, steps=problem.steps)
        return torch.autograd.grad(last[0].square().sum(), state)

    return run


@functools.cache
def expected(name):
    return gradient(name, "plain loop")()


@pytest.mark.parametrize("system", SYSTEMS)
@pytest.mark.parametrize("name", PROBLEMS)
def test_sweeps(compare, name, system):
    run = gradient(name, system)
    for actual, wanted in zip(run(), expected(name), strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-8, atol=1e-11 * wanted.abs().max())
    compare(name, system, run, {"plain loop": 2}.get(system, 5 if "jax" in system else 15))


def plain_c(name, folder):
    """The problem is linear, so its forward sweeps, run twice over, stand for value and adjoint."""
    library, source = folder / "plain_sweeps.so", Path(__file__).with_name("plain_sweeps.c")
    flags = ["-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"]
    subprocess.run(["gcc", *flags, source, "-o", library], check=True)
    function, problem = getattr(ctypes.CDLL(library), name.lower()), PROBLEMS[name]
    a, b = map(np.copy, problem.fields())

    def run(steps=2 * problem.steps):
        function(ctypes.c_long(len(a)), ctypes.c_long(steps), a.ctypes, b.ctypes)
        return a

    return run


@pytest.mark.parametrize("name", ["Jacobi", "heat"])
def test_plain_c(compare, name, tmp_path):
    problem, run = PROBLEMS[name], plain_c(name, tmp_path)
    wanted = plain_loop(problem.step, tuple(torch.tensor(problem.fields())), torch_assign, steps=3)
    np.testing.assert_allclose(run(3), wanted[0], rtol=1e-12)
    compare(name, "plain C", run, 15)
