"""An incompressible flow with conjugate gradients for the pressure: its value and gradient.

Every system starts each solve from zero, and stops at the same relative residual.
"""

import functools

import numpy as np
import pytest
import torch

import incompressible
import revstep
from bench import measure

CELLS, STEPS = 128, 20
RTOL = {"float32": 1e-5, "float64": 1e-8}
PLAIN = ("plain loop", "plain loop, adjoint by hand")


def problem(dtype):
    """Eddies of many sizes that have no divergence, some dye, and a force that has some."""
    generator = torch.Generator().manual_seed(0)
    fields = torch.randn(4, CELLS, CELLS, generator=generator, dtype=torch.float64)
    wavenumbers = torch.fft.fftfreq(CELLS, 1 / CELLS)
    spectrum = 1 / (1 + (wavenumbers[:, None] ** 2 + wavenumbers**2) / 16) ** 2
    fields = torch.fft.ifft2(torch.fft.fft2(fields) * spectrum).real
    stream, dye, *force = fields / fields.std()
    flow = (0.4 * (stream.roll(-1, 1) - stream), 0.4 * (stream - stream.roll(-1, 0)), dye)
    return tuple(leaf.to(getattr(torch, dtype)) for leaf in (*flow, 0.002 * torch.stack(force)))


def conjugate_gradients(operator, b, rtol):
    """As a user would write it."""
    x, r, p = torch.zeros_like(b), b, b
    rr = (r * r).sum()
    goal = rtol**2 * rr
    while rr > goal:
        q = operator(p)
        alpha = rr / (p * q).sum()
        x, r = x + alpha * p, r - alpha * q
        rr, last = (r * r).sum(), rr
        p = r + rr / last * p
    return x


class SymmetricSolve(torch.autograd.Function):
    """The same with an adjoint by hand, so that autograd keeps no iterate."""

    @staticmethod
    def forward(ctx, operator, b, rtol):
        ctx.operator, ctx.rtol = operator, rtol
        return conjugate_gradients(operator, b, rtol)

    @staticmethod
    def backward(ctx, cotangent):
        return None, conjugate_gradients(ctx.operator, cotangent, ctx.rtol), None


def plain_loop(step, state, *args, steps):
    for _ in range(steps):
        state = step(state, *args)
    return state


def prepare(system, dtype, device="cpu"):
    """A call that gives the loss, and its gradient by the force."""
    *flow, force = (leaf.to(device) for leaf in problem(dtype))
    rtol = RTOL[dtype]
    loop, solve = {
        "revstep": (revstep.loop, functools.partial(revstep.solve, rtol=rtol)),
        "revstep.compile": (revstep.loop, functools.partial(revstep.solve, rtol=rtol)),
        "plain loop": (plain_loop, functools.partial(conjugate_gradients, rtol=rtol)),
        "plain loop, adjoint by hand": (plain_loop, lambda a, b: SymmetricSolve.apply(a, b, rtol)),
    }[system]
    step = revstep.compile(incompressible.step) if "compile" in system else incompressible.step

    def run():
        u, _, dye = loop(step, (*flow,), force.requires_grad_(), solve, steps=STEPS)
        loss = (dye * u).sum()
        return loss.detach(), torch.autograd.grad(loss, force)[0]

    return run


def prepare_jax(dtype):
    jax = pytest.importorskip("jax")
    jax.config.update("jax_enable_x64", True)
    jnp = jax.numpy
    roll = jnp.roll

    def laplacian(f):
        return roll(f, 1, 0) + roll(f, -1, 0) + roll(f, 1, 1) + roll(f, -1, 1) - 4 * f

    def divergence(down, across):
        return roll(down, -1, 0) - down + roll(across, -1, 1) - across

    def midway(f, axis):
        return 0.5 * (f + roll(f, 1, axis))

    def step(flow, force):
        u, v, dye = flow
        viscosity, diffusivity = incompressible.VISCOSITY, incompressible.DIFFUSIVITY
        carried = divergence(u * midway(dye, 0), v * midway(dye, 1))
        dye = dye + diffusivity * laplacian(dye) - carried
        shear = midway(u, 1) * midway(v, 0)
        u = u + viscosity * laplacian(u) - divergence(midway(u, 0) ** 2, shear) + force[0]
        v = v + viscosity * laplacian(v) - divergence(shear, midway(v, 1) ** 2) + force[1]
        pressure, _ = jax.scipy.sparse.linalg.cg(laplacian, divergence(u, v), tol=RTOL[dtype])
        return u - pressure + roll(pressure, 1, 0), v - pressure + roll(pressure, 1, 1), dye

    @jax.jit
    @jax.value_and_grad
    def loss(force, flow):
        u, _, dye = jax.lax.scan(lambda flow, _: (step(flow, force), None), flow, length=STEPS)[0]
        return (dye * u).sum()

    *flow, force = (jnp.asarray(leaf.numpy()) for leaf in problem(dtype))
    return lambda: jax.block_until_ready(loss(force, tuple(flow)))


@functools.cache
def reference():
    return prepare("plain loop, adjoint by hand", "float64")()


def error_of(run):
    """That of the gradient, in norm."""
    loss, gradient = map(np.asarray, run())
    expected_loss, expected = map(np.asarray, reference())
    assert loss == pytest.approx(expected_loss, rel=1e-3)
    return np.linalg.norm(gradient - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("dtype", RTOL)
def test_value_and_gradient(record, dtype):
    """Targets: 10 times the plain loop, and twice JAX."""
    quick = {system: prepare(system, dtype) for system in ("revstep", "revstep.compile")}
    quick["JAX"] = prepare_jax(dtype)
    slow = {system: prepare(system, dtype) for system in PLAIN}
    errors = {system: error_of(run) for system, run in (quick | slow).items()}
    assert max(errors.values()) < 1e-3
    group = f"Incompressible flow, {CELLS}², {STEPS} steps, {dtype}"
    for system, seconds in (measure.in_turns(quick, 20) | measure.in_turns(slow, 2)).items():
        record(group, system, seconds, error=errors[system])
