"""The steps of `ordinary_steps` in JAX, as its users would write them.

A port takes `given`, the variables that the PyTorch step closes over, and then the parameters. It
returns its step. Two cannot do just what PyTorch does:

- JAX has no reverse mode for a while loop. So `pressure_to_a_tolerance` uses JAX's own conjugate
  gradients, whose adjoint is a second solve. That keeps no iterates, and agrees with the unrolled
  gradient only to the solver's tolerance.
- `noisy_reaction` draws other numbers. It is checked on PyTorch's noise, and timed on its own.
"""

import functools
import inspect
import types

import jax
import jax.numpy as jnp
import torch
from jax import lax
from jax.scipy.ndimage import map_coordinates
from jax.scipy.sparse.linalg import cg

from bench.ordinary_steps import weights


def laplacian(u):
    along = jnp.roll(u, 1, -1) + jnp.roll(u, -1, -1)
    return along + jnp.roll(u, 1, -2) + jnp.roll(u, -1, -2) - 4 * u


def counter_and_monitor(given, first):
    def step(state, _):
        u, count = state
        forcing = 1e-3 * u * jnp.sin(0.1 * count) + 1e-3 * given.table[:, count]
        u = u + 0.1 * laplacian(u) + forcing
        return (u, count + 1), jnp.abs(lax.stop_gradient(u)).max()

    return step


def cfl_shallow_water(given, depth):
    def acceleration(h, speed, axis):
        slope = h - jnp.roll(h, 1, axis)
        return 9.8 * slope + 0.5 * speed * (jnp.roll(speed, -1, axis) - jnp.roll(speed, 1, axis))

    def step(state, _):
        h, u, v, time = state
        dt = 0.3 / (jnp.abs(u) + jnp.abs(v) + jnp.sqrt(9.8 * h)).max()
        u = u - dt * acceleration(h, u, 0)
        v = v - dt * acceleration(h, v, 1)
        across = 0.5 * u * (h + jnp.roll(h, 1, 0))
        along = 0.5 * v * (h + jnp.roll(h, 1, 1))
        outflow = jnp.roll(across, -1, 0) - across + jnp.roll(along, -1, 1) - along
        return (h - dt * outflow, u, v, time + dt), None

    return step


def yee_in_place(given, inverse_permittivity):
    """With padded differences, which XLA fuses, where PyTorch adds to slices."""

    def curl(field, padding):
        def difference(component, axis):
            widths = [padding if other == axis else (0, 0) for other in range(3)]
            return jnp.pad(jnp.diff(field[..., component], axis=axis), widths)

        x = difference(2, 1) - difference(1, 2)
        y = difference(0, 2) - difference(2, 0)
        return jnp.stack([x, y, difference(1, 0) - difference(0, 1)], -1)

    def step(state, pulse):
        electric, magnetic = state
        electric += 0.7 * inverse_permittivity * curl(magnetic, (1, 0))
        row, column = divmod(given.source, electric.shape[1])
        electric = electric.at[row, column, 0, 2].add(pulse)
        magnetic -= 0.7 * curl(electric, (0, 1))
        return (electric, magnetic), electric[given.receivers, :, 0, 2]

    return step


def lattice_boltzmann(given, tau):
    def step(f, _):
        density = f.sum(0)
        velocity = jnp.einsum("qd,q...->d...", given.directions, f) / density
        along = jnp.tensordot(given.directions, velocity, 1)
        square = (velocity**2).sum(0)
        expansion = density * (1 + 3 * along + 4.5 * along**2 - 1.5 * square)
        f = f - (f - given.shares[:, None, None] * expansion) / tau
        streamed = [jnp.roll(f[q], shift, (0, 1)) for q, shift in enumerate(given.shifts)]
        return jnp.stack(streamed), None

    return step


@jax.custom_jvp
def threshold(excess):
    return (excess > 0).astype(excess.dtype)


threshold.defjvps(lambda tangent, _, excess: tangent / (1 + 5 * jnp.abs(excess)) ** 2)


def spiking(given, synapses):
    def step(state, current):
        potential, fired = state
        potential = 0.8 * potential + current + synapses @ fired
        fired = threshold(potential - 1)
        return (potential - fired, fired), fired

    return step


def burgers(closure, viscosity):
    def step(u, target):
        dx, dy = ((jnp.roll(u, -1, axis) - jnp.roll(u, 1, axis)) / 2 for axis in (2, 3))
        u = u + 0.1 * (viscosity * laplacian(u) - u[:, :1] * dx - u[:, 1:] * dy + closure(u))
        return u, ((u - target) ** 2).mean()

    return step


def mlp_closure(given, viscosity, first, first_bias, second, second_bias):
    def network(u):
        hidden = jax.nn.gelu(jnp.moveaxis(u, 1, -1) @ first.T + first_bias, approximate=False)
        return jnp.moveaxis(hidden @ second.T + second_bias, -1, 1)

    return burgers(network, viscosity)


