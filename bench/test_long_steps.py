"""An ADI step that loops over its rows in Python, beside JAX, and a step of many distinct stages.

test_first_call.py has the first call of a thousand stages.
"""

import functools
import math

import numpy as np
import pytest
import torch

import revstep
from bench import long_steps, measure
from revstep.kernels.c import tiered
from tests.loop.support import plain_loop

ROWS, STEPS = 100, 50

FORMS = {"in place": long_steps.adi_in_place, "stacked": long_steps.adi_stacked}


def start(n):
    return torch.rand(n, n, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def gradient(system, step, n=ROWS, steps=STEPS):
    """A call that gives the gradient of the last state's squares by the first."""
    u = start(n).requires_grad_()
    step = revstep.compile(step) if system == "revstep.compile" else step
    loop = plain_loop if system == "plain loop" else functools.partial(revstep.loop, backend="c")
    return lambda: torch.autograd.grad(
        loop(step, u, long_steps.RATE, steps=steps).square().sum(), u
    )[0]


def jax_gradient(checkpoint):
    jax = pytest.importorskip("jax")
    jax.config.update("jax_enable_x64", True)

    def loss(u, rate):
        def body(u, _):
            return long_steps.jax_adi(jax, u, rate), None

        body = jax.checkpoint(body, prevent_cse=False) if checkpoint else body
        return (jax.lax.scan(body, u, length=STEPS)[0] ** 2).sum()

    compiled, u = jax.jit(jax.value_and_grad(loss)), jax.numpy.asarray(start(ROWS).numpy())
    return lambda: np.asarray(compiled(u, long_steps.RATE)[1])


def adi(system, form):
    if system.startswith("jax"):
        return jax_gradient("checkpoint" in system)
    return gradient(system, FORMS[form])


@functools.cache
def expected():
    return adi("plain loop", "stacked")()


@pytest.mark.parametrize(
    "system", ["revstep.compile", "revstep", "plain loop", "jax scan", "jax scan, checkpoint"]
)
@pytest.mark.parametrize("form", FORMS)
def test_adi(compare, form, system):
    run = adi(system, form)
    np.testing.assert_allclose(run(), expected(), rtol=1e-9, atol=1e-15)
    figures = {} if system == "plain loop" else measure.cold(adi, system, form)
    rounds = 1 if system == "plain loop" else 9
    compare(f"ADI, {form}, {ROWS}^2 x {STEPS}", system, run, rounds, **figures)


@pytest.mark.parametrize("system", ["built", "interpreted", "plain loop"])
def test_distinct_stages(compare, system, monkeypatch):
    if system == "built":
        monkeypatch.setattr(tiered, "most_functions", lambda: math.inf)
    else:
        monkeypatch.setattr(tiered, "most_functions", lambda: 0)
        monkeypatch.setattr(tiered.TieredRoutine, "before_steps", lambda routine, count: None)
    revstep.release_memory()
    problem = (long_steps.differing_stages(100), 64, 20)
    run = gradient("plain loop" if system == "plain loop" else "revstep.compile", *problem)
    torch.testing.assert_close(run(), gradient("plain loop", *problem)())
    compare("100 distinct stages, 64^2 x 20", system, run, 3)
    revstep.release_memory()
