"""Steps in plain PyTorch, fused by `loop`, beside the hand-written op, torch.compile and JAX."""

import functools
import statistics
import timeit

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import compressible
import revstep
from bench import measure
from bench.test_advection import SIZES
from revstep.check import workload

COMPRESSIBLE = (4190.55798662587, 4190.55798644085, 488.604277627269, -0.000704091662411602)


def model(system, n=64, steps=None, device="cpu"):
    loop = revstep.loop
    if system != "revstep":  # without checkpoints, the plain loop keeps 7 GB
        rates = compressible.tendencies
        if system == "torch.compile":
            rates = torch.compile(rates, dynamic=False)

        def loop(step, air, *args, steps):
            for _ in range(steps):
                air = checkpoint(step, air, *args, rates, use_reentrant=False)
            return air

    return functools.partial(compressible.value_and_gradient, n, False, device, loop, steps)


@pytest.mark.parametrize("system", ["revstep", "eager", "torch.compile"])
def test_compressible(compare, system):
    figures = measure.cold(model, system) if system == "revstep" else {}
    run = model(system)
    assert run() == pytest.approx(COMPRESSIBLE, rel=2e-12, abs=1e-11)
    compare(
        "compressible, N = 64", system, run, {"revstep": 9, "eager": 1}.get(system, 3), **figures
    )


@pytest.mark.parametrize("n", [64, 256])
def test_compressible_scaling(compare, n):
    run = model("revstep", n, 229)
    assert np.isfinite(run()).all()
    compare("compressible, per million cells and steps", f"N = {n}", run, 2, per=n * n * 229 / 1e6)


def test_compressible_in_turns(record):
    """The rounds alternate, so that all see the same machine."""
    ours, before = model("revstep"), torch.get_num_threads()
    turns = {
        "revstep": (ours, 2),
        "revstep, one thread": (ours, 1),
        "torch.compile": (model("torch.compile"), 2),
    }
    seconds = {system: [] for system in turns}
    for _ in range(21):
        for system, (run, threads) in turns.items():
            torch.set_num_threads(threads)
            seconds[system].append(timeit.timeit(run, number=1))
    torch.set_num_threads(before)
    for system, (_, *warm) in seconds.items():
        figures = {"median s": statistics.median(warm)}
        record("compressible, N = 64, in turns", system, min(warm), **figures)


def fused(c, u, kappa, dt, steps):
    return revstep.loop(workload.plain_step, c, u, kappa, dt, steps=steps)


@pytest.mark.parametrize(
    "solve",
    [revstep.advection_diffusion, fused, workload.plain_loop],
    ids=["hand-written", "loop", "plain loop"],
)
@pytest.mark.parametrize(("n", "steps"), SIZES)
def test_advection(compare, n, steps, solve):
    inputs = workload.inputs(n, torch.float64, "cpu")
    run = functools.partial(workload.value_and_gradient, solve, *inputs, steps)
    assert run().summary() == pytest.approx(workload.EXPECTED[n, steps, 0.5], rel=1e-11)
    rounds = 3 if solve is workload.plain_loop else None
    compare(f"advection-diffusion through loop, {n} x {n}", solve.__name__, run, rounds)


def laplacian(f, roll):
    return sum(roll(f, by, axis) for axis in range(f.ndim) for by in (-1, 1)) - 2 * f.ndim * f


def heat(state, k, roll):
    return (state[0] + k * laplacian(state[0], roll),)


def gray_scott(state, k, roll):
    u, v = state
    reaction = u * v * v
    return (
        u + 2 * k * laplacian(u, roll) - reaction + 0.035 * (1 - u),
        v + k * laplacian(v, roll) + reaction - 0.1 * v,
    )


# The step, the shape of its stacked fields, and the steps.
STENCILS = {
    "7-point, 128^3": (heat, (1, 128, 128, 128), 25),
    "reaction-diffusion, 512^2": (gray_scott, (2, 512, 512), 100),
}


def stencil(name, system):
    """A call that gives the gradient of the last state's squares by the first, and by k."""
    step, shape, steps = STENCILS[name]
    fields = np.random.default_rng(0).uniform(0, 0.5, shape)
    if system == "jax scan, checkpoint":
        jax = pytest.importorskip("jax")
        jax.config.update("jax_enable_x64", True)

        def loss(state, k):
            body = jax.checkpoint(
                lambda s, _: (step(s, k, jax.numpy.roll), None), prevent_cse=False
            )
            return sum((f**2).sum() for f in jax.lax.scan(body, state, length=steps)[0])

        gradient, state = (
            jax.jit(jax.value_and_grad(loss, (0, 1))),
            tuple(jax.numpy.asarray(fields)),
        )
        return lambda: [np.asarray(g) for g in jax.tree.leaves(gradient(state, 0.08)[1])]

    *state, k = (torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in (*fields, 0.08))
    compiled = torch.compile(step, dynamic=False) if system == "torch.compile" else step

    def run():
        last = tuple(state)
        if system == "revstep":
            last = revstep.loop(step, last, k, torch.roll, steps=steps)
        else:
            for _ in range(steps):
                last = compiled(last, k, torch.roll)
        return torch.autograd.grad(sum(f.square().sum() for f in last), (*state, k))

    return run


@functools.cache
def eager_gradients(name):
    return stencil(name, "eager")()


@pytest.mark.parametrize("system", ["revstep", "eager", "torch.compile", "jax scan, checkpoint"])
@pytest.mark.parametrize("name", STENCILS)
def test_stencil(compare, name, system):
    run = stencil(name, system)
    for actual, expected in zip(run(), eager_gradients(name), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-12)
    compare(name, system, run, 5)