def cnn_closure(given, viscosity, first, first_bias, second, second_bias):
    def convolve(u, kernel, bias):
        periodic = jnp.pad(u, ((0, 0), (0, 0), (1, 1), (1, 1)), mode="wrap")
        return lax.conv(periodic, kernel, (1, 1), "VALID") + bias[:, None, None]

    def network(u):
        return convolve(jax.nn.relu(convolve(u, first, first_bias)), second, second_bias)

    return burgers(network, viscosity)


def spectral_flow(given, vorticity):
    dt, kx, ky, inverse = given.dt, given.kx, given.ky, given.inverse

    def tendency(w):
        factors = (ky * inverse, -kx * inverse, kx, ky)
        u, v, w_x, w_y = (jnp.fft.irfft2(1j * factor * w) for factor in factors)
        return -1e-3 * given.k2 * w - given.resolved * jnp.fft.rfft2(u * w_x + v * w_y)

    def step(w, _):
        first = tendency(w)
        second = tendency(w + dt / 2 * first)
        third = tendency(w + dt / 2 * second)
        return w + dt / 6 * (first + 2 * second + 2 * third + tendency(w + dt * third)), None

    return step


def noisy_reaction(given, rate):
    """The noise of all steps is drawn at once, and scanned over."""

    def step(u, noise):
        growth = 0.01 * jax.nn.softplus(rate * u) * (1 - u)
        drift = 0.1 * laplacian(u) + growth - 0.01 * u.cumsum(0) / given.n
        return u + drift + 0.01 * u * noise, None

    return step


def two_grid(given, load):
    half = len(load) // 2
    swept = jnp.zeros(load.shape, bool).at[::2, 1::2].set(True)

    def step(u, _):
        u = u + 0.2 * (laplacian(u) - load)
        coarse = (laplacian(u) - load).reshape(half, 2, half, 2).mean((1, 3))
        u = u + 0.2 * coarse.repeat(2, 0).repeat(2, 1)
        return jnp.where(swept, u + 0.1 * (laplacian(u) - load), u), None

    return step


def stable_fluid(given, force):
    def step(state, _):
        u, pressure = state
        origins = [given.rows - u[0], given.columns - u[1]]
        u = jax.vmap(lambda field: map_coordinates(field, origins, order=1, mode="wrap"))(u) + force
        divergence = jnp.roll(u[0], -1, 0) - u[0] + jnp.roll(u[1], -1, 1) - u[1]

        def sweep(_, pressure):
            return pressure + (laplacian(pressure) - divergence) / 4

        pressure = lax.fori_loop(0, given.sweeps, sweep, pressure, unroll=given.unroll)
        slopes = [pressure - jnp.roll(pressure, 1, axis) for axis in (0, 1)]
        return (u - jnp.stack(slopes), pressure), None

    return step


def pressure_to_a_tolerance(given, force):
    def step(u, _):
        solution, _ = cg(lambda p: p - 4 * laplacian(p), u + force, tol=1e-6)
        return solution, None

    return step


def thomas(lower, middle, upper, right, unroll):
    """The solutions of tridiagonal systems along the last axis."""

    def eliminate(above, row):
        lower, middle, upper, right = row
        pivot = middle - lower * above[0]
        reduced = (upper / pivot, (right - lower * above[1]) / pivot)
        return reduced, reduced

    def substitute(below, row):
        upper, right = row
        return (right - upper * below,) * 2

    zeros = jnp.zeros_like(right[:, 0])
    rows = (lower.T, middle.T, upper.T, right.T)
    _, reduced = lax.scan(eliminate, (zeros, zeros), rows, unroll=unroll)
    return lax.scan(substitute, zeros, reduced, reverse=True, unroll=unroll)[1].T


def library_solve(lower, middle, upper, right):
    return lax.linalg.tridiagonal_solve(lower, middle, upper, right[..., None])[..., 0]


def soil_columns(given, log_conductivity, solve=None):
    solve = solve or functools.partial(thomas, unroll=given.unroll)

    def step(water, rain):
        k = 5 * jnp.exp(log_conductivity) * (0.1 + (water[:, 1:] + water[:, :-1]) ** 2 / 4)
        lower, upper = -jnp.pad(k, ((0, 0), (1, 0))), -jnp.pad(k, ((0, 0), (0, 1)))
        water = solve(lower, 1 - lower - upper, upper, water.at[:, 0].add(rain))
        return water, water[:, 0]

    return step


def cloth(given, stiffness):
    def step(state, _):
        x, v = state
        span = x[given.heads] - x[given.tails]
        length = jnp.linalg.norm(span, axis=1, keepdims=True)
        pull = stiffness * (length - given.rest) * span / length
        force = jnp.zeros_like(x).at[given.tails].add(pull).at[given.heads].add(-pull)
        v = 0.995 * (v + 2e-3 * (force + given.gravity))
        return (x + 2e-3 * v, v), None

    return step


