"""The advection–diffusion gradient in each system. `prepare` returns a call that gives the four
figures of `workload.Result.summary`."""

import functools

import numpy as np
import torch

import revstep
from revstep.check import workload

TORCH_SYSTEMS = ("revstep", "eager", "torch.compile")
JAX_SYSTEMS = ("jax scan", "jax scan, checkpoint", "enzyme-jax", "enzyme-jax, checkpoint")


def prepare(system, n, steps, device="cpu"):
    if system in JAX_SYSTEMS:
        return _jax(system, n, steps)
    solve = revstep.advection_diffusion if system == "revstep" else workload.plain_loop
    if system == "torch.compile":
        torch.compiler.reset()
        solve = functools.partial(solve, step=torch.compile(workload.plain_step, dynamic=False))
    inputs = workload.inputs(n, torch.float64, device)
    return lambda: workload.value_and_gradient(solve, *inputs, steps).summary()


def _jax(system, n, steps):
    import jax

    def scan(body, c, length):
        if system.endswith("checkpoint"):
            body = jax.checkpoint(body, prevent_cse=False)
        return jax.lax.scan(body, c, length=length)

    if not system.startswith("enzyme"):
        return jax_gradient(n, steps, scan)
    from enzyme_ad.jax import JaXPipeline, enzyme_jax_ir, full_optimization_pass_pipeline

    optimise = enzyme_jax_ir(pipeline_options=JaXPipeline(full_optimization_pass_pipeline()))
    return jax_gradient(n, steps, scan, optimise)


def jax_gradient(n, steps, scan, optimise=lambda loss: loss):
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)

    def step(c, u, kappa):
        c_xp, c_yp = jnp.roll(c, -1, 0), jnp.roll(c, -1, 1)
        v = u * (1 + 0.1 * c)
        fx, fy = v * jnp.where(v > 0, c, c_xp), v * jnp.where(v > 0, c, c_yp)
        advected = (fx - jnp.roll(fx, 1, 0)) + (fy - jnp.roll(fy, 1, 1))
        laplacian = c_xp + jnp.roll(c, 1, 0) + c_yp + jnp.roll(c, 1, 1) - 4 * c
        return c - workload.DT * advected + workload.DT * kappa * laplacian

    def loss(c0, speed, kappa):
        u = speed * (0.5 + 0.5 * jnp.tanh(c0))
        return jnp.sum(scan(lambda c, _: (step(c, u, kappa), None), c0, length=steps)[0] ** 2)

    gradient = jax.jit(jax.value_and_grad(optimise(loss), argnums=(0, 1, 2)))
    inputs = [jnp.asarray(t.detach().numpy()) for t in workload.inputs(n, torch.float64, "cpu")]

    def run():
        value, (d_c0, d_speed, d_kappa) = gradient(*inputs)
        return tuple(map(float, (value, d_speed, d_kappa, np.asarray(d_c0).sum())))

    return run
