"""Boundary conditions, meshes and a network, beside torch.compile, JAX and the eager stepper."""

import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import closure
import heat_mesh
import revstep
import shallow_water
from tests.loop.support import plain_loop, plain_scan

SYSTEMS = ["revstep", "eager", "torch.compile", "jax scan", "jax scan, checkpoint"]


def gradient(system, step, state, params, steps, jax_step=None):
    """A call that gives the gradient of the last state's squares by `params`."""
    if system.startswith("jax"):
        jax = pytest.importorskip("jax")
        jax.config.update("jax_enable_x64", state[0].dtype == torch.float64)
        state, params = jax.tree.map(lambda t: jax.numpy.asarray(t.cpu().numpy()), (state, params))

        def loss(params, state):
            body = lambda s, _: (jax_step(jax.numpy, s, *params), None)  # noqa: E731
            body = jax.checkpoint(body, prevent_cse=False) if "checkpoint" in system else body
            return sum((f**2).sum() for f in jax.lax.scan(body, state, length=steps)[0])

        compiled = jax.jit(jax.value_and_grad(loss))
        return lambda: jax.block_until_ready(compiled(params, state)[1])
    params = [p.detach().requires_grad_() for p in params]
    step = torch.compile(step, dynamic=False) if system == "torch.compile" else step
    fused = functools.partial(revstep.loop, backend="triton" if state[0].is_cuda else "c")
    loop = fused if system == "revstep" else plain_loop

    def run():
        last = loop(step, state, *params, steps=steps)
        return torch.autograd.grad(sum(f.square().sum() for f in last), params)

    return run


def side_by_side(compare, group, system, *problem, label=None, finished=lambda work: work):
    run = gradient(system, *problem)
    for actual, expected in zip(run(), gradient("eager", *problem)(), strict=True):
        actual = actual.cpu() if isinstance(actual, torch.Tensor) else actual
        error = np.linalg.norm(np.asarray(actual) - expected.cpu().numpy())
        assert error < 1e-3 * expected.norm()
    compare(group, label or system, finished(run), 3 if system == "eager" else 9)


def jax_water(jnp, water, floor):
    (height, u, v), courant, drag = water, shallow_water.COURANT, shallow_water.DRAG
    depth = height - floor
    across = jnp.pad(u * jnp.where(u > 0, depth[:-1], depth[1:]), ((1, 1), (0, 0)))
    along = jnp.pad(v * jnp.where(v > 0, depth[:, :-1], depth[:, 1:]), ((0, 0), (1, 1)))
    height = height - courant * (jnp.diff(across, axis=0) + jnp.diff(along, axis=1))
    u = (1 - drag) * u - courant * jnp.diff(height, axis=0)
    return height, u, (1 - drag) * v - courant * jnp.diff(height, axis=1)


@pytest.mark.parametrize("system", SYSTEMS)
@pytest.mark.parametrize("cells", [shallow_water.CELLS, 256])
def test_shallow_water(compare, cells, system):
    water, floor = shallow_water.basin(cells, "cpu")
    problem = (shallow_water.step, water, (floor,), shallow_water.STEPS, jax_water)
    side_by_side(compare, f"shallow water, {cells}^2", system, *problem)


def on_a_mesh(nodes, system, device):
    mesh = heat_mesh.disc(nodes, device)
    conductance = torch.linspace(0.5, 1.5, len(mesh.node), device=device)
    params = (conductance, mesh.around(conductance.new_ones(nodes), conductance))
    start = 1 + 0.5 * (mesh.points[[0, 1, 0]] * conductance.new_tensor([[9], [9], [5]])).sin()
    node, neighbour = mesh.node.cpu().numpy(), mesh.neighbour.cpu().numpy()

    def by_edges(u, weights):
        return torch.zeros_like(u).index_add(-1, mesh.node, weights * u[:, mesh.neighbour])

    def step(state, *params):
        return (heat_mesh.step(*state, mesh.around if system == "revstep" else by_edges, *params),)

    def jax_step(jnp, state, *params):
        def around(u, weights):
            terms = weights * u[:, neighbour]
            return jnp.zeros_like(u).at[:, node].add(terms, indices_are_sorted=True)

        return (heat_mesh.step(*state, around, *params),)

    return step, (start,), params, heat_mesh.STEPS, jax_step


@pytest.mark.parametrize("system", SYSTEMS)
@pytest.mark.parametrize("nodes", [heat_mesh.NODES, 50_000])
def test_mesh(compare, nodes, system):
    side_by_side(
        compare, f"heat on a mesh, {nodes} nodes", system, *on_a_mesh(nodes, system, "cpu")
    )


def neighbours(wide):
    return wide[2:, 1:-1] + wide[:-2, 1:-1] + wide[1:-1, 2:] + wide[1:-1, :-2]


def change(u, around, k):
    return k * (around - 4 * u) + 0.01 * u * (1 - u)


def periodic(u, k):
    return u + change(u, u.roll(-1, 0) + u.roll(1, 0) + u.roll(-1, 1) + u.roll(1, 1), k)


def fixed_boundary(u, k):
    new = u.clone()
    new[1:-1, 1:-1] += change(u[1:-1, 1:-1], neighbours(u), k)
    return new


def padded(mode):
    return lambda u, k: u + change(u, neighbours(F.pad(u[None], (1,) * 4, mode)[0]), k)


BOUNDARIES = {"periodic": periodic, "interior assigned": fixed_boundary}
BOUNDARIES |= {f"{mode} pad": padded(mode) for mode in ("constant", "replicate", "reflect")}


@pytest.mark.parametrize("system", ["revstep", "eager"])
@pytest.mark.parametrize("boundary", BOUNDARIES)
def test_boundary_conditions(compare, boundary, system):
    u = torch.rand(256, 256, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    step = lambda state, k: (BOUNDARIES[boundary](*state, k),)  # noqa: E731
    problem = (step, (u,), (u.new_tensor(0.1),), 500)
    label = boundary if system == "revstep" else f"{boundary}, plain loop"
    side_by_side(compare, "boundary conditions, 256^2", system, *problem, label=label)


SCANS = {
    "fused": functools.partial(revstep.scan, backend="c"),
    "eager stepper": functools.partial(revstep.scan, backend="torch"),
    "plain loop": plain_scan,
}


@pytest.mark.parametrize("system", SCANS)
@pytest.mark.parametrize("batch", [1, 32, 1024])
def test_closure(compare, batch, system):
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(4, 24), torch.nn.Tanh(), torch.nn.Linear(24, 1))
    start = 0.1 * torch.randn(batch, closure.COARSE)

    def run(system):
        last, _ = SCANS[system](closure.coarse_step, start, None, network, steps=60)
        return torch.autograd.grad(last.square().sum(), network[0].weight)

    torch.testing.assert_close(run(system), run("plain loop"), rtol=1e-3, atol=1e-4)
    compare(f"closure, batch {batch}", system, functools.partial(run, system), 9)