def material_points(given, stiffness):
    dt, n, stencil = given.dt, given.n, given.stencil

    def step(state, _):
        x, v, shear, volume = state
        corner = (x * n - 0.5).astype(int)
        f = x * n - corner
        splines = jnp.stack([(1.5 - f) ** 2 / 2, 0.75 - (f - 1) ** 2, (f - 0.5) ** 2 / 2], 1)
        weight = splines[:, :, None, None, 0] * splines[:, None, :, None, 1]
        weight = (weight * splines[:, None, None, :, 2]).reshape(-1, 27)
        offset = (stencil - f[:, None]) / n
        node = corner[:, None] + stencil
        cell = (node[..., 0] * n + node[..., 1]) * n + node[..., 2]

        pressure = 4 * dt * n * n * stiffness * (volume - 1)
        affine = shear - pressure[:, None, None] * given.identity
        shares = weight[..., None] * (v[:, None] + offset @ affine.mT)
        mass = jnp.zeros(n**3).at[cell].add(weight)
        momentum = jnp.zeros((n**3, 3)).at[cell].add(shares)
        on_grid = momentum / (mass[:, None] + 1e-12) + dt * given.gravity

        nearby = on_grid[cell] * weight[..., None]
        v = nearby.sum(1)
        shear = 4 * n * n * nearby.mT @ offset
        volume = volume * (1 + dt * jnp.trace(shear, axis1=1, axis2=2))
        return (x + dt * v, v, shear, volume), None

    return step


PORTS = {
    port.__name__: port
    for port in (
        counter_and_monitor,
        cfl_shallow_water,
        yee_in_place,
        lattice_boltzmann,
        spiking,
        mlp_closure,
        cnn_closure,
        spectral_flow,
        noisy_reaction,
        two_grid,
        stable_fluid,
        pressure_to_a_tolerance,
        soil_columns,
        cloth,
        material_points,
    )
}

# The first states that depend on parameters, from a port's arguments.
STARTS = {
    "counter_and_monitor": lambda given, first: (first, jnp.asarray(0)),
    "cfl_shallow_water": lambda given, depth: (depth, 0.01 * depth, -0.01 * depth, jnp.zeros(())),
    "spectral_flow": lambda given, vorticity: given.resolved * jnp.fft.rfft2(vorticity),
}

# Where the gradient is not the unrolled loop's, the relative error that is allowed.
TOLERANCES = {"pressure_to_a_tolerance": 1e-4}


def to_jax(tree):
    def convert(leaf):
        return jnp.asarray(leaf.detach().cpu().numpy()) if isinstance(leaf, torch.Tensor) else leaf

    return jax.tree.map(convert, tree)


def closed_over(function):
    """The variables that a function closes over, with those of the functions among them."""
    found = {}
    for name, value in inspect.getclosurevars(function).nonlocals.items():
        found |= closed_over(value) if inspect.isfunction(value) else {name: value}
    return found


def weighted_sum(results):
    """The loss of `Problem.gradients`."""
    loss = 0
    for result in jax.tree.leaves(results):
        if jnp.issubdtype(result.dtype, jnp.inexact):
            factors = to_jax(weights(result.shape, getattr(torch, result.dtype.name)))
            loss += (result * factors).real.sum()
    return loss


def pytorchs_noise(problem):
    """What `noisy_reaction` draws in `Problem.gradients`."""
    torch.manual_seed(1)
    return torch.stack([torch.randn_like(problem.start()) for _ in range(problem.steps)])


def prepare(name, problem, *, checkpoint=False, unroll=1, **options):
    """Two calls that give the problem's gradients: one to check, as tensors, and one to time.

    `unroll` is for the loop over steps, and for any within a step. `options` go to the port.
    """
    jax.config.update("jax_enable_x64", problem.params[0].dtype == torch.float64)
    given = types.SimpleNamespace(**to_jax(closed_over(problem.step)), unroll=unroll)
    is_noisy = name == "noisy_reaction"

    def loss(params, state, xs):
        step = PORTS[name](given, *params, **options)
        if checkpoint:
            step = jax.checkpoint(step, prevent_cse=False)
        if name in STARTS:
            state = STARTS[name](given, *params)
        if is_noisy and jnp.issubdtype(xs.dtype, jax.dtypes.prng_key):
            xs = jax.random.normal(xs, (problem.steps, *state.shape), state.dtype)
        return weighted_sum(lax.scan(step, state, xs, length=problem.steps, unroll=unroll))

    compiled = jax.jit(jax.value_and_grad(loss))
    xs = None if problem.xs is None else problem.xs[: problem.steps]
    params, state, xs = to_jax((problem.params, problem.first_state(), xs))
    if is_noisy:
        xs = jax.random.key(1)

    def checked():
        _, gradients = compiled(params, state, to_jax(pytorchs_noise(problem)) if is_noisy else xs)
        pairs = zip(gradients, problem.params, strict=True)
        return [param.new_tensor(jax.device_get(gradient)) for gradient, param in pairs]

    return checked, lambda: jax.block_until_ready(compiled(params, state, xs))
